"""Reads labelled polygons over scenes as a dataset. Their pictures are cut into the cache, with all their bands."""

import math
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from modcap.data.annotations.rows import column_places, name_of
from modcap.data.images.ground import Ground
from modcap.data.images.parcels import MIN_COVER, Parcel, blank_pixels, find_parcels, isolated
from modcap.data.images.picture import DATA_REVISION, find_images, named_errors
from modcap.data.images.rasters import open_raster
from modcap.data.images.rendering import empty_pixels
from modcap.data.polygons import Layer
from modcap.data.records import Record, folded, split_name
from modcap.errors import DataError, suggest, summarize
from modcap.utils.cache import cache_entry, making
from modcap.utils.console import log, track
from modcap.utils.files import atomic, digest

_SUFFIXES = {".gpkg", ".shp", ".geojson", ".geojsonl", ".fgb", ".kml", ".kmz", ".gml", ".gdb", ".tab", ".mif", ".zip"}
_MAX_TILE = 512  # Pixels. Where most polygons are longer, they are cut into tiles of this side.
_LARGE = 2  # A polygon that is so many times as long as the usual one is cut into tiles.
_TILES_EACH = 16  # One large polygon must not outweigh all the others.


def is_polygon_file(path: Path) -> bool:
    """Tell a vector file by its name, which may be ``FILE:LAYER``; or by its start, if it is GeoJSON named .json."""
    if path.suffix.lower() == ".json" and path.is_file():
        with path.open("rb") as file:
            return b'"FeatureCollection"' in file.read(256)
    return any(Path(name).suffix.lower() in _SUFFIXES for name in (path.name, path.name.rpartition(":")[0]))


def read_labelled_polygons(path: Path, scenes: Path | None, columns: Mapping[str, str]) -> list[Record]:
    """Give a record for each polygon, or for each tile of a large one. One polygon's tiles stay in one split.

    Args:
        scenes: The raster that the polygons lie over, or a folder of rasters.
    """
    layer = Layer(path)
    if scenes is None:
        raise DataError(f"{path} has polygons. Name the raster that they lie over, as in --images scene.tif.")
    fields = _fields_by_role(layer, columns)
    labels = {f.id: {role: name_of(f.fields[name]) for role, name in fields.items()} for f in layer.features}
    reasons = {f.id: f.fault or "it lies outside every scene" for f in layer.features}
    reasons |= {id: f"it has no {fields['caption']}" for id, own in labels.items() if not own["caption"]}

    parcels: dict[Path, tuple[Ground, list[Parcel]]] = {}
    for scene in find_images(scenes):
        with named_errors(scene):
            scene.stat()
            ground = Ground(scene)
            parcels[scene] = (
                ground,
                [each for each in find_parcels(layer, ground) if labels[each.feature.id]["caption"]],
            )
    lengths = [_length(parcel, ground) for ground, own in parcels.values() for parcel in own]
    if not lengths:
        raise DataError(f"no labelled polygon of {path} lies in {scenes}. Check both, and their coordinate systems.")

    records, used = [], set()
    for scene, (ground, own) in parcels.items():
        side = min(median(lengths), _MAX_TILE * max(ground.middle_pixel))
        pieces = [piece for parcel in own for piece in _pieces(parcel, ground, side)]
        with named_errors(scene), open_raster(scene) as raster:
            for piece in track(pieces, "Cutting examples"):
                id, (left, top, _, _) = piece.feature.id, piece.window
                try:
                    file = _cut(scene, raster, ground, piece)
                except ValueError as error:
                    reasons[id] = str(error)
                    continue
                name = f"{scene.relative_to(scenes).as_posix() if scenes.is_dir() else scene.name}/{id}/{left}-{top}"
                records.append(_record(name, file, labels[id], id))
                used.add(id)
    left_out = [f"{feature}: {reasons[feature.id]}" for feature in layer.features if feature.id not in used]
    if not records:
        raise DataError(f"no polygon of {path} can be learned from: {summarize(left_out, 5, '; ')}.")
    if left_out:
        log(
            "\n- ".join(
                [f"{path}: left out {len(left_out)} of {len(labels)} features:", summarize(left_out, 50, "\n- ")]
            )
        )
    log(f'{path}: cut {len(records)} examples from {len(used)} polygons, captioned by their "{fields["caption"]}".')
    return records


