"""Search by meaning: the collection's pictures ranked by their cosine with a text, in the image-text part."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from modcap.data.images import Picture
from modcap.errors import DataError
from modcap.serve.background import Background
from modcap.serve.pictures import Pictures
from modcap.serve.store import Store

if TYPE_CHECKING:
    from modcap.models.image_text import ImageText

_AT_ONCE = 8
_SIDE = 480


class Meaning:
    """Nothing is downloaded or embedded until ``start``. Embeddings are kept in the store under the name ``key``."""

    def __init__(self, store: Store, pictures: Pictures, key: str, device: str | None, idle: threading.Event) -> None:
        self._store, self._pictures, self._key, self._device = store, pictures, key, device
        self._state, self._done = "paused" if store.embedded(key) else "off", 0
        self._work = Background(self._steps, idle)

    def start(self) -> None:
        """Embed the pictures that are not yet, in the background."""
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
        return {"state": "failed" if error else self._state, "done": self._done, "error": error}

    def nearest(self, text: str, ids: Sequence[int]) -> list[int]:
        """Those of ``ids`` that are embedded so far, the nearest first."""
        if not self._done:
            return []
        query = self._model().embed_texts([text])[0].numpy()
        cosines: dict[int, float] = {}
        for own, vectors in self._store.embeddings(self._key, ids):
            cosines.update(zip(own, np.dot(vectors, query).tolist(), strict=True))
        return sorted(cosines, key=lambda id: -cosines[id])

    def _model(self) -> "ImageText":
        from modcap.models.image_text import image_text  # Nothing else in the server needs torch.
        from modcap.utils.devices import Compute, pick_device

        return image_text(compute=Compute(pick_device(self._device)))

    def _steps(self) -> Iterator[None]:
        model = self._model()
        model.embed_texts(["a picture"])  # So that the first search does not wait for the text half to load.
        ids, embedded = self._store.ids(), self._store.embedded(self._key)
        missing = [id for id in ids if id not in embedded]
        self._done = len(ids) - len(missing)
        for first in range(0, len(missing), _AT_ONCE):
            yield
            pictures = {}
            for item in self._store.items(missing[first : first + _AT_ONCE]):
                with suppress(DataError):  # Its card says what is wrong with it.
                    pictures[item.id] = Picture(self._pictures.picture(item, _SIDE))
            vectors = model.embed_images(pictures.values()).numpy()
            self._store.add_embeddings(self._key, zip(pictures, vectors, strict=True))
            self._done += len(pictures)
        self._state = "ready"
