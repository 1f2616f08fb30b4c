// Asks the server how far it is, and draws the notices about its work: captioning, SigLIP and learning.

import { $, ask, counted, number, send, sentence, set, show } from "./common.js";
import { follow, onDrawCollection, state, update } from "./state.js";

const POLL = 1500, POLL_WHILE_LEARNING = 300; // Milliseconds.
let timer, polls = 0, first;

/** With `readFiles`, the server also looks for captions that were edited while the reader was in another program. */
export async function poll({ readFiles = false } = {}) {
  clearTimeout(timer);
  const own = ++polls;
  try {
    if (readFiles) await ask("files/read", { method: "POST" });
    const progress = await ask("progress"), before = state.progress;
    const isNew = before && (progress.run !== before.run || progress.files !== before.files);
    const about = isNew ? await ask("about") : state.about;
    if (own !== polls) return;
    if (about.collection?.id !== state.about.collection.id) return location.replace("./"); // Its ids mean other images.
    if (progress.run !== before?.run) first = { waiting: progress.waiting, time: performance.now() };
    update({ about, progress, trouble: "", reconnections: state.reconnections + Boolean(state.trouble) });
  } catch (error) {
    if (error.status === 404) return location.replace("./"); // The server was started again with no folder.
    if (own === polls) update({ trouble: `${error.message} All that you saved is safe.` });
  }
  const { learning, revision } = state.progress ?? {}, isLearning = !state.trouble && !learning?.error && learning?.revision < revision;
  if (own === polls && !document.hidden) timer = setTimeout(poll, isLearning ? POLL_WHILE_LEARNING : POLL);
}

export const orderOf = () => state.place.order || (state.about.collection.has_embeddings ? "worth" : "name");
const tell = (method, path, value) => send(method, path, value).then(() => poll(), () => poll());
const prepareSiglip = () => tell("POST", "meaning");

/** Says what the reader wants of SigLIP, if anything. It also compares pictures for a model that cannot. */
function useOfSiglip() {
  const { learning, checked } = state.progress;
  if (state.place.by === "meaning") return "Search by meaning finds what a picture shows, whatever its caption says.";
  if (state.about.collection.has_embeddings) return "";
  if (orderOf() === "worth") return "Most useful first compares the pictures, and cannot do so yet.";
  const canLearn = learning.is_offered && learning.is_on && checked;
  return canLearn ? "Your captions repeat, so the page can learn from those that you check, and suggest the others." : "";
}

function timeLeft({ waiting }) {
  const done = first.waiting - waiting, seconds = (performance.now() - first.time) / 1000;
  if (done <= 0 || seconds < 10) return "";
  const minutes = Math.ceil((waiting * seconds) / done / 60);
  return minutes > 120 ? `, about ${Math.round(minutes / 60)} hours left` : `, about ${minutes} min left`;
}

function drawSiglip({ meaning, all }) {
  const use = useOfSiglip();
  set("#meaning", { hidden: !use || meaning.state === "ready" });
  set("#meaning button", { hidden: !["off", "failed"].includes(meaning.state) });
  const text = {
    off: `${use} It needs SigLIP, a download of 0.8 GB the first time, which looks at every picture once.`,
    missing: `${use} ${meaning.error}`,
    failed: `SigLIP has stopped: ${meaning.error}`,
    working: meaning.done ? `SigLIP has looked at ${number(meaning.done)} of ${counted(all)}.` : "Loading SigLIP…",
  }[meaning.state];
  set("#meaning span", { textContent: text ?? "" });
}

function drawLearning({ learning: { is_offered, is_on, examples, error } }) {
  set("#learning", { hidden: !is_offered });
  set("#learning input", { checked: is_on });
  const from = examples ? `the ${counted(examples)} that you checked` : "those that you check";
  set("#learning span", { textContent: error ? `Learning has stopped: ${error}` : `Suggest captions from ${from}` });
}

/** Says why captions that the reader has may not be on the page. */
function aboutFiles({ source, given }) {
  const { model, collection } = state.about;
  if (source?.error) return sentence(source.error);
  if (source && !source.is_read) return "Some of the folder's descriptions are still being read.";
  if (collection.unused_table && !given) {
    return `To review the captions in ${collection.unused_table}, start modcap serve again with --captions and that file.`;
  }
  return source?.note && (source.is_table || !(model || given)) ? sentence(source.note) : "";
}

onDrawCollection(() => {
  const { progress } = state, { all, waiting } = progress;
  set("#captioning", { hidden: !waiting });
  set("#captioning progress", { max: all || 1, value: all - waiting });
  show("#captioning-text", `Captioned ${number(all - waiting)} of ${number(all)}${timeLeft(progress)}. You can review meanwhile.`);
  show("#about-files", aboutFiles(progress) || state.about.collection.note);
  drawSiglip(progress);
  drawLearning(progress);
});

// The reader agreed to SigLIP in an earlier run.
const mayResume = () => Boolean(useOfSiglip()) && state.progress.meaning.state === "paused";
follow(mayResume, () => mayResume() && prepareSiglip());

$("#meaning button").onclick = prepareSiglip;
$("#learning input").onchange = ({ target: { checked: is_on } }) => {
  update({ progress: { ...state.progress, learning: { ...state.progress.learning, is_on } } });
  tell("PUT", "learning", { is_on });
};
for (const [target, type] of [[document, "visibilitychange"], [window, "focus"]]) {
  target.addEventListener(type, () => state.progress && !document.hidden && poll({ readFiles: true }));
}
