// A scene's overview, with its tiles in their places. The gallery below has the same tiles, for the keyboard.

import { isRanked, sceneOf } from "./collection.js";
import { $, ask, element, fill, nounOf, number, pictureOf, set } from "./common.js";
import { edit } from "./editor.js";
import { follow, keep, onDrawCollection, patch, state, update } from "./state.js";

const COLOURS = ["#cc6677", "#332288", "#ddcc77", "#117733", "#88ccee", "#882255", "#44aa99", "#999933", "#aa4499", "#ee7733", "#0077bb", "#cc3311"];
const OTHER = "#dddddd";
const LARGEST_TILE = 500, DRAG = 5, MOST_PICTURES = 400; // The first two are in the page's pixels.
const canvas = $("#scene canvas");
const pictures = new Map(), pointers = new Map();
let drawnFrom = [], dragged = 0;

// Loading.

/** Gives the commonest captions a colour each. One that has a colour keeps it, so the map changes only where its captions do. */
function coloured(tiles, earlier = []) {
  const counts = new Map();
  for (const { caption } of tiles) if (caption) counts.set(caption, (counts.get(caption) ?? 0) + 1);
  const commonest = [...counts].sort((first, second) => second[1] - first[1]).slice(0, COLOURS.length);
  const kept = new Map(earlier.filter(({ caption }) => commonest.some(([own]) => own === caption)).map((own) => [own.caption, own.colour]));
  const free = COLOURS.filter((colour) => ![...kept.values()].includes(colour));
  return commonest.map(([caption, count]) => ({ caption, count, colour: kept.get(caption) ?? free.shift() }));
}

function pathOf(rings) {
  const path = new Path2D();
  for (const [first, ...rest] of rings) {
    path.moveTo(...first);
    for (const corner of rest) path.lineTo(...corner);
    path.closePath();
  }
  return path;
}

async function loadScene() {
  const id = sceneOf()?.id;
  if (!id) return update({ scene: null });
  try {
    const { size, version, tiles: rows } = await ask(`scenes/${id}`);
    const tiles = rows.map(([id, box, caption, isChecked, rings]) => ({ id, box, caption, isChecked, path: pathOf(rings) }));
    tiles.sort((first, second) => second.box[2] * second.box[3] - first.box[2] * first.box[3]); // Small ones are on top.
    update({ scene: { id, size, version, tiles, colours: coloured(tiles, state.scene?.colours) } });
  } catch (error) {
    if (error.answer) update({ scene: { id, size: [4, 1], tiles: [], colours: [], error: error.message } });
  }
}

/** Gives the picture at `address` once it has loaded. */
function picture(address) {
  const redraw = () => patch("view", {});
  const image = pictures.get(address) ?? element("img", { src: address, onload: redraw, onerror: redraw });
  pictures.delete(address);
  pictures.set(address, image);
  if (pictures.size > MOST_PICTURES) pictures.delete(pictures.keys().next().value);
  return image;
}

const overview = () => picture(`api/scenes/${state.scene.id}/overview?v=${state.scene.version}`);

// The view.

/** The scene's pixel (x, y) is drawn at (left + x * scale, top + y * scale) in the canvas. */
function placement({ zoom, x, y } = state.view) {
  const [width, height] = state.scene.size, fit = Math.min(canvas.clientWidth / width, canvas.clientHeight / height), scale = fit * zoom;
  const edge = (room, length, centre) => (length <= room ? (room - length) / 2 : Math.max(room - length, Math.min(0, room / 2 - centre * length)));
  return { fit, scale, left: edge(canvas.clientWidth, width * scale, x), top: edge(canvas.clientHeight, height * scale, y) };
}

/** Zooms by `factor` about a point of the canvas, and then moves the scene by `shift`. */
function moveView(factor, [x, y] = [canvas.clientWidth / 2, canvas.clientHeight / 2], shift = [0, 0]) {
  const { fit, scale, left, top } = placement(), [width, height] = state.scene.size;
  const most = Math.max(1, LARGEST_TILE / fit / (state.scene.tiles.at(-1)?.box[2] ?? width));
  const zoom = Math.max(1, Math.min(most, state.view.zoom * factor));
  const centre = (point, edge, by, room, length) => ((point - edge) / scale + (room / 2 - point - by) / (fit * zoom)) / length;
  patch("view", { zoom, x: centre(x, left, shift[0], canvas.clientWidth, width), y: centre(y, top, shift[1], canvas.clientHeight, height) });
}

