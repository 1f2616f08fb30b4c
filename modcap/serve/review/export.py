"""Exports the review's captions: in the formats of ``modcap caption``, or as a training set with its commands."""

import io
import json
import platform
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile

from modcap.data.images.ground import size_on_ground
from modcap.data.images.windows import Window
from modcap.errors import DataError, MissingExtraError
from modcap.inference.rows import feature_fields, under_free_names
from modcap.inference.types import Place
from modcap.inference.writers.base import Row, output_endings, writer_for
from modcap.inference.writers.tables import CSV
from modcap.serve.review.items import Item
from modcap.serve.review.order import even_sample
from modcap.serve.review.parts import Parts
from modcap.serve.review.pictures import Pictures
from modcap.serve.settings import Settings
from modcap.utils.console import printable
from modcap.utils.files import digest

_GROUP_COLUMN = "area"  # Not "scene", which in an annotation table is the image's class.
_PLAIN_ON_WINDOWS = re.compile(r"[\w./\\:=-]+")
# Even between double quotes, cmd expands %NAME%, and PowerShell expands $NAME, obeys ` and ends at a curly quote.
_UNQUOTABLE_ON_WINDOWS = re.compile(r'%.+%|\$(?!\\|$)|[`"“”„]')
_PLACEHOLDERS = {
    "FOLDER": "the images' folder",
    "DATABASE": "the file that --db named",
    "CAPTIONS": "what --captions named",
    "AREA": "the file that --area named",
    "POLYGONS": "the file that --polygons named",
}
_FILES_TRIED_FOR_A_PLACE = 200


def formats(files: Sequence[Path]) -> dict[str, str | None]:
    """Give each format's ending, with the reason why it cannot work for these files, if there is one."""
    reasons: dict[str, str | None] = {}
    has_a_place = None
    for ending in output_endings():
        try:
            needs_place = writer_for(Path(f"captions{ending}")).needs_place
        except MissingExtraError as error:
            reasons[ending] = str(error)
            continue
        if needs_place and has_a_place is None:
            rasters = [file for file in files if file.suffix.lower() not in (".jpg", ".jpeg", ".png")]
            tried = (file for own in (rasters, list(files)) for file in even_sample(own, _FILES_TRIED_FOR_A_PLACE))
            has_a_place = any(map(size_on_ground, tried))
        reasons[ending] = "a map needs images with a coordinate system." if needs_place and not has_a_place else None
    return {ending.removeprefix("."): reason for ending, reason in reasons.items()}


def write_captions(path: Path, items: Sequence[Item], pictures: Pictures, parts: Parts) -> int:
    """Write a row for each of the items' captions, in the format of the path's suffix, and count the items written.

    A map leaves out those that have no place on the ground.
    """
    writer = writer_for(path)
    if isinstance(writer, CSV):
        writer.has_mark = True  # The browser may be on Windows, whatever the server is on.
    if layer := parts.tiling.polygons:
        writer.field_types = under_free_names(_apart_from_checked(layer.field_types))
    placed: list[tuple[Item, Row]] = [(item, {}) for item in items]
    if writer.needs_place:
        placed = [(item, writer.place_fields(place)) for item, place in _places(items, pictures, parts)]
    if not placed:
        raise DataError("the captioned images have no coordinate system, so there is no map. Choose CSV or JSON.")
    writer.write(path, (row | place for item, place in placed for row in _rows(item, parts)))
    return len(placed)


def training_file(checked: Sequence[Item], tiled: bool) -> str:
    """Name a training set by what it holds.

    A browser renames a second download of one name, and the commands would then train on the first.
    """
    content = digest([(item.name, item.fingerprint, item.window, item.own) for item in checked])
    return f"checked-{len(checked)}-{content[:6]}.{'zip' if tiled else 'jsonl'}"


def write_training_set(path: Path, items: Sequence[Item], pictures: Pictures) -> None:
    """Write the checked captions as JSON lines, which unlike a table keep every caption as it is.

    Tiles have no files of their own, so they go in a ZIP with those lines.
    """
    if path.suffix != ".zip":
        writer_for(path).write(path, ({"image": item.name, "captions": item.own} for item in items))
        return
    area_of = areas([(printable(item.name), item.window) for item in items if item.window])
    with ZipFile(path, "w") as archive:
        lines = []
        for item in items:
            png = io.BytesIO()
            pictures.picture(item).save(png, "PNG")
            archive.writestr(f"{item.id}.png", png.getvalue())
            source = printable(item.name)
            area = area_of[source, item.window] if item.window else source
            row = {"image": f"{item.id}.png", "captions": item.own, "source": source, _GROUP_COLUMN: area}
            lines.append(json.dumps(row, ensure_ascii=False))
        archive.writestr("captions.jsonl", "\n".join(lines) + "\n")


