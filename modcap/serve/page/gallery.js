// One page of cards, and the list of captions that were typed and not saved.

import { save, setDraft } from "./changes.js";
import { isListed } from "./collection.js";
import { $, ask, counted, element, fetchItems, fill, good, nameOf, number, originOf, partOf, pictureOf, quiet, say, set, show, warning } from "./common.js";
import { PAGE_SIZE, edit } from "./editor.js";
import { go } from "./place.js";
import { follow, keep, onDrawCollection, recall, remember, state } from "./state.js";
import { toast } from "./toast.js";

// It stands in for a picture that cannot be read, where a browser would draw its sign for a broken one.
const BLANK = "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg'/%3E";
const gallery = $("#gallery");
let cards = new Map(); // The elements of each card, by its item's id.
let afterDrawing = () => scrollTo(0, recall("scroll") ?? 0); // Runs once, when the page's cards are there.
let edited = 0; // The item that the editor showed when the gallery was last drawn.

const ids = () => state.list?.ids ?? [];
const pageCount = () => Math.max(1, Math.ceil(ids().length / PAGE_SIZE));
const page = () => Math.max(1, Math.min(pageCount(), state.place.page));
const onPage = () => ids().slice((page() - 1) * PAGE_SIZE, page() * PAGE_SIZE);

async function loadPage() {
  const wanted = onPage(), items = await fetchItems(wanted).catch(() => null);
  if (!items) return; // The next poll says what is wrong.
  for (const id of wanted) if (!items.some((item) => item.id === id)) state.items.set(id, null);
  remember(...items);
}

/** Opens the first caption that is not checked: on this page, or else after it, or else before it. */
async function startReview() {
  try {
    const toCheck = new Set(await ask("to-check")), start = (page() - 1) * PAGE_SIZE;
    const first = [...ids().slice(start), ...ids()].find((id) => toCheck.has(id));
    if (first) edit(first);
    else toast("Nothing in this list is left to check. Click a picture to change its caption.");
  } catch (error) {
    toast(error.message);
  }
}

function newCard(item) {
  const texts = element("span"), others = element("span");
  const picture = element("img", { loading: "lazy", alt: "", onerror: () => set(picture, { src: BLANK }) });
  const opener = element("button", { className: "open", onclick: () => edit(item.id) }, picture, texts, others);
  const name = element("bdi", { className: "name quiet", id: `name-${item.id}` }), origin = element("bdi", { className: "origin quiet" });
  const status = element("span"), accept = element("button", { className: "link" }, "Accept");
  for (const button of [opener, accept]) button.setAttribute("aria-describedby", name.id);
  const foot = element("div", { className: "foot" }, origin, status, accept);
  const card = { whole: element("li", {}, opener, name, foot), picture, opener, texts, others, name, origin, status, accept };
  accept.onclick = () => acceptCaptions(card);
  return card;
}

function statusOf(item) {
  if (state.drafts.has(item.id)) return warning("Not saved");
  if (item.is_conflict) return warning("Edited elsewhere");
  if (item.earlier.length) return warning("File changed");
  if (item.is_checked) return good("✓ Checked");
  return item.unfamiliar && item.origin === "model" ? warning("Unfamiliar") : quiet("");
}

function textsOf(item) {
  if (item.captions.length) return item.captions.map((text) => [text, ""]);
  if (item.error) return [[item.error, "failed"]];
  return [[state.about.model ? "Waiting for its caption…" : "No caption yet.", "quiet"]];
}

function othersOf(item) {
  const others = { Model: item.caption, Learned: item.suggestion };
  const offered = Object.entries(others).filter(([, text]) => text && !item.captions.includes(text));
  const inFile = item.is_conflict ? [`Its file says: ${item.given.join(" / ") || "nothing"}`] : [];
  return [...inFile, ...offered.map(([who, text]) => `${who}: ${text}`), item.source_error, item.captions.length && item.error];
}

