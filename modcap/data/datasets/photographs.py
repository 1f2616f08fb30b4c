"""Caption datasets of everyday photographs."""

from collections.abc import Mapping
from pathlib import Path

from modcap.data.annotations.reading import read_annotations
from modcap.data.records import CaptionDataset, Record, dataset_root, split_name
from modcap.data.splits import with_splits
from modcap.downloads.resources import Download, Resource
from modcap.registry import DATASETS
from modcap.utils.files import read_text

_KARPATHY = "https://cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip"


@DATASETS.register_module()
class COCO(CaptionDataset):
    """MS-COCO captions (Lin et al. 2014, Chen et al. 2015), by default in Karpathy's split.

    Args:
        annotations: A Karpathy or official file, or one official file for each split. A single file with no
            splits is split 8:1:1 by ``seed``.
        images: The folder that the file's names start from, or one for each split.
    """

    def __init__(
        self,
        root: str = "coco",
        annotations: str | Mapping[str, str] = "dataset_coco.json",
        images: str | Mapping[str, str] = ".",
        seed: int = 0,
    ) -> None:
        files = {"": annotations} if isinstance(annotations, str) else annotations
        folders = dict.fromkeys(files, images) if isinstance(images, str) else images
        if set(files) != set(folders):
            raise ValueError("images must be one folder, or name the same splits as annotations.")
        self.parts = {s: (dataset_root(root) / files[s], dataset_root(root) / folders[s]) for s in files}
        self.seed = seed

    def downloads(self) -> list[Resource]:
        needed: list[Resource] = []
        for file, folder in self.parts.values():
            karpathy = file.name == "dataset_coco.json"
            folders = [folder / "train2014", folder / "val2014"] if karpathy else [folder]
            needed.append(Download(_KARPATHY if karpathy else "https://cocodataset.org", file, by_hand=True))
            needed += [Download("https://cocodataset.org", path, by_hand=True) for path in folders]
        return needed

    def read(self) -> list[Record]:
        records = [
            record._replace(split=split_name(split)) if split else record
            for split, part in self.parts.items()
            for record in read_annotations(*part)
        ]
        return with_splits(records, self.seed)


@DATASETS.register_module()
class Flickr8k(CaptionDataset):
    """Flickr8k (Hodosh, Young and Hockenmaier 2013) in its own split.

    ``root`` holds ``Flickr8k.token.txt``, the three ``Flickr_8k.*Images.txt``, and the images in ``images/`` or
    ``Flicker8k_Dataset/``.
    """

    def __init__(self, root: str = "flickr8k") -> None:
        self.root = dataset_root(root)
        self.captions = self.root / "Flickr8k.token.txt"
        self.lists = {split_name(name): self.root / f"Flickr_8k.{name}Images.txt" for name in ("train", "dev", "test")}

    @property
    def images(self) -> Path:
        original = self.root / "Flicker8k_Dataset"
        return original if original.is_dir() else self.root / "images"

    def downloads(self) -> list[Resource]:
        paths = [self.captions, *self.lists.values(), self.images]
        return [Download("the authors' release of Flickr8k", path, by_hand=True) for path in paths]

    def read(self) -> list[Record]:
        by_name = {record.id: record for record in read_annotations(self.captions, self.images)}
        return [
            by_name.get(name, Record(name, self.images / name, ()))._replace(split=split)
            for split, names in self.lists.items()
            for name in read_text(names).split()
        ]


@DATASETS.register_module()
class Flickr30k(CaptionDataset):
    """Flickr30k (Young et al. 2014) in Karpathy's split: ``dataset_flickr30k.json`` and ``flickr30k-images/``."""

    def __init__(self, root: str = "flickr30k") -> None:
        self.captions = dataset_root(root) / "dataset_flickr30k.json"
        self.images = dataset_root(root) / "flickr30k-images"

    def downloads(self) -> list[Resource]:
        images = Download("the authors' release of Flickr30k", self.images, by_hand=True)
        return [Download(_KARPATHY, self.captions, by_hand=True), images]

    def read(self) -> list[Record]:
        return read_annotations(self.captions, self.images)
