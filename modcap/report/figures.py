"""Draws training curves and attention figures."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from PIL import Image

from modcap.data.images.picture import resize_longest
from modcap.inference.types import Attention
from modcap.utils.overwriting import output_file

LINE_COLOURS = {"val": "#2563a8", "train": "#1a7a4c", "kept": "#b45309"}
_BOX_COLOUR = "#00e5ff"
_COLUMNS = 5
_MAX_BOXES = 3
_TITLE_WIDTH = 100
_TAG_HEIGHT = 0.065  # Of a picture's longer side.


def curve(epochs: Sequence[float], values: Sequence[float], split: str, kept_epoch: float) -> bytes:
    """Draw a line of ``train`` or ``val`` over the epochs as SVG, with a dashed one at the kept epoch."""
    figure = Figure((3.2, 1.9), layout="constrained")
    axes = figure.subplots()
    marker = "o" if split == "val" else None
    axes.plot(epochs, values, color=LINE_COLOURS[split], linewidth=1.5, marker=marker, markersize=3, gid="values")
    axes.axvline(kept_epoch, color=LINE_COLOURS["kept"], linewidth=1.2, linestyle="--", gid="kept")
    axes.set_xlabel("epoch", fontsize=8)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def strongest_regions(attention: Attention, word: int) -> list[tuple[list[float], float, str]]:
    """Give the few boxes that a word looked at most, each with its weight relative to the first, and its tag."""
    weights = attention.regions[word]
    best, most = weights.argsort()[::-1][:_MAX_BOXES], weights.max(initial=1e-9)
    return [(attention.boxes[n].tolist(), float(weights[n] / most), _tag(attention, n)) for n in best]


def _tag(attention: Attention, region: int) -> str:
    """Write a box's label and score, as in "dog 0.98". A box with no label gets none, as its score may be a filler."""
    if not attention.labels:
        return ""
    label = attention.labels[region]
    name = f"class {label}" if label.isdecimal() else label
    return name if attention.scores is None else f"{name} {attention.scores[region]:.2f}"


def draw_attention(path: Path, image: Image.Image, text: str, attention: Attention) -> None:
    """Draw the image, then one panel for each word: a heat map for the grid, and tagged boxes for regions.

    The suffix of ``path`` chooses between PNG and PDF.
    """
    words, image = text.split(), resize_longest(image, 320)
    rows = math.ceil((len(words) + 1) / _COLUMNS)
    figure = Figure((2 * _COLUMNS, rows * (0.35 + 2 * min(1, image.height / image.width)) + 0.4), layout="constrained")
    # Matplotlib's own wrapping reads what lies between two dollar signs as a formula.
    figure.suptitle(textwrap.fill(text, _TITLE_WIDTH), parse_math=False)
    width, height = image.size
    panels = [figure.add_subplot(rows, _COLUMNS, n + 1) for n in range(len(words) + 1)]
    for axes in panels:
        axes.imshow(image, extent=(0, width, height, 0))
        axes.set_axis_off()
    for number, (axes, word) in enumerate(zip(panels[1:], words, strict=True)):
        axes.set_title(word, parse_math=False, fontsize=11)
        if attention.grid is not None:
            heat = attention.grid[number]
            axes.imshow(heat, "inferno", vmin=0, alpha=0.55, extent=(0, width, height, 0), interpolation="bicubic")
        _draw_regions(axes, strongest_regions(attention, number))
    # Publishers refuse the Type 3 fonts that Matplotlib would put in a PDF.
    with output_file(path) as partial, warnings.catch_warnings(), rc_context({"pdf.fonttype": 42}):
        warnings.filterwarnings("ignore", "Glyph")  # One warning for each sign of a script that the font lacks.
        figure.savefig(partial, format=path.suffix[1:], dpi=200 if path.suffix == ".pdf" else 100)


def _draw_regions(axes: Axes, regions: Sequence[tuple[list[float], float, str]]) -> None:
    """Draw boxes on a picture. A tag goes above its box, on the nearest line that has no tag yet."""
    width, height = axes.get_xlim()[1], axes.get_ylim()[0]
    line = _TAG_HEIGHT * max(width, height)
    free = [line * n for n in range(int(height / line))]
    for (left, top, right, bottom), weight, tag in regions:
        corner, size = (left * width, top * height), ((right - left) * width, (bottom - top) * height)
        axes.add_patch(Rectangle(corner, *size, fill=False, color=_BOX_COLOUR, lw=2, alpha=weight))
        if tag and free:
            y = free.pop(int(np.abs(np.array(free) + line - corner[1]).argmin()))
            x, side = (left, "left") if left < 0.5 else (right, "right")
            strength = max(weight, 0.6)  # Fainter than this, it could not be read.
            plate = {"facecolor": _BOX_COLOUR, "edgecolor": "none", "alpha": strength, "pad": 1}
            axes.text(x * width, y, tag, size=7, ha=side, va="top", bbox=plate, parse_math=False, in_layout=False)
