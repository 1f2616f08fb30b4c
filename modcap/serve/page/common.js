// Asking the server, and building elements. Text only ever enters the page as text.

import { state } from "./state.js";

export const $ = (selector) => document.querySelector(selector);
export const number = (value) => value.toLocaleString("en");
export const nounOf = ({ tiled, has_polygons }) => (has_polygons ? "polygon" : tiled ? "tile" : "image");
export const counted = (count, noun = nounOf(state.about.collection)) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const same = (first, second) => JSON.stringify(first) === JSON.stringify(second);
export const sentence = (text) => text.replace(/^[a-z]+ /, (word) => word[0].toUpperCase() + word.slice(1));

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

/** Sets those properties that differ, so that drawing again disturbs no selection and no screen reader. */
export function set(target, properties) {
  if (typeof target === "string") target = $(target);
  for (const [name, value] of Object.entries(properties)) if (target[name] !== value) target[name] = value;
}

/** Shows a text, or hides its element if there is none. */
export const show = (target, text) => set(target, { textContent: text || "", hidden: !text });
export const say = (target, { text = "", kind = "" } = {}) => set(target, { textContent: text, className: kind });
export const good = (text) => ({ text, kind: "good" });
export const quiet = (text) => ({ text, kind: "quiet" });
export const warning = (text) => ({ text, kind: "warning" });
export const failed = (text) => ({ text, kind: "failed" });

const drawn = new WeakMap();

/** Makes an element's children from `value`, unless they are from an equal one. They then keep the focus. */
export function fill(target, value, build) {
  if (typeof target === "string") target = $(target);
  const key = JSON.stringify(value);
  if (drawn.get(target) === key) return;
  drawn.set(target, key);
  target.replaceChildren(...build(value).filter(Boolean));
}

export function showDialog(selector, isOpen) {
  const dialog = $(selector);
  if (isOpen && !dialog.open) dialog.showModal();
  if (!isOpen && dialog.open) dialog.close();
}

function noAnswer() {
  throw new Error("The server does not answer. See that modcap serve is still running.");
}

/** The response; or an error whose message is for the reader, and whose `answer` and `status` are the server's. */
export async function request(path, options) {
  const response = await fetch(`api/${path}`, options).catch(noAnswer);
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  const reason = typeof answer.detail === "string" ? answer.detail : "something went wrong. See the server's window.";
  throw Object.assign(new Error(sentence(reason)), { answer, status: response.status });
}

export const ask = async (path, options) => (await request(path, options)).json().catch(noAnswer);
export const send = (method, path, value, signal) =>
  ask(path, { method, signal, headers: { "Content-Type": "application/json" }, body: JSON.stringify(value) });
export const fetchItems = async (ids) => (ids.length ? ask(`items?${ids.map((id) => `id=${id}`).join("&")}`) : []);
export const pictureOf = (item, size) => `api/items/${item.id}/picture?size=${size}&v=${item.version}`;
/** Says which part of its scene an item is. */
export const partOf = (item) => item.feature ?? item.window?.slice(0, 2).join(", ");
export const nameOf = (item) => (item.window ? `${item.name}${item.feature ? "," : " at"} ${partOf(item)}` : item.name);

/** Says where the captions that an item shows came from. */
export function originOf(item) {
  const fromFile = `From ${item.source}${item.is_xmp ? " (XMP)" : ""}`;
  const model = state.about.model ? "From the model" : "From an earlier model";
  if (item.origin === "checked") return same(item.own, item.given) ? fromFile : "Yours";
  return { edited: "Edited with many others", file: fromFile, learned: "Learned from yours", model }[item.origin] ?? "";
}
