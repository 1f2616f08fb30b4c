// Starts the page, follows the server's progress, and draws the header.

import "./bulk.js";
import { $, ask, counted, number, set, show } from "./common.js";
import "./export.js";
import "./files.js";
import "./gallery.js";
import { poll } from "./progress.js";
import "./scene.js";
import { onDraw, recall, state, update } from "./state.js";
import "./trial.js";

function summary({ model, collection }, progress) {
  if (!collection) return `Model: ${model}. To review a whole folder, name it after the model in modcap serve.`;
  if (!progress) return "Loading…";
  const { all, checked, changed, conflict, failed } = progress;
  const parts = [
    `${number(checked)} of ${counted(all)} checked`,
    changed && `${number(changed)} changed since the check`,
    conflict && `${number(conflict)} edited elsewhere`,
    failed && `${number(failed)} failed`,
    model ? `model: ${model}` : "no model",
  ];
  return parts.filter(Boolean).join(" · ");
}

onDraw(() => {
  const { about, progress, trouble } = state;
  const stopped = progress?.error && `Captioning has stopped: ${progress.error} Then start modcap serve again.`;
  show("#trouble", trouble || stopped);
  set("#summary", { textContent: about ? summary(about, progress) : "" });
  set("#title", { textContent: about?.collection?.name ?? "modcap" });
  set(document, { title: about?.collection ? `${about.collection.name} · modcap` : "modcap" });
  $("#collection").hidden = $("#header-actions").hidden = !progress;
});

// The second click of a double click would act on whatever the first has put there. Only moving may be repeated so.
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button:not(#previous, #next, #pages *, #zoom *)")) return;
  event.preventDefault();
  event.stopPropagation();
}
addEventListener("click", ignoreSecondClick, { capture: true });

try {
  update({ about: await ask("about") });
  if (state.about.collection) {
    update({ drafts: new Map(recall("drafts")), view: recall("view") ?? state.view });
    poll({ readFiles: true });
  }
} catch (error) {
  update({ trouble: `${error.message} Then reload this page.` });
}
