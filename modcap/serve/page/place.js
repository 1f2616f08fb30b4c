// The reader's place, which is kept in the address. A dialog is a step in the history, so that Back closes it.

import { state, update } from "./state.js";

const START = { query: "", by: "words", show: "all", order: "", scene: 0, only: 0, page: 1, item: 0, dialog: "" };
const CLOSED = { item: 0, dialog: "" };
const CHOICES = { by: ["words", "meaning"], order: ["worth", "name"], dialog: ["export", "files", "bulk"] };
CHOICES.show = [...document.querySelector("#filters").show.options].map((option) => option.value);
let isSteppingBack = false;

function fromAddress() {
  const given = new URLSearchParams(location.search), place = { ...START };
  for (const [name, start] of Object.entries(START)) {
    const value = given.get(name);
    if (typeof start === "number") place[name] = /^\d{1,15}$/.test(value) ? Number(value) : start;
    else if (value && (CHOICES[name]?.includes(value) ?? true)) place[name] = value;
  }
  return place;
}

function address(place) {
  const changed = Object.entries(place).filter(([name, value]) => value !== START[name]);
  return changed.length ? `?${new URLSearchParams(changed)}` : location.pathname;
}

export const isInDialog = () => Boolean(state.place.item || state.place.dialog);

/** Makes the history what the state says: one entry for the gallery, and a second while a dialog is open. */
function record() {
  const hasSecond = Boolean(history.state?.isDialog);
  if (isSteppingBack) return;
  if (hasSecond && !isInDialog()) {
    isSteppingBack = true;
    history.back();
  } else if (isInDialog() && !hasSecond) {
    history.replaceState(null, "", address({ ...state.place, ...CLOSED }));
    history.pushState({ isDialog: true }, "", address(state.place));
  } else history.replaceState(history.state, "", address(state.place));
}

export function go(changes) {
  update({ place: { ...state.place, ...changes } });
  record();
}

export const closeDialog = () => go(CLOSED);

state.place = fromAddress();
history.scrollRestoration = "manual"; // The gallery is not there yet when the browser would scroll.
record();
addEventListener("popstate", () => {
  const { item, dialog } = isSteppingBack ? state.place : fromAddress();
  isSteppingBack = false;
  go({ item, dialog });
});
for (const dialog of document.querySelectorAll("dialog")) {
  dialog.querySelector(".close").onclick = closeDialog;
  dialog.oncancel = closeDialog;
  // A browser may close it on Esc with no `cancel`, if the reader has done nothing else since the page was loaded.
  dialog.onclose = () => !dialog.open && dialog.id === (state.place.item ? "editor" : state.place.dialog) && closeDialog();
}
