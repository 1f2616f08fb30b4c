"""Learn the prompt that `general` ships with, from MS-COCO's captions in the data folder's coco_sample.

python tools/learn_prompt.py RUN_DIR [--output FILE] [--cfg-options KEY=VALUE ...]

People's captions alone would teach COCO's style, which is often vague. So an image's targets are those that SigLIP
finds to fit it best, of people's captions and the model's own. The images of held_out.txt are never read, and the first
60 of the others are kept for choosing settings.
"""

import argparse
import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors import safe_open

import modcap
from modcap.config.load import read_shipped
from modcap.config.options import parse_options
from modcap.data.features import stored_features
from modcap.data.images.rendering import Rendering
from modcap.data.records import Record
from modcap.inference.backends.loading import load_model
from modcap.models.siglip import image_text, prompted
from modcap.models.vlm.learned_prompt import SHIPPED, LearnedPrompt
from modcap.registry import BACKBONES, DATASETS
from modcap.utils.console import track_batches
from modcap.utils.devices import Compute
from modcap.utils.files import data_dir, read_text

COCO_SAMPLE = {"type": "COCO", "root": "coco_sample", "annotations": "captions.json", "images": "images"}
CREDIT = "Learned from MS-COCO's captions (Chen et al. 2015), which are the COCO Consortium's, under CC BY 4.0."
VALIDATION, TRAINING = 60, 150  # Images.
TARGETS, OWN_CAPTIONS = 3, 3  # For each image.
OPTIONS = {"train_cfg.max_epochs": 1, "train_cfg.val_interval": 1000, "metrics": ["CIDEr"]}
INT8 = Compute(torch.device("cpu"), "int8")


def coco_splits() -> dict[str, list[Record]]:
    """Divide the sample's photographs of full size. The rest have been squashed to 256 x 256."""
    held_out = set(read_text(data_dir() / "coco_sample" / "held_out.txt").split())
    records = sorted(DATASETS.build(COCO_SAMPLE).read(), key=lambda record: record.image.name)
    others = [r for r in records if r.image.name not in held_out and Image.open(r.image).size != (256, 256)]
    test = [record for record in records if record.image.name in held_out]
    return {"train": others[-TRAINING:], "val": others[:VALIDATION], "held_out": test}


def own_captions(records: Sequence[Record]) -> list[list[str]]:
    """Give the likeliest captions of the model with its plain prompt, from the features that training stores."""
    config = read_shipped("vlm/prompt", {})["model"]
    tower = BACKBONES.build(config["backbone"])
    tower.load_pretrained()
    features = stored_features(tower, records, INT8, Rendering())
    general, said = load_model("general", "cpu", "int8"), []
    decoder: Any = general.model.decoder
    plain = decoder.with_prompt(config["decoder"]["prompt"])
    search = general.build_search(read_shipped("vlm/published", {})["search"] | {"n_best": OWN_CAPTIONS})
    for batch in track_batches([own.tolist() for own in torch.arange(len(records)).split(16)], "Own captions"):
        said += general.decode(plain, search, features[batch], attention=False)
    return [[each.text for each in (caption, *caption.alternatives)] for caption in said]


def best_fitting(records: Sequence[Record]) -> list[Record]:
    """Give each image the captions that fit it best, in place of all of people's."""
    siglip, chosen = image_text(compute=INT8), []
    images = siglip.stored_images([record.image for record in records])
    for record, image, own in zip(records, images, own_captions(records), strict=True):
        texts = [*record.captions, *own]
        best = (siglip.stored_texts(prompted(texts)) @ image).topk(TARGETS).indices
        chosen.append(record._replace(captions=tuple(as_sentence(texts[place]) for place in best)))
    return chosen


def as_sentence(caption: str) -> str:
    """Give a caption the capital and the full stop that many of COCO's lack."""
    text = " ".join(caption.split()).rstrip(". ")
    return f"{text[:1].upper()}{text[1:]}."


def write_targets(file: Path) -> None:
    splits = coco_splits()
    # The run has one epoch, and so nothing to choose with its own validation images.
    parts = {"train": best_fitting(splits["train"]), "val": splits["val"][:2]}
    rows = [(r.image, text, split) for split, records in parts.items() for r in records for text in r.captions]
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([("image", "caption", "split"), *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--output", type=Path, default=SHIPPED / "general.safetensors")
    parser.add_argument("--cfg-options", nargs="+", default=[])
    given = parser.parse_args()

    if not (targets := given.run / "targets.csv").exists():
        write_targets(targets)
    options: dict[str, Any] = OPTIONS | parse_options(given.cfg_options)
    run = modcap.train("vlm/prompt", data=targets, options=options, work_dir=given.run, device="cpu", resume=True)
    published: Any = load_model("general", "cpu", "int8").model.decoder
    with safe_open(run.model / "model.safetensors", "pt") as weights:
        offsets = weights.get_tensor("decoder.offsets")
    LearnedPrompt(offsets, published.prompt_fingerprint(), CREDIT).save(given.output)


if __name__ == "__main__":
    main()
