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

from modcap.data.images.formats import open_image
from modcap.data.images.windows import Window
from modcap.inference.geo import Georeference
from modcap.inference.writers.base import Row, Writer, writer_for
from modcap.inference.writers.tables import CSV
from modcap.serve.review.pictures import Pictures
from modcap.serve.review.store import Item
from modcap.serve.settings import Settings
from modcap.utils.console import printable
from modcap.utils.files import digest

_GROUP_COLUMN = "area"  # Not "scene", which in an annotation table is the image's class.
_PLAIN_ON_WINDOWS = re.compile(r"[\w./\\:=-]+")
# Even between double quotes, cmd expands %NAME%, and PowerShell expands $NAME, obeys ` and ends at a curly quote.
_UNQUOTABLE_ON_WINDOWS = re.compile(r'%.+%|\$(?!\\|$)|[`"“”„]')
_PLACEHOLDERS = {"FOLDER": "the images' folder", "DATABASE": "the file that --db named"}


def write_captions(path: Path, items: Iterable[Item], pictures: Pictures) -> None:
    """Write each item's checked caption, or else the model's, in the format of the path's suffix."""
    writer = writer_for(path)
    if isinstance(writer, CSV):
        writer.has_mark = True  # The browser may be on Windows, whatever the server is on.
    writer.write(path, _placed(items, pictures, writer) if writer.needs_place else map(_row, items))


def training_file(checked: Sequence[Item], tiled: bool) -> str:
    """Name a training set by what it holds.

    A browser renames a second download of one name, and the commands would then train on the first.
    """
    content = digest([(item.name, item.fingerprint, item.window, item.checked) for item in checked])
    return f"checked-{len(checked)}-{content[:6]}.{'zip' if tiled else 'jsonl'}"


def write_training_set(path: Path, items: Sequence[Item], pictures: Pictures) -> None:
    """Write the checked captions as JSON lines, which unlike a table keep every caption as it is.

    Tiles have no files of their own, so they go in a ZIP with those lines.
    """
    if path.suffix != ".zip":
        writer_for(path).write(path, ({"image": item.name, "captions": [item.checked]} for item in items))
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
            row = {"image": f"{item.id}.png", "captions": [item.checked], "source": source, _GROUP_COLUMN: area}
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


def _row(item: Item) -> Row:
    window = item.window._asdict() if item.window else {}
    return {"image": item.name, **window, "caption": item.checked or item.caption, "checked": item.checked is not None}


def _placed(items: Iterable[Item], pictures: Pictures, writer: Writer) -> Iterator[Row]:
    """Give each item's row with its place on the ground."""
    for _, group in groupby(items, lambda item: item.file):
        own = list(group)
        with pictures.file_of(own[0]) as path:
            with open_image(path) as reader:
                frame = reader.frame
            georeference = Georeference(path)
            places = [(item, georeference.place(frame.stored(item.window or frame.whole()))) for item in own]
        yield from (_row(item) | writer.place_fields(place) for item, place in places)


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
    if settings.db:
        serve += ["--db", path_or("DATABASE", settings.db)]
    if settings.tile:
        commands = [
            ["python", "-m", "zipfile", "--extract", file, name],
            [*train, "--data", f"{name}/captions.jsonl", "--group-by", _GROUP_COLUMN, "--work-dir", run],
            [*serve, "--tile", str(settings.tile)],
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
