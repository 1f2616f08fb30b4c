// One page of cards. The list is ids alone, and keeps its order until the reader asks for another.

import { canRedo, canUndo, drafts, isRedoKey, isUndoKey, redo, save, undo } from "./changes.js";
import { $, element, fetchItems, nameOf, number, pictureOf, turns } from "./common.js";
import { edit } from "./editor.js";

const PAGE_SIZE = 60;
const gallery = $("#gallery"), takeTurn = turns();
let ids = [], page = 0, cards = new Map(), toastTimer;
let offer = null; // What the toast offers: its `label`, "Undo" or "Redo", and the item's `id`.

const onPage = () => ids.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);
export const open = (id) => edit(id, ids).catch((error) => toast(error.message));

export async function showList(list) {
  ids = list;
  await showPage(0);
}

/** Opens the first caption on the page that is not checked. */
export function startReview() {
  const first = [...cards.values()].find(({ item }) => !item.checked && !item.error)?.item.id ?? onPage()[0];
  if (first !== undefined) open(first);
}

export async function refresh() {
  (await fetchItems(onPage())).forEach(update);
}

async function showPage(wanted) {
  const pages = Math.ceil(ids.length / PAGE_SIZE), isLatest = takeTurn();
  page = Math.max(0, Math.min(pages - 1, Math.round(wanted) || 0));
  const items = await fetchItems(onPage());
  if (!isLatest()) return;
  cards = new Map(items.map((item) => [item.id, card(item)]));
  items.forEach(update);
  gallery.replaceChildren(...[...cards.values()].map(({ whole }) => whole));
  $("#pages").hidden = pages < 2;
  Object.assign($("#page"), { value: page + 1, max: pages });
  $("#page-count").textContent = number(pages);
  $("#previous-page").disabled = page === 0;
  $("#next-page").disabled = page >= pages - 1;
}

function card(item) {
  const text = element("span", { dir: "auto" }), other = element("span", { className: "other quiet", dir: "auto" });
  const picture = element("img", { loading: "lazy", alt: "", src: pictureOf(item, "small") });
  picture.onerror = () => picture.removeAttribute("src");
  const opener = element("button", { className: "open", onclick: () => open(item.id) }, picture, text, other);
  const label = item.window ? `${item.window[0]}, ${item.window[1]}` : item.name;
  const name = element("bdi", { className: "name quiet", title: nameOf(item), id: `name-${item.id}` }, label);
  const state = element("span"), accept = element("button", { className: "link" }, "Accept");
  for (const button of [opener, accept]) button.setAttribute("aria-describedby", name.id);
  const whole = element("li", {}, opener, element("div", { className: "foot" }, name, state, accept));
  const own = { item, whole, opener, text, other, state, accept };
  accept.onclick = () => acceptCaption(own);
  return own;
}

function stateOf(item) {
  if (drafts.has(item.id)) return ["Not saved", "warning"];
  if (item.earlier) return ["File changed", "warning"];
  if (item.checked) return ["✓ Checked", "good"];
  return item.unfamiliar ? ["Unfamiliar", "warning"] : ["", ""];
}

function update(item) {
  const own = cards.get(item.id);
  if (!own || item.revision < own.item.revision) return;
  own.item = item;
  const caption = item.checked ?? item.caption;
  own.text.textContent = caption ?? item.error ?? "Waiting for its caption…";
  own.text.className = `text ${caption ? "" : item.error ? "failed" : "quiet"}`;
  own.other.hidden = !item.caption || item.caption === caption;
  own.other.textContent = own.other.hidden ? "" : `Model: ${item.caption}`;
  [own.state.textContent, own.state.className] = stateOf(item);
  own.accept.hidden = Boolean(item.checked) || !item.caption || Boolean(item.earlier) || drafts.has(item.id);
}

async function acceptCaption({ item, opener, accept }) {
  opener.focus({ preventScroll: true }); // The button is about to go.
  accept.disabled = true;
  try {
    await save(item, item.caption);
    toast(`Accepted ${nameOf(item)}.`, { label: "Undo", id: item.id });
  } catch (error) {
    toast(`Not saved. ${error.message}`);
  }
  accept.disabled = false;
}

async function takeOffer() {
  const { label, id } = offer;
  hideToast();
  try {
    if (label === "Undo" && canUndo(id)) toast(`Undone: ${nameOf(await undo(id))}.`, { label: "Redo", id });
    if (label === "Redo" && canRedo(id)) toast(`Redone: ${nameOf(await redo(id))}.`, { label: "Undo", id });
  } catch (error) {
    toast(`Not changed. ${error.message}`);
  }
}

function toast(message, offered = null) {
  offer = offered;
  $("#toast span").textContent = $("#announcer").textContent = message;
  $("#toast button").textContent = offer?.label ?? "";
  $("#toast button").hidden = !offer;
  $("#toast").hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(hideToast, 10000);
}

function hideToast() {
  $("#toast").hidden = true;
  offer = null;
}

async function turnTo(wanted) {
  await showPage(wanted).catch((error) => toast(error.message));
  gallery.querySelector("button")?.focus({ preventScroll: true });
  $(".found").scrollIntoView();
}

$("#toast button").onclick = (event) => event.detail < 2 && takeOffer();
$("#previous-page").onclick = () => turnTo(page - 1);
$("#next-page").onclick = () => turnTo(page + 1);
$("#page").onchange = ({ target }) => turnTo(target.value - 1);
addEventListener("item", ({ detail }) => update(detail));
// The keys do only what the toast offers, so one press too many changes no other image.
addEventListener("keydown", (event) => {
  if (!offer || event.repeat || $("dialog[open]") || event.target.matches("input")) return;
  if (offer.label === "Undo" ? isUndoKey(event) : isRedoKey(event)) takeOffer();
});
// When the editor closes, the gallery is where the reader had got to.
addEventListener("left", async ({ detail: id }) => {
  hideToast();
  if (!cards.has(id) && ids.includes(id)) await showPage(Math.floor(ids.indexOf(id) / PAGE_SIZE)).catch(() => {});
  cards.get(id)?.opener.focus({ preventScroll: !$("#scene").hidden });
});
