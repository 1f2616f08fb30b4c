"""Draws a job's scenes with a colour for each caption, and the legend of those colours."""

import math
import textwrap
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.path import Path as Outline
from PIL import Image

from modcap.data.images.parcels import find_parcels
from modcap.data.images.rendering import Rendering
from modcap.data.images.windows import Frame, Window
from modcap.data.polygons import Layer, Shape
from modcap.errors import ConfigError, DataError, ModcapError
from modcap.inference.rows import caption_fields
from modcap.inference.scene import Scene, open_scene
from modcap.inference.types import Tile
from modcap.inference.writers.base import Row
from modcap.inference.writers.legend import OPACITY, Swatch, legend
from modcap.utils.console import printable
from modcap.utils.overwriting import check_may_write, output_file

_MAX_SCENES = 16
_INCHES, _DPI = 8, 150  # Of the scenes together, along their longer side.
_PART = 2048  # The side of the windows in which a scene is read.
_MAX_LABEL = 48
_FEW = 2500  # Of more shapes than this, the borders would hide the scene.


def check_preview(path: Path, files: Sequence[str], overwrite: bool) -> None:
    """Refuse, before any work, a preview that cannot be drawn."""
    if path.suffix.lower() != ".png":
        raise ConfigError(f"--preview {path}: expected a file that ends in .png.")
    if len(files) > _MAX_SCENES:
        raise ConfigError(
            f"--preview draws up to {_MAX_SCENES} scenes, not {len(files):,}. Open a .gpkg in QGIS instead."
        )
    check_may_write(path, "--preview", overwrite, files)


def draw_preview(path: Path, rows: Iterable[Row], rendering: Rendering, polygons: Layer | None) -> None:
    """Draw a panel for each scene that has rows. It shows only the part that has them, so no other is read."""
    rows_of = defaultdict[str, list[Row]](list)
    for row in rows:
        rows_of[row["image"]].append(row)
    if not rows_of:
        return
    captions = Counter(row["caption"] for own in rows_of.values() for row in own)
    swatches = legend(captions, max(row.get("confidence", 0) for own in rows_of.values() for row in own))
    side = math.ceil(math.sqrt(len(rows_of)))
    figure = Figure((_INCHES, _INCHES), layout="compressed")
    for number, (file, own) in enumerate(rows_of.items(), 1):
        axes = figure.add_subplot(math.ceil(len(rows_of) / side), side, number)
        with open_scene(Path(file), rendering) as scene:
            _draw_scene(axes, scene, _outlines(scene, own, polygons), own, swatches, _INCHES * _DPI // side)
    _draw_legend(figure, swatches)
    with output_file(path) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # One warning for each sign of a script that the font lacks.
        figure.savefig(partial, format="png", dpi=_DPI, bbox_inches="tight")


def previewed(
    tiles: Iterable[Tile | ModcapError], path: Path, rendering: Rendering, polygons: Layer | None
) -> Iterator[Tile | ModcapError]:
    """Pass ``tiles`` on, and draw their preview after the last."""
    rows = []
    for tile in tiles:
        if isinstance(tile, Tile):
            place = {"image": str(tile.scene), "feature": tile.feature, **tile.window._asdict()}
            rows.append(place | caption_fields(tile.caption, with_confidence=True))
        yield tile
    draw_preview(path, rows, rendering, polygons)


def _outlines(scene: Scene, rows: list[Row], polygons: Layer | None) -> list[Outline]:
    """Give each row's feature, tile or whole image, in the scene's pixels."""
    if polygons and scene.georeference:
        parcels = {parcel.feature.id: parcel for parcel in find_parcels(polygons, scene.georeference)}
        return [_with_holes(parcels[row["feature"]].outline) for row in rows]
    whole = scene.frame.whole()._asdict()
    windows = (Window(*((whole | row)[name] for name in whole)) for row in rows)
    return [Outline(window.ring(), closed=True) for window in windows]


def _with_holes(shape: Shape) -> Outline:
    import shapely

    rings = shapely.get_rings(shapely.get_parts(shapely.orient_polygons(shape)))
    return Outline.make_compound_path(*(Outline(ring.coords, closed=True) for ring in rings))


def _draw_scene(
    axes: Axes, scene: Scene, outlines: list[Outline], rows: list[Row], swatches: list[Swatch], pixels: int
) -> None:
    corners = np.concatenate([outline.vertices for outline in outlines]).round().astype(int)
    (left, top), (right, bottom) = corners.min(axis=0).tolist(), corners.max(axis=0).tolist()
    across, down = scene.georeference.middle_pixel if scene.georeference else (1, 1)
    overview = _overview(scene, Window(left, top, right - left, bottom - top), pixels)
    # In grey, the scene does not tint the legend's colours.
    axes.imshow(
        overview.convert("L"), "gray", vmin=0, vmax=255, extent=(left, right, bottom, top), aspect=down / across
    )
    colours = [next(swatch.colour for swatch in swatches if swatch.covers(row)) for row in rows]
    border = 0.5 if len(rows) <= _FEW else 0
    shapes = PathCollection(outlines, facecolors=colours, edgecolors="white", linewidths=border, alpha=OPACITY)
    axes.add_collection(shapes, autolim=False)
    axes.set_title(printable(scene.path.name), parse_math=False, fontsize=11)
    axes.set_axis_off()


def _overview(scene: Scene, window: Window, side: int) -> Image.Image:
    """Shrink a window to at most ``side`` pixels, a part at a time. A damaged part stays black."""
    scale = min(1, side / max(window.width, window.height))
    overview = Image.new("RGB", (math.ceil(window.width * scale), math.ceil(window.height * scale)))
    for x, y, width, height in Frame(window.width, window.height).windows(_PART):
        left, top, right, bottom = (round(edge * scale) for edge in (x, y, x + width, y + height))
        with suppress(OSError, DataError):
            part = scene.window(Window(window.left + x, window.top + y, width, height)).rgb
            overview.paste(part.resize((max(1, right - left), max(1, bottom - top)), reducing_gap=2), (left, top))
    return overview


def _draw_legend(figure: Figure, swatches: list[Swatch]) -> None:
    patches = [Patch(facecolor=swatch.colour, alpha=(1 + OPACITY) / 2) for swatch in swatches]
    labels = [textwrap.fill(printable(swatch.label), _MAX_LABEL, max_lines=2, placeholder=" …") for swatch in swatches]
    drawn = figure.legend(patches, labels, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    for text in drawn.get_texts():
        text.set_parse_math(False)
