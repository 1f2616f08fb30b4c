"""Captions that their file marks as unfit, as VizWiz's do. Its scorer leaves them out, and so does every reader."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modcap.data.annotations.rows import text_of
from modcap.utils.console import log

_FLAGS = {"is_rejected": "rejected", "is_precanned": "canned"}


class FlaggedCaptions:
    """Tells which captions of one file are marked, and counts them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.counts = Counter[str]()

    def leave_out(self, entry: Mapping[str, Any]) -> bool:
        """Return whether the caption in ``entry`` is marked. A table has the mark as text."""
        for key, kind in _FLAGS.items():
            if key in entry and text_of(entry[key]).lower() in ("true", "1", "1.0", "yes"):
                self.counts[kind] += 1
                return True
        return False

    def report(self) -> None:
        if self.counts:
            kinds = ", ".join(f"{count} {kind}" for kind, count in self.counts.items())
            log(f"{self.path}: left out the captions that it marks as unfit ({self.counts.total()}): {kinds}.")
