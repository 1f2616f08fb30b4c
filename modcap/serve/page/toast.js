// A message at the foot of the gallery, which may offer to undo or redo a change to one item.

import { canRedo, canUndo, isRedoKey, isUndoKey, redo, undo } from "./changes.js";
import { $, nameOf, set, show } from "./common.js";
import { isInDialog } from "./place.js";
import { onDraw, state, update } from "./state.js";

let timer;

/** An `offer` has a `label`, "Undo" or "Redo", and the item's `id`. */
export function toast(message, offer = null) {
  clearTimeout(timer);
  if (message) timer = setTimeout(toast, 10000);
  update({ toast: message ? { message, offer } : null });
}

async function takeOffer() {
  const { label, id } = state.toast.offer;
  toast();
  try {
    if (label === "Undo" && canUndo(id)) toast(`Undone: ${nameOf(await undo(id))}.`, { label: "Redo", id });
    if (label === "Redo" && canRedo(id)) toast(`Redone: ${nameOf(await redo(id))}.`, { label: "Undo", id });
  } catch (error) {
    toast(`Not changed. ${error.message}`);
  }
}

onDraw(() => {
  const { message = "", offer } = state.toast ?? {};
  set("#toast", { hidden: !message });
  for (const target of ["#toast span", "#announcer"]) set(target, { textContent: message });
  show("#toast button", offer?.label);
});

$("#toast button").onclick = takeOffer;
// The keys do only what the toast offers, so one press too many changes no other image.
addEventListener("keydown", (event) => {
  const offer = state.toast?.offer;
  if (!offer || event.repeat || isInDialog() || event.target.matches("input")) return;
  if (offer.label === "Undo" ? isUndoKey(event) : isRedoKey(event)) takeOffer();
});
