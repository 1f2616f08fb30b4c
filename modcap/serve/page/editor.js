// The dialog in which captions are checked, one after another.
//
// `state.editor` has the `item` as it was when it was shown, so that its captions never change under the reader's
// eyes; the `ids` to move through; the `texts` in its boxes; and `boxes`, which counts how often those were made anew.

import { canRedo, canUndo, isRedoKey, isUndoKey, redo, save, seenOf, setDraft, undo } from "./changes.js";
import { $, ask, element, failed, fetchItems, fill, good, nameOf, number, originOf, pictureOf, quiet, same, say, set, show, showDialog, warning } from "./common.js";
import { endLook, maySave, startLook } from "./pace.js";
import { closeDialog, go } from "./place.js";
import { follow, onDrawCollection, patch, remember, state } from "./state.js";
import { toast } from "./toast.js";

export const PAGE_SIZE = 60;
const dialog = $("#editor");

const boxes = () => [...dialog.querySelectorAll("textarea")];
const written = () => state.editor.texts.filter((text) => text.trim());
const isEdited = () => !same(written(), state.editor.item.captions);
const isOpen = () => Boolean(state.place.item) && state.editor.item?.id === state.place.item;
const tell = (status) => patch("editor", { status });

// Actions.

/** Opens the item `id`, from which the reader moves through the list. */
export async function edit(id) {
  try {
    const ids = state.list?.ids.includes(id) ? state.list.ids : [id], item = await load(id, ids);
    if (!item) throw new Error("This picture is no longer in the folder: its file has changed or gone.");
    state.editor = { ...state.editor, ids, status: {}, pictures: (state.editor.pictures ?? 0) + 1 };
    toast();
    display(item);
  } catch (error) {
    closeDialog();
    toast(error.message);
  }
}

/** Gives the item `id` if it is still in the collection, and fetches the next one's picture. */
async function load(id, ids) {
  const after = ids.indexOf(id) + 1, [found, next] = await fetchItems([id, ...ids.slice(after, after + 1)]);
  if (found?.id !== id) return null;
  if (next) new Image().src = pictureOf(next, "large");
  return found;
}

function display(item) {
  const ids = state.editor.ids.includes(item.id) ? state.editor.ids : [item.id, ...state.editor.ids];
  const captions = state.drafts.get(item.id)?.captions ?? item.captions, position = state.list?.ids.indexOf(item.id) ?? -1;
  const isBroken = state.editor.isBroken && state.editor.item?.id === item.id;
  state.editor = { ...state.editor, ...withBoxes(captions), item, ids, isBroken, isSeen: false, hasTyped: false, history: [] };
  go({ item: item.id, dialog: "", ...(position >= 0 && { page: Math.floor(position / PAGE_SIZE) + 1 }) });
  remember(item);
  startLook($(".stage img"));
}

/** New text boxes are made, as Ctrl+Z in the old ones would go on to undo what was typed for another image. */
const withBoxes = (texts, focused = 0) => ({ texts: texts.length ? texts : [""], focused, boxes: (state.editor.boxes ?? 0) + 1 });

function type(changes) {
  state.editor = { ...state.editor, ...changes, hasTyped: true };
  keepDraft();
  endLook();
}

function keepDraft(seen) {
  const { item } = state.editor;
  seen ??= state.drafts.get(item.id)?.seen ?? seenOf(item);
  setDraft(item.id, isEdited() ? { captions: written(), name: nameOf(item), seen } : null);
}

/** Runs one action at a time, and shows its error. */
async function act(action) {
  if (state.editor.isBusy) return;
  const hadFocus = document.activeElement;
  patch("editor", { isBusy: true });
  try {
    await action();
  } catch (error) {
    if (isOpen()) tell(failed(error.message));
    else toast(error.message);
  }
  patch("editor", { isBusy: false });
  if (isOpen() && (!dialog.contains(hadFocus) || hadFocus.disabled || hadFocus.hidden)) boxes()[0].focus();
}

/** Shows an item, unless the reader has closed the editor while it was being fetched or saved. */
const displayIfOpen = (item) => isOpen() && display(item);

/** Goes to the next or the previous item that is still in the collection, and tells whether there is one. */
async function move(step) {
  const { ids, item } = state.editor;
  for (let place = ids.indexOf(item.id) + step; isOpen() && place in ids; place += step) {
    const found = await load(ids[place], ids);
    if (!found) continue;
    displayIfOpen(found);
    return true;
  }
  return false;
}

async function change(captions) {
  const { item } = state.editor, seen = state.drafts.get(item.id)?.seen ?? seenOf(item);
  try {
    const saved = await save(item, captions, seen);
    if (captions) setDraft(item.id, null);
    displayIfOpen(saved);
    return saved;
  } catch (error) {
    const theirs = error.answer?.item;
    if (!theirs || !isOpen()) throw new Error(`Not saved. ${error.message}`);
    // The reader is now told of the other change, so their next save may replace it.
    if (captions || state.drafts.has(item.id)) setDraft(item.id, { captions: written(), name: nameOf(item), seen: seenOf(theirs) });
    display(theirs);
    keepDraft();
    throw new Error(`Not saved: ${whatHappened(theirs, seen)}. Do it again to replace that, or move on to keep it.`);
  }
}

