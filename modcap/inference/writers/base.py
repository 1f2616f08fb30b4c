"""The writer contract, and the writer that a file's name stands for."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, TextIO

from modcap.errors import ConfigError
from modcap.inference.types import Place
from modcap.utils.plugins import PlainRegistry

Row = dict[str, Any]

WRITERS = PlainRegistry("writers", [f"modcap.inference.writers.{name}" for name in ("tables", "maps", "sidecars")])


class Writer(ABC):
    """Base of the writers. One that is registered as ``".md"`` writes the outputs whose names end so.

    Its constructor takes nothing, and is called before any work, so a missing library is best named there.

    Attributes:
        needs_place: Whether every row needs a place on the ground. A file that has none then fails.
        is_sidecar: Whether each image gets a file of its own, with only its own row.
        field_types: With ``--polygons``, NumPy's name for the type of each of the features' own fields, such as
            ``datetime64[D]``. A row holds a date or a time as ISO 8601 text.
    """

    needs_place: ClassVar[bool] = False
    is_sidecar: ClassVar[bool] = False
    field_types: Mapping[str, str] = {}

    def place_fields(self, place: Place) -> Row:
        """Give what a row is to hold of its place: its ``footprint``, its ``outline`` and its ``crs``."""
        return {}

    @abstractmethod
    def write(self, path: Path, rows: Iterator[Row]) -> None:
        """Write a new file. A long job does so several times, and modcap then gives the file its real name.

        There is at least one row. Each has ``image`` and ``caption``. It may have a tile's ``left``, ``top``, ``width``
        and ``height``; a polygon's ``feature`` and own fields; ``confidence`` and ``unfamiliar``; ``keywords``, a list
        of texts; and either ``alternatives``, a list of further captions' fields, or ``runner_up_1`` and so on.
        """


def writer_for(path: Path, flag: str = "--output") -> Writer:
    """Give the writer of a file that holds all the captions, by its name's ending."""
    kind: Any = WRITERS.get(path.suffix.lower())
    if kind is None or kind.is_sidecar:
        raise ConfigError(f"{flag} {path}: expected a file that ends in {', '.join(output_endings())}.")
    return kind()


def output_endings() -> list[str]:
    """List the endings of the files that can hold all the captions."""
    return sorted(suffix for suffix, part in WRITERS.imported_parts().items() if not getattr(part, "is_sidecar", False))


def one_row_per_caption(rows: Iterable[Row]) -> Iterator[Row]:
    """Flatten rows for a table. An image's alternatives follow its best caption, and its keywords are one text."""
    for row in rows:
        best = {key: value for key, value in row.items() if key != "alternatives"}
        if "keywords" in row:
            best["keywords"] = "; ".join(row["keywords"])
        yield best
        yield from (best | other for other in row.get("alternatives", []))


def with_runners_up(row: Row) -> Row:
    """Turn a row's alternatives into the fields ``runner_up_1``, ``runner_up_1_confidence`` and so on."""
    flat = {key: value for key, value in row.items() if key != "alternatives"}
    for rank, other in enumerate(row.get("alternatives", []), 1):
        flat[f"runner_up_{rank}"] = other["caption"]
        if "confidence" in other:
            flat[f"runner_up_{rank}_confidence"] = other["confidence"]
    return flat


def open_text(path: Path) -> TextIO:
    """Open a new UTF-8 file. The bytes of a name that is not UTF-8 become escapes."""
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")
