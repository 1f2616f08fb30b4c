"""Captions the collection, and embeds it for search, in threads that give way to uploads."""

import logging
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from modcap import Captioner
from modcap.data.images.picture import Picture
from modcap.errors import DataError, MissingExtraError, ModcapError, require
from modcap.inference import types
from modcap.inference.types import Caption, Key, Options
from modcap.serve.review.items import Item
from modcap.serve.review.parts import Parts
from modcap.serve.review.pictures import Pictures
from modcap.serve.review.scan import Scanner
from modcap.serve.review.store import Store
from modcap.utils.console import log

if TYPE_CHECKING:
    from modcap.models.siglip import ImageText

Result = tuple[Item, Caption | str | None]  # As in `Store.add_captions`.

_QUICK_SECONDS = 1.0
_EMBEDDING_BATCH = 8
_EMBEDDING_SIDE = 480


class Background:
    """A thread that runs ``steps()`` after each call of ``start``, a step at a time, whenever ``idle`` is set.

    Attributes:
        error: Why the last run ended early, if it did.
    """

    def __init__(self, steps: Callable[[], Iterator[None]], idle: threading.Event) -> None:
        self._steps, self._idle = steps, idle
        self._wanted, self._closed = threading.Event(), False
        self.error: str | None = None
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def start(self) -> None:
        """Run the steps. If they are running, they run once more when they end."""
        self.error = None
        self._wanted.set()

    def close(self) -> None:
        """Finish the step in hand, and stop."""
        self._closed = True
        self._wanted.set()
        self._thread.join()

    def _work(self) -> None:
        while not self._closed:
            self._wanted.wait()
            self._wanted.clear()
            if not self._closed:
                self._run()

    def _run(self) -> None:
        self.error = None
        try:
            for _ in self._steps():
                self._idle.wait()
                if self._closed:
                    return
        except ModcapError as error:
            self.error = str(error)
            log(f"error: {error}")
        except Exception as error:
            self.error = f"{type(error).__name__}. The server's window says more."
            logging.getLogger(__name__).exception("Background work failed")


class Captioning:
    """Gives each waiting item its caption."""

    def __init__(self, store: Store, scanner: Scanner, captioner: Captioner, folder: Path, parts: Parts) -> None:
        self._store, self._scanner, self._captioner = store, scanner, captioner
        self._folder, self._parts = folder, parts

    def steps(self, max_batch_size: int) -> Iterator[None]:
        """Caption one batch in each step.

        The batch size doubles only while batches are quick, so an upload never competes with a slow model for long.
        """
        caption = self._tiles if self._parts.is_cut else self._images
        # A backend that works ahead does so elsewhere, and each change of size would waste the requests in hand.
        batch_size = max_batch_size if self._captioner.backend.batches_ahead else 1
        while waiting := self._waiting():
            with closing(caption(waiting, batch_size)) as results:
                while True:
                    start = time.monotonic()
                    if not (batch := list(islice(results, batch_size))):
                        break
                    is_quick = time.monotonic() - start < _QUICK_SECONDS
                    # A file that was touched after its scan may have shown the model another picture.
                    sure = [(item.id, result) for item, result in batch if self._scanner.is_unchanged(item)]
                    self._store.add_captions(sure)
                    yield
                    if len(sure) < len(batch):
                        self._scanner.scan()
                        break
                    if is_quick and batch_size < max_batch_size:
                        batch_size = min(2 * batch_size, max_batch_size)
                        break

    def _waiting(self) -> list[int]:
        """Give the ids that need a caption.

        Checked items come first, so a new model is soon seen beside them. Those that their files caption come last.
        """
        checked, given = set(self._store.ids("checked")), set(self._store.ids("given"))
        return sorted(self._store.ids("waiting"), key=lambda id: (id not in checked, id in given))

    def _images(self, ids: Sequence[int], batch_size: int) -> Generator[Result, None, None]:
        in_hand: dict[Key, Item] = {}

        def pictures() -> Iterator[types.Item]:
            for number, item in enumerate(self._store.each(ids)):
                key = Key(number, self._folder / item.name)
                in_hand[key] = item
                yield types.Item(key, Picture(self._folder / item.name, self._captioner.rendering))

        for key, outcome in self._outcomes(pictures(), batch_size):
            yield in_hand.pop(key), outcome

    def _tiles(self, ids: Sequence[int], batch_size: int) -> Generator[Result, None, None]:
        for left in self._parts.groups(self._store.each(ids)):
            errors_of_files = {}
            for key, outcome in self._outcomes(self._parts.pictures(left), batch_size):
                if key.window:
                    yield left.pop(self._parts.key_of(key)), outcome
                else:
                    errors_of_files[key.file] = outcome
            for key, item in left.items():  # It failed with its file, or else has no data.
                yield item, errors_of_files.get(key.file)

    def _outcomes(self, pictures: Iterator[types.Item], batch_size: int) -> Iterator[tuple[Key, Caption | str]]:
        options = Options(batch_size=batch_size, embedding=True, alternatives=True)
        for key, outcome, _ in chain.from_iterable(self._captioner.results(pictures, options)):
            yield key, outcome if isinstance(outcome, Caption) else self._reason(outcome)

    def _reason(self, error: ModcapError) -> str:
        return str(error).replace(f"{self._folder}{os.sep}", "").encode(errors="backslashreplace").decode()


