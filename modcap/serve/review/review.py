"""A folder under review: its store, its pictures, and the work that goes on behind the page."""

import re
import threading
from dataclasses import astuple
from pathlib import Path
from typing import Any

from modcap import Captioner
from modcap.data.images.picture import DATA_REVISION
from modcap.data.records import folded
from modcap.serve.review.background import Background, Captioning, SemanticSearch
from modcap.serve.review.database import Database
from modcap.serve.review.order import by_worth
from modcap.serve.review.pictures import Pictures
from modcap.serve.review.scan import Scanner
from modcap.serve.review.store import Store
from modcap.serve.settings import Settings, without_paths
from modcap.utils.console import log, printable
from modcap.utils.files import digest


class Review:
    """Holds the review of one folder. Making it finds the images, and starts to caption those that wait.

    Attributes:
        config: The config to suggest for training on the checked captions.
        look: A hash of how the images are read and rendered.
    """

    def __init__(self, settings: Settings, database: Database, captioner: Captioner, idle: threading.Event) -> None:
        assert settings.folder is not None
        self.settings, self.folder = settings, Path(settings.folder)
        self.look = digest([astuple(captioner.rendering), DATA_REVISION])
        self.store = Store(database, digest([captioner.identity(), self.look]))
        self.pictures = Pictures(self.folder, captioner.rendering)
        is_pretrained = "prompt" in captioner.backend.decoding_options
        self.config = "vlm/custom" if is_pretrained and not settings.tile else "best/custom"
        self.store.reset_captions()
        self.scanner = Scanner(self.store, self.folder, settings.tile)
        self.scanner.scan()
        if hidden := self.store.hidden_checks():
            log(f"{hidden:,} checks are for files that have changed or gone, or for another --tile. They are kept.")
        counts = self.store.counts()
        noun = "tiles" if settings.tile else "images"
        log(f"{counts['all']:,} {noun}, of which {counts['checked']:,} are checked. The review is in {database.path}")
        self.semantic_search = SemanticSearch(
            self.store, self.pictures, f"SigLIP {self.look}", settings.loading.get("device"), idle
        )
        captioning = Captioning(self.store, self.scanner, captioner, self.folder, settings.tile)
        self._captioning = Background(lambda: captioning.steps(settings.batch_size), idle)
        self._captioning.start()
        self.scanner.after_change = self._resume

    def _resume(self) -> None:
        self._captioning.start()
        self.semantic_search.update()

    def for_page(self, message: str | None) -> str | None:
        """Make an error's message fit to send to a browser."""
        return message and without_paths(message, self.settings)

    def close(self) -> None:
        self._captioning.close()
        self.semantic_search.close()

    def about(self) -> dict[str, Any]:
        files = self.store.files() if self.settings.tile else {}
        scenes = [{"id": id, "name": printable(name)} for id, name in files.items()]
        return {"name": printable(self.folder.name), "tiled": bool(self.settings.tile), "scenes": scenes}

    def progress(self) -> dict[str, Any]:
        meaning = self.semantic_search.progress()
        meaning["error"] = self.for_page(meaning["error"])
        error = self.for_page(self._captioning.error)
        return self.store.counts() | {"files": self.scanner.version, "error": error, "meaning": meaning}

    def find(self, shown: str, file: int | None, words: str, meaning: str, order: str) -> list[int]:
        """Give the ids of the items that have all the ``words``. A ``meaning`` ranks them, and else ``order`` does."""
        found = self.store.summaries(shown, file)
        # A word may begin a longer one, so that "car" finds "cars" but not "scarf".
        if patterns := [re.compile(f"(?<![a-z0-9]){re.escape(word)}") for word in folded(words).split()]:
            texts = (folded(f"{item.text} {item.name}") for item in found)
            found = [item for item, text in zip(found, texts, strict=True) if all(p.search(text) for p in patterns)]
        if meaning.strip():
            return self.semantic_search.nearest(meaning, [item.id for item in found])
        return by_worth(self.store, found) if order == "worth" else [item.id for item in found]
