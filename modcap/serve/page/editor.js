// The dialog in which captions are checked, one after another.

import { announce, canRedo, canUndo, drafts, isRedoKey, isUndoKey, redo, save, undo } from "./changes.js";
import { $, ask, element, fetchItems, nameOf, number, pictureOf, say } from "./common.js";
import { endLook, maySave, startLook } from "./pace.js";

const dialog = $("#editor"), status = $("#editor-status");
let text = $("#text"), ids = [], item = null, busy = false;
let hasTyped = false; // Since the item was shown. Ctrl+Z is then the text box's own.

const stored = () => item.checked ?? item.caption ?? "";
const isEdited = () => text.value !== stored();

/** Opens the item `id`, from which the reader moves through `list`. */
export async function edit(id, list) {
  ids = list.includes(id) ? list : [id];
  if (!(await load(id))) throw new Error("This picture is no longer in the folder: its file has changed or gone.");
  say(status, "");
  dialog.showModal();
  text.focus();
}

/** Shows the item `id`, and tells whether it is still in the collection. */
async function load(id) {
  const [found, next] = await fetchItems([id, ...ids.slice(ids.indexOf(id) + 1, ids.indexOf(id) + 2)]);
  if (found?.id !== id) return false;
  show(found);
  if (next) new Image().src = pictureOf(next, "large");
  return true;
}

function showPicture(shown) {
  const onerror = () => {
    if (item.id === shown.id && !item.error) $("#notes").textContent = "This picture cannot be shown. Its file may have changed or gone.";
  };
  // A new element, as the old one would show the last image beside this caption until the next has loaded.
  $(".stage").replaceChildren(element("img", { src: pictureOf(shown, "large"), alt: nameOf(shown), onerror }));
}

/** Uses a new text box, as Ctrl+Z in the old one would go on to undo what was typed for another image. */
function setText(value) {
  const old = text, hadFocus = document.activeElement === old;
  text = old.cloneNode();
  old.replaceWith(text);
  text.value = value;
  text.setSelectionRange(value.length, value.length);
  if (hadFocus) text.focus();
}

function show(shown) {
  if (shown.id !== item?.id || !$(".stage img").naturalWidth) showPicture(shown);
  startLook($(".stage img"));
  hasTyped = false;
  item = shown;
  if (!ids.includes(item.id)) ids = [item.id, ...ids];
  const position = ids.indexOf(item.id);
  $("#position").textContent = `${number(position + 1)} of ${number(ids.length)}`;
  $("#previous").disabled = position === 0;
  $("#next").disabled = position === ids.length - 1;
  $("#name").textContent = nameOf(item);
  $("#notes").textContent = notes();
  $("#uncheck").hidden = item.checked === null;
  $("#undo").disabled = !canUndo();
  $("#redo").disabled = !canRedo();
  setText(drafts.get(item.id)?.text ?? stored());
  text.placeholder = item.error ? "Write a caption" : "The model has not come to this one yet. Wait, or write a caption.";

  const suggestions = [item.caption, ...item.alternatives].filter((caption) => caption && caption !== stored());
  $("#suggestions").hidden = !suggestions.length;
  $("#suggestions ul").replaceChildren(...suggestions.map((caption) => choice(caption)));
  $("#earlier").hidden = !item.earlier;
  $("#earlier ul").replaceChildren(choice(item.earlier));
  $("#history").hidden = !item.revision && !item.earlier;
  showHistory();
  showState();
}

function notes() {
  if (item.error) return item.error;
  if (item.earlier) return "The file has changed since it was checked, so it needs a new check.";
  return item.unfamiliar && !item.checked ? "This image is unlike those that the model learned from, so its caption is a guess." : "";
}

function showState() {
  if (isEdited()) say($("#state"), "Not saved", "warning");
  else say($("#state"), item.checked ? "✓ Checked" : "Not checked", item.checked ? "good" : "quiet");
  $("#save").textContent = isEdited() ? "Save" : "Accept";
}

function choice(caption, when) {
  const onclick = () => {
    setText(caption);
    onInput();
    text.focus();
  };
  const time = when && element("time", {}, new Date(when).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }));
  const properties = { type: "button", dir: "auto", disabled: !caption, onclick };
  return element("li", {}, element("button", properties, caption ?? "Marked as not checked", time));
}

async function showHistory() {
  $("#history ul").replaceChildren();
  if (!$("#history").open) return;
  const own = item, changes = await ask(`items/${item.id}/history`).catch(() => []);
  if (own === item) $("#history ul").replaceChildren(...changes.map(({ caption, time }) => choice(caption, time)));
}

