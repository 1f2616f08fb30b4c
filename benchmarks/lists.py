"""Score ``choose:FILE`` on UCM's tiles with the 21 class names, and ``--keywords`` on COCO's 80 classes.

python benchmarks/lists.py choose [--split val]
python benchmarks/lists.py keywords

The templates and the sharpness were chosen with ``--split train``. Of coco_sample's boxed images, every other one by id
chose the neutral text and the threshold, and the rest are only scored. Intervals are 95 %, from drawing images.
"""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from modcap import Captioner
from modcap.data.datasets.remote_sensing import UCM
from modcap.inference.lists import SHARPNESS, THRESHOLD, TextList
from modcap.inference.types import Caption
from modcap.models.siglip import image_text
from modcap.utils.files import data_dir, read_json

UCM_NAMES = (
    *("agricultural", "airplane", "baseball diamond", "beach", "buildings", "chaparral", "dense residential"),
    *("forest", "freeway", "golf course", "harbor", "intersection", "medium residential", "mobile home park"),
    *("overpass", "parking lot", "river", "runway", "sparse residential", "storage tanks", "tennis court"),
)


def with_interval(score: Callable[[np.ndarray], float], count: int) -> str:
    """Give a score of all ``count`` images in percent, with its interval. ``score`` takes the images' numbers."""
    draws = np.random.default_rng(0).integers(count, size=(2000, count))
    low, high = np.percentile(list(map(score, draws)), [2.5, 97.5])
    return f"{100 * score(np.arange(count)):.1f} ({100 * low:.1f} to {100 * high:.1f})"


def precisions_and_recalls(scores: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give both at each rank, from the highest score down."""
    found = np.cumsum(truth[np.argsort(-scores)])
    return found / np.arange(1, len(found) + 1), found / truth.sum()


def average_precision(scores: np.ndarray, truth: np.ndarray) -> float:
    precisions, recalls = precisions_and_recalls(scores, truth)
    return float(precisions @ np.diff(recalls, prepend=0))


def written(lines: Sequence[str], folder: Path) -> Path:
    (folder / "list.txt").write_text("\n".join(lines), encoding="utf-8")
    return folder / "list.txt"


def choose(split: str, folder: Path) -> None:
    records = [record for record in UCM().read() if record.split == split]
    names, file = [UCM_NAMES[UCM.SCENES.index(record.scene)] for record in records], written(UCM_NAMES, folder)
    results = Captioner.load(f"choose:{file}").stream([record.image for record in records], embedding=True)
    captions = [caption for caption in results if isinstance(caption, Caption)]
    ranked = np.array([[each.text for each in (caption, *caption.alternatives)] for caption in captions])
    hits = ranked == np.array(names)[:, None]
    print(f"{len(records)} {split} tiles. Right: {with_interval(lambda n: hits[n, 0].mean(), len(hits))}")
    print(f"Right, or a runner-up: {with_interval(lambda n: hits[n].any(axis=1).mean(), len(hits))}")
    print(f"Mean confidence: {100 * np.mean([caption.confidence or 0 for caption in captions]):.1f}")
    print("By class:", {name: round(100 * hits[np.equal(names, name), 0].mean()) for name in UCM_NAMES})
    fits = TextList(file).fits(np.array([caption.embedding for caption in captions]))
    searches = [average_precision(own, np.equal(names, name)) for name, own in zip(UCM_NAMES, fits.T, strict=True)]
    print(f"Each name alone as a search, mean average precision: {100 * np.mean(searches):.1f}")


def keywords(folder: Path) -> None:
    root = data_dir() / "coco_sample"
    coco = read_json(root / "instances.json")
    images, classes = sorted(coco["images"], key=lambda image: image["id"]), coco["categories"]
    boxed = {(each["image_id"], each["category_id"]) for each in coco["annotations"]}
    truth = np.array([[(image["id"], kind["id"]) in boxed for kind in classes] for image in images])
    text_list = TextList(written([kind["name"] for kind in classes], folder))
    embeddings = image_text().stored_images([root / "images" / image["file_name"] for image in images]).numpy()

    fits = text_list.fits(embeddings[::2]).ravel()
    precisions, recalls = precisions_and_recalls(fits, truth[::2].ravel())
    best = np.sort(fits)[::-1][np.argmax(precisions * recalls / (0.25 * precisions + recalls + 1e-9))]
    margin = THRESHOLD + np.log(best / (1 - best)) / SHARPNESS
    print(f"The threshold with the best F0.5: {margin:.3f}; in use: {THRESHOLD}")

    truth = truth[1::2]
    tagged = np.array([[line in own for line in text_list.lines] for own in text_list.keywords(embeddings[1::2])])
    right = tagged & truth
    print(f"{len(truth)} other images, with {tagged.sum(axis=1).mean():.1f} keywords each")
    print(f"Precision: {with_interval(lambda n: right[n].sum() / tagged[n].sum(), len(truth))}")
    print(f"Recall: {with_interval(lambda n: right[n].sum() / truth[n].sum(), len(truth))}")
    person = text_list.lines.index("person")
    print(f"Images with a person: {truth[:, person].sum()}, of which tagged so: {right[:, person].sum()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["choose", "keywords"])
    parser.add_argument("--split", choices=["train", "val"], default="val")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if given.what == "choose":
            choose(given.split, Path(folder))
        else:
            keywords(Path(folder))


if __name__ == "__main__":
    main()
