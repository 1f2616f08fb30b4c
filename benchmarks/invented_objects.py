"""Count the objects that a model names and the picture lacks, on coco_sample's boxed images, at both lengths.

python benchmarks/invented_objects.py [MODEL] [--precision P]
python benchmarks/invented_objects.py --choose [PROMPT/SEARCH ...]

As in CHAIR (Rohrbach et al. 2018), an object is one of COCO's 80 classes, and it is there if a box or a reference
has it. The words for each class are this file's own. The first command reports on the boxed images of held_out.txt. The
second compares the candidates for --length long on 48 of the others.
"""

import argparse
import json
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from modcap import Captioner
from modcap.data.features import as_stored
from modcap.data.images.picture import Picture
from modcap.inference.backends.loading import load_model
from modcap.inference.types import Options
from modcap.metrics.intervals import interval_of_mean
from modcap.text.sentences import whole_sentences

VALIDATION_IMAGES, BATCH = 48, 16
PROMPTS = {
    "detail": "Describe the image in detail.",
    "few": "Describe the image in a few sentences.",
    "brief": "Briefly describe the image.",
    "seen": "Describe only what can be seen in the image, in three sentences.",
    "caption": "Write a detailed caption for this image.",
}
SEARCHES: dict[str, dict[str, Any]] = {
    "greedy": {"beam_size": 1, "no_repeat_ngram": 5, "sentences": (3, 4)},
    "strict": {"beam_size": 1, "no_repeat_ngram": 3, "sentences": (3, 4)},
    "beam": {"beam_size": 3, "no_repeat_ngram": 5, "sentences": (3, 4)},
}
# A class's other names. Words that as often mean something else, such as "glass" and "monitor", are not here.
SYNONYMS = {
    "person": "man|men|woman|women|people|boy|girl|child|children|kid|lady|ladies|guy|baby|player|skier|surfer|rider"
    "|skateboarder|snowboarder|pedestrian|spectator|individual|toddler|chef|catcher|umpire",
    "bicycle": "bike",
    "car": "taxi|sedan|suv|van",
    "motorcycle": "motorbike|motor bike|dirt bike|scooter|moped",
    "airplane": "plane|jet|aircraft|airliner|jetliner",
    "train": "locomotive|tram",
    "boat": "ship|sailboat|canoe|kayak|ferry|yacht",
    "traffic light": "traffic signal|stop light|stoplight",
    "fire hydrant": "hydrant",
    "bird": "duck|seagull|pigeon|goose|geese|swan|parrot|owl",
    "cat": "kitten",
    "dog": "puppy|puppies",
    "horse": "pony",
    "sheep": "lamb",
    "cow": "cattle|bull",
    "handbag": "purse",
    "tie": "necktie",
    "suitcase": "luggage",
    "skis": "ski",
    "sports ball": "ball",
    "baseball bat": "bat",
    "baseball glove": "mitt",
    "tennis racket": "racket|racquet",
    "cup": "mug",
    "knife": "knives",
    "sandwich": "burger|hamburger",
    "hot dog": "hotdog",
    "donut": "doughnut",
    "cake": "cupcake",
    "chair": "armchair|stool",
    "couch": "sofa",
    "potted plant": "houseplant",
    "dining table": "table|desk",
    "tv": "television|computer monitor",
    "refrigerator": "fridge",
    "cell phone": "phone|cellphone|smartphone",
    "oven": "stove",
    "teddy bear": "teddy|stuffed animal|stuffed bear",
    "hair drier": "hair dryer",
}
NOT_OBJECTS = re.compile(
    r"\borange\b|\b(train|bus) (station|stop|track)s?|\btoilet paper|\bski (slope|lift|resort|pole)|\bremote (area|loc)"
    r"|\bbaby(?= (elephant|giraffe|zebra|bear|cow|sheep))"
)


class Example(NamedTuple):
    image: Path
    boxed: set[str]
    present: set[str]


class Objects:
    """Finds COCO's classes in a text. The longest name wins, so a "hot dog" is no dog."""

    def __init__(self, classes: list[str]) -> None:
        self._class_of = {word: name for name in classes for word in [name, *SYNONYMS.get(name, name).split("|")]}
        self._words = re.compile(rf"\b({'|'.join(sorted(self._class_of, key=len, reverse=True))})(?:e?s)?\b")

    def named_in(self, text: str) -> set[str]:
        return {self._class_of[word] for word in self._words.findall(NOT_OBJECTS.sub("", text.lower()))}


