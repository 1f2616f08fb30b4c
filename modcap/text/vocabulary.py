"""Defines the vocabulary contract, which turns text into numbered tokens and back."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modcap.downloads.resources import Resource

if TYPE_CHECKING:
    from modcap.text.subwords import Pieces

PAD, START, END, UNKNOWN = range(4)
SPECIAL = ("<pad>", "<start>", "<end>", "<unk>")


class Vocabulary(ABC):
    """The base class of vocabularies. Tokens 0 to 3 are always padding, start, end and unknown.

    The constructor takes settings. ``fit`` or ``load`` then gives it its other tokens.

    Args:
        grow: In a model that goes on from another, also ``fit`` that one's vocabulary to the new captions.

    Attributes:
        pieces: For tokens that are parts of words: the UTF-8 bytes of each, with the space that comes before a word.
            Searches count words by them. ``None`` means that every token is a word.
    """

    spec: dict[str, Any]  # The config that built it.
    pieces: Sequence[bytes] | None = None

    def __init__(self, grow: bool = False) -> None:
        self.grow = grow

    def downloads(self) -> list[Resource]:
        """List the files that ``fit`` needs."""
        return []

    @abstractmethod
    def fit(self, captions: Iterable[str]) -> None:
        """Learn the tokens of the training captions. Tokens that it has already keep their numbers."""

    @abstractmethod
    def __len__(self) -> int:
        """Count the tokens, the four special ones included."""

    @abstractmethod
    def encode(self, caption: str) -> list[int]:
        """Give the caption's tokens, with no start or end token."""

    @abstractmethod
    def decode(self, numbers: Iterable[int]) -> str:
        """Give the text of the tokens before the first end token or padding."""

    def word_spans(self, numbers: Sequence[int]) -> list[range]:
        """Give the places in ``numbers`` of each word's tokens."""
        tokens = before_end(numbers)
        if self._piece_tables is None:
            return [range(place, place + 1) for place in range(len(tokens))]
        return self._piece_tables.spans(tokens)

    @cached_property
    def _piece_tables(self) -> "Pieces | None":
        from modcap.text.subwords import Pieces  # It imports torch, which scoring and auditing do without.

        return None if self.pieces is None else Pieces(self.pieces)

    def portable_spec(self) -> dict[str, Any]:
        """Give the config that builds it again on another machine, before ``load``."""
        return {key: value for key, value in self.spec.items() if key not in ("weights", "revision", "grow")}

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write its files into a model folder."""

    @abstractmethod
    def load(self, folder: Path) -> None:
        """Read what ``save`` wrote. Raise ``ValueError`` if that is damaged."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Hash the tokens in their order, which ties the vocabulary to the weights that were trained with it."""


def before_end(numbers: Iterable[int]) -> list[int]:
    """Give a caption's tokens, without the end token and the padding."""
    return list(takewhile(lambda number: number not in (END, PAD), numbers))