class SemanticSearch:
    """Ranks pictures by how well a text fits them, as SigLIP judges it.

    Nothing is downloaded or embedded until ``start``. Embeddings are kept in the store under the name ``key``.
    """

    def __init__(self, store: Store, pictures: Pictures, key: str, device: str | None, idle: threading.Event) -> None:
        self._store, self._pictures, self._key, self._device = store, pictures, key, device
        self._state = "paused" if store.embedded(key) else "off"
        self._done = 0
        self._missing_extra: str | None = None
        try:
            require("hf", "SigLIP")
        except MissingExtraError as error:
            self._state, self._missing_extra = "missing", str(error)
        self._work = Background(self._steps, idle)

    def start(self) -> None:
        """Embed, in the background, the pictures that have no embedding yet."""
        if not self._missing_extra:
            self._state = "working"
            self._work.start()

    def update(self) -> None:
        """Embed the pictures that a scan has added, if ``start`` was called."""
        if self._state in ("working", "ready") and not self._work.error:
            self.start()

    def close(self) -> None:
        self._work.close()

    def progress(self) -> dict[str, Any]:
        error = self._work.error
        return {"state": "failed" if error else self._state, "done": self._done, "error": error or self._missing_extra}

    def nearest(self, text: str, ids: Sequence[int]) -> list[int]:
        """Give those of ``ids`` that are embedded so far, the nearest to ``text`` first."""
        if not self._done:
            return []
        query = self._model().embed_texts([text])[0].numpy()
        cosines: dict[int, float] = {}
        for own, vectors in self._store.embeddings(self._key, ids):
            cosines.update(zip(own, np.dot(vectors, query).tolist(), strict=True))
        return sorted(cosines, key=lambda id: -cosines[id])

    def _model(self) -> "ImageText":
        from modcap.models.siglip import image_text  # Nothing else in the server needs torch.
        from modcap.utils.devices import Compute, pick_device

        return image_text(compute=Compute(pick_device(self._device)))

    def _steps(self) -> Iterator[None]:
        model = self._model()
        model.embed_texts(["a picture"])  # So that the first search does not wait for the text half to load.
        ids, embedded = self._store.ids(), self._store.embedded(self._key)
        missing = [id for id in ids if id not in embedded]
        self._done = len(ids) - len(missing)
        for first in range(0, len(missing), _EMBEDDING_BATCH):
            yield
            pictures = {}
            for item in self._store.items(missing[first : first + _EMBEDDING_BATCH]):
                with suppress(DataError):  # Its card says what is wrong with it.
                    pictures[item.id] = Picture(self._pictures.picture(item, _EMBEDDING_SIDE))
            vectors = model.embed_images(pictures.values()).numpy()
            self._store.add_embeddings(self._key, zip(pictures, vectors, strict=True))
            self._done += len(pictures)
        self._state = "ready"
