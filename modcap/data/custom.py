"""A user's own images and captions."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from modcap.data.annotations import read_annotations
from modcap.data.images import SUFFIXES
from modcap.data.records import CaptionDataset, Record, folded, with_splits
from modcap.errors import DataError, some
from modcap.registry import DATASETS


@DATASETS.register_module()
class Custom(CaptionDataset):
    """Any annotation file, with a folder of images: what ``--data`` and ``--images`` name.

    Args:
        columns: Names of table columns that are not recognised, by role: ``image``, ``caption``, ``id``,
            ``split``, ``scene``, ``group``. A made split keeps each group whole.
        seed: For the splits that the file lacks.
    """

    def __init__(
        self,
        annotations: str | None = None,
        images: str | None = None,
        columns: Mapping[str, str] | None = None,
        seed: int = 0,
    ) -> None:
        if annotations is None:
            raise ValueError("name your captions and images with --data FILE --images DIR.")
        self.annotations, self.columns, self.seed = Path(annotations).expanduser(), columns or {}, seed
        self.images = Path(images).expanduser() if images else None

    def located(self) -> list[Record]:
        """The records with the splits that the file gives them."""
        records = read_annotations(self.annotations, self.images, self.columns)
        if "group" in self.columns and not records[0].group:
            raise DataError(f"{self.annotations}: only a table has columns to group by.")
        beside = self.annotations if self.annotations.is_dir() else self.annotations.parent
        return _locate(records, self.images or beside)

    def read(self) -> list[Record]:
        return with_splits(self.located(), self.seed)


def _locate(records: list[Record], folder: Path) -> list[Record]:
    """Find the images whose names lack their extension or folder, or differ in letter case."""
    lost = {record.image for record in records if not record.image.is_file()}
    if not lost:
        return records
    by_name = defaultdict(list)
    for file in folder.rglob("*"):
        if file.suffix.lower() in SUFFIXES:
            for name in (file.name, file.stem):
                by_name[folded(name)].append(file)
    found = {}
    for image in sorted(lost):
        fits = by_name.get(folded(image.name), [])
        fits = [file for file in fits if folded(str(file.parent)) == folded(str(image.parent))] or fits
        if len(fits) > 1:
            raise DataError(f'"{image.name}" could be {some(sorted(fits))}. Give its folder and its extension.')
        found[image] = fits[0] if fits else image
    return [record._replace(image=found.get(record.image, record.image)) for record in records]
