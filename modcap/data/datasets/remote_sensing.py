"""Remote-sensing caption datasets."""

from pathlib import Path

from modcap.data.annotations.reading import read_annotations
from modcap.data.records import CaptionDataset, Record, dataset_root
from modcap.data.splits import with_splits
from modcap.downloads.resources import Download, Resource
from modcap.errors import DataError
from modcap.registry import DATASETS
from modcap.utils.files import read_text


@DATASETS.register_module()
class UCM(CaptionDataset):
    """UCM-Captions (Qu et al. 2016): 2,100 aerial images of 21 scenes (Yang and Newsam 2010).

    ``root`` holds ``dataset.json``, and the images either numbered in ``imgs/`` or by scene in
    ``UCMerced_LandUse/Images/``. ``split_seed`` replaces the dataset's own split with a random 8:1:1 one.
    """

    CAPTIONS = (
        "https://raw.githubusercontent.com/hiteshK03/Remote-sensing-image-captioning-with-transformer-and-"
        "multilabel-classification/c7ee7403e7092269b546b692ed494fcfffd887ce/data/dataset.json",
        "sha256:b6fd0c5076a3fce00202a169b80bd3564521ad17920cee584a601deb16f043f0",
    )
    IMAGES = (
        "https://hf.co/datasets/torchgeo/ucmerced/resolve/7c5ef3454d9b1cccfa7ccde0c01fc8f00a45909a/"
        "UCMerced_LandUse.zip",
        "md5:5b7ec56793786b6dc8a908e8854ac0e4",
    )
    SCENES = (
        *("agricultural", "airplane", "baseballdiamond", "beach", "buildings", "chaparral"),
        *("denseresidential", "forest", "freeway", "golfcourse", "harbor", "intersection"),
        *("mediumresidential", "mobilehomepark", "overpass", "parkinglot", "river", "runway"),
        *("sparseresidential", "storagetanks", "tenniscourt"),
    )

    def __init__(self, root: str = "ucm", split_seed: int | None = None) -> None:
        self.root, self.split_seed = dataset_root(root), split_seed

    def downloads(self) -> list[Resource]:
        captions = Download(self.CAPTIONS[0], self.root / "dataset.json", self.CAPTIONS[1])
        images = Download(self.IMAGES[0], self.root / "UCMerced_LandUse", self.IMAGES[1], unpack=True)
        return [captions] if (self.root / "imgs").is_dir() else [captions, images]

    def read(self) -> list[Record]:
        path, numbered = self.root / "dataset.json", (self.root / "imgs").is_dir()
        records = []
        for record in read_annotations(path, self.root / "imgs"):
            if not record.image.stem.isdecimal() or not 1 <= int(record.image.stem) <= 2100:
                raise DataError(f'{path}: "{record.image.name}" is not one of 1.tif to 2100.tif.')
            scene_number, within = divmod(int(record.image.stem) - 1, 100)
            scene = self.SCENES[scene_number]
            by_scene = self.root / "UCMerced_LandUse" / "Images" / scene / f"{scene}{within:02}.tif"
            records.append(record._replace(scene=scene, image=record.image if numbered else by_scene))
        if self.split_seed is None:
            return records
        return with_splits([record._replace(split=None) for record in records], self.split_seed)


@DATASETS.register_module()
class Sydney(CaptionDataset):
    """Sydney-Captions (Qu et al. 2016): 613 images of 7 scenes. ``root`` holds ``dataset.json`` and ``imgs/``."""

    # Scenes are runs of image numbers. This is the last number of each.
    SCENES = (
        *((242, "residential"), (264, "airport"), (314, "meadow"), (359, "river")),
        *((451, "ocean"), (547, "industrial"), (613, "runway")),
    )

    def __init__(self, root: str = "sydney") -> None:
        self.root = dataset_root(root)

    def downloads(self) -> list[Resource]:
        source = "the links in https://github.com/201528014227051/RSICD_optimal"
        return [Download(source, self.root / name, by_hand=True) for name in ("dataset.json", "imgs")]

    def read(self) -> list[Record]:
        records = read_annotations(self.root / "dataset.json", self.root / "imgs")
        scenes = {f"{number}": scene for last, scene in reversed(self.SCENES) for number in range(1, last + 1)}
        return [record._replace(scene=scenes.get(record.image.stem)) for record in records]