function whatHappened(theirs, seen) {
  const quoted = (captions) => `“${captions.join(" / ")}”`;
  if (theirs.revision === seen.revision) return `its file was edited elsewhere, and now says ${quoted(theirs.given)}`;
  return theirs.own.length ? `another tab has saved ${quoted(theirs.own)}` : "another tab has marked this as not checked";
}

async function submit() {
  if (!written().length) throw new Error("Write a caption first.");
  const saved = await change(written()), hasMoved = await move(1).catch(() => null);
  const text = hasMoved === false ? "Saved. That was the last one in this list." : `Saved ${nameOf(saved)}.`;
  tell(saved.warning ? warning(`${text} ${saved.warning}`) : good(text));
}

async function uncheck() {
  await change(null);
  tell(quiet(`Marked as not checked.${isEdited() ? " What you typed is still here, and is not saved." : ""}`));
}

/** With no `id`, this acts on this tab's last change, and shows its image. */
async function reverse(how, id) {
  const item = await how(id);
  displayIfOpen(item);
  tell(quiet(`${how === undo ? "Undone" : "Redone"}: ${nameOf(item)}.`));
}

/** The keys never change an image other than the one in view. */
function onUndoKey(event) {
  const { id } = state.editor.item;
  if (event.repeat || state.editor.isBusy || isEdited()) return;
  if (isRedoKey(event) && canRedo(id)) act(() => reverse(redo, id));
  else if (isUndoKey(event) && canUndo(id)) act(() => reverse(undo, id));
  else if (isUndoKey(event) && canUndo()) tell(quiet("Nothing to undo for this image. Choose Undo for your last change to another."));
}

const step = (by) => act(async () => (await move(by)) && tell({ text: nameOf(state.editor.item), kind: "unseen" }));
const submitIfSeen = () => maySave() && act(submit);

// Drawing.

function notes({ item, isBroken }) {
  if (item.error || item.source_error) return item.error ?? item.source_error;
  if (isBroken) return "This picture cannot be shown. Its file may be damaged, or have changed or gone.";
  if (item.is_conflict) return "Its file was edited elsewhere. Save yours again to let it replace that, or choose the file's below.";
  if (item.earlier.length) return "The file has changed since it was checked, so it needs a new check.";
  return item.unfamiliar && item.origin === "model" ? "This image is unlike those that the model learned from, so its caption is a guess." : "";
}

function newBox(text, place, texts) {
  const isWaiting = state.about.model && !state.editor.item.error && texts.length === 1;
  const box = element("textarea", {
    value: text,
    rows: 1,
    dir: "auto",
    enterKeyHint: "done",
    ariaLabel: place ? `Caption ${place + 1}` : "Caption",
    placeholder: isWaiting ? "The model has not come to this one yet. Wait, or write a caption." : "Write a caption",
    ...(!place && { id: "text" }),
  });
  box.setAttribute("aria-describedby", "name state notes");
  const onclick = () => type(withBoxes(state.editor.texts.filter((_, other) => other !== place)));
  const remove = element("button", { type: "button", className: "link", ariaLabel: `Remove caption ${place + 1}`, onclick }, "✕");
  return element("li", {}, box, texts.length > 1 && remove);
}

function drawBoxes({ texts, boxes: made, focused, isBusy }) {
  const old = boxes()[0], wasOnButton = document.activeElement.matches("#editor :is(.bar, .actions) :is(#save, #previous, #next, #undo, #redo)");
  const wasOpen = dialog.open;
  fill("#texts", made, () => texts.map(newBox));
  showDialog("#editor", true);
  for (const box of boxes()) {
    set(box, { readOnly: Boolean(isBusy) });
    if (box.scrollHeight > box.clientHeight) box.style.height = `${box.scrollHeight + 2}px`; // All of it is in view.
  }
  if (wasOpen && (old === boxes()[0] || wasOnButton)) return;
  const box = boxes()[focused];
  box.setSelectionRange(box.value.length, box.value.length);
  box.focus({ preventScroll: true });
}

/** A choice of captions. One caption alone is added to several, and takes the place of one. */
function choice(captions, { label, isWhole } = {}) {
  const onclick = () => {
    const isAdded = !isWhole && written().length > 1;
    type(isAdded ? withBoxes([...written(), ...captions], written().length) : withBoxes(captions));
  };
  const properties = { type: "button", dir: "auto", disabled: !captions.length, onclick };
  const text = captions.join("\n") || "Marked as not checked";
  return element("li", {}, element("button", properties, text, label && element("small", {}, label)));
}

function drawChoices(selector, lists, options) {
  set(selector, { hidden: !lists.length });
  fill(`${selector} ul`, lists, () => lists.map((captions) => choice(captions, options)));
}

/** Each change, and below it what it replaced, if that is nowhere else. */
function historyChoices(changes) {
  const known = [[], state.editor.item.given, ...changes.map((change) => change.captions)];
  return changes.flatMap(({ captions, given, time }) => {
    const label = new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    const isNew = !known.some((other) => same(other, given)) && known.push(given);
    return [choice(captions, { label, isWhole: true }), isNew && choice(given, { label: "Before that", isWhole: true })];
  });
}

