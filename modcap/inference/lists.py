"""Judges, by SigLIP, how well each line of a user's list fits a picture. ``choose:FILE`` and ``--keywords`` share it.

Importing it imports no torch, and making a ``TextList`` does.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np

from modcap.data.images.picture import Picture
from modcap.data.records import folded
from modcap.errors import DataError, summarize
from modcap.utils.console import log
from modcap.utils.files import digest, read_text

MAX_LINES, _MAX_LETTERS = 10_000, 300
_MAX_BYTES = 4 * MAX_LINES * _MAX_LETTERS

# These settings were chosen on UCM's training tiles and half of the COCO images, by benchmarks/lists.py.
TEMPLATES = ("this is a photo of {}.", "a satellite image of {}.")
NEUTRAL = "an object"  # Some pictures have a high cosine with every text. Their cosine with this one is taken off.
SHARPNESS = 80
THRESHOLD = 0.044  # It counts precision twice as much as recall: a wrong keyword does more harm than a missing one.


class TextList:
    """The lines of a file, each with its embedding. A picture's scores depend on no other picture.

    Attributes:
        lines: As they were written, less empty ones and repeats.
    """

    def __init__(self, path: Path, device: str | None = None, precision: str = "fp32") -> None:
        self.path, self.lines = path, read_lines(path)
        _warn_of_slips(self.lines, path)

        from modcap.models.siglip import ImageText, image_text
        from modcap.utils.devices import Compute, pick_device

        self._siglip = image_text(compute=Compute(pick_device(device), precision))
        texts = [template.format(_as_phrase(line)) for line in [*self.lines, NEUTRAL] for template in TEMPLATES]
        # The text half is as large as the image half, and is not needed again. This copy of it is let go.
        embeddings = ImageText(self._siglip.weights, Compute(self._siglip.compute.device)).stored_texts(texts).numpy()
        sums = embeddings.reshape(len(self.lines) + 1, len(TEMPLATES), -1).sum(axis=1)
        vectors = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        self._vectors, self._neutral = vectors[:-1], vectors[-1]
        self._check_told_apart()
        self._tower = self._siglip.image_tower

    def identity(self) -> str:
        """Give a text that changes whenever the scores would."""
        return digest([self.lines, self._siglip.weights, TEMPLATES, NEUTRAL, SHARPNESS, THRESHOLD])

    def read(self, picture: Picture) -> Any:
        """Make a picture ready for ``embed``."""
        return self._tower.read(picture)

    def embed(self, pixels: list[Any]) -> np.ndarray:
        """Give the unit vectors of pictures that were ``read``: ``(pictures, dim)``."""
        embedding = self._siglip.see(pixels).embedding
        assert embedding is not None
        return embedding.cpu().numpy()

    def shares(self, embeddings: np.ndarray) -> np.ndarray:
        """Share out a probability of 1 among the lines, for each picture: ``(pictures, lines)``."""
        logits = SHARPNESS * embeddings.astype(float) @ self._vectors.T
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        return weights / weights.sum(axis=1, keepdims=True)

    def fits(self, embeddings: np.ndarray) -> np.ndarray:
        """Score each line by itself from 0 to 1, where over 0.5 is a fit: ``(pictures, lines)``."""
        margins = embeddings.astype(float) @ (self._vectors - self._neutral).T
        return 1 / (1 + np.exp(SHARPNESS * (THRESHOLD - margins)))

    def keywords(self, embeddings: np.ndarray) -> list[tuple[str, ...]]:
        """Give the lines that fit each picture, the best first."""
        ranked = ((own, np.argsort(-own, kind="stable")) for own in self.fits(embeddings))
        return [tuple(self.lines[n] for n in order[own[order] > 0.5]) for own, order in ranked]

    def _check_told_apart(self) -> None:
        first_with: dict[bytes, str] = {}
        for line, vector in zip(self.lines, self._vectors, strict=True):
            if (earlier := first_with.setdefault(vector.tobytes(), line)) != line:
                raise DataError(
                    f'{self.path}: SigLIP cannot tell "{line}" from "{earlier}". It reads English words, and no '
                    "punctuation. Reword one of them."
                )


def read_lines(path: Path) -> list[str]:
    """Read a list with one entry on each line. Of entries that differ only in letter case, the first counts."""
    if not path.is_file():
        raise DataError(f"{path} is no file. Name a text file with one entry on each line.")
    if path.stat().st_size > _MAX_BYTES:
        raise DataError(f"{path} is too large for a list, which has at most {MAX_LINES:,} short lines.")
    entries: dict[str, str] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if "\0" in line:
            raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.")
        if len(entry := " ".join(line.split())) > _MAX_LETTERS:
            raise DataError(f"{path}, line {number} has over {_MAX_LETTERS} characters. Put one entry on each line.")
        if any(map(str.isalnum, entry)):
            entries.setdefault(folded(entry), entry)
    if not 1 <= len(entries) <= MAX_LINES:
        raise DataError(f"{path} has {len(entries):,} entries. Give it 1 to {MAX_LINES:,}, one on each line.")
    return list(entries.values())


def _warn_of_slips(lines: list[str], path: Path) -> None:
    if len(lines) == 1 and re.search("[,;]", lines[0]):
        log(f"warning: {path} has one line, which is read as one entry. If it is a list, put each on its own line.")
    if foreign := [line for line in lines if not re.search("[A-Za-z]", line)]:
        log(f"warning: {path}: SigLIP reads English, and will make little of {summarize(foreign)}.")


def _as_phrase(line: str) -> str:
    """Give a line as it stands inside a sentence: ``dense_residential`` is two words."""
    return line.replace("_", " ").rstrip(". ")
