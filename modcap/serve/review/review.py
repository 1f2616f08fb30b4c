"""A folder under review: its store, its pictures, and the work that goes on behind the page."""

import re
import secrets
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from modcap import Captioner
from modcap.data.images.picture import DATA_REVISION
from modcap.data.images.rendering import Rendering
from modcap.data.records import folded
from modcap.errors import DataError
from modcap.inference.captioner import changed_rendering
from modcap.inference.tiles import Tiling
from modcap.serve.review.background import Background, Captioning, SemanticSearch
from modcap.serve.review.bulk import BulkEditor
from modcap.serve.review.database import Database
from modcap.serve.review.items import Item
from modcap.serve.review.learning import Learner, can_be_learned
from modcap.serve.review.order import by_worth, even_sample
from modcap.serve.review.parts import Parts
from modcap.serve.review.pictures import Pictures
from modcap.serve.review.saving import CaptionFiles
from modcap.serve.review.scan import Scanner, images_inside
from modcap.serve.review.sources import Annotations, source_for
from modcap.serve.review.store import Store
from modcap.serve.settings import Settings, without_paths
from modcap.text.tokenizer import LENGTH_LIMIT
from modcap.utils.console import log, printable
from modcap.utils.files import digest

Shown = Literal["all", "unchecked", "checked", "learned", "unsaved", "conflict", "changed", "failed"]

_SECONDS_FOR_FILES = 3  # The server starts after so long, even if some captions' files are still to be read.
_FILES_MEASURED = 200
_TERMS = re.compile(r'["“„]([^"“”„]+)["”“]|(\S+)')  # A phrase in quotes, or a word.


class Query(NamedTuple):
    """Says which items the page lists. They have all the ``words``. A ``meaning`` ranks them, or else ``order``."""

    show: Shown = "all"
    scene: int | None = None
    words: str = ""
    meaning: str = ""
    order: Literal["worth", "name"] = "name"


