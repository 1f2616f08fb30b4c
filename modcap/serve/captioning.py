"""Captioning the collection, a batch at a time."""

import os
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import groupby, islice, tee
from pathlib import Path

from modcap import Captioner, ModcapError
from modcap.inference.results import Caption
from modcap.serve.batching import with_alternatives
from modcap.serve.scan import Scanner
from modcap.serve.store import Item, Store

Result = tuple[Item, Caption | str | None]  # As in `Store.add_captions`.

_QUICK = 1.0  # Seconds.


class Captioning:
    """Gives each waiting item its caption."""

    def __init__(self, store: Store, scanner: Scanner, captioner: Captioner, folder: Path, tile: int | None) -> None:
        self._store, self._scanner, self._captioner, self._folder, self._tile = store, scanner, captioner, folder, tile
        self._options = {"embedding": True, **with_alternatives(captioner)}

    def steps(self, max_batch_size: int) -> Iterator[None]:
        """A batch doubles for as long as it is quick, so that with a slow model an upload never competes for long."""
        batch_size = 1
        while waiting := self._waiting():
            with closing((self._tiles if self._tile else self._images)(waiting, batch_size)) as results:
                while True:
                    start = time.monotonic()
                    if not (batch := list(islice(results, batch_size))):
                        break
                    is_quick = time.monotonic() - start < _QUICK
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
        """Checked items come first, so that a new model is soon seen beside them."""
        checked = set(self._store.ids("checked"))
        return sorted(self._store.ids("waiting"), key=lambda id: id not in checked)

    def _images(self, ids: Sequence[int], batch_size: int) -> Generator[Result, None, None]:
        to_read, items = tee(self._store.each(ids))
        paths = (self._folder / item.name for item in to_read)
        results = self._captioner.stream(paths, batch_size=batch_size, **self._options)
        for result, item in zip(results, items, strict=True):
            yield item, result if isinstance(result, Caption) else self._reason(result)

    def _tiles(self, ids: Sequence[int], batch_size: int) -> Generator[Result, None, None]:
        for (_, name), items in groupby(self._store.each(ids), lambda item: (item.file, item.name)):
            yield from self._scene(self._folder / name, list(items), batch_size)

    def _scene(self, path: Path, items: list[Item], batch_size: int) -> Iterator[Result]:
        left, errors = {item.window: item for item in items}, []
        wanted = set(left)
        for result in self._captioner.tiles(
            path, self._tile, batch_size=batch_size, skip=lambda _, window: window not in wanted, **self._options
        ):
            if isinstance(result, ModcapError):
                errors.append(self._reason(result))
            else:
                yield left.pop(result.window), result.caption
        # What has no caption either failed, alone or with its scene, or has no data.
        by_name = {error.partition(": ")[0].rpartition(", the tile at ")[2]: error for error in errors}
        of_scene = next((error for error in errors if ", the tile at " not in error), None)
        for window, item in left.items():
            yield item, by_name.get(f"{window.left},{window.top}" if window else "", of_scene)

    def _reason(self, error: ModcapError) -> str:
        return str(error).replace(f"{self._folder}{os.sep}", "").encode(errors="backslashreplace").decode()
