// Whether the reader can have seen what the editor shows. Until then, saving is refused, so that a double Enter, a
// double click or a held key never checks the next image.

import { patch, state } from "./state.js";

const LOOK = 500; // Milliseconds. It is also the longest double click, as systems set it by default.
const PAUSE = 250; // After a press that was refused. Some remote desktops send a held key as many presses.
let readyAt = Infinity, timer, waitingFor;

function setSeen(isSeen) {
  clearTimeout(timer);
  patch("editor", { isSeen });
}

function waitUntil(time) {
  setSeen(false);
  readyAt = time;
  if (time < Infinity) timer = setTimeout(() => setSeen(true), time - performance.now());
}

/** Starts the wait, which runs from when `picture` has loaded. */
export function startLook(picture) {
  const own = (waitingFor = picture.decode());
  waitUntil(Infinity);
  own.then(() => waitingFor === own && waitUntil(performance.now() + LOOK), () => {});
}

/** Ends the wait, as a reader who changes the caption has seen it. */
export function endLook() {
  waitingFor = null;
  setSeen(true);
}

export function maySave() {
  if (!state.editor.isSeen) waitUntil(Math.max(readyAt, performance.now() + PAUSE));
  return state.editor.isSeen;
}