class Review:
    """Holds the review of one folder. Making it finds the images and their captions, and starts the model, if any.

    Attributes:
        config: The config to suggest for training on the checked captions.
        look: A hash of how the images are read and rendered.
        files: The user's caption files; ``None`` for tiles that have no table.
    """

    def __init__(
        self, settings: Settings, database: Database, captioner: Captioner | None, idle: threading.Event
    ) -> None:
        assert settings.folder is not None
        self.folder, self._captioner = Path(settings.folder), captioner
        own_flags = (settings.loading.get(flag) for flag in ("bands", "stretch"))
        rendering = captioner.rendering if captioner else changed_rendering(Rendering(), *own_flags)
        self.look = digest([astuple(rendering), DATA_REVISION])
        self.store = Store(database, digest([captioner.identity(), self.look]) if captioner else "")
        tiling = _tiling(settings, captioner.backend.ground_size if captioner else None)
        self.settings = replace(settings, tile=f"{tiling.model_size:g}m") if tiling.model_size else settings
        self.parts = Parts(self.folder, tiling, rendering)
        self.pictures = Pictures(self.folder, rendering, self.parts)
        self.bulk = BulkEditor(self.store, self.parts)
        is_pretrained = not captioner or "prompt" in captioner.backend.decoding_options
        self.config = "vlm/custom" if is_pretrained and not self.parts.is_cut else "best/custom"
        self._run, self._writes_learned = secrets.token_hex(4), -1
        self._readable: set[int] = set()

        self.store.reset_captions()
        self.scanner = Scanner(self.store, self.folder, self.parts)
        self.scanner.scan()
        source = source_for(self.folder, settings.captions, settings.columns or {}, self.parts.is_cut)
        self.files = CaptionFiles(self.store, source) if source else None
        if self.files and settings.captions:
            self.files.read()  # A mistake in it stops the server here.
        elif not self.files:
            self.store.forget_given()

        siglip = f"SigLIP {self.look}"
        self._has_own_embeddings = bool(captioner and captioner.backend.gives_embeddings)
        self._embeddings = self.store.model if self._has_own_embeddings else siglip
        self.semantic_search = SemanticSearch(self.store, self.pictures, siglip, settings.loading.get("device"), idle)
        self.learner = Learner(self.store, self._embeddings, self.parts.is_cut, idle)
        self._reading = Background(self.files.steps if self.files else lambda: iter(()), idle)
        self._captioning = Background(self._caption, idle)
        self._start()

    def _caption(self) -> Iterator[None]:
        if self._captioner:
            captioning = Captioning(self.store, self.scanner, self._captioner, self.folder, self.parts)
            yield from captioning.steps(self.settings.batch_size or 1)
        self.learner.update()

    def _start(self) -> None:
        self.read_files_soon()
        if self.files:
            self.files.is_read.wait(_SECONDS_FOR_FILES)
        self._captioning.start()
        if not self._has_own_embeddings and self.semantic_search.progress()["state"] == "paused":
            self.semantic_search.start()  # The user agreed to it in an earlier run, and the order and learning need it.
        self.scanner.after_change = self._resume
        if hidden := self.store.hidden_checks():
            log(f"The checks of files that have changed or gone, or of other tiles, are hidden and kept ({hidden:,}).")
        counts = self.store.counts()
        database = self.store.database
        where = "The review is in" if database.path == database.home else "Your first change will make"
        log(
            f"{counts['all']:,} {self.parts.tiling.unit}, of which {counts['checked']:,} are checked. "
            f"{where} {database.home}"
        )

    def _resume(self) -> None:
        self.read_files_soon()
        self._captioning.start()
        self.semantic_search.update()

    def read_files_soon(self) -> None:
        """Read, in the background, the caption files that have changed."""
        self._reading.start()

    def current(self, ids: Sequence[int]) -> list[Item]:
        """Give these items with suggestions from all the checks so far."""
        self.learner.catch_up(ids)
        return list(self.store.each(ids))

    def for_page(self, message: str | None) -> str | None:
        """Make an error's message fit to send to a browser."""
        return message and without_paths(message, self.settings)

    def close(self) -> None:
        for work in (self._captioning, self._reading, self.semantic_search, self.learner):
            work.close()

    def about(self) -> dict[str, Any]:
        """Say what stays the same until the server is started again, or the folder's files change."""
        tables = (path.name for path in sorted(self.folder.glob("*")) if _is_named_like_captions(path))
        return {
            "id": digest(str(self.store.database.home)),
            "name": printable(self.folder.name),
            "tiled": self.parts.is_cut,
            "scenes": [{"id": id, "name": printable(name)} for id, name in self.store.scenes().items()],
            "has_polygons": self.parts.tiling.polygons is not None,
            "note": self.for_page(self.parts.note),
            "has_files": self.files is not None,
            "has_embeddings": self._has_own_embeddings,
            "unused_table": None if self.settings.captions else next(map(printable, tables), None),
        }

    def progress(self) -> dict[str, Any]:
        """Give the counts and the state of the work. ``version`` changes whenever any item may have."""
        if self._writes_learned != (writes := self.store.database.writes):
            self._writes_learned = writes
            self.learner.update()
        meaning, learning = self.semantic_search.progress(), self.learner.progress()
        for work in (meaning, learning):
            work["error"] = self.for_page(work["error"])
        counts = self.store.counts() | ({} if self._captioner else {"waiting": 0})
        return counts | {
            "run": self._run,
            "files": self.scanner.version,
            "revision": self.store.revision(),
            "version": f"{writes} {learning['version']}",
            "error": self.for_page(self._captioning.error),
            "meaning": meaning,
            "learning": learning,
            "batch": self.store.last_batch(),
            "source": self.files
            and {
                "is_read": self.files.is_read.is_set(),
                "is_table": isinstance(self.files.source, Annotations),
                "note": self.for_page(self.files.source.note),
                "error": self.for_page(self._reading.error),
            },
        }

    def find(self, query: Query) -> list[int]:
        if query.show == "learned":
            items = self.store.each(
                [id for id in self.store.ids("unchecked", query.scene) if self.store.suggestions.get(id)]
            )
            learned = {item.id for item in items if item.origin == "learned"}
            found = [item for item in self.store.summaries("unchecked", query.scene) if item.id in learned]
        else:
            found = self.store.summaries(query.show, query.scene)
        if patterns := _patterns(query.words):
            texts = (folded("\n".join([*item.captions, item.name])) for item in found)
            found = [item for item, text in zip(found, texts, strict=True) if all(p.search(text) for p in patterns)]
        if query.meaning.strip():
            return self.semantic_search.nearest(query.meaning, [item.id for item in found])
        return by_worth(self.store, self._embeddings, found) if query.order == "worth" else [item.id for item in found]

    def why_unreadable(self, item: Item) -> str | None:
        """Say why an item's picture cannot be read, if it cannot. One that a model has captioned is not read again."""
        if item.caption is not None or item.id in self._readable:
            return None
        try:
            self.pictures.picture(item, side=64)
        except DataError as error:
            if not self._captioner and self.scanner.is_unchanged(item):  # Nothing else would list it as failed.
                self.store.add_captions([(item.id, self.for_page(str(error)))])
            return self.for_page(str(error))
        self._readable.add(item.id)
        return None

    def why_untrainable(self, item: Item) -> str | None:
        """Say what a training set would leave out of a checked item, and why."""
        if self.why_unreadable(item):
            return "Its picture cannot be read, so a training set leaves it out."
        if not all(map(can_be_learned, item.own)):
            return f"A training set leaves out a caption of over {LENGTH_LIMIT}."
        return None

    def training_set(self) -> tuple[list[Item], int]:
        """Give the checked items with the captions that training takes, and count the items that have none."""
        self.scanner.scan()
        checked = list(self.store.each(self.store.ids("checked")))
        with ThreadPoolExecutor() as pool:
            errors = list(pool.map(self.why_unreadable, checked))
        readable = (item for item, error in zip(checked, errors, strict=True) if not error)
        usable = [item._replace(own=own) for item in readable if (own := list(filter(can_be_learned, item.own)))]
        return usable, len(checked) - len(usable)

    def look_again(self) -> None:
        """Bring the images and their captions' files up to date. A table that cannot be read now stays as it was."""
        self.scanner.scan()
        if self.files:
            with suppress(DataError):
                self.files.read()


