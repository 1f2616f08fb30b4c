"""Generated aerial-looking scenes: a dataset that needs no download."""

import random
from pathlib import Path

from modcap.data.annotations import read_annotations
from modcap.data.annotations.standard import read_boxes
from modcap.data.drawing import COLOURS, SHAPES, Placement, draw_scene
from modcap.data.records import CaptionDataset, Record
from modcap.registry import DATASETS
from modcap.text.tokenizer import tokenize
from modcap.utils.cache import cache_entry, making
from modcap.utils.console import track
from modcap.utils.files import atomic, write_json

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
        rng, kinds = random.Random(self.seed), list(SHAPES)
        entries, images, objects = [], [], list[dict[str, object]]()
        for number in track(range(self.num_images), "Drawing scenes"):
            scene, colour = rng.choice(list(_SCENES)), rng.choice(list(COLOURS))
            kind, grounds = _SCENES[scene]
            ground, count = rng.choice(grounds), rng.randint(1, len(COUNTS))
            picture, boxes = draw_scene(rng, self.size, ground, kind, colour, _place(rng, count))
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


def _place(rng: random.Random, count: int) -> list[Placement]:
    """Each object in a quarter of its own, so that none hides another."""
    placements = []
    for quarter in rng.sample(range(4), count):
        radius = rng.uniform(0.12, 0.16)
        x, y = (half / 2 + rng.uniform(radius + 0.02, 0.48 - radius) for half in divmod(quarter, 2))
        placements.append(Placement(x, y, radius, angle=rng.uniform(0, 360)))
    return placements


def _describe(rng: random.Random, ground: str, kind: str, colour: str, count: int) -> list[str]:
    things = f"{COUNTS[count - 1]} {colour} {kind}{'s' if count > 1 else ''}"
    words = {"things": things, "be": "are" if count > 1 else "is", "place": _PLACES[ground]}
    return [sentence.format(**words).capitalize() for sentence in rng.sample(_SENTENCES, 5)]


def facts(caption: str) -> set[str]:
    """The count, colour, object and ground that a caption of a generated scene states."""
    return {word.removesuffix("s") for word in tokenize(caption)} & {*COUNTS, *COLOURS, *SHAPES, *_PLACES}
