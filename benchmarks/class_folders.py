"""Train ``instant/custom`` on class folders of a few UCM training tiles each, and name the validation tiles.

python benchmarks/class_folders.py RUNS_DIR [--each 5] [--samples 3]

Each sample is the folder that a user would make, and the run is that of ``modcap train --data FOLDER --refit``.
"""

import argparse
import random
import shutil
from pathlib import Path

import numpy as np
from few_labels import captions
from lists import UCM_NAMES, with_interval

import modcap
from modcap.data.datasets.remote_sensing import UCM
from modcap.engine.run_folder import RunFolder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--each", type=int, default=5, help="Tiles of each class.")
    parser.add_argument("--samples", type=int, default=3)
    given = parser.parse_args()

    records, names = UCM().read(), dict(zip(UCM.SCENES, UCM_NAMES, strict=True))
    val, hits = [record for record in records if record.split == "val"], []
    for seed in range(given.samples):
        folder, draw = given.runs / f"{given.each}-each-seed{seed}", random.Random(seed)
        for scene, name in names.items():
            (folder / "examples" / name).mkdir(parents=True, exist_ok=True)
            for record in draw.sample([r for r in records if (r.split, r.scene) == ("train", scene)], given.each):
                shutil.copyfile(record.image, folder / "examples" / name / record.image.name)
        options = {"metrics": ["CIDEr"]}
        run = modcap.train(
            "instant/custom",
            data=folder / "examples",
            options=options,
            work_dir=folder / "run",
            refit=True,
            resume=True,
        )
        said = captions(RunFolder(run.folder), val)
        hits.append([caption.text == names[str(record.scene)] for caption, record in zip(said, val, strict=True)])
        print(f"Sample {seed}: {100 * np.mean(hits[-1]):.1f} % right", flush=True)
    print(f"Mean: {with_interval(lambda n: np.array(hits)[:, n].mean(), len(val))}")


if __name__ == "__main__":
    main()
