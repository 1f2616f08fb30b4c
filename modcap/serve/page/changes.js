// Saving, undoing and redoing. Each change names the revision that the reader saw, and the server refuses it if there is a later one.

import { same, send } from "./common.js";
import { poll } from "./progress.js";
import { keep, remember, state, update } from "./state.js";

const PATIENCE = 20000; // Milliseconds, after which an answer counts as lost.
const ownRevisions = new Map(); // By the item's id, the revision that this tab made last.
const unanswered = new Map(); // By the item's id, the captions of each save whose answer was lost. It may have been made.

const spaced = (captions) => (captions ?? []).map((text) => text.trim().replace(/\s+/g, " ")).filter(Boolean);
export const seenOf = ({ revision, given_version }) => ({ revision, given_version });

/** A draft has the `captions` that were typed, the item's `name`, and what the reader had `seen` when they began. */
export function setDraft(id, draft) {
  if (draft) state.drafts.set(id, draft);
  else state.drafts.delete(id);
  keep("drafts", [...state.drafts]);
  update();
}

addEventListener("beforeunload", (event) => state.drafts.size && event.preventDefault());

/** Another tab has changed the item, so undoing or redoing this tab's changes would replace that tab's caption. */
function forget(id) {
  const others = (changes) => changes.filter((change) => change.id !== id);
  update({ done: others(state.done), undone: others(state.undone) });
}

/** Sends a change. If an earlier one of this tab's was made though its answer was lost, that is no conflict. */
async function sendChange(id, change) {
  try {
    return await send("PUT", `items/${id}`, change, AbortSignal.timeout(PATIENCE));
  } catch (error) {
    if (!error.answer && !change.undo) unanswered.set(id, [...(unanswered.get(id) ?? []), spaced(change.captions)]);
    const now = error.answer?.item;
    const isOurs = now && now.revision !== change.revision && unanswered.get(id)?.some((sent) => same(sent, spaced(now.own)));
    if (!isOurs || change.undo) throw error;
    unanswered.delete(id);
    return same(spaced(change.captions), spaced(now.own)) ? now : sendChange(id, { ...change, revision: now.revision });
  }
}

async function put(id, change) {
  try {
    const item = await sendChange(id, change), draft = state.drafts.get(id);
    if (ownRevisions.get(id) !== change.revision) forget(id);
    ownRevisions.set(id, item.revision);
    unanswered.delete(id);
    if (draft?.seen.revision === change.revision) setDraft(id, { ...draft, seen: { ...draft.seen, revision: item.revision } });
    remember(item);
    poll();
    return item;
  } catch (error) {
    if (error.answer?.item || error.status === 404) forget(id);
    if (error.answer?.item) remember(error.answer.item);
    throw error;
  }
}

/** Checks `captions`, or with `null` takes the check back. */
export async function save(item, captions, seen = seenOf(item)) {
  const saved = await put(item.id, { captions, ...seen });
  const undone = state.undone.filter((change) => change.id !== item.id);
  update({ done: [...state.done, { id: item.id, change: saved.revision }], undone });
  return saved;
}

const latest = (changes, id) => changes.findLast((change) => id === undefined || change.id === id);

/** Undoes the last change in one of the two lists, and puts that undoing in the other. */
async function reverse(from, to, wanted) {
  const last = latest(state[from], wanted), { id, change } = last;
  const item = await put(id, { undo: change, revision: ownRevisions.get(id) });
  update({ [from]: state[from].filter((other) => other !== last), [to]: [...state[to], { id, change: item.revision }] });
  return item;
}

/** These four act on this tab's last change to the item `id`, or to any item if there is no `id`. */
export const canUndo = (id) => Boolean(latest(state.done, id));
export const canRedo = (id) => Boolean(latest(state.undone, id));
export const undo = (id) => reverse("done", "undone", id);
export const redo = (id) => reverse("undone", "done", id);

const isShortcut = (event, letter) => (event.ctrlKey || event.metaKey) && !event.altKey && event.key.toLowerCase() === letter;
export const isUndoKey = (event) => isShortcut(event, "z") && !event.shiftKey;
export const isRedoKey = (event) => (isShortcut(event, "z") && event.shiftKey) || isShortcut(event, "y");