def _tiling(settings: Settings, ground_size: float | None) -> Tiling:
    """Read the flags that cut scenes, as ``modcap caption`` does. A sample tells whether to cut them unasked."""
    files = list(images_inside(settings.folder)) if settings.folder and (settings.area or ground_size) else []
    files = files if settings.area else even_sample(files, _FILES_MEASURED)
    return Tiling.of(
        files, settings.tile, settings.overlap or 0, settings.area, settings.polygons, ground_size=ground_size
    )


def _patterns(words: str) -> list[re.Pattern[str]]:
    """Give a pattern for each word, less the punctuation around it, and for each phrase in quotes.

    A word may begin a longer one, so that "car" finds "cars" but not "scarf".
    """
    terms = [phrase or word for phrase, word in _TERMS.findall(folded(words))]
    bare = [re.sub(r"^[\W_]+|(?<=\w)[!-/:-@\[-`{-~‘-‟…«»、。]+$", "", term.strip()) for term in terms]  # noqa: RUF001
    wanted = list(filter(None, bare)) or terms  # Punctuation is sought if there is nothing else.
    starts = ("(?<![a-z0-9])" if term[0].isalnum() else "" for term in wanted)
    return [
        re.compile(start + r"\s+".join(map(re.escape, term.split())))
        for start, term in zip(starts, wanted, strict=True)
    ]


def _is_named_like_captions(path: Path) -> bool:
    return bool(re.fullmatch(r"(captions?|metadata|annotations?)\.(csv|tsv|jsonl?|xlsx|parquet)", path.name.lower()))
