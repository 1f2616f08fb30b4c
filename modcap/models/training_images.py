"""A model's record of the images that it has learned from, by which a later run keeps them out of its test."""

from pathlib import Path
from typing import NamedTuple

from modcap.utils.files import read_json, write_json

TRAINING_IMAGES_FILE = "training_images.json"


class TrainingImages(NamedTuple):
    """The images that a model, or any modcap model that it started from, was trained on.

    Attributes:
        digests: The first 16 digits of each file's SHA-256.
        is_complete: ``False`` if one of those models has no such record.
    """

    digests: frozenset[str] = frozenset()
    is_complete: bool = True

    def joined(self, other: "TrainingImages") -> "TrainingImages":
        return TrainingImages(self.digests | other.digests, self.is_complete and other.is_complete)

    def save(self, folder: Path) -> None:
        write_json(folder / TRAINING_IMAGES_FILE, {"complete": self.is_complete, "sha256": sorted(self.digests)})

    @classmethod
    def load(cls, folder: Path) -> "TrainingImages":
        content = read_json(folder / TRAINING_IMAGES_FILE)
        return cls(frozenset(content["sha256"]), bool(content["complete"]))
