"""Chooses a map's colours, which a GeoPackage's style and the preview share, and writes them for QGIS."""

from collections import Counter
from itertools import pairwise
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from modcap.inference.writers.base import Row
from modcap.utils.console import printable

OPACITY = 0.6
_OTHER = "#9e9e9e"
# Matplotlib's tab20, the strong colours first and less its greys; then the darker half of tab20b.
_COLOURS = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#bcbd22", "#17becf"),
    *("#aec7e8", "#ffbb78", "#98df8a", "#ff9896", "#c5b0d5", "#c49c94", "#f7b6d2", "#dbdb8d", "#9edae5"),
    *("#393b79", "#637939", "#8c6d31", "#843c39", "#7b4173", "#6b6ecf", "#b5cf6b", "#e7ba52", "#d6616b", "#ce6dbd"),
)
_RAMP = ("#440154", "#3b528b", "#21918c", "#5ec962", "#fde725")  # Viridis.


class Swatch(NamedTuple):
    """One line of a legend. It stands for a ``caption``, for a range of ``scores``, or else for all other captions."""

    label: str
    colour: str
    caption: str | None = None
    scores: tuple[float, float] | None = None

    def covers(self, row: Row) -> bool:
        if self.scores:
            return row["confidence"] <= self.scores[1]
        return self.caption in (None, row["caption"])


def legend(captions: Counter[str], best_confidence: float) -> list[Swatch]:
    """Give each of the commonest captions a colour. Where there is only one, as in a search, colour by its score.

    A row takes the first swatch that ``covers`` it.

    Args:
        best_confidence: The highest of any row, or 0 if they have none. The scores' colours end there, so that a
            search that fits nowhere well still shows where it fits best.
    """
    if len(captions) == 1 and best_confidence:
        ranges = list(pairwise(np.linspace(0, best_confidence, len(_RAMP) + 1).tolist()))
        labels = [f"{next(iter(captions))}: {low:.2g} to {high:.2g}" for low, high in ranges]
        return [Swatch(label, colour, None, own) for label, colour, own in zip(labels, _RAMP, ranges, strict=True)]
    common = sorted((caption for caption, _ in captions.most_common(len(_COLOURS))), key=str.casefold)
    swatches = [Swatch(caption, colour, caption) for caption, colour in zip(common, _COLOURS, strict=False)]
    return [*swatches, Swatch("other captions", _OTHER)] if len(captions) > len(common) else swatches


def qgis_style(swatches: list[Swatch]) -> str:
    """Write a legend in QML, the format of QGIS's styles."""
    is_graduated = swatches[0].scores is not None
    style = Element("qgis", version="3.28.0", styleCategories="Symbology")
    kind, field = ("graduatedSymbol", "confidence") if is_graduated else ("categorizedSymbol", "caption")
    renderer = SubElement(style, "renderer-v2", type=kind, attr=field)
    classes, symbols = SubElement(renderer, "ranges" if is_graduated else "categories"), SubElement(renderer, "symbols")
    for number, swatch in enumerate(swatches):
        shared = {"label": printable(swatch.label), "symbol": str(number), "render": "true"}
        if swatch.scores:
            SubElement(classes, "range", shared, lower=str(swatch.scores[0]), upper=str(swatch.scores[1]))
        else:  # To QGIS, an empty value stands for all others.
            SubElement(classes, "category", shared, value=printable(swatch.caption or "", keep="\n\t"))
        symbol = SubElement(symbols, "symbol", name=str(number), type="fill", alpha=str(OPACITY))
        options = SubElement(SubElement(symbol, "layer", {"class": "SimpleFill"}), "Option", type="Map")
        colour = ",".join(map(str, [*bytes.fromhex(swatch.colour[1:]), 255]))
        for name, value in {"color": colour, "outline_color": colour, "outline_width": "0.1", "style": "solid"}.items():
            SubElement(options, "Option", name=name, type="QString", value=value)
    return tostring(style, "unicode")
