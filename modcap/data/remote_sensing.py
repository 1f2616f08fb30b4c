"""Remote-sensing caption datasets."""

from modcap.data.annotations import read_annotations
from modcap.data.records import CaptionDataset, Record, dataset_root
from modcap.downloads import Download, Resource
from modcap.errors import DataError
from modcap.registry import DATASETS


@DATASETS.register_module()
class UCM(CaptionDataset):
    """UCM-Captions (Qu et al. 2016): 2,100 aerial images of 21 scenes (Yang and Newsam 2010).

    ``root`` holds ``dataset.json``, and the images either numbered in ``imgs/`` or by scene in
    ``UCMerced_LandUse/Images/``.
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

    def __init__(self, root: str = "ucm") -> None:
        self.root = dataset_root(root)

    def downloads(self) -> list[Resource]:
        captions = Download(self.CAPTIONS[0], self.root / "dataset.json", self.CAPTIONS[1])
        images = Download(self.IMAGES[0], self.root / "UCMerced_LandUse", self.IMAGES[1], unzip=True)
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
        return records
