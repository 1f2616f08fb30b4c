"""Reads a user's own images and captions as a dataset."""

from collections.abc import Callable, Mapping
from pathlib import Path

from modcap.data.annotations.reading import read_annotations
from modcap.data.names import find_files, name_in
from modcap.data.records import CaptionDataset, Record, folded
from modcap.data.splits import with_splits
from modcap.errors import DataError, summarize
from modcap.registry import DATASETS
from modcap.utils.console import log


@DATASETS.register_module()
class Custom(CaptionDataset):
    """Any annotation file with its images, a folder of class folders, or labelled polygons with their scene.

    They are what ``--data`` and ``--images`` name. Images with no caption are left out, and counted in the log.

    Args:
        columns: Names of table columns that are not recognised, by role: ``image``, ``caption``, ``id``,
            ``split``, ``scene``, ``group``. A made split keeps each group whole.
        seed: For the splits that the file lacks.
        skip_missing: Also leave out the images that are not found.
    """

    def __init__(
        self,
        annotations: str | None = None,
        images: str | None = None,
        columns: Mapping[str, str] | None = None,
        seed: int = 0,
        skip_missing: bool = False,
    ) -> None:
        if annotations is None:
            raise ValueError("name your captions and images with --data FILE --images DIR.")
        self.annotations, self.columns, self.seed = Path(annotations).expanduser(), columns or {}, seed
        self.images = Path(images).expanduser() if images else None
        self.skip_missing = skip_missing

    def located(self) -> list[Record]:
        """Read every record and find its image. Each keeps the split that the file gives it."""
        records = read_annotations(self.annotations, self.images, self.columns)
        if "group" in self.columns and any(record.captions and not record.group for record in records):
            raise DataError(f"{self.annotations}: only a table has columns to group by.")
        beside = self.annotations if self.annotations.is_dir() else self.annotations.parent
        return _locate(records, self.images or beside)

    def read(self) -> list[Record]:
        records = self._keep(
            self.located(), lambda r: bool(r.captions), "no caption", "Name its column with --columns."
        )
        if self.skip_missing:
            records = self._keep(records, lambda r: r.image.is_file(), "no file", "Name their folder with --images.")
        records = with_splits(records, self.seed)
        _warn_of_unlearned_scenes(records)
        return records

    def _keep(self, records: list[Record], usable: Callable[[Record], bool], lack: str, cure: str) -> list[Record]:
        """Keep the ``usable`` records, and log the others with what they ``lack``."""
        kept, left_out = [], []
        for record in records:
            if usable(record):
                kept.append(record)
            else:
                left_out.append(record.image.name)
        if not kept:
            raise DataError(f"{self.annotations}: there is {lack} for any of its {len(records)} images. {cure}")
        if left_out:
            log(f"Left out {len(left_out)} of {len(records)} images, with {lack}: {summarize(left_out)}.")
        return kept


def _warn_of_unlearned_scenes(records: list[Record]) -> None:
    """Name the scenes whose few examples modcap has all held out, so that a model could never name them."""
    held_out = {record.scene for record in records if record.scene and record.is_split_made}
    if scenes := sorted(held_out - {record.scene for record in records if record.split == "train"}):
        log(f"warning: every example of {summarize(scenes)} is held out to be scored. Only --refit trains on them.")


def _locate(records: list[Record], folder: Path) -> list[Record]:
    """Find the images that are not just where their names say. One that is not found keeps its name."""
    listed = {record.image for record in records}
    lost = {image: name_in(folder, image).as_posix() for image in listed if not image.is_file()}
    if not lost:
        return records
    meant, found = find_files(lost.values(), folder), {}
    for image, name in sorted(lost.items()):
        # A namesake in another folder that has captions of its own is another image.
        place = folded(str(image.parent))
        fits = [file for file in meant[name] if file not in listed or folded(str(file.parent)) == place]
        if len(fits) > 1:
            raise DataError(f'"{name}" could be {summarize(sorted(fits))}. Give its folder and its extension.')
        found[image] = fits[0] if fits else image
    return [record._replace(image=found.get(record.image, record.image)) for record in records]