def _fields_by_role(layer: Layer, named: Mapping[str, str]) -> dict[str, str]:
    """Find each role's field as a table's column is found. The caption is else the class, or the only text."""
    names = [name for name in layer.features[0].fields if any(name_of(f.fields[name]) for f in layer.features)]
    places = column_places(names, named)
    for role, name in named.items():
        if not places[role]:
            raise DataError(f'{layer} has no field "{name}" with values. {suggest(name, names)}')
    fields = {role: names[places[role][0]] for role in ("caption", "scene", "split", "group") if places[role]}
    texts = [name for name in names if any(isinstance(f.fields[name], str) for f in layer.features)]
    # Beside a class, a field such as "comment" or "description" holds notes on a few polygons.
    is_meant = "caption" in named or fields.get("caption", "").lower() == "caption"
    if "scene" in fields and not is_meant:
        fields["caption"] = fields["scene"]
    if "caption" not in fields and len(texts) == 1:
        fields["caption"] = texts[0]
    if "caption" not in fields:
        known = summarize(names, 12) or "none has values"
        raise DataError(f"{layer}: which field is the label? Name it with --columns caption=NAME ({known}).")
    return fields


def _record(name: str, file: Path, labels: Mapping[str, str], feature: int) -> Record:
    scene = folded(labels.get("scene", labels["caption"])) or None
    group = folded(labels.get("group", "")) or f"feature {feature}"
    return Record(name, file, (labels["caption"],), split_name(labels.get("split", "")) or None, scene, group=group)


def _length(parcel: Parcel, ground: Ground) -> float:
    """Measure the side in metres of a parcel's picture."""
    across, down = ground.pixel_size(parcel.window)
    return max(parcel.window.width * across, parcel.window.height * down)


def _pieces(parcel: Parcel, ground: Ground, side: float) -> Iterator[Parcel]:
    """Give a parcel whole; or, if it is large, its fullest tiles of ``side`` metres, spread over it."""
    import shapely

    if _length(parcel, ground) < _LARGE * side:
        yield parcel
        return
    left, top, width, height = parcel.window
    across, down = (max(1, round(side / pixel)) for pixel in ground.pixel_size(parcel.window))
    xs, ys = np.transpose(list(product(range(left, left + width, across), range(top, top + height, down))))
    parts = shapely.intersection(shapely.box(xs, ys, xs + across, ys + down), parcel.outline)
    fullest = parts[shapely.area(parts) >= 0.75 * shapely.area(parts).max()]
    for part in fullest[:: math.ceil(len(fullest) / _TILES_EACH)]:
        yield Parcel(parcel.feature, part.buffer(0), 1)


def _cut(scene: Path, raster: Any, ground: Ground, parcel: Parcel) -> Path:
    """Give the file of a parcel's picture, as ``--polygons`` would show it. It is written if the cache lacks it.

    Raises:
        ValueError: The parcel makes no example, and why.
    """
    pixel_size = ground.pixel_size(parcel.window)
    parcel.check_size(pixel_size, judged=None)
    status, (left, top, width, height) = scene.stat(), parcel.window
    key = digest([DATA_REVISION, str(scene.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    folder = cache_entry("embedded", key)
    file = folder / digest(parcel.outline.wkb_hex) / f"feature-{parcel.feature.id}.tif"
    if file.exists():
        return file

    values = np.moveaxis(raster.read(window=((top, top + height), (left, left + width)), masked=True), 0, 2)
    colours = values[..., [role.name != "alpha" for role in raster.colorinterp]]
    inside = parcel.inside(parcel.window)
    if (cover := parcel.cover(inside, blank_pixels(colours))) < MIN_COVER:
        raise ValueError(f"only {cover:.0%} of it lies on pixels that have data")
    picture = isolated(values, inside & ~empty_pixels(colours), pixel_size)
    corner = left - (picture.shape[1] - width) // 2, top - (picture.shape[0] - height) // 2
    with making(folder), atomic(file) as partial:
        _write(partial, picture, raster, ground, corner)
    return file


def _write(path: Path, picture: np.ndarray, source: Any, ground: Ground, corner: tuple[int, int]) -> None:
    """Write ``(height, width, bands)`` as a GeoTIFF that is shown and placed as its ``source`` is at that corner."""
    import rasterio

    origin, right, below = ground.coordinates(np.add(corner, [(0, 0), (1, 0), (0, 1)]))
    transform = rasterio.Affine(*np.column_stack([right - origin, below - origin, origin]).flat)
    height, width, count = picture.shape
    # GDAL would take any fourth band of bytes for alpha.
    options = {"compress": "deflate", "alpha": "unspecified"}
    with rasterio.open(
        path, "w", "GTiff", width, height, count, ground.crs, transform, picture.dtype, **options
    ) as file:
        if source.colorinterp[0].name == "palette":
            file.write_colormap(1, source.colormap(1))
        file.colorinterp, file.scales, file.offsets = source.colorinterp, source.scales, source.offsets
        file.write(np.moveaxis(picture, 2, 0))
