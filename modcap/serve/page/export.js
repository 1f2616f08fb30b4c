// Downloading the captions, and the commands that train on the checked ones.

import { $, ask, counted, element, failed, fill, good, number, quiet, request, say, set, show, showDialog } from "./common.js";
import { go } from "./place.js";
import { follow, onDrawCollection, patch, state } from "./state.js";

const FEWEST = 10;
const LABELS = {
  csv: "CSV, for a spreadsheet",
  json: "JSON",
  jsonl: "JSON Lines",
  parquet: "Parquet",
  geojson: "GeoJSON, for a map",
  gpkg: "GeoPackage, for a map",
};

const isOpen = () => state.place.dialog === "export";
const tell = (status) => patch("export", { status });
const format = () => state.export.format ?? "csv";

/** Saves the answer under the name that the server gives it. */
async function download(path) {
  tell(quiet("Making the file…"));
  try {
    const response = await request(path), href = URL.createObjectURL(await response.blob());
    const [, name] = response.headers.get("Content-Disposition").match(/filename="(.+)"/);
    element("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
    const unplaced = Number(response.headers.get("X-Without-Place"));
    tell(good(`${name} is in your downloads.${unplaced ? ` It leaves out ${counted(unplaced)} with no place on a map.` : ""}`));
  } catch (error) {
    tell(failed(error.message));
  }
}

/** Keeps `state.export[name]` what the route of that name says, while the dialog is open. */
function load(name, needs = () => null) {
  follow(
    () => isOpen() && [needs(), state.progress.files],
    () => isOpen() && ask(name).then((answer) => patch("export", { [name]: answer }), (error) => tell(failed(error.message))),
  );
}

function drawCoverage({ all, captioned, waiting }) {
  const missing = all - captioned;
  const why = state.about.model ? "that could not be captioned. Choose Failed in the gallery to see why" : "with no caption yet";
  set("#coverage", { textContent: missing ? `Only ${number(captioned)} of ${number(all)} captions` : "All captions" });
  const lack = waiting ? `Captioning has not finished, so a download now lacks ${number(missing)}.` : `The download lacks ${number(missing)} ${why}.`;
  show("#missing", missing && lack);
  set("#download", { textContent: missing ? `Download these ${number(captioned)}` : "Download" });
}

function drawFormats(formats) {
  const names = [...new Set([...Object.keys(LABELS), ...Object.keys(formats)])].filter((name) => name in formats);
  const usable = names.filter((name) => !formats[name]);
  fill("#format", usable, () => usable.map((value) => element("option", { value }, LABELS[value] ?? `.${value}`)));
  set("#format", { value: format() });
  const reasons = [...new Set(Object.values(formats).filter(Boolean))];
  const lacking = (reason) => names.filter((name) => formats[name] === reason).map((name) => `.${name}`).join(" or ");
  fill("#other-formats", reasons, () => reasons.map((reason) => element("li", {}, `No ${lacking(reason)}: ${reason}`)));
}

function advice({ checked, left_out, note }) {
  const others = left_out ? ` It leaves out ${number(left_out)} whose picture cannot be read or whose caption is too long.` : "";
  if (checked < FEWEST) return `Check at least ${FEWEST} captions first; about 100 is a good start. You have checked ${checked}.${others}`;
  return `Download the ${number(checked)} checked captions.${others} Then stop this server, and run these commands in a terminal, in
    the folder that holds the download. The page will show the new model's captions beside yours. ${note}`;
}

onDrawCollection(() => {
  showDialog("#export", isOpen());
  const { coverage, formats, training, status } = state.export;
  if (coverage) drawCoverage(coverage);
  if (formats) drawFormats(formats);
  set("#download", { disabled: !formats || !coverage?.captioned });
  set("#training-advice", { textContent: training ? advice(training) : "Looking at the checked captions…" });
  set("#training", { hidden: !(training?.checked >= FEWEST) });
  set("#download-training", { textContent: `Download ${training?.file}` });
  fill("#commands", training?.commands ?? [], (commands) => commands.map((command) => element("span", {}, `${command}\n`)));
  say("#export-status", status);
});

load("formats");
load("coverage", () => state.progress.version);
// The file's name follows its content, which another tab may change while the commands are shown.
load("training", () => [state.progress.revision, state.export.downloads]);

$("#open-export").onclick = () => {
  state.export = { format: state.export.format };
  go({ dialog: "export" });
};
$("#format").onchange = ({ target }) => patch("export", { format: target.value });
$("#download").onclick = () => {
  const { all, captioned } = state.export.coverage; // The dialog has said so if the download lacks some.
  download(`export?format=${format()}&unfinished=${captioned < all}`);
};
$("#download-training").onclick = () => download("training/file").then(() => patch("export", { downloads: Date.now() }));
$("#copy").hidden = !navigator.clipboard; // It needs localhost or HTTPS.
$("#copy").onclick = () =>
  navigator.clipboard.writeText(`${state.export.training.commands.join("\n")}\n`).then(
    () => tell(good("Copied.")),
    () => tell(failed("The browser did not allow it. Select the commands, and copy them.")),
  );
