"""Score a detector that a stage has trained on true boxes, with pycocotools.

python benchmarks/detector_ap.py RUN INSTANCES.json IMAGES [--size 640]

RUN is the detector's run or model folder. Its classes are matched to the file's by name.
"""

import argparse
import io
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from modcap.cli.tables import print_comparison
from modcap.data.images.picture import Picture
from modcap.models.backbones.mmdet import Detector
from modcap.models.cpu import PackedWeights
from modcap.models.folder import ModelFolder
from modcap.utils.console import track
from modcap.utils.devices import pick_device


@torch.no_grad()
def detect(detector: Detector, truth: COCO, images: Path, size: int) -> list[dict[str, Any]]:
    """Give the 100 best boxes of each image, in COCO's results format."""
    device, results = pick_device(), []
    regions = detector.regions.to(device)
    regions.image_size = regions.short_side = size
    regions.max_regions, regions.min_score = 100, 0
    categories = {category["name"]: key for key, category in truth.cats.items()}
    with PackedWeights(regions.parameters()).in_use():
        for key, image in track(truth.imgs.items(), "Detecting", len(truth.imgs)):
            found = regions(regions.read(Picture(images / image["file_name"]))[None].to(device))
            boxes, labels, scores = (each[found.mask].tolist() for each in (found.boxes, found.labels, found.scores))
            width, height, names = image["width"], image["height"], dict(enumerate(detector.classes))
            for (left, top, right, bottom), label, score in zip(boxes, labels, scores, strict=True):
                if names.get(label) in categories:
                    box = [left * width, top * height, (right - left) * width, (bottom - top) * height]
                    results.append(
                        {"image_id": key, "category_id": categories[names[label]], "bbox": box, "score": score}
                    )
    return results


def average_precision(truth: COCO, results: list[dict[str, Any]], images: list[int], name: str | None) -> list[float]:
    """Give AP and AP50 on some images, for the class of that name or as the mean of all."""
    if not results:  # pycocotools cannot load an empty list.
        return [0.0, 0.0]
    with redirect_stdout(io.StringIO()):
        scorer = COCOeval(truth, truth.loadRes(results), "bbox")
        scorer.params.imgIds, scorer.params.catIds = images, truth.getCatIds(catNms=[name] if name else [])
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return scorer.stats[:2].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for argument in ("run", "instances", "images"):
        parser.add_argument(argument, type=Path)
    parser.add_argument("--size", type=int, default=640, help="pixels on each image's longer side")
    arguments = parser.parse_args()
    with redirect_stdout(io.StringIO()):
        truth = COCO(arguments.instances)
    results = detect(ModelFolder(arguments.run).model(), truth, arguments.images, arguments.size)

    # Published detectors and their backbones have learned from train2017, so val2017 is also scored alone.
    unseen = [key for key, image in truth.imgs.items() if "/val2017/" in image.get("coco_url", "")]
    rows = []
    for part, images in {"all": list(truth.imgs), "val2017": unseen}.items():
        for name in ("person", None) if images else ():
            ap, ap50 = (f"{100 * value:.1f}" for value in average_precision(truth, results, images, name))
            rows.append({"images": f"{part} ({len(images)})", "class": name or "all", "AP50": ap50, "AP": ap})
    print_comparison(f"Boxes at {arguments.size} pixels, x 100", rows, "markdown")


if __name__ == "__main__":
    main()
