"""Samples part of a dataset, for a short trial."""

from collections.abc import Mapping
from typing import Any, ClassVar

from modcap.data.records import CaptionDataset, Record
from modcap.downloads.resources import Resource
from modcap.registry import DATASETS, Inner
from modcap.utils.files import digest


@DATASETS.register_module()
class Subset(CaptionDataset):
    """A random sample of another dataset's splits. With one seed, a smaller sample lies within a larger one.

    Args:
        train: The most images to keep of that split, and so for ``val`` and ``test``. ``None`` keeps them all.
    """

    part_arguments: ClassVar = {"dataset": Inner(DATASETS)}

    def __init__(
        self,
        dataset: CaptionDataset,
        train: int | None = None,
        val: int | None = None,
        test: int | None = None,
        seed: int = 0,
    ) -> None:
        self.sizes = {"train": train, "val": val, "test": test}
        if any(size is not None and size < 2 for size in self.sizes.values()):
            raise ValueError("train, val and test must each be 2 or more, or None for the whole split.")
        self.dataset, self.seed = dataset, seed
        self.extra_splits, self.known_missing = dataset.extra_splits, dataset.known_missing

    def downloads(self) -> list[Resource]:
        return self.dataset.downloads()

    def read(self) -> list[Record]:
        records = self.dataset.read()
        shuffled = sorted(records, key=lambda record: digest(["subset", self.seed, str(record.id)]))
        left_out: set[int | str] = set()
        for split, size in self.sizes.items():
            if size is not None:
                left_out.update([record.id for record in shuffled if record.split == split][size:])
        return [record for record in records if record.id not in left_out]


def whole_dataset(spec: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give the config of the dataset that a ``Subset`` samples. Any other dataset's is given back."""
    return whole_dataset(spec["dataset"]) if spec["type"] == "Subset" else spec