function tileAt({ offsetX, offsetY }) {
  const { scale, left, top } = placement(), x = (offsetX - left) / scale, y = (offsetY - top) / scale, context = canvas.getContext("2d");
  const isInBox = ({ box }) => x >= box[0] && x <= box[0] + box[2] && y >= box[1] && y <= box[1] + box[3];
  return state.scene.tiles.findLast((tile) => isInBox(tile) && context.isPointInPath(tile.path, x, y, "evenodd"));
}

// Drawing.

const sum = (colours) => colours.reduce((total, { count }) => total + count, 0);

/** By default the tiles are coloured if a few captions cover most of them, as when they come from a list. */
function isByCaption() {
  const { tiles, colours } = state.scene, captioned = tiles.filter((tile) => tile.caption).length;
  return state.view.byCaption ?? (sum(colours) >= 2 * colours.length && sum(colours) > 0.7 * captioned);
}

/** Tints each tile, on a layer of its own so that nothing is tinted twice. Those that the list leaves out are dimmed. */
function tints(tiles, transform, scale) {
  const layer = new OffscreenCanvas(canvas.width, canvas.height), context = layer.getContext("2d"), ids = state.list?.ids ?? [];
  const listed = new Set(isRanked() ? ids.slice(0, Math.ceil(ids.length / 10)) : ids), byCaption = isByCaption();
  const colourOf = new Map(state.scene.colours.map(({ caption, colour }) => [caption, colour]));
  const tint = ({ id, caption, isChecked }) => {
    if (!listed.has(id)) return "rgb(10 14 20 / 0.65)";
    if (byCaption) return caption ? `${colourOf.get(caption) ?? OTHER}90` : "transparent";
    return isChecked ? "rgb(40 220 120 / 0.4)" : "transparent";
  };
  context.setTransform(transform);
  for (const tile of tiles) {
    Object.assign(context, { globalCompositeOperation: "destination-out", fillStyle: "#000" }).fill(tile.path, "evenodd");
    Object.assign(context, { globalCompositeOperation: "source-over", fillStyle: tint(tile) }).fill(tile.path, "evenodd");
  }
  const stroke = (tile, strokeStyle, width) => Object.assign(context, { strokeStyle, lineWidth: width / scale }).stroke(tile.path);
  for (const tile of tiles) if (tile.box[2] * scale > 8) stroke(tile, "rgb(255 255 255 / 0.3)", 1);
  for (const tile of tiles) if (byCaption && tile.isChecked) stroke(tile, "#28dc78", 2.5);
  for (const tile of tiles) if (tile.id === state.view.pointed) stroke(tile, "#fff", 2);
  return layer;
}

function drawCanvas() {
  Object.assign(canvas, { width: canvas.clientWidth * devicePixelRatio, height: canvas.clientHeight * devicePixelRatio });
  if (!canvas.width || !canvas.height || !overview().naturalWidth) return;
  const { scale, left, top } = placement(), { size, version } = state.scene, context = canvas.getContext("2d");
  const transform = new DOMMatrix().scale(devicePixelRatio).translate(left, top).scale(scale);
  const isInView = ({ box: [x, y, width, height] }) =>
    left + (x + width) * scale > 0 && left + x * scale < canvas.clientWidth && top + (y + height) * scale > 0 && top + y * scale < canvas.clientHeight;
  const tiles = state.scene.tiles.filter(isInView);
  context.setTransform(transform);
  context.drawImage(overview(), 0, 0, ...size);
  // Where the overview would be blurred, the tiles' own pictures are drawn over it.
  const isBlurred = overview().naturalWidth < size[0] && overview().naturalWidth < (size[0] * scale) / 1.5;
  for (const { id, box } of isBlurred && tiles.length <= MOST_PICTURES / 2 ? tiles : []) {
    const own = picture(pictureOf({ id, version: `${version}-${box.join("-")}` }, "small"));
    if (own.naturalWidth && !state.about.collection.has_polygons) context.drawImage(own, ...box);
  }
  context.resetTransform();
  context.drawImage(tints(tiles, transform, scale), 0, 0);
}

