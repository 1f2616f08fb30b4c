"""Draw the docs' two pictures from a demo run's first held-out scenes.

python tools/docs_figures.py runs/demo
"""

import sys
import textwrap
from pathlib import Path

from matplotlib.figure import Figure

from modcap import Captioner
from modcap.data.audit import read_splits
from modcap.data.images import Picture
from modcap.engine.runs import Run
from modcap.registry import DATASETS
from modcap.report.figures import draw_attention

IMAGES = Path(__file__).parents[1] / "docs" / "images"


def main(folder: str) -> None:
    run = Run(Path(folder))
    pictures = [Picture(r.image).rgb for r in read_splits(DATASETS.build(run.read()["config"]["dataset"]))["test"][:5]]
    captions = Captioner.load(run.model).caption(pictures, attention=True)
    figure = Figure((9, 2.3), layout="constrained")
    for axes, picture, caption in zip(figure.subplots(1, len(pictures)), pictures, captions, strict=True):
        axes.imshow(picture)
        axes.set(xticks=[], yticks=[], xlabel=textwrap.fill(caption.text, 24))
    figure.savefig(IMAGES / "demo.png", dpi=100)
    assert captions[0].attention
    draw_attention(IMAGES / "attention.png", pictures[0], captions[0].text, captions[0].attention)


if __name__ == "__main__":
    main(*sys.argv[1:])
