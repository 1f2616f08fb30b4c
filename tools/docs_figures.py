"""Draw the docs' two pictures from the two demos' first held-out scenes.

python tools/docs_figures.py PCSFTR_DEMO_RUN A2C_DEMO_RUN
"""

import sys
import textwrap
from pathlib import Path

from matplotlib.figure import Figure

from modcap import Captioner
from modcap.data.audit import read_splits
from modcap.data.images.picture import Picture
from modcap.engine.run_folder import RunFolder
from modcap.registry import DATASETS
from modcap.report.figures import draw_attention

IMAGES = Path(__file__).parents[1] / "docs" / "images"


def main(folder: str, with_regions: str) -> None:
    run = RunFolder(Path(folder))
    pictures = [Picture(r.image).rgb for r in read_splits(DATASETS.build(run.read()["config"]["dataset"]))["test"][:5]]
    captions = Captioner.load(run.model).caption(pictures)
    figure = Figure((9, 2.3), layout="constrained")
    for axes, picture, caption in zip(figure.subplots(1, len(pictures)), pictures, captions, strict=True):
        axes.imshow(picture)
        axes.set(xticks=[], yticks=[], xlabel=textwrap.fill(caption.text, 21))
    figure.savefig(IMAGES / "demo.png", dpi=100)
    (caption,) = Captioner.load(with_regions).caption(pictures[1], attention=True)
    assert caption.attention
    draw_attention(IMAGES / "attention.png", pictures[1], caption.text, caption.attention)


if __name__ == "__main__":
    main(*sys.argv[1:])