function drawCard(card, item) {
  const span = (text, className) => element("span", { dir: "auto", className }, text);
  if (card.item?.version !== item.version) card.picture.src = pictureOf(item, "small");
  card.item = item;
  fill(card.texts, textsOf(item), (texts) => texts.map(([text, kind]) => span(text, `text ${kind}`)));
  fill(card.others, othersOf(item).filter(Boolean), (texts) => texts.map((text) => span(text, "other quiet")));
  const isOneScene = item.window && state.about.collection.scenes.length < 2;
  set(card.name, { textContent: isOneScene ? partOf(item) : nameOf(item), title: nameOf(item) });
  set(card.origin, { textContent: originOf(item), title: originOf(item) });
  say(card.status, statusOf(item));
  const needsALook = item.earlier.length || item.is_conflict || state.drafts.has(item.id);
  set(card.accept, { hidden: item.is_checked || !item.captions.length || Boolean(needsALook) });
}

async function acceptCaptions({ item, opener, accept }) {
  opener.focus({ preventScroll: true }); // The button is about to go.
  accept.disabled = true;
  try {
    const saved = await save(item, item.captions);
    toast(`Accepted ${nameOf(item)}. ${saved.warning ?? ""}`.trim(), { label: "Undo", id: item.id });
  } catch (error) {
    toast(`Not saved. ${error.message}`);
  }
  accept.disabled = false;
}

function drawCards() {
  const isReady = isListed() && onPage().every((id) => state.items.has(id));
  set(gallery, { ariaBusy: String(!isReady), className: state.about.collection.tiled ? "tiles" : "" });
  const items = (isReady ? onPage() : [...cards.keys()]).map((id) => state.items.get(id)).filter(Boolean);
  cards = new Map(items.map((item) => [item.id, cards.get(item.id) ?? newCard(item)]));
  for (const item of items) drawCard(cards.get(item.id), item);
  fill(gallery, [...cards.keys()], () => [...cards.values()].map((card) => card.whole));
  if (edited && !state.place.item) {
    const left = edited; // When the editor closes, the gallery is where the reader had got to.
    afterDrawing = () => cards.get(left)?.opener.focus({ preventScroll: Boolean(state.scene) });
  }
  edited = state.place.item;
  if (!isReady) return;
  queueMicrotask(afterDrawing);
  afterDrawing = () => {};
}

function drawDrafts() {
  const drafts = [...state.drafts].filter(([id]) => id !== state.place.item), count = state.drafts.size;
  const typed = `You typed ${counted(count, "caption")} and did not save ${count === 1 ? "it" : "them"}`;
  for (const target of document.querySelectorAll(".unsaved")) show(target, count && `${typed}, so this leaves that typing out.`);
  set("#drafts", { hidden: !drafts.length });
  set("#drafts p", { textContent: `${typed}.` });
  const button = (label, onclick) => element("button", { className: "link", onclick }, label);
  const row = ([id, { name, captions }]) =>
    element("li", {}, button(name, () => edit(id)), element("bdi", {}, captions.join(" / ")), button("Discard", () => setDraft(id, null)));
  fill("#drafts ul", drafts, () => drafts.map(row));
}

onDrawCollection(() => {
  drawCards();
  drawDrafts();
  set("#start", { disabled: !ids().length });
  set("#pages", { hidden: pageCount() < 2 });
  if (document.activeElement !== $("#page")) set("#page", { value: String(page()), max: String(pageCount()) });
  set("#page-count", { textContent: number(pageCount()) });
  set("#previous-page", { disabled: page() === 1 });
  set("#next-page", { disabled: page() === pageCount() });
});

follow(() => [onPage(), state.progress.run, state.progress.version], loadPage);

function turnTo(wanted) {
  afterDrawing = () => {
    gallery.querySelector("button")?.focus({ preventScroll: true });
    $(".found").scrollIntoView();
  };
  go({ page: Math.max(1, Math.min(pageCount(), Math.round(wanted) || 1)) });
}

$("#start").onclick = startReview;
$("#previous-page").onclick = () => turnTo(page() - 1);
$("#next-page").onclick = () => turnTo(page() + 1);
$("#page").onchange = ({ target }) => turnTo(Number(target.value));
addEventListener("pagehide", () => state.progress && keep("scroll", scrollY));
