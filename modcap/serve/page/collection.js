// The search and the filters, and the list of ids that they find. A list keeps its order while the reader works on it.

import { $, ask, counted, element, fill, number, same, set, show } from "./common.js";
import { go, isInDialog } from "./place.js";
import { orderOf } from "./progress.js";
import { follow, keep, onDrawCollection, recall, state, update } from "./state.js";

const form = $("#filters");
let typing;

const query = () => state.place.query.trim();
export const wantsMeaning = () => state.place.by === "meaning" && Boolean(query());
export const isRanked = () => wantsMeaning() && state.progress.meaning.done > 0;

/** The scene whose overview is shown, if the collection has any. */
export function sceneOf() {
  const { scenes } = state.about.collection;
  return scenes.find(({ id }) => id === state.place.scene) ?? scenes[0];
}

export function searchParameters() {
  const { by, show, only } = state.place, parameters = new URLSearchParams({ show, order: orderOf() });
  if (only && sceneOf()) parameters.set("scene", sceneOf().id);
  if (isRanked() || by === "words") parameters.set(by, query());
  return parameters.toString();
}

/** How many images the list can take into account so far, and whether that is all of them. */
function coverage() {
  const { all, waiting, meaning } = state.progress, byWorth = orderOf() === "worth";
  const usesSiglip = byWorth && !state.about.collection.has_embeddings && ["working", "ready"].includes(meaning.state);
  if (wantsMeaning() || usesSiglip) return { done: meaning.done, isWhole: meaning.state === "ready" };
  const needsModel = byWorth || query() || state.place.show === "failed";
  return { done: all - waiting, isWhole: !needsModel || !waiting };
}

const listKey = () => [searchParameters(), state.progress.run, state.progress.files];
export const isListed = () => same(state.list?.key, listKey());

async function list(isNeeded) {
  const key = listKey(), earlier = !state.list && recall("list");
  if (same(earlier?.key, key)) return update({ list: earlier }); // After a reload, the pages hold what they did.
  const { all, revision, version, meaning } = state.progress, at = { ...coverage(), all, revision, version, embedded: meaning.done };
  try {
    const ids = await ask(`find?${key[0]}`);
    if (!isNeeded()) return;
    update({ list: { ids, key, at }, listError: "" });
    keep("list", state.list);
  } catch (error) {
    update({ listError: error.message });
  }
}

export function relist() {
  state.relistings += 1;
  go({ page: 1 });
}

/** Whether the model has finished, and has left out blank tiles that the list still has. */
const hasBlankTiles = () => !state.progress.waiting && state.progress.all !== state.list.at.all;

/** Whether to rank again unasked: twice as much of the folder, or all, can be ranked, and the reader has not begun. */
function hasGrown() {
  if (!isListed()) return false;
  const { at } = state.list, now = coverage();
  const hasBegun = isInDialog() || state.place.page > 1 || state.progress.revision !== at.revision;
  const isFarther = now.isWhole || now.done >= Math.max(1, 2 * at.done);
  const hasSiglipStarted = !at.embedded && state.progress.meaning.done > 0 && orderOf() === "worth";
  return !hasBegun && ((!at.isWhole && isFarther) || (hasSiglipStarted && !state.about.collection.has_embeddings) || hasBlankTiles());
}

function isOutdated() {
  const { at } = state.list, now = coverage();
  if (hasBlankTiles() || (!at.isWhole && (now.isWhole || now.done !== at.done))) return true;
  const isFixed = state.place.show === "all" && (isRanked() || (orderOf() === "name" && !query()));
  return !isFixed && state.progress.revision !== at.revision;
}

function found() {
  const { ids, at } = state.list, { all } = state.progress;
  const count = ids.length ? counted(ids.length) + (isRanked() ? ", nearest in meaning first" : "") : "";
  if (at.isWhole || (wantsMeaning() && !isRanked())) return count;
  const what = orderOf() === "worth" || isRanked() ? "order" : "list";
  return `${count}${count && ". "}This ${what} covers only ${number(at.done)} of the ${counted(all)} so far.`;
}

function whyEmpty() {
  const { show, only } = state.place, where = only && sceneOf() ? `in ${sceneOf().name}` : "here";
  if (!state.progress.all) return "This folder has no images. Put some in it, and start modcap serve again.";
  if (query()) return `Nothing ${where} matches. Try fewer words, or search by meaning.`;
  return {
    unchecked: `Everything ${where} is checked. Choose Export to download the captions, or to teach them to a model.`,
    checked: `Nothing ${where} is checked yet. Choose Everything above, then Review.`,
    learned: `No caption ${where} was learned from yours. Check some more.`,
    unsaved: `No caption ${where} differs from its file.`,
    conflict: `No caption ${where} was edited elsewhere since you changed it.`,
    changed: `No picture ${where} has changed since it was checked.`,
    failed: `Nothing ${where} has failed.`,
  }[show] ?? "This scene has no tiles with data. Choose another.";
}

function drawFilters() {
  const { place, progress } = state, { scenes, has_files } = state.about.collection;
  if (!typing) set(form.query, { value: place.query });
  set(form.by, { value: place.by });
  set(form.show, { value: place.show });
  set(form.order, { value: orderOf(), disabled: isRanked() });
  const offered = { learned: progress.learning.is_offered, unsaved: has_files, conflict: has_files };
  for (const option of form.show.options) option.hidden = option.disabled = offered[option.value] === false;
  set("#scenes", { hidden: scenes.length < 2 });
  fill("#scenes select", scenes, () => scenes.map(({ id, name }) => element("option", { value: id }, name)));
  set("#scenes select", { value: String(sceneOf()?.id) });
  set("#scenes input", { checked: Boolean(place.only) });
}

onDrawCollection(() => {
  drawFilters();
  const isCurrent = isListed();
  if (isCurrent || state.listError) set("#found", { textContent: state.listError || found() });
  set("#reorder", { hidden: !(state.listError || (isCurrent && isOutdated())) });
  show("#empty", isCurrent && !state.list.ids.length && whyEmpty());
});

follow(() => [listKey(), state.relistings], list);
follow(hasGrown, () => hasGrown() && relist());

function search() {
  clearTimeout(typing);
  typing = undefined;
  go({ query: form.query.value, page: 1 });
}

form.onsubmit = (event) => {
  event.preventDefault();
  state.relistings += 1;
  search();
};
form.oninput = ({ target }) => {
  if (target !== form.query) return go({ [target.name]: target.value, page: 1 });
  clearTimeout(typing);
  typing = setTimeout(search, 300);
};
$("#scenes select").onchange = ({ target }) => {
  state.view = { ...state.view, zoom: 1, x: 0.5, y: 0.5, pointed: null };
  go({ scene: Number(target.value), ...(state.place.only && { page: 1 }) });
};
$("#scenes input").onchange = ({ target }) => go({ only: Number(target.checked), page: 1 });
$("#reorder").onclick = relist;
