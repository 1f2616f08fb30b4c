"""Captioning the collection, a batch at a time."""

import os
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain, groupby, islice
from pathlib import Path

from modcap import Captioner, ModcapError
from modcap.data.images import Picture
from modcap.inference import types
from modcap.inference.tiles import Tiling
from modcap.inference.types import Caption, Key, Options
from modcap.serve.scan import Scanner
from modcap.serve.store import Item, Store

Result = tuple[Item, Caption | str | None]  # As in `Store.add_captions`.

_QUICK = 1.0  # Seconds.


class Captioning:
    """Gives each waiting item its caption."""

    def __init__(self, store: Store, scanner: Scanner, captioner: Captioner, folder: Path, tile: int | None) -> None:
        self._store, self._scanner, self._captioner, self._folder, self._tile = store, scanner, captioner, folder, tile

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
        in_hand: dict[Key, Item] = {}

        def pictures() -> Iterator[types.Item]:
            for number, item in enumerate(self._store.each(ids)):
                in_hand[key := Key(number, self._folder / item.name)] = item
                yield types.Item(key, Picture(self._folder / item.name, self._captioner.rendering))

        for key, outcome in self._outcomes(pictures(), batch_size):
            yield in_hand.pop(key), outcome

    def _tiles(self, ids: Sequence[int], batch_size: int) -> Generator[Result, None, None]:
        for (_, name), items in groupby(self._store.each(ids), lambda item: (item.file, item.name)):
            yield from self._scene(self._folder / name, list(items), batch_size)

    def _scene(self, path: Path, items: list[Item], batch_size: int) -> Iterator[Result]:
        left = {item.window: item for item in items}
        wanted, error_of_file = set(left), None
        tiles = Tiling(self._tile).items([path], self._captioner.rendering, lambda key: key.window in wanted)
        for key, outcome in self._outcomes(tiles, batch_size):
            if key.window:
                yield left.pop(key.window), outcome
            else:
                error_of_file = outcome
        for item in left.values():  # It failed with its file, or else has no data.
            yield item, error_of_file

    def _outcomes(self, pictures: Iterator[types.Item], batch_size: int) -> Iterator[tuple[Key, Caption | str]]:
        options = Options(batch_size=batch_size, embedding=True, alternatives=True)
        for key, outcome, _ in chain.from_iterable(self._captioner.results(pictures, options)):
            yield key, outcome if isinstance(outcome, Caption) else self._reason(outcome)

    def _reason(self, error: ModcapError) -> str:
        return str(error).replace(f"{self._folder}{os.sep}", "").encode(errors="backslashreplace").decode()