onDrawCollection(() => {
  if (!isOpen()) return showDialog("#editor", false);
  const { editor } = state, { item, ids } = editor, position = ids.indexOf(item.id), latest = state.items.get(item.id) ?? item;
  // A new element, as the old one would show the last image beside this caption until the next has loaded.
  const onerror = () => state.editor.item?.id === item.id && patch("editor", { isBroken: true });
  fill(".stage", [item.id, editor.pictures], () => {
    dialog.querySelector("form").scrollTop = 0;
    return [element("img", { src: pictureOf(item, "large"), alt: nameOf(item), onerror })];
  });
  set("#position", { textContent: `${number(position + 1)} of ${number(ids.length)}` });
  set("#previous", { disabled: position === 0 });
  set("#next", { disabled: position === ids.length - 1 });
  set("#name", { textContent: nameOf(item) });
  say("#state", isEdited() ? warning("Not saved") : item.is_checked ? good("✓ Checked") : quiet("Not checked"));
  set("#origin", { textContent: originOf(item), title: originOf(item) });
  set("#add", { hidden: item.is_xmp });
  show("#notes", notes(editor));
  set("#save", { textContent: isEdited() || item.is_conflict ? "Save" : "Accept", ariaDisabled: String(!editor.isSeen) });
  set("#undo", { disabled: !canUndo() });
  set("#redo", { disabled: !canRedo() });
  set("#uncheck", { hidden: !item.is_checked });
  say("#editor-status", editor.status);

  const others = (...texts) => [...new Set(texts)].filter((text) => text && !item.captions.includes(text)).map((text) => [text]);
  drawChoices("#earlier", item.earlier.length ? [item.earlier] : [], { isWhole: true });
  drawChoices("#in-file", item.given.length && !same(item.given, item.captions) ? [item.given] : [], { isWhole: true });
  set("#in-file h3", { textContent: `${item.source} says` });
  drawChoices("#learned", others(latest.suggestion));
  drawChoices("#suggestions", others(latest.caption, ...latest.alternatives));
  set("#history", { hidden: !item.revision && !item.earlier.length, open: Boolean(editor.showsHistory) });
  fill("#history ul", editor.history, historyChoices);
  drawBoxes(editor);
});

// A reload or Forward names an item that is not shown yet.
follow(
  () => [state.place.item, Boolean(state.list)],
  () => (state.place.item ? state.list && !isOpen() && edit(state.place.item) : patch("editor", { item: null })),
);

// The model's caption, or a suggestion, may arrive while its image is open. A later revision is left for saving to report.
follow(
  () => isOpen() && [state.editor.item.id, state.progress.version],
  async () => {
    const own = isOpen() && state.editor.item, [now] = own ? await fetchItems([own.id]).catch(() => []) : [];
    if (!now) return;
    remember(now);
    const { item, isBusy, hasTyped } = state.editor, hasArrived = now.captions.length || now.error !== own.error;
    if (item === own && !own.captions.length && hasArrived && now.revision === own.revision && !isBusy && !hasTyped) displayIfOpen(now);
  },
);

follow(
  () => isOpen() && state.editor.showsHistory && [state.editor.item.id, state.editor.boxes],
  async (isNeeded) => {
    const history = isOpen() && state.editor.showsHistory && (await ask(`items/${state.editor.item.id}/history`).catch(() => []));
    if (history && isNeeded()) patch("editor", { history });
  },
);

// Events.

dialog.addEventListener("input", () => type({ texts: boxes().map((box) => box.value) }));
$("#add").onclick = () => patch("editor", withBoxes([...state.editor.texts, ""], state.editor.texts.length));
$("#history summary").onclick = (event) => {
  event.preventDefault();
  patch("editor", { showsHistory: !state.editor.showsHistory });
};
$("#previous").onclick = () => step(-1);
$("#next").onclick = () => step(1);
$("#undo").onclick = () => act(() => reverse(undo));
$("#redo").onclick = () => act(() => reverse(redo));
$("#uncheck").onclick = () => act(uncheck);
dialog.querySelector("form").onsubmit = (event) => {
  event.preventDefault();
  submitIfSeen();
};
// A click during a save would change text that is about to be replaced.
function ignoreClickIfBusy(event) {
  if (!state.editor.isBusy || !event.target.closest("button:not(#previous, #next, .close)")) return;
  event.preventDefault();
  event.stopPropagation();
}
dialog.addEventListener("click", ignoreClickIfBusy, { capture: true });
dialog.addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Enter" && event.repeat) return event.preventDefault(); // On a button, it would click again and again.
  if (event.key === "Enter" && event.target.matches("textarea")) submitIfSeen();
  else if (event.key === "PageDown") step(1);
  else if (event.key === "PageUp") step(-1);
  else if ((isUndoKey(event) || isRedoKey(event)) && !state.editor.hasTyped) onUndoKey(event);
  else return;
  event.preventDefault();
});
