"""Draws aerial-looking scenes and captions them, for a dataset that needs no download."""

import cmath
import math
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from modcap.data.annotations.reading import read_annotations
from modcap.data.annotations.standard import read_boxes
from modcap.data.records import CaptionDataset, Record
from modcap.registry import DATASETS
from modcap.text.tokenizer import tokenize
from modcap.utils.cache import cache_entry, making
from modcap.utils.console import track
from modcap.utils.files import atomic, write_json

_GROUNDS = {
    "meadow": (84, 132, 66),
    "desert": (196, 168, 122),
    "sea": (34, 84, 124),
    "tarmac": (112, 114, 118),
}
_COLOURS = {"red": (208, 52, 44), "white": (242, 242, 238), "yellow": (244, 208, 40), "black": (26, 26, 30)}
_VERSION = 1  # Part of the folder's name: raise it with any change to pictures or captions.
COUNTS = ("one", "two", "three")
_PLACES = {"meadow": "on a meadow", "desert": "in the desert", "sea": "on the sea", "tarmac": "on the tarmac"}
# Each scene's kind of object, and the grounds that it may stand on.
_SCENES = {
    "residential": ("house", ("meadow", "desert")),
    "storage": ("tank", ("meadow", "desert", "tarmac")),
    "harbour": ("boat", ("sea",)),
    "airfield": ("plane", ("meadow", "desert", "tarmac")),
}
_SENTENCES = (
    "There {be} {things} {place}.",
    "{things} {be} {place}.",
    "An aerial view of {things} {place}.",
    "{things} can be seen {place}.",
    "{place} there {be} {things}.",
    "The picture shows {things} {place}.",
    "{things} {place}, seen from above.",
)


def _mirrored(*half: complex) -> list[complex]:
    return [*half, *(point.conjugate() for point in reversed(half))]


def _circle(radius: float) -> list[complex]:
    return [cmath.rect(radius, step * math.tau / 24) for step in range(24)]


_WING = (0.35 + 0.16j, -0.15 + 0.98j, -0.35 + 0.93j, -0.15 + 0.16j)
# Each object's outline and a shaded detail, inside the unit circle.
_SHAPES = {
    "house": (_mirrored(0.8 + 0.58j, -0.8 + 0.58j), [0.8, 0.8 + 0.58j, -0.8 + 0.58j, -0.8]),
    "tank": (_circle(0.8), _circle(0.3)),
    "boat": (_mirrored(1, 0.4 + 0.4j, -0.9 + 0.36j), _mirrored(0.15 + 0.2j, -0.55 + 0.2j)),
    "plane": (
        _mirrored(1, 0.75 + 0.16j, *_WING, -0.6 + 0.13j, -0.9 + 0.42j),
        _mirrored(0.8 + 0.08j, 0.6 + 0.1j),
    ),
}
_OVERSAMPLING = 2


class _Placement(NamedTuple):
    """An object's centre and radius in fractions of the picture, and its heading in degrees."""

    x: float
    y: float
    radius: float
    angle: float


@DATASETS.register_module()
class GeneratedScenes(CaptionDataset):
    """Seeded pictures of one to three like objects on four kinds of ground, with five captions each.

    They are drawn into the cache on first use and split 8:1:1: ``dataset.json`` is Karpathy JSON with a
    ``scene`` per image, and ``instances.json`` has the boxes in COCO's form.
    """

    def __init__(self, num_images: int = 1000, size: int = 128, seed: int = 0) -> None:
        if num_images < 20 or size < 32:
            raise ValueError("num_images must be at least 20 and size at least 32.")
        self.num_images, self.size, self.seed = num_images, size, seed
        self.root = cache_entry("scenes", f"v{_VERSION}-{num_images}x{size}-seed{seed}")

    def read(self) -> list[Record]:
        if not self.root.exists():
            with making(self.root):
                if not self.root.exists():  # Another process may have drawn them while this one waited.
                    with atomic(self.root) as partial:
                        self._write(partial)
        boxes = read_boxes(self.root / "instances.json")
        return [record._replace(boxes=boxes[record.id]) for record in read_annotations(self.root / "dataset.json")]

    def _write(self, folder: Path) -> None:
        rng, kinds = random.Random(self.seed), list(_SHAPES)
        entries, images, objects = [], [], list[dict[str, object]]()
        for number in track(range(self.num_images), "Drawing scenes"):
            scene, colour = rng.choice(list(_SCENES)), rng.choice(list(_COLOURS))
            kind, grounds = _SCENES[scene]
            ground, count = rng.choice(grounds), rng.randint(1, len(COUNTS))
            picture, boxes = _draw_scene(rng, self.size, ground, kind, colour, _place(rng, count))
            split, name = {8: "val", 9: "test"}.get(number % 10, "train"), f"{number:05}.png"
            (folder / split).mkdir(parents=True, exist_ok=True)
            picture.save(folder / split / name, compress_level=1)

            sentences = [{"raw": caption} for caption in _describe(rng, ground, kind, colour, count)]
            entry = {"imgid": number, "filepath": split, "filename": name, "split": split, "scene": scene}
            entries.append(entry | {"sentences": sentences})
            images.append({"id": number, "file_name": f"{split}/{name}", "width": self.size, "height": self.size})
            for box in boxes:
                thing = {"id": len(objects) + 1, "image_id": number, "category_id": kinds.index(kind) + 1}
                objects.append({**thing, "bbox": box, "area": box[2] * box[3], "iscrowd": 0})
        categories = [{"id": number, "name": kind} for number, kind in enumerate(kinds, 1)]
        write_json(folder / "dataset.json", {"images": entries})
        write_json(folder / "instances.json", {"images": images, "annotations": objects, "categories": categories})