@DATASETS.register_module()
class RSICD(CaptionDataset):
    """RSICD (Lu et al. 2017): 10,921 images of 30 scenes. ``root`` holds ``dataset_rsicd.json`` and ``RSICD_images/``.

    Scenes come from the lists in ``txtclasses_rsicd/`` or, without those, from the file names that have one.
    With ``hold_out``, a tenth of ``train`` becomes ``val``, and the dataset's own is reported as ``original_val``.
    Half of ``train`` repeats one sentence five times, which ``test`` never does. ``min_distinct``, such as
    ``dict(val=3)``, keeps only the images of a split that have so many different captions.
    """

    def __init__(self, root: str = "rsicd", hold_out: bool = False, min_distinct: dict[str, int] | None = None) -> None:
        self.root, self.hold_out, self.min_distinct = dataset_root(root), hold_out, min_distinct or {}
        if unknown := set(self.min_distinct) - {"train", "val", "original_val", "test"}:
            raise ValueError(f"min_distinct takes the names of splits, not {', '.join(sorted(unknown))}.")
        self.extra_splits = ("original_val",) if hold_out else ()

    def downloads(self) -> list[Resource]:
        return _github_downloads(
            "201528014227051/RSICD_optimal/fc33b4555e4baa4d2f05ff0449479c89da2eeac2",
            self.root,
            ("dataset_rsicd.json", "git:26191a073741a67dfe3c1a03ffc90d8002c496ad"),
            ("RSICD_images.zip", "sha256:0d3ebda15b8b1e5c2754270d38462251e8c61489b54e463e499c978da4b91d10"),
        )

    def read(self) -> list[Record]:
        lists = sorted((self.root / "txtclasses_rsicd").glob("*.txt"))
        listed = {name: file.stem.lower() for file in lists for name in read_text(file).split()}
        records = []
        for record in read_annotations(self.root / "dataset_rsicd.json", self.root / "RSICD_images"):
            scene = listed.get(record.image.name) or record.image.stem.rpartition("_")[0]
            scene = "playground" if scene == "playfields" else scene
            captions = tuple(text for text in record.captions if text.strip() != ".")  # Three are a full stop alone.
            records.append(record._replace(scene=scene or None, captions=captions))
        if self.hold_out:
            renamed = [r._replace(split="original_val") if r.split == "val" else r for r in records]
            records = with_splits(renamed, seed=0)
        return [r for r in records if len(set(r.captions)) >= self.min_distinct.get(r.split or "", 0)]


@DATASETS.register_module()
class NWPU(CaptionDataset):
    """NWPU-Captions (Cheng et al. 2022): 31,500 images of 45 scenes.

    ``root`` holds ``dataset_nwpu.json`` and ``NWPU_images/``, with a folder for each scene.
    """

    known_missing = ("airplane_111.jpg",)

    def __init__(self, root: str = "nwpu") -> None:
        self.root = dataset_root(root)

    def downloads(self) -> list[Resource]:
        return _github_downloads(
            "HaiyanHuang98/NWPU-Captions/61aa78b5edb3c67ddfcdc1cdbffe8c56963ce1da",
            self.root,
            ("dataset_nwpu.json", "git:ebc79a9cbb4cf74484a7908bb9c2c95a72bab3ed"),
            ("NWPU_images.tar.gz", "sha256:720d6c3430489c9aa99232c3d53b6b9ca48d4b838918d17e7b6e766483fddbec"),
        )

    def read(self) -> list[Record]:
        return read_annotations(self.root / "dataset_nwpu.json", self.root / "NWPU_images")


def _github_downloads(
    repository: str, root: Path, captions: tuple[str, str], images: tuple[str, str]
) -> list[Resource]:
    """List the downloads of a caption file and an archive of images in Git LFS. Each is a name and a checksum."""
    folder = root / images[0].partition(".")[0]
    return [
        Download(f"https://raw.githubusercontent.com/{repository}/{captions[0]}", root / captions[0], captions[1]),
        Download(f"https://media.githubusercontent.com/media/{repository}/{images[0]}", folder, images[1], unpack=True),
    ]
