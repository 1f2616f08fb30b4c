// Captioning the images that the reader drops on the page.

import { $, ask, element, fill, set, show } from "./common.js";
import { isInDialog } from "./place.js";
import { onDraw, patch, state } from "./state.js";
import { toast } from "./toast.js";

const MOST = 20;
const ABOUT_FOLDERS = "To caption a whole folder, name it after the model in modcap serve.";

async function caption(files, folders = []) {
  if (!state.about.model) return toast("There is no model to caption it with. Name one before the folder in modcap serve.");
  const advice = [
    folders.length && `${folders.join(", ")}: a folder cannot be dropped here. Drop the images that are in it.`,
    files.length > MOST && `These are the first ${MOST} of ${files.length} files.`,
  ].filter(Boolean);
  const chosen = files.slice(0, MOST), results = chosen.map(({ name }) => ({ name }));
  patch("trial", { isShown: true, results, advice: advice.length ? `${advice.join(" ")} ${ABOUT_FOLDERS}` : "" });
  for (const [place, file] of chosen.entries()) {
    const body = new FormData();
    body.append("image", file);
    const answer = await lookAt(file, body);
    if (state.trial.results !== results) return; // Others have been dropped since.
    results[place] = { name: file.name, ...answer };
    patch("trial", {});
    if (!place) $("#trial-results article").scrollIntoView({ block: "nearest" });
  }
}

async function lookAt(file, body) {
  // A browser that cannot read a file fails just as if the server did not answer.
  const canBeRead = await file.slice(0, 1).arrayBuffer().then(() => true, () => false);
  if (!canBeRead) return { error: `${file.name} cannot be read. If it is a folder, drop the images that are in it.` };
  const failure = (error) => ({ error: error.answer ? `${error.message} Try another image.` : error.message });
  return ask("look", { method: "POST", body }).catch(failure);
}

function word({ text, spaced, look }) {
  const span = element("span", { className: "word" }, text);
  if (look) Object.assign(span, { tabIndex: 0 }).dataset.look = look;
  return spaced ? [" ", span] : [span];
}

function resultOf({ name, error, words, alternatives, unfamiliar, warnings, preview }) {
  const paragraph = (className, ...content) => element("p", { className, dir: "auto" }, ...content);
  if (!words) return [error ? paragraph("failed", error) : paragraph("quiet", `Looking at ${name}…`)];
  const notes = [...warnings, ...(unfamiliar ? ["is unlike those that the model learned from, so its caption is a guess."] : [])];
  const others = element("ul", {}, ...alternatives.map((text) => element("li", { dir: "auto" }, text)));
  return [
    element("div", { className: "picture" }, element("img", { src: preview, alt: "" }), element("canvas", { width: 256, height: 256 })),
    element(
      "div",
      {},
      element("h2", { dir: "auto" }, name),
      paragraph("caption", ...words.flatMap(word)),
      ...notes.map((note) => paragraph("warning", `This image ${note}`)),
      words[0]?.look && paragraph("quiet", "Point at a word, or move to it with the Tab key, to see where the model looked."),
      alternatives.length && element("div", {}, element("h3", {}, "It also considered"), others),
    ),
  ];
}

onDraw(() => {
  const { about, trial } = state, isShown = Boolean(about?.model) && (trial.isShown || !about.collection);
  set("#trial", { hidden: !isShown });
  set("#toggle-trial", { hidden: !about?.model, ariaExpanded: String(isShown) });
  show("#trial-advice", trial.advice);
  fill("#trial-results", trial.results.length, () => trial.results.map(() => element("article")));
  for (const [place, result] of trial.results.entries()) fill($("#trial-results").children[place], result, resultOf);
});

$("#toggle-trial").onclick = () => patch("trial", { isShown: !state.trial.isShown });
$("#file").onchange = ({ target }) => {
  if (target.files.length) caption([...target.files]);
  target.value = "";
};
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // The browser would leave the page to show the file.
    document.body.classList.toggle("dragging", type === "dragover");
    if (type !== "drop" || isInDialog()) return;
    const dropped = [...event.dataTransfer.items].filter((item) => item.kind === "file");
    const isFolder = (item) => Boolean(item.webkitGetAsEntry()?.isDirectory);
    const files = dropped.filter((item) => !isFolder(item)).map((item) => item.getAsFile());
    caption(files, dropped.filter(isFolder).map((item) => item.webkitGetAsEntry().name));
  });
}
