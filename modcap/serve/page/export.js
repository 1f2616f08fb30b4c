// Downloading the captions, and the commands that train on the checked ones.

import { $, ask, element, number, request, say } from "./common.js";

const FEWEST = 10, status = $("#export-status");
let unfinished = false; // Whether the dialog says that the download lacks captions that are still to come.

/** Saves the answer under the name that the server gives it. */
async function download(path) {
  say(status, "Making the file…", "quiet");
  try {
    const response = await request(path), href = URL.createObjectURL(await response.blob());
    const [, name] = response.headers.get("Content-Disposition").match(/filename="(.+)"/);
    element("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
    say(status, `${name} is in your downloads.`, "good");
  } catch (error) {
    say(status, error.message, "failed");
  }
}

function showCoverage({ all, captioned, waiting }) {
  const missing = all - captioned;
  unfinished = missing > 0 && waiting > 0;
  $("#coverage").textContent = missing ? `Only ${number(captioned)} of ${number(all)} captions` : "All captions";
  $("#missing").hidden = !missing;
  $("#missing").textContent = unfinished
    ? `Captioning has not finished, so a download now lacks ${number(missing)}.`
    : `The download lacks ${number(missing)} that could not be captioned. Choose Failed in the gallery to see why.`;
  $("#download").textContent = missing ? `Download these ${number(captioned)}` : "Download";
}

function advice({ checked, note }) {
  if (checked < FEWEST) return `Check at least ${FEWEST} captions first; about 100 is a good start. You have checked ${checked}.`;
  return `Download the ${number(checked)} checked captions. Then stop this server, and run these commands in a terminal, in
    the folder that holds the download. The page will show the new model's captions beside yours. ${note}`;
}

/** Adds the formats of plugins to the menu. */
async function showFormats() {
  const known = [...$("#format").options].map((option) => option.value);
  const added = (await ask("formats")).filter((format) => !known.includes(format));
  $("#format").append(...added.map((value) => element("option", { value }, `.${value}`)));
}

async function showTraining() {
  try {
    await showFormats();
    const training = await ask("training");
    showCoverage(await ask("progress"));
    $("#training-advice").textContent = advice(training);
    $("#download-training").textContent = `Download ${training.file}`;
    $("#commands").replaceChildren(...training.commands.map((command) => element("span", {}, `${command}\n`)));
    $("#training").hidden = training.checked < FEWEST;
  } catch (error) {
    say(status, error.message, "failed");
  }
}

$("#open-export").onclick = () => {
  say(status, "");
  $("#training").hidden = true;
  $("#export").showModal();
  showTraining();
};
$("#download").onclick = () => download(`export?format=${$("#format").value}&unfinished=${unfinished}`);
// The file's name follows its content, which another tab may have changed since the commands were shown.
$("#download-training").onclick = () => download("training/file").then(showTraining);
addEventListener("counts", ({ detail }) => showCoverage(detail));
$("#copy").hidden = !navigator.clipboard; // It needs localhost or HTTPS.
$("#copy").onclick = () =>
  navigator.clipboard.writeText($("#commands").textContent).then(
    () => say(status, "Copied.", "good"),
    () => say(status, "The browser did not allow it. Select the commands, and copy them.", "failed"),
  );
