"""The one form that every dataset takes."""

from abc import ABC, abstractmethod
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from modcap.downloads import Resource
from modcap.errors import DataError, some, suggest
from modcap.files import data_dir, digest


class Box(NamedTuple):
    """An object's class, and its edges in fractions of the image."""

    label: str
    left: float
    top: float
    right: float
    bottom: float


class Record(NamedTuple):
    """An image with its captions. ``split`` is ``train``, ``val`` or ``test``."""

    id: int | str
    image: Path
    captions: tuple[str, ...]
    split: str | None = None
    scene: str | None = None
    boxes: tuple[Box, ...] = ()


Splits = dict[str, list[Record]]


class CaptionDataset(ABC):
    """Base of the datasets. The constructor touches no file."""

    def downloads(self) -> list[Resource]:
        """The files that ``read`` needs."""
        return []

    @abstractmethod
    def read(self) -> list[Record]:
        """Every record of every split."""


def dataset_root(root: str) -> Path:
    """An absolute ``root`` as it is; a relative one inside ``MODCAP_DATA``."""
    return data_dir() / Path(root).expanduser()


def with_splits(records: list[Record], seed: int) -> list[Record]:
    """Split records that have no splits 8:1:1, by the seed and the ids alone."""
    if any(record.split for record in records):
        return records
    order = sorted(records, key=lambda record: digest([seed, str(record.id)]))
    tenth = max(2, len(records) // 10)
    splits = {r.id: "val" if place < tenth else "test" for place, r in enumerate(order[: 2 * tenth])}
    return [record._replace(split=splits.get(record.id, "train")) for record in records]


def select_split(records: list[Record], name: str, source: object) -> list[Record]:
    chosen = [record for record in records if record.split == name]
    if not chosen:
        names = {record.split for record in records if record.split}
        raise DataError(f'{source} has no split "{name}". {suggest(name, names)}')
    return chosen


def read_splits(dataset: CaptionDataset) -> Splits:
    """The dataset's splits, with every problem that would spoil a run reported in one error."""
    name = type(dataset).__name__
    records = dataset.read()
    problems = {
        "images not found": [record.image for record in records if not record.image.is_file()],
        "images with no caption": [record.image for record in records if not record.captions],
        "images listed twice": [path for path, n in Counter(r.image for r in records).items() if n > 1],
        "ids used twice": [key for key, n in Counter(r.id for r in records).items() if n > 1],
    }
    if lines := [f"- {problem}: {some(cases, 3)}" for problem, cases in problems.items() if cases]:
        raise DataError("\n".join([f"the {name} dataset cannot be used until these are mended:", *lines]))
    names = ["train", "val", *{record.split for record in records} & {"test"}]
    return {split: select_split(records, split, name) for split in names}