function legend() {
  const pointed = state.scene.tiles.find((tile) => tile.id === state.view.pointed);
  if (state.scene.error || (overview().complete && !overview().naturalWidth)) return "This scene cannot be drawn. Choose Failed above to see why.";
  if (!overview().complete) return "Drawing the overview…";
  if (pointed) return pointed.caption ?? "No caption yet.";
  const noun = nounOf(state.about.collection);
  return `Point at a ${noun} to read its caption, and click to check it. Checked ${noun}s ${isByCaption() ? "have a green edge" : "are green"}.`;
}

function keyOf({ caption, count, colour }) {
  const swatch = element("i");
  swatch.style.background = colour;
  return element("li", { title: caption }, swatch, element("bdi", {}, caption), element("span", { className: "quiet" }, number(count)));
}

onDrawCollection(() => {
  const { scene, view, list } = state;
  set("#scene", { hidden: !scene });
  const from = [scene, view, list];
  if (!scene || from.every((part, place) => part === drawnFrom[place])) return;
  drawnFrom = from;
  Object.assign(canvas.style, { aspectRatio: scene.size.join(" / "), touchAction: view.zoom > 1 ? "none" : "pan-y" });
  set("#scene figcaption", { textContent: legend() });
  set("#by-caption", { checked: isByCaption() });
  for (const button of ["#zoom-out", "#zoom-fit"]) set(button, { disabled: view.zoom === 1 });
  const others = scene.tiles.filter((tile) => tile.caption).length - sum(scene.colours);
  const keys = [...scene.colours, ...(others ? [{ caption: "Others", count: others, colour: OTHER }] : [])];
  fill("#colours", isByCaption() ? keys : [], (own) => own.map(keyOf));
  drawCanvas();
});

follow(() => [sceneOf()?.id, state.progress.run, state.progress.version], loadScene);

// Events.

const point = (tile) => (tile?.id ?? null) !== state.view.pointed && patch("view", { pointed: tile?.id ?? null });

canvas.onpointerdown = (event) => {
  if (!pointers.size) dragged = 0;
  pointers.set(event.pointerId, [event.offsetX, event.offsetY]);
  canvas.setPointerCapture(event.pointerId);
};
canvas.onpointermove = (event) => {
  const before = pointers.get(event.pointerId), now = [event.offsetX, event.offsetY];
  if (!before) return point(tileAt(event));
  pointers.set(event.pointerId, now);
  const shift = [now[0] - before[0], now[1] - before[1]], other = [...pointers.values()].find((own) => own !== now);
  const distance = ([x, y]) => Math.hypot(x - other[0], y - other[1]) || 1;
  dragged += Math.hypot(...shift);
  if (other) moveView(distance(now) / distance(before), other);
  else moveView(1, undefined, shift);
};
canvas.onpointerup = canvas.onpointercancel = (event) => pointers.delete(event.pointerId);
canvas.onpointerleave = () => point(undefined);
canvas.onclick = (event) => dragged < DRAG && tileAt(event) && edit(tileAt(event).id);
canvas.onwheel = (event) => {
  if (event.deltaY > 0 && state.view.zoom === 1) return; // The page scrolls on.
  event.preventDefault();
  moveView(2 ** (-Math.sign(event.deltaY) * Math.min(0.5, Math.abs(event.deltaY) / (event.deltaMode ? 6 : 200))), [event.offsetX, event.offsetY]);
};
canvas.onkeydown = (event) => {
  const factor = { "+": 2, "=": 2, "-": 0.5 }[event.key];
  const shift = { ArrowLeft: [80, 0], ArrowRight: [-80, 0], ArrowUp: [0, 80], ArrowDown: [0, -80] }[event.key];
  if ((!factor && !shift) || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  moveView(factor ?? 1, undefined, shift);
};
$("#zoom-in").onclick = () => moveView(2);
$("#zoom-out").onclick = () => moveView(0.5);
$("#zoom-fit").onclick = () => moveView(0);
$("#by-caption").onchange = ({ target }) => patch("view", { byCaption: target.checked });
new ResizeObserver(() => patch("view", {})).observe(canvas);
addEventListener("pagehide", () => state.progress && keep("view", { ...state.view, pointed: null }));
