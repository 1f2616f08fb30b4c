// The search, the filters and the progress, which together decide what the gallery lists.

import { $, ask, element, number, turns } from "./common.js";
import { refresh, showList, startReview } from "./gallery.js";
import { refreshScene, showScene } from "./scene.js";

const POLL = 1500; // Milliseconds.
const form = $("#filters"), takeTurn = turns(), pollTurn = turns();
let about, noun, progress, first, listedAt, needsList = true, typing, timer;

const counted = (count) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const byMeaning = () => form.by.value === "meaning";
const query = () => form.query.value.trim();

export function showCollection(given) {
  about = given;
  noun = about.collection.tiled ? "tile" : "image";
  $("#gallery").classList.toggle("tiles", about.collection.tiled);
  showScenes(about.collection.scenes);
  $("#collection").hidden = $("#header-actions").hidden = false;
  poll();
}

/** Lists the scenes, and keeps the reader's choice if it is still among them. */
function showScenes(scenes) {
  const chosen = form.scene.selectedOptions[0]?.value;
  form.scene.hidden = scenes.length < 2;
  form.scene.replaceChildren(...scenes.map(({ id, name }) => element("option", { value: id }, name)), new Option("All scenes", ""));
  if ([...form.scene.options].some(({ value }) => value === chosen)) form.scene.value = chosen;
}

export function trouble(message) {
  if ($("#trouble").textContent !== message) $("#trouble").textContent = message;
  $("#trouble").hidden = !message;
}

async function list() {
  const isLatest = takeTurn(), ranked = byMeaning() && query() && progress.meaning.done > 0;
  const parameters = new URLSearchParams({ show: form.show.value, order: form.order.value });
  if (form.scene.value) parameters.set("scene", form.scene.value);
  if (ranked || !byMeaning()) parameters.set(form.by.value, query());
  form.order.disabled = Boolean(ranked);
  needsList = false;
  listedAt = progress;
  $("#gallery").ariaBusy = $("#reorder").hidden = true;
  try {
    const ids = await ask(`find?${parameters}`);
    if (!isLatest()) return;
    await Promise.all([showList(ids), showScene(form.scene.value, ranked ? ids.slice(0, Math.ceil(ids.length / 10)) : ids)]);
    if (!isLatest()) return;
    $("#found").textContent = ids.length ? counted(ids.length) + (ranked ? ", nearest in meaning first" : "") : "";
    $("#empty").textContent = whyEmpty();
    $("#empty").hidden = ids.length > 0;
    $("#start").disabled = !ids.length;
  } catch (error) {
    needsList = !error.answer; // Once the server is back, it is tried again.
    $("#found").textContent = error.message;
  }
  if (isLatest()) $("#gallery").ariaBusy = false;
}

function whyEmpty() {
  if (!progress.all) return "This folder has no images. Put some in it, and start modcap serve again.";
  if (query()) return "Nothing matches. Try fewer words, or search by meaning.";
  return {
    unchecked: "Everything here is checked. Choose Export to download the captions, or to teach them to a model.",
    checked: "Nothing here is checked yet. Choose Everything above, then Review.",
    changed: "No file here has changed since it was checked.",
    failed: "Nothing here has failed.",
  }[form.show.value] ?? "This scene has no tiles with data. Choose another.";
}

function timeLeft() {
  const done = first.waiting - progress.waiting, seconds = (performance.now() - first.time) / 1000;
  if (done <= 0 || seconds < 10) return "";
  const minutes = Math.ceil((progress.waiting * seconds) / done / 60);
  return minutes > 120 ? `, about ${Math.round(minutes / 60)} hours left` : `, about ${minutes} min left`;
}

function showProgress() {
  const { all, checked, changed, failed, waiting, error } = progress;
  const parts = [
    `${number(checked)} of ${counted(all)} checked`,
    changed && `${number(changed)} changed since the check`,
    failed && `${number(failed)} failed`,
    `model: ${about.model}`,
  ];
  $("#summary").textContent = parts.filter(Boolean).join(" · ");
  $("#captioning").hidden = !waiting;
  Object.assign($("#captioning progress"), { max: all || 1, value: all - waiting });
  $("#captioning-text").textContent = `Captioned ${number(all - waiting)} of ${number(all)}${timeLeft()}. You can review meanwhile.`;
  trouble(error ? `Captioning has stopped: ${error} Then start modcap serve again.` : "");
  dispatchEvent(new CustomEvent("counts", { detail: progress }));
  showMeaning();
}

function prepareMeaning() {
  ask("meaning", { method: "POST" }).then(poll, (error) => trouble(error.message));
}

function showMeaning() {
  const { state, done, error } = progress.meaning;
  if (byMeaning() && state === "paused") return prepareMeaning(); // The reader agreed to it in an earlier run.
  $("#meaning").hidden = !byMeaning() || state === "ready";
  $("#meaning button").hidden = state === "working";
  $("#meaning span").textContent = {
    off: "Search by meaning finds what a picture shows, whatever its caption says. It needs a second model, a download of 0.8 GB the first time, which looks at every picture once.",
    working: done ? `Looked at ${number(done)} of ${counted(progress.all)}. You can search those already.` : "Loading the model that searches…",
    failed: `Search by meaning has stopped: ${error}`,
  }[state];
}

async function poll() {
  clearTimeout(timer);
  const isLatest = pollTurn();
  try {
    const now = await ask("progress"), before = progress;
    if (!isLatest()) return;
    progress = now;
    first ??= { waiting: now.waiting, time: performance.now() };
    showProgress();
    if (before && now.files !== before.files) {
      needsList = true;
      showScenes((await ask("about")).collection.scenes);
    }
    const canSearch = byMeaning() && query() && !listedAt?.meaning.done && now.meaning.done > 0;
    if (needsList || canSearch) await list();
    else if (now.waiting !== before.waiting || now.revision !== before.revision) {
      dispatchEvent(new Event("progress"));
      await Promise.all([refresh(), now.waiting !== before.waiting && refreshScene()]);
    }
    $("#reorder").hidden = !isOutdated();
  } catch (error) {
    trouble(`${error.message} All that you saved is safe.`);
  }
  if (isLatest() && !document.hidden) timer = setTimeout(poll, POLL);
}

function isOutdated() {
  if (byMeaning() && query() && progress.meaning.done !== listedAt.meaning.done) return true;
  const isFixed = form.order.value === "name" && form.show.value === "all" && !query();
  return !isFixed && (progress.waiting !== listedAt.waiting || progress.checked !== listedAt.checked);
}

function relist() {
  clearTimeout(typing);
  if (!progress) return;
  showMeaning();
  list();
}

form.onsubmit = (event) => {
  event.preventDefault();
  relist();
};
form.oninput = ({ target }) => {
  clearTimeout(typing);
  typing = setTimeout(relist, target === form.query ? 300 : 0);
};
$("#reorder").onclick = relist;
$("#start").onclick = startReview;
$("#meaning button").onclick = prepareMeaning;
document.addEventListener("visibilitychange", () => about && !document.hidden && poll());
addEventListener("item", ({ detail }) => detail.revision > progress.revision && poll());
