"""Judge runs by the SigLIP score, which needs no references and was no part of their reward.

python benchmarks/siglip_judge.py SPLIT CONTROL_RUN OTHER_RUN...

A gain is against the first run, with its paired 95 % interval. All the runs need that one's images in the split.
"""

import sys
from pathlib import Path

from modcap.cli.tables import print_comparison
from modcap.data.audit import read_splits
from modcap.engine.run_folder import RunFolder
from modcap.metrics.intervals import interval_of_mean
from modcap.metrics.predictions import Images, align, read_predictions
from modcap.metrics.siglip import SigLIP
from modcap.registry import DATASETS


def main(split: str, folders: list[str]) -> None:
    runs = [RunFolder(Path(folder)) for folder in folders]
    records = read_splits(DATASETS.build(runs[0].read()["config"]["dataset"]))[split]
    images, rows, control = Images([record.image for record in records]), [], None
    for run in runs:
        texts = align(read_predictions(run.predictions(split)), records, run.folder)
        scores, gain = 100 * SigLIP()([], texts, images).by_image["SigLIP"], ""
        if control is None:
            control = scores
        else:
            gain = "{:+.2f} ({:+.2f} to {:+.2f})".format((scores - control).mean(), *interval_of_mean(scores - control))
        rows.append({"run": run.folder.name, "SigLIP": f"{scores.mean():.2f}", "gain": gain})
    print_comparison(f"{split}, {len(records)} images, x 100", rows, "markdown")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
