// "Save to files": what it would write, what it leaves alone, and doing it.

import { save } from "./changes.js";
import { $, ask, counted, element, failed, fill, good, nameOf, number, quiet, say, send, sentence, set, show, showDialog } from "./common.js";
import { go } from "./place.js";
import { poll } from "./progress.js";
import { follow, onDrawCollection, patch, state } from "./state.js";

const FORMS = { text: "Text sidecars, such as photo.txt", xmp: "XMP sidecars, for photo libraries" };

const isOpen = () => state.place.dialog === "files";

async function loadPlan(isNeeded) {
  if (!isOpen()) return;
  try {
    const plan = await ask(`files/plan${state.files.form ? `?form=${state.files.form}` : ""}`);
    if (isNeeded()) patch("files", { plan });
  } catch (error) {
    patch("files", { plan: null, status: failed(error.message) });
  }
}

/** Runs an action, shows what it gives or its error, and then asks for the plan again. */
async function act(action) {
  if (state.files.isBusy) return;
  patch("files", { isBusy: true, status: quiet("Saving…"), failures: [] });
  const outcome = await action().catch((error) => ({ status: failed(error.message) }));
  patch("files", { ...outcome, isBusy: false, plan: null, actions: (state.files.actions ?? 0) + 1 });
  poll();
}

async function write() {
  const { form, token } = state.files.plan, answer = await send("POST", "files", { form, token });
  const wrote = `Wrote ${counted(answer.written, "file")}.`;
  return { status: answer.failed ? failed(`${wrote} ${number(answer.failed)} could not be written.`) : good(wrote), failures: answer.failures };
}

function conflictOf(item) {
  const settle = (captions) => () => act(() => save(item, captions).then(() => ({ status: quiet(`Settled ${nameOf(item)}.`) })));
  const version = (label, captions, button, onclick) =>
    element("div", {}, element("p", { dir: "auto" }, element("small", {}, label), captions.join("\n") || "Nothing"), element("button", { onclick }, button));
  return element(
    "li",
    {},
    element("h4", { dir: "auto" }, nameOf(item)),
    version(item.source ? `${item.source} now says` : "Its file now says", item.given, "Keep the file's", settle(null)),
    version("Yours", item.own, "Use mine", settle(item.own)),
  );
}

function summary({ files, new: added, items }) {
  if (!files) return "There is nothing to write. Only captions that you have checked or edited are saved, where they differ from the file's.";
  const kinds = added === files ? (files === 1 ? ", which is new" : ", all new") : added ? `, of which ${number(added)} new` : "";
  return `This writes the captions of ${counted(items)} to ${counted(files, "file")}${kinds}.`;
}

const andMore = (shown, all) => (all > shown.length ? [...shown, `and ${number(all - shown.length)} more`] : shown);
const lines = (texts) => texts.map((text) => element("li", { dir: "auto" }, text));

onDrawCollection(() => {
  const { unsaved } = state.progress, { plan, status, failures = [], isBusy } = state.files;
  set("#open-files", { hidden: !state.about.collection.has_files, textContent: `Save to files${unsaved ? ` (${number(unsaved)})` : ""}` });
  showDialog("#files", isOpen());
  set("#files-summary", { textContent: plan ? summary(plan) : status?.kind === "failed" ? "" : "Reading the files…" });
  show("#file-names", plan && andMore(plan.names, plan.files).join(", "));
  const forms = Object.keys(plan?.forms ?? {}).filter((form) => !plan.forms[form]);
  set("#new-files", { hidden: !forms.length || !(plan.new || state.files.form || plan.problem_count) });
  fill("#new-files select", forms, () => forms.map((value) => element("option", { value }, FORMS[value])));
  set("#new-files select", { value: state.files.form ?? plan?.form ?? "" });
  show("#new-files p", plan?.forms.xmp && sentence(plan.forms.xmp));
  set("#write", { hidden: !plan?.files, disabled: Boolean(isBusy), textContent: `Write ${counted(plan?.files ?? 0, "file")}` });
  say("#files-status", status);
  fill("#problems", [...new Set([...failures, ...andMore(plan?.problems ?? [], plan?.problem_count)])], lines);
  set("#conflicts", { hidden: !plan?.conflict_count });
  set("#conflicts h3", { textContent: `Edited elsewhere, and left alone: ${counted(plan?.conflict_count ?? 0)}` });
  fill("#conflicts ul", plan?.conflicts ?? [], (items) => items.map(conflictOf));
});

follow(() => isOpen() && [state.files.form, state.files.actions], loadPlan);

$("#open-files").onclick = () => {
  state.files = { form: state.files.form, isBusy: state.files.isBusy };
  go({ dialog: "files" });
};
$("#new-files select").onchange = ({ target }) => patch("files", { form: target.value, plan: null });
$("#write").onclick = () => act(write);
