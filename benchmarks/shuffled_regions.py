"""Does a regions-only captioner use its regions? Train one on the demo's detections, and one on shuffled ones.

python benchmarks/shuffled_regions.py FOLDER
"""

import random
import sys
from pathlib import Path

from modcap import train
from modcap.cli import main
from modcap.data import Record
from modcap.data.datasets.generated import GeneratedScenes
from modcap.registry import DATASETS


@DATASETS.register_module()
class ShuffledScenes(GeneratedScenes):
    """Each record has the picture, and so the regions, of another in its split."""

    def read(self) -> list[Record]:
        records, shuffled = super().read(), []
        for split in ("train", "val", "test"):
            own = [record for record in records if record.split == split]
            others = random.Random(0).sample(own, len(own))
            shuffled += [record._replace(image=other.image) for record, other in zip(own, others, strict=True)]
        return shuffled


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    options = {"model.backbone": None, "init_from.backbone": None}
    shuffled = {"dataset.type": "ShuffledScenes", "prerequisites.detector.dataset": {"type": "GeneratedScenes"}}
    train("demo/a2c_xe", options=options, work_dir=folder / "true", resume=True)
    train("demo/a2c_xe", options=options | shuffled, work_dir=folder / "shuffled", resume=True)
    main(["compare", str(folder / "true"), str(folder / "shuffled")])
