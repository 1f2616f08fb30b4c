"""Keeps the review in step with the user's caption files, and saves to them when asked."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from modcap.errors import DataError
from modcap.serve.review.items import Item
from modcap.serve.review.sources import Form, Source, Write
from modcap.serve.review.store import ConflictError, Store
from modcap.utils.files import digest

_AT_ONCE = 200


class Plan(NamedTuple):
    """What "Save to files" would do.

    Attributes:
        conflicts: The items that it leaves alone, as their files were edited elsewhere.
        problems: Why some others cannot be saved.
    """

    form: Form
    writes: Sequence[Write]
    conflicts: Sequence[Item]
    problems: Sequence[str]

    @property
    def token(self) -> str:
        """A hash of what would be written, by which a person agrees to just that."""
        return digest([(write.name, [(item.id, item.own) for item in write.items]) for write in self.writes])


class CaptionFiles:
    """Reads a source into the store, and writes the store's changed captions to that source.

    Attributes:
        is_read: Set once every item's file has been read.
    """

    def __init__(self, store: Store, source: Source) -> None:
        self._store, self.source = store, source
        self._lock, self._passes = threading.RLock(), 0
        self.is_read = threading.Event()

    def steps(self) -> Iterator[None]:
        """Read the files that have changed, some in each step. A later pass ends this one, whose listings are old."""
        with self._lock:
            self._passes = own_pass = self._passes + 1
            locations = self._store.locations()
        with self.source.reader(locations) as read:
            for first in range(0, len(locations), _AT_ONCE):
                with self._lock:
                    if self._passes != own_pass:
                        return
                    part = locations[first : first + _AT_ONCE]
                    earlier = self._store.given([location.id for location in part])
                    now = {location.id: read(location, earlier[location.id]) for location in part}
                    self._store.set_given({id: given for id, given in now.items() if given != earlier[id]})
                yield
        self.is_read.set()

    def read(self) -> None:
        with self._lock:
            for _ in self.steps():
                pass

    @contextmanager
    def plan(self, form: Form | None) -> Iterator[Plan]:
        """Read the files again, and work out what to write. New files take the commonest ``form`` by default."""
        with self._lock:
            self.read()
            unsaved = list(self._store.each(self._store.ids("unsaved")))
            if form is None:
                is_xmp = Counter(map(self.source.is_xmp, self._store.given(self._store.ids("given")).values()))
                form = "xmp" if is_xmp[True] > is_xmp[False] else "text"
            with self.source.writes(
                [item for item in unsaved if item.given.error or not item.is_conflict], form
            ) as own:
                yield Plan(
                    form,
                    [write for write in own if isinstance(write, Write)],
                    [item for item in unsaved if item.is_conflict and not item.given.error],
                    [str(error) for error in own if isinstance(error, DataError)],
                )

    def save(self, form: Form, token: str) -> tuple[int, list[str]]:
        """Carry out the plan that has this token. Count the files that were written, and say why others were not."""
        saved: list[Item] = []
        failures = []
        with self._lock:
            with self.plan(form) as plan:
                if plan.token != token:
                    raise ConflictError("captions or files have changed meanwhile, so nothing was written. Look again.")
                for write in plan.writes:
                    try:
                        write.run()
                    except DataError as error:
                        failures.append(str(error))
                    else:
                        saved += write.items
            self._store.mark_saved(saved)
            self.read()
        return len(plan.writes) - len(failures), failures
