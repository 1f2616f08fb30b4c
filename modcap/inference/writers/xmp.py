"""Writes a job's captions and keywords where photo libraries read them: in XMP sidecars, and in the images."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from modcap.data.xmp.library import Library, Metadata, Photograph
from modcap.errors import DataError
from modcap.inference.journal import Fields
from modcap.inference.writers.sidecars import ImageOutput


class XmpSettings(NamedTuple):
    """Says which of a job's flags of these names were given."""

    xmp: bool
    embed: bool
    replace_descriptions: bool
    keywords: bool


class XmpOutput(ImageOutput):
    """Merges each caption into its photograph's metadata. ``overwrite`` replaces only modcap's own captions."""

    def __init__(self, settings: XmpSettings, overwrite: bool) -> None:
        self._library = Library("--xmp" if settings.xmp else "--embed")
        self._settings, self._overwrite = settings, overwrite
        self._sidecars, self._embedded = set[Path](), set[Path]()
        self._kept_theirs, self._kept_ours = set[str](), set[str]()
        self._waiting: dict[str, Photograph] = {}  # What has been read, and is read again only if a file changes.

    def needs_caption(self, file: str, outdated: Sequence[Fields]) -> bool:
        photograph = self._library.read(Path(file))
        refusals = []
        for place in self._places(photograph):
            if self._settings.keywords or self._takes_caption(photograph, place, outdated):
                try:
                    self._library.check(photograph, place)
                except DataError as error:
                    refusals.append(str(error))
                else:
                    self._waiting[file] = photograph
                    return True
        if refusals:
            raise DataError(" ".join(refusals))
        self._note_kept(file, photograph)
        return False

    def write(self, file: str, fields: Fields, outdated: Sequence[Fields], is_repeat: bool) -> None:
        photograph = self._waiting.pop(file, None)
        if photograph is None or not self._library.is_current(photograph):
            photograph = self._library.read(Path(file))
        caption, places, refusals = fields["caption"], self._places(photograph), []
        # If a caption was written before and is gone, a person has edited or deleted it.
        undone = [place for place in places if not (is_repeat and place.wrote(caption))]
        takers = [place for place in undone if self._takes_caption(photograph, place, outdated)]
        if undone and not takers:
            self._note_kept(file, photograph)
        for place in places:
            try:
                if self._library.merge(
                    photograph, place, caption if place in takers else "", fields.get("keywords", ())
                ):
                    (self._sidecars if place.is_sidecar else self._embedded).add(place.file)
            except DataError as error:
                refusals.append(str(error))
        if refusals:
            raise DataError(" ".join(refusals))

    def summary(self) -> str:
        done = []
        if self._settings.xmp or self._sidecars:
            done.append(f"Wrote {_counted(len(self._sidecars), 'XMP sidecar')}")
        if self._settings.embed:
            done.append(f"Wrote into {_counted(len(self._embedded), 'image')}")
        if count := len(self._kept_theirs):
            done.append(f"Kept {_counted(count, 'description')} that a person wrote (see --replace-descriptions)")
        if count := len(self._kept_ours):
            done.append(f"Kept {_counted(count, 'description')} that modcap wrote (see --overwrite)")
        return ". ".join(done)

    def close(self) -> None:
        self._library.close()

    def _places(self, photograph: Photograph) -> list[Metadata]:
        return self._library.places(photograph, self._settings.xmp, self._settings.embed)

    def _takes_caption(self, photograph: Photograph, place: Metadata, outdated: Sequence[Fields]) -> bool:
        if self._settings.replace_descriptions:
            return True
        if photograph.is_described_by_a_person:
            return False
        return self._overwrite or bool(outdated) or not any(place.descriptions())

    def _note_kept(self, file: str, photograph: Photograph) -> None:
        (self._kept_theirs if photograph.is_described_by_a_person else self._kept_ours).add(file)


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
