// Saving, undoing and redoing. Each change names the revision that the reader saw, and the server refuses it if there is a later one.

import { ask } from "./common.js";

/** What was typed and not saved, by the item's id: its `text`, and the `revision` that the reader saw when they began. */
export const drafts = new Map();

// This tab's changes, oldest first. Each has its item's `id`, and the checked caption `before` and `after` it.
let done = [], undone = [];
const ownRevisions = new Map(); // By the item's id, the revision that this tab made last.

addEventListener("beforeunload", (event) => drafts.size && event.preventDefault());

export function announce(item) {
  dispatchEvent(new CustomEvent("item", { detail: item }));
}

/** Another tab has changed the item, so undoing or redoing this tab's changes would replace that tab's caption. */
function forget(id) {
  done = done.filter((change) => change.id !== id);
  undone = undone.filter((change) => change.id !== id);
}

async function put(id, caption, revision) {
  const body = JSON.stringify({ caption, revision });
  try {
    const item = await ask(`items/${id}`, { method: "PUT", headers: { "Content-Type": "application/json" }, body });
    if (ownRevisions.get(id) !== revision) forget(id);
    ownRevisions.set(id, item.revision);
    if (drafts.get(id)?.revision === revision) drafts.get(id).revision = item.revision;
    return item;
  } catch (error) {
    if (error.answer?.item || error.status === 404) forget(id);
    if (error.answer?.item) announce(error.answer.item);
    throw error;
  }
}

/** Checks `caption`, or with `null` takes the check back. */
export async function save(item, caption) {
  const saved = await put(item.id, caption, drafts.get(item.id)?.revision ?? item.revision);
  if (caption !== null) drafts.delete(item.id);
  done.push({ id: item.id, before: item.checked, after: saved.checked });
  undone = undone.filter((change) => change.id !== item.id);
  announce(saved);
  return saved;
}

const latest = (changes, id) => changes.findLast((change) => id === undefined || change.id === id);

/** These four act on this tab's last change to the item `id`, or to any item if there is no `id`. */
export const canUndo = (id) => Boolean(latest(done, id));
export const canRedo = (id) => Boolean(latest(undone, id));

export async function undo(id) {
  const change = latest(done, id), item = await put(change.id, change.before, ownRevisions.get(change.id));
  done = done.filter((other) => other !== change);
  undone.push(change);
  announce(item);
  return item;
}

export async function redo(id) {
  const change = latest(undone, id), item = await put(change.id, change.after, ownRevisions.get(change.id));
  undone = undone.filter((other) => other !== change);
  done.push(change);
  announce(item);
  return item;
}

const isShortcut = (event, letter) => (event.ctrlKey || event.metaKey) && !event.altKey && event.key.toLowerCase() === letter;
export const isUndoKey = (event) => isShortcut(event, "z") && !event.shiftKey;
export const isRedoKey = (event) => (isShortcut(event, "z") && event.shiftKey) || isShortcut(event, "y");