def areas(tiles: Sequence[tuple[str, Window]]) -> dict[tuple[str, Window], str]:
    """Name the group of each tile, which is given as its scene's name and its window.

    A group is a whole scene. But a scene with over a third of the tiles could leave too few for the other splits, so
    it is cut into rectangles with at most a fifth each.
    """
    area_of = {}
    for scene, own in groupby(sorted(tiles), lambda tile: tile[0]):
        windows = [window for _, window in own]
        parts = _rectangles(windows, max(1, len(tiles) // 5)) if len(windows) > len(tiles) / 3 else [windows]
        for number, part in enumerate(parts, 1):
            for window in part:
                area_of[scene, window] = f"{scene}, part {number}" if len(parts) > 1 else scene
    return area_of


def _rectangles(windows: list[Window], max_tiles: int) -> list[list[Window]]:
    """Cut between rows or columns, again and again, until no part has over ``max_tiles``."""
    if len(windows) <= max_tiles:
        return [windows]
    cuts = []
    for spans in ([(w.left, w.left + w.width) for w in windows], [(w.top, w.top + w.height) for w in windows]):
        ordered = sorted(zip(spans, windows, strict=True))
        extent = max(spans)[1] - min(spans)[0]
        for count in range(1, len(ordered)):
            (start, end), (next_start, _) = ordered[count - 1][0], ordered[count][0]
            if next_start > start:
                # The best cut parts no tiles that share pixels, as a scene's last two rows do. Next, it crosses the
                # longer side, which parts the fewest neighbours. Next, it is near the middle.
                cost = (next_start < end, -extent, abs(len(ordered) - 2 * count))
                cuts.append((cost, count, ordered))
    _, count, ordered = min(cuts, key=lambda cut: cut[0])
    windows = [window for _, window in ordered]
    return _rectangles(windows[:count], max_tiles) + _rectangles(windows[count:], max_tiles)


def _rows(item: Item, parts: Parts) -> Iterator[Row]:
    fields = item.window._asdict() if item.window else {}
    if feature := parts.feature(item):
        fields = feature_fields(feature.id, _apart_from_checked(feature.fields))
    for caption in item.captions:
        yield {"image": item.name, **fields, "caption": caption, "checked": item.is_checked}


def _apart_from_checked(own: Row) -> Row:
    """Rename a layer's field that has the name of the review's own."""
    return {f"source_{name}" if name.lower() == "checked" else name: value for name, value in own.items()}


def _places(items: Iterable[Item], pictures: Pictures, parts: Parts) -> Iterator[tuple[Item, Place]]:
    for _, group in groupby(items, lambda item: item.file):
        own = list(group)
        with pictures.file_of(own[0]) as path:
            places = parts.places(path, own)
        yield from places


class Commands(NamedTuple):
    """Lines for a terminal, and a ``note`` that says what to put for any placeholder in them."""

    lines: list[str]
    note: str


def next_commands(settings: Settings, config: str, file: str, hide_paths: bool) -> Commands:
    """Give the commands that train ``config`` on the downloaded ``file``, and serve the new model on this review.

    A placeholder stands for each path if ``hide_paths`` is set, and for a path that cannot be quoted.
    """
    notes = []

    def path_or(placeholder: str, path: Path | None) -> str:
        if not hide_paths and _can_be_quoted(str(path)):
            return str(path)
        notes.append(f"For {placeholder}, put the path of {_PLACEHOLDERS[placeholder]}.")
        return placeholder

    rendering = [
        f"--{flag}={','.join(map(str, settings.loading[flag]))}"
        for flag in ("bands", "stretch")
        if settings.loading.get(flag)
    ]
    name, folder = Path(file).stem, path_or("FOLDER", settings.folder)
    run = f"runs/{name}"
    train, serve = ["modcap", "train", config], ["modcap", "serve", f"{run}/model", folder, *rendering]
    files = {"db": "DATABASE", "captions": "CAPTIONS", "area": "AREA", "polygons": "POLYGONS"}
    for flag, placeholder in files.items():
        if path := getattr(settings, flag):
            serve += [f"--{flag}", path_or(placeholder, path)]
    for flag in ("tile", "overlap"):
        if length := getattr(settings, flag):
            serve += [f"--{flag}", str(length)]
    if settings.columns:
        serve += ["--columns", *(f"{role}={name}" for role, name in settings.columns.items())]
    if file.endswith(".zip"):
        commands = [
            ["python", "-m", "zipfile", "--extract", file, name],
            [*train, "--data", f"{name}/captions.jsonl", "--group-by", _GROUP_COLUMN, "--work-dir", run],
            serve,
        ]
    else:
        commands = [[*train, "--data", file, "--images", folder, *rendering, "--work-dir", run], serve]
    return Commands([" ".join(map(_quoted, command)) for command in commands], " ".join(notes))


def _can_be_quoted(word: str) -> bool:
    if platform.system() == "Windows" and _UNQUOTABLE_ON_WINDOWS.search(word):
        return False
    return printable(word) == word


def _quoted(word: str) -> str:
    """Quote ``word`` for a POSIX shell, or on Windows for cmd and PowerShell alike."""
    if platform.system() != "Windows":
        return shlex.quote(word)
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    # A single backslash at the end would escape the closing quote.
    return f'"{word}\\"' if word.endswith("\\") else f'"{word}"'
