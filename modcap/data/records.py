"""Defines the dataset contract: every dataset is read as a list of records, one for each image."""

import unicodedata
from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

from modcap.downloads.resources import Resource
from modcap.errors import DataError, suggest
from modcap.utils.files import data_dir


class Box(NamedTuple):
    """An object's class, and its edges in fractions of the image."""

    label: str
    left: float
    top: float
    right: float
    bottom: float


class Record(NamedTuple):
    """An image with its captions.

    Attributes:
        id: What predictions call the image. No other record of the dataset has it.
        image: The image's file.
        captions: Its references, as they were written.
        split: ``train``, ``val`` or ``test``. If no record has one, modcap makes the splits.
        scene: Its class, such as ``harbour``, for the scene stage and the report's scores by scene.
        boxes: Its objects, for training a detector. Each has a ``label``, then ``left``, ``top``, ``right`` and
            ``bottom`` in fractions of the image.
        group: Images of one group stay together in the splits that modcap makes.
        is_split_made: Whether modcap chose its split. A dataset leaves this out.
    """

    id: int | str
    image: Path
    captions: tuple[str, ...]
    split: str | None = None
    scene: str | None = None
    boxes: tuple[Box, ...] = ()
    group: str | None = None
    is_split_made: bool = False


Splits = dict[str, list[Record]]
SPLITS = ("train", "val", "test")
# Karpathy's "restval" is the part of COCO's validation images that his split trains on.
_SPLIT_NAMES = dict(restval="train", training="train", testing="test", dev="val", valid="val", validation="val")


def folded(name: str) -> str:
    """Normalise a name, so that it is the same in any letter case and with its accents typed apart."""
    return unicodedata.normalize("NFKC", name).casefold().strip().rstrip(".")


def split_name(name: str) -> str:
    """Give a split's standard name, such as ``val`` for ``Validation``."""
    name = folded(name)
    return _SPLIT_NAMES.get(name, name)


class CaptionDataset(ABC):
    """The base class of datasets, which read their files as records. The constructor touches no file.

    Attributes:
        extra_splits: Splits besides ``train``, ``val`` and ``test``. Like ``test``, they are only reported.
        known_missing: File names that the captions list and the published images lack. They are left out if absent.
    """

    extra_splits: tuple[str, ...] = ()
    known_missing: tuple[str, ...] = ()

    def downloads(self) -> list[Resource]:
        """List the files that ``read`` needs."""
        return []

    @abstractmethod
    def read(self) -> list[Record]:
        """Read every record of every split."""


def dataset_root(root: str) -> Path:
    """Resolve a relative ``root`` inside ``MODCAP_DATA``. An absolute one stays as it is."""
    return data_dir() / Path(root).expanduser()


def select_split(records: list[Record], name: str, source: object) -> list[Record]:
    chosen = [record for record in records if record.split == name]
    if not chosen:
        names = {record.split for record in records if record.split}
        raise DataError(f'{source} has no split "{name}". {suggest(name, names)}')
    return chosen