def read_examples(held_out: bool) -> tuple[list[Example], Objects]:
    root = Path(os.environ.get("MODCAP_DATA", "data")) / "coco_sample"
    instances, captions = (json.loads((root / name).read_text()) for name in ("instances.json", "captions.json"))
    classes = {category["id"]: category["name"] for category in instances["categories"]}
    objects = Objects(list(classes.values()))
    boxed, named = defaultdict[int, set[str]](set), defaultdict[int, set[str]](set)
    for box in instances["annotations"]:
        boxed[box["image_id"]].add(classes[box["category_id"]])
    for reference in captions["annotations"]:
        named[reference["image_id"]] |= objects.named_in(reference["caption"])
    listed = set((root / "held_out.txt").read_text().split())
    images = {own["id"]: own["file_name"] for own in instances["images"] if (own["file_name"] in listed) == held_out}
    return [Example(root / "images" / images[id], boxed[id], boxed[id] | named[id]) for id in sorted(images)], objects


def report(name: str, said: list[str], examples: list[Example], objects: Objects) -> np.ndarray:
    """Print a line of scores, and give each caption's count of invented objects."""
    pairs = list(zip(map(objects.named_in, said), examples, strict=True))
    invented = np.array([len(named - example.present) for named, example in pairs])
    found = sum(len(named & example.boxed) for named, example in pairs) / sum(len(own.boxed) for own in examples)
    mentions, (low, high) = sum(len(named) for named, _ in pairs), interval_of_mean(invented > 0)
    sentences = [whole_sentences(text) for text in said]
    print(
        f"{name}: {np.mean([len(text.split()) for text in said]):.0f} words, "
        f"{np.mean(list(map(len, sentences))):.1f} sentences; invents {invented.sum()} of {mentions} objects, "
        f"in {np.mean(invented > 0):.0%} ({low:.0%} to {high:.0%}) of {len(said)} captions; names {found:.0%} of boxed "
        f"classes; {sum(' '.join(own) != text for own, text in zip(sentences, said, strict=True))} unfinished, "
        f"{sum(map(loops, said))} looping",
        flush=True,
    )
    return invented


def loops(text: str) -> bool:
    """Tell whether a text has a sentence twice, or any run of six words."""
    words, sentences = re.findall(r"\w+", text.lower()), whole_sentences(text)
    runs = [tuple(words[start : start + 6]) for start in range(len(words) - 5)]
    return len(set(runs)) < len(runs) or len(set(sentences)) < len(sentences)


@torch.no_grad()
def choose(model: str, precision: str | None, names: list[str], show: int) -> None:
    """Score each ``PROMPT/SEARCH`` of ``names``. The pictures go through the vision tower once."""
    examples, objects = read_examples(held_out=False)
    examples, backend = examples[:VALIDATION_IMAGES], load_model(model, None, precision)
    (tower,) = backend.model.backbones()
    pixels = torch.stack([tower.read(Picture(example.image)) for example in examples])
    visuals = [as_stored(tower(backend.compute.put(batch))) for batch in pixels.split(BATCH)]
    for name in names:
        prompt, search = name.split("/")
        call = backend.prepare(Options({"length": "long", "prompt": PROMPTS[prompt], **SEARCHES[search]}))
        said = [own.text for visual in visuals for own in backend.decode(call.decoder, call.search, visual, False)]
        report(name, said, examples, objects)
        print(*said[:show], sep="\n", end="\n" if show else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="general")
    parser.add_argument("--precision")
    parser.add_argument("--choose", nargs="*", metavar="PROMPT/SEARCH", help="By default each prompt, greedily.")
    parser.add_argument("--show", type=int, default=0, help="Print this many captions of each kind.")
    given = parser.parse_args()
    if given.choose is not None:
        choose(given.model, given.precision, given.choose or [f"{prompt}/greedy" for prompt in PROMPTS], given.show)
        return
    examples, objects = read_examples(held_out=True)
    captioner, invented = Captioner.load(given.model, precision=given.precision), {}
    for length in ("short", "long"):
        said = [caption.text for caption in captioner.caption([own.image for own in examples], length=length)]
        invented[length] = report(length, said, examples, objects)
        print(*said[: given.show], sep="\n", end="\n" if given.show else "")
    more = invented["long"] - invented["short"]
    print("A long caption invents {:.2f} ({:.2f} to {:.2f}) objects more".format(more.mean(), *interval_of_mean(more)))


if __name__ == "__main__":
    main()
