"""What the review knows of one image or tile, which of its captions count, and what a person may write."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from modcap.data.images.windows import Window
from modcap.errors import ModcapError
from modcap.utils.console import printable
from modcap.utils.files import digest

MAX_CHARACTERS = 15_000  # In all the captions of one image.
_SPACES = re.compile(r"[ \t-\r\x85\u2028\u2029]+")  # Not the no-break and the wide ones, which writers choose.

Origin = Literal["checked", "edited", "file", "learned", "model"]


class CaptionError(ModcapError):
    """What a person wrote cannot be a caption."""


class Given(NamedTuple):
    """An item's captions in the user's files.

    Attributes:
        source: The name of the file that has them.
        error: Why that file cannot be read, and so must not be written.
        stamp: While its files have this stamp, they need not be read again.
    """

    captions: list[str]
    source: str | None = None
    error: str | None = None
    stamp: str | None = None

    @property
    def is_workbook(self) -> bool:
        return self.source is not None and self.source.lower().endswith((".xlsx", ".xlsm"))


class Suggestion(NamedTuple):
    """A checked caption that fits an unchecked item. ``beats_model`` puts it in the place of the model's caption."""

    text: str
    beats_model: bool


class Item(NamedTuple):
    """An image, a tile or a polygon, with its captions.

    Attributes:
        name: Its file's path from the served folder.
        stamp: That file's stamp when it was scanned.
        window: Its place in that file, unless it is all of it.
        polygon: A hash of its outline, if it is a polygon.
        caption: The served model's caption; ``None`` while it waits, or if there is an ``error``.
        own: The captions that a person wrote, accepted, or changed along with many others.
        is_checked: Whether a person vouches for ``own``.
        is_conflict: Whether its file has been edited elsewhere, and now differs from ``own``.
        revision: The number of its last change, which the next change must name.
        earlier: The captions of the picture that its file replaced, until the item has a change of its own.
    """

    id: int
    file: int
    name: str
    stamp: str
    fingerprint: str
    window: Window | None
    polygon: str
    caption: str | None
    confidence: float | None
    unfamiliar: bool
    alternatives: list[str]
    error: str | None
    given: Given
    suggestion: Suggestion | None
    own: list[str]
    is_checked: bool
    is_conflict: bool
    revision: int
    earlier: list[str]

    @property
    def captions(self) -> list[str]:
        """The captions that the page shows, and that an export holds."""
        return self.own or self.given.captions or automatic_captions(self.caption, self.suggestion)

    @property
    def origin(self) -> Origin | None:
        if self.own:
            return "checked" if self.is_checked else "edited"
        if self.given.captions:
            return "file"
        if not self.captions:
            return None
        return "model" if self.captions == [self.caption] else "learned"

    @property
    def given_version(self) -> str:
        """A hash of what its file says. A change names it, to show that the person has seen that."""
        return digest(self.given.captions)


def automatic_captions(caption: str | None, suggestion: Suggestion | None) -> list[str]:
    """Choose between the model's caption and a suggestion, for an item that nobody has captioned."""
    if suggestion and (suggestion.beats_model or caption is None):
        return [suggestion.text]
    return [] if caption is None else [caption]


def tidied(texts: Sequence[str], item: Item) -> list[str]:
    """Make captions of what was typed for ``item``. One that its file has already stays exactly as it is there.

    Raises:
        CaptionError: There is none, one has no word, or they are too long.
    """
    has_paragraphs = any("\n" in caption for caption in item.given.captions)

    def tidy(text: str) -> str:
        lines = text.strip().splitlines() if has_paragraphs else [text]
        return "\n".join(printable(_SPACES.sub(" ", line.strip())) for line in lines)

    captions = [text if text in item.given.captions else tidy(text) for text in texts if text.strip()]
    if not captions:
        raise CaptionError("write a caption first.")
    if sum(map(len, captions)) > MAX_CHARACTERS:
        raise CaptionError(f"the captions of one image may have {MAX_CHARACTERS:,} characters in all.")
    for caption in captions:
        if not any(map(str.isalnum, caption)):
            raise CaptionError(f"a caption needs a word, and “{caption[:40]}” has none.")
    return captions
