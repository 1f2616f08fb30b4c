// Changing all the captions that the search finds, with a preview and one undo.

import { isRanked, searchParameters, wantsMeaning } from "./collection.js";
import { $, counted, element, failed, fill, nameOf, number, quiet, say, send, set, show, showDialog } from "./common.js";
import { closeDialog, go } from "./place.js";
import { poll } from "./progress.js";
import { follow, onDrawCollection, patch, state } from "./state.js";
import { toast } from "./toast.js";

const START = { action: "replace", find: "", text: "", match_case: false, whole_words: true, first: "20" };
const LABELS = { replace: "Replace with", prepend: "Text to put before each caption", append: "Text to put after each caption" };
const form = $("#bulk form");

const isOpen = () => state.place.dialog === "bulk";
const fields = () => ({ ...START, ...state.bulk.fields });

async function loadPreview(isNeeded) {
  await new Promise((resolve) => setTimeout(resolve, 150)); // The reader may be typing.
  if (!isOpen() || !isNeeded()) return;
  const { first, ...edit } = fields(), nearest = isRanked() ? Math.max(0, Math.round(first) || 0) : null;
  try {
    const preview = await send("POST", `bulk/preview?${searchParameters()}`, { edit, first: nearest });
    if (isNeeded()) patch("bulk", { preview });
  } catch (error) {
    patch("bulk", { status: failed(error.message) });
  }
}

function report(verb, { changed, left }) {
  const others = left ? ` ${number(left)} had been changed again, and ${left === 1 ? "stays as it is" : "stay as they are"}.` : "";
  toast(`${verb} ${counted(changed)}.${others}`);
}

async function apply() {
  const { token } = state.bulk.preview;
  patch("bulk", { preview: null, status: quiet("Changing…") });
  try {
    report(fields().action === "accept" ? "Accepted" : "Changed", await send("POST", "bulk", { token }));
    closeDialog();
  } catch (error) {
    patch("bulk", { status: failed(error.message), failures: (state.bulk.failures ?? 0) + 1 });
  }
  poll();
}

async function undoBatch() {
  await send("POST", `bulk/${state.progress.batch.id}/undo`).then((counts) => report("Undone for", counts), (error) => toast(error.message));
  poll();
}

function exampleOf(example) {
  const runs = example.runs.map(([kind, text]) => element({ kept: "span", removed: "del", added: "ins" }[kind], {}, text));
  return element("li", {}, element("small", { dir: "auto" }, nameOf(example)), element("p", { dir: "auto" }, ...runs));
}

function summary({ count, found, examples, left }) {
  const verb = fields().action === "accept" ? "would be accepted" : "would change";
  const others = Object.entries(left).map(([reason, own]) => ` It leaves out ${number(own)} ${reason}.`);
  const shown = count > examples.length ? ` Here are the first ${examples.length}.` : "";
  return `${number(count)} of the ${counted(found)} in this list ${verb}.${others.join("")}${shown}`;
}

onDrawCollection(() => {
  const { preview, status } = state.bulk, { batch } = state.progress, own = fields();
  set("#open-bulk", { hidden: !state.list?.ids.length || (wantsMeaning() && !isRanked()) });
  set("#batch", { hidden: !batch });
  set("#batch bdi", { textContent: batch ? `${batch.description}.` : "" });
  for (const [name, value] of Object.entries(own)) set(form.elements[name], typeof value === "boolean" ? { checked: value } : { value });
  for (const target of ["#bulk-find", "#bulk-options"]) set(target, { hidden: own.action !== "replace" });
  set("#bulk-text", { hidden: own.action === "accept" });
  set("#bulk-text span", { textContent: LABELS[own.action] ?? "" });
  set("#bulk-first", { hidden: !isRanked() });
  set("#bulk-summary", { textContent: preview ? summary(preview) : "…" });
  if (preview) fill("#examples", preview.examples, (examples) => examples.map(exampleOf));
  set("#examples", { ariaBusy: String(!preview) });
  const verb = own.action === "accept" ? "Accept" : "Change";
  set("#apply", { disabled: !preview?.count, textContent: preview?.count ? `${verb} ${counted(preview.count)}` : verb });
  show("#bulk-note", own.action !== "accept" && "This checks nothing, and writes no file.");
  say("#bulk-status", status);
  showDialog("#bulk", isOpen());
});

follow(() => isOpen() && [fields(), searchParameters(), state.bulk.failures], loadPreview);

$("#open-bulk").onclick = () => {
  state.bulk = { fields: state.bulk.fields };
  go({ dialog: "bulk" });
};
form.oninput = ({ target }) => {
  const value = target.type === "checkbox" ? target.checked : target.value;
  patch("bulk", { fields: { ...fields(), [target.name]: value }, preview: null, status: {} });
};
form.onsubmit = (event) => event.preventDefault(); // Enter in a field must not apply what has not been looked at.
$("#apply").onclick = apply;
$("#batch button").onclick = undoBatch;
