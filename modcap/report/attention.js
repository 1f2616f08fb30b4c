function drawHeat(context, grid) {
  // One pixel per cell, which the browser smooths as it enlarges them.
  const small = new OffscreenCanvas(grid[0].length, grid.length);
  const pixels = new ImageData(small.width, small.height);
  grid.flat().forEach((value, cell) => {
    const heat = value / 99;
    pixels.data.set([400 * heat, 255 * heat ** 2, 50, 150], 4 * cell);
  });
  small.getContext("2d").putImageData(pixels, 0, 0);
  context.drawImage(small, 0, 0, context.canvas.width, context.canvas.height);
}

// Writes each box's label and score above it, on the nearest line that has no tag yet.
function drawTags(context, boxes) {
  // The canvas is stretched over its picture, and the text must not be.
  const { width, height, clientWidth, clientHeight } = context.canvas;
  const line = 15, free = Array.from({ length: clientHeight / line }, (_, n) => n * line);
  context.save();
  context.scale(width / clientWidth, height / clientHeight);
  context.font = "12px system-ui, sans-serif";
  context.textBaseline = "middle";
  for (const [left, top, , , weight, tag] of boxes) {
    if (!tag || !free.length) continue;
    const length = context.measureText(tag).width + 6, x = Math.max(0, Math.min(left * clientWidth, clientWidth - length));
    const above = top * clientHeight - line, y = free.sort((a, b) => Math.abs(a - above) - Math.abs(b - above)).shift();
    context.fillStyle = `rgb(0 229 255 / ${Math.max(weight, 0.6)})`;
    context.fillRect(x, y, length, line);
    context.fillStyle = "black";
    context.fillText(tag, x + 3, y + line / 2 + 1);
  }
  context.restore();
}

function show(card, word) {
  const context = card.querySelector("canvas").getContext("2d");
  const { width, height } = context.canvas;
  context.clearRect(0, 0, width, height);
  if (!word) return;
  const { grid, boxes } = JSON.parse(word.dataset.look);
  if (grid.length) drawHeat(context, grid);
  context.lineWidth = 3;
  for (const [left, top, right, bottom, weight] of boxes) {
    context.strokeStyle = `rgb(0 229 255 / ${weight})`;
    context.strokeRect(left * width, top * height, (right - left) * width, (bottom - top) * height);
  }
  drawTags(context, boxes);
}

// Draws a word's attention over its article's picture, while the word is pointed at or has the focus.
for (const type of ["mouseover", "focusin", "mouseout", "focusout"]) {
  document.addEventListener(type, ({ target }) => {
    if (!target.matches?.("[data-look]")) return;
    const card = target.closest("article");
    show(card, type.endsWith("out") ? card.querySelector("[data-look]:focus") : target);
  });
}