def facts(caption: str) -> set[str]:
    """Give the count, colour, object and ground that a caption of a generated scene states."""
    return {word.removesuffix("s") for word in tokenize(caption)} & {*COUNTS, *_COLOURS, *_SHAPES, *_PLACES}


def _place(rng: random.Random, count: int) -> list[_Placement]:
    """Place each object in a quarter of its own, so that none hides another."""
    placements = []
    for quarter in rng.sample(range(4), count):
        radius = rng.uniform(0.12, 0.16)
        x, y = (half / 2 + rng.uniform(radius + 0.02, 0.48 - radius) for half in divmod(quarter, 2))
        placements.append(_Placement(x, y, radius, angle=rng.uniform(0, 360)))
    return placements


def _describe(rng: random.Random, ground: str, kind: str, colour: str, count: int) -> list[str]:
    things = f"{COUNTS[count - 1]} {colour} {kind}{'s' if count > 1 else ''}"
    words = {"things": things, "be": "are" if count > 1 else "is", "place": _PLACES[ground]}
    return [sentence.format(**words).capitalize() for sentence in rng.sample(_SENTENCES, 5)]


def _draw_scene(
    rng: random.Random, size: int, ground: str, kind: str, colour: str, placements: list[_Placement]
) -> tuple[Image.Image, list[list[float]]]:
    """Draw the picture, and give each object's box as left, top, width and height in pixels."""
    side = size * _OVERSAMPLING
    picture = _ground(rng, side, ground)
    pen = ImageDraw.Draw(picture, "RGBA")
    boxes = []
    for place in placements:
        centre, turn = complex(place.x, place.y), cmath.rect(place.radius, math.radians(place.angle))
        outline, detail = ([(centre + point * turn) * side for point in shape] for shape in _SHAPES[kind])
        shadow = [point + complex(side, side) / 70 for point in outline]
        for points, fill in ((shadow, (0, 0, 0, 70)), (outline, _COLOURS[colour]), (detail, (110, 110, 110, 80))):
            pen.polygon([(point.real, point.imag) for point in points], fill=fill)
        corners = np.array([(point.real, point.imag) for point in outline]) / _OVERSAMPLING
        boxes.append(np.concatenate([corners.min(0), np.ptp(corners, axis=0)]).round(2).tolist())
    return picture.reduce(_OVERSAMPLING), boxes


def _ground(rng: random.Random, side: int, ground: str) -> Image.Image:
    noise = np.random.default_rng(rng.getrandbits(32))
    shade = np.zeros((side, side))
    for cells, strength in ((4, 9), (32, 5)):
        patches = Image.fromarray(noise.normal(0, strength, (cells, cells)).astype(np.float32))
        shade += np.asarray(patches.resize((side, side), Image.Resampling.BICUBIC))
    picture = Image.fromarray((shade[..., None] + _GROUNDS[ground]).clip(0, 255).astype(np.uint8))
    if ground != "sea":
        road = [(0, rng.uniform(0, side)), (side, rng.uniform(0, side))]
        width = side // (6 if ground == "tarmac" else 24)
        ImageDraw.Draw(picture, "RGBA").line(road, fill=(70, 66, 62, 110), width=width)
    return picture