function onInput() {
  hasTyped = true;
  endLook();
  keepDraft();
}

function keepDraft() {
  if (isEdited()) drafts.set(item.id, { text: text.value, revision: drafts.get(item.id)?.revision ?? item.revision });
  else drafts.delete(item.id);
  showState();
  announce(item);
}

/** Runs one action at a time, and shows its error. */
async function act(action) {
  if (busy) return;
  busy = text.readOnly = true;
  const hadFocus = dialog.contains(document.activeElement) && document.activeElement;
  try {
    await action();
  } catch (error) {
    say(status, error.message, "failed");
  }
  busy = text.readOnly = false;
  if (!hadFocus?.isConnected || hadFocus.disabled || hadFocus.hidden) text.focus();
}

/** Goes to the next or the previous item that is still in the collection, and tells whether there is one. */
async function move(step) {
  for (let place = ids.indexOf(item.id) + step; place in ids; place += step) {
    if (await load(ids[place])) return true;
  }
  return false;
}

async function change(caption) {
  try {
    show(await save(item, caption));
  } catch (error) {
    const theirs = error.answer?.item;
    if (!theirs) throw new Error(`Not saved. ${error.message}`);
    // The reader is now told of the other tab's revision, so their next save may replace it.
    if (caption || drafts.has(item.id)) drafts.set(item.id, { text: text.value, revision: theirs.revision });
    show(theirs);
    keepDraft();
    const what = theirs.checked ? `saved “${theirs.checked}”` : "marked this as not checked";
    throw new Error(`Not saved: another tab has ${what}. Do it again to replace that, or move on to keep it.`);
  }
}

async function submit() {
  if (!text.value.trim()) throw new Error("Write a caption first.");
  const name = nameOf(item);
  await change(text.value);
  say(status, (await move(1)) ? `Saved ${name}.` : "Saved. That was the last one in this list.", "good");
}

function submitIfSeen() {
  if (maySave()) act(submit);
}

/** With no `id`, these act on this tab's last change, and show its image. */
async function takeBack(id) {
  show(await undo(id));
  say(status, `Undone: ${nameOf(item)}.`, "quiet");
}

async function makeAgain(id) {
  show(await redo(id));
  say(status, `Redone: ${nameOf(item)}.`, "quiet");
}

/** The keys never change an image other than the one in view. */
function onUndoKey(event) {
  if (event.repeat || busy || isEdited()) return;
  if (isRedoKey(event) && canRedo(item.id)) act(() => makeAgain(item.id));
  else if (isUndoKey(event) && canUndo(item.id)) act(() => takeBack(item.id));
  else if (isUndoKey(event) && canUndo()) say(status, "Nothing to undo for this image. Choose Undo for your last change to another.", "quiet");
}

const step = (by) => act(async () => (await move(by)) && say(status, nameOf(item), "unseen"));

dialog.addEventListener("input", onInput);
$("#history").addEventListener("toggle", showHistory);
$("#previous").onclick = () => step(-1);
$("#next").onclick = () => step(1);
$("#undo").onclick = () => act(takeBack);
$("#redo").onclick = () => act(makeAgain);
$("#uncheck").onclick = () => act(() => change(null).then(() => say(status, "Marked as not checked.", "quiet")));
dialog.querySelector("form").onsubmit = (event) => {
  event.preventDefault();
  submitIfSeen();
};
// The second click of a double click would act on whatever the first has put there.
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button:not(#previous, #next)")) return;
  event.preventDefault();
  event.stopPropagation();
}
dialog.addEventListener("click", ignoreSecondClick, { capture: true });
dialog.addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Enter" && event.repeat) return event.preventDefault(); // On a button, it would click again and again.
  if (event.key === "Enter" && event.target === text) submitIfSeen();
  else if (event.key === "PageDown") step(1);
  else if (event.key === "PageUp") step(-1);
  else if ((isUndoKey(event) || isRedoKey(event)) && !hasTyped) onUndoKey(event);
  else return;
  event.preventDefault();
});
dialog.addEventListener("close", () => dispatchEvent(new CustomEvent("left", { detail: item.id })));

// The model's caption may arrive while its image is open. A later revision is left for saving to report.
addEventListener("progress", async () => {
  const own = item;
  if (!dialog.open || own.caption || own.error) return;
  const [now] = await fetchItems([own.id]).catch(() => []);
  if (own === item && !busy && !hasTyped && now?.revision === own.revision && (now.caption || now.error)) show(now);
});
