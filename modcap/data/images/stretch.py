"""Fits one stretch to a whole dataset. A stretch for each image would turn a calm sea into noise."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from modcap.data.images.formats import open_image
from modcap.data.images.picture import TRANSLUCENT, Picture, is_translucent_raster, named_errors
from modcap.data.images.reader import NO_WINDOW
from modcap.data.images.rendering import Rendering, Units, fitted_stretch
from modcap.data.records import Splits
from modcap.errors import DataError, summarize
from modcap.utils.console import log

_SAMPLE_SIZE = 100
_MAY_HAVE_PAGES = (".tif", ".tiff", ".gif", ".webp", ".apng")


def fit_rendering(given: Rendering, splits: Splits, inherited: list[Rendering]) -> dict[str, Any]:
    """Give the config's ``rendering``, with a stretch if the images need one, and a scale if they declare one.

    ``inherited`` has the renderings of the models that the run starts from.
    """
    stretch, scale = given.stretch or _fitted_stretch(given, splits), given.scale
    if stretch and any(declared := _declared_units(given, splits)):
        if any(other.is_in_stored_numbers and other.stretch == given.stretch for other in inherited):
            _check_same_units(declared)
        else:
            scale = _common_scale(given, declared)
            stretch = given.stretch or _fitted_stretch(replace(given, scale=scale), splits)
    settings = {"bands": list(given.bands or ()), "stretch": list(stretch or ()), "scale": scale}
    return {name: value for name, value in settings.items() if value}


def log_reading_notes(rendering: Rendering, splits: Splits) -> None:
    """Name the files with further pages, and the first whose transparency may be data."""
    paged, translucent, sample = [], [], set(_sample(splits))
    for file in _files(splits):
        if file.suffix.lower() in _MAY_HAVE_PAGES:
            with named_errors(file), open_image(file) as reader:
                if reader.has_further_pages:
                    paged.append(file.name)
                if file in sample and is_translucent_raster(reader, rendering):
                    translucent.append(file.name)
    if paged:
        log(f"Only the first page or frame is read of {summarize(paged)}.")
    if translucent:
        log(f"{translucent[0]} {TRANSLUCENT}")


def _fitted_stretch(rendering: Rendering, splits: Splits) -> tuple[float, float] | None:
    return fitted_stretch(Picture(file, rendering).values() for file in _sample(splits))


def _declared_units(rendering: Rendering, splits: Splits) -> dict[Units | None, Path]:
    """Give each scale and offset among the images that are stretched, with the first file that declares it."""
    declared: dict[Units | None, Path] = {}
    for file in _files(splits):
        with named_errors(file), open_image(file) as reader:
            units = reader.units(rendering)
            if units not in declared and (units or reader.values(rendering, NO_WINDOW).dtype != np.uint8):
                declared[units] = file
    return declared


def _common_scale(given: Rendering, declared: dict[Units | None, Path]) -> float:
    """Choose the scale in whose steps the stretch counts. Files that declare another are converted to it."""
    by_scale = {units.scale if units else 1: units for units in declared}
    known = None if given.scale == 1 else given.scale
    # It is then unknown what the files without a scale hold, or which scale the user's stretch was meant for.
    if len(by_scale) > 1 and (1 in by_scale or (given.stretch and not known)):
        examples = _examples({units: declared[units] for units in by_scale.values()})
        raise DataError(
            f"one stretch cannot serve these images: {examples}. Declare the same scale in all, or convert those "
            "that declare one, as with: gdal_translate -unscale -ot Float32 IN OUT"
        )
    return known or next(iter(by_scale))


def _check_same_units(declared: dict[Units | None, Path]) -> None:
    """Refuse files of different units, which a starting model's stretch in stored numbers cannot all serve."""
    if len(declared) > 1:
        raise DataError(
            f"the starting model's stretch is in stored numbers, but {_examples(declared)}. "
            "Give another --stretch, which applies each file's offset."
        )


def _examples(declared: dict[Units | None, Path]) -> str:
    examples = [f"{file.name} declares {units or 'no scale or offset'}" for units, file in declared.items()]
    return summarize(examples, 3, "; ")


def _files(splits: Splits) -> list[Path]:
    return [record.image for records in splits.values() for record in records]


def _sample(splits: Splits) -> list[Path]:
    return [record.image for record in splits["train"][:: max(1, len(splits["train"]) // _SAMPLE_SIZE)]]
