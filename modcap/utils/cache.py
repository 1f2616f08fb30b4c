"""Names the cache's entries, and records which of them an unfinished run needs, and where a finished run is.

A *claim* is a text file with a run's folder on its first line, and an entry that the run has used on each other.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from modcap.errors import DataError
from modcap.utils.files import cache_dir, content_digest, digest, lock_file, locked, read_json, write_json

_open_claims: dict[Path, set[str]] = {}  # This process's claims, each with the entries that it lists.


def cache_entry(kind: str, name: str) -> Path:
    """Give the path of an entry, such as one backbone's features. A run that is in progress claims it."""
    entry = f"{kind}/{name}"
    for claim, entries in _open_claims.items():
        if entry not in entries:
            entries.add(entry)
            with suppress(OSError), claim.open("a", encoding="utf-8") as file:
                print(entry, file=file)
    return cache_dir() / entry


@contextmanager
def making(entry: Path) -> Iterator[None]:
    """Let one process at a time add to an entry. If the cache takes nothing, the error says what to do."""
    is_locked = False
    try:
        with locked(entry):
            is_locked = True
            yield
    except OSError as error:
        if is_locked and not (isinstance(error, PermissionError) and str(cache_dir()) in str(error.filename)):
            raise
        raise DataError(
            f"this needs the cache, and {cache_dir()} cannot be written: {error.strerror}. "
            "Point MODCAP_CACHE at another folder, or make room with: modcap cache --clean"
        ) from error


@contextmanager
def claiming(run: Path) -> Iterator[None]:
    """Claim for ``run`` every entry that is used inside. The claim is locked for as long as the run is in progress."""
    claim = cache_dir() / "claims" / f"{digest(str(run.resolve()))}-{os.getpid()}"
    with ExitStack() as stack:
        with suppress(OSError):  # Nothing is cleaned out of a cache that cannot be written.
            stack.enter_context(locked(claim))
            with claim.open("a", encoding="utf-8", errors="surrogateescape") as file:
                print(run.resolve(), file=file)
            _open_claims[claim] = set()
        try:
            yield
        finally:
            _open_claims.pop(claim, None)
    if (run / "metrics.json").exists():
        with suppress(OSError):
            claim.unlink()
            lock_file(claim).unlink()


def offer_run(stage: Path, run: Path) -> None:
    """Note that ``run`` has the model of the cache's entry ``stage``. It is copied only if another config needs it."""
    with suppress(OSError, DataError):
        weights = content_digest(run / "model" / "model.safetensors")
        note = cache_dir() / "offers" / f"{stage.name}-{digest(str(run.resolve()))}.json"
        write_json(note, {"run": os.fsencode(run.resolve()).hex(), "weights": weights})


def offered_run(stage: Path) -> Path | None:
    """Find a run that has the model of the cache's entry ``stage``, if one still has it as it was trained."""
    for file in sorted(cache_dir().glob(f"offers/{stage.name}-*.json")):
        with suppress(OSError, DataError):
            note = read_json(file)
            run = Path(os.fsdecode(bytes.fromhex(note["run"])))
            if content_digest(run / "model" / "model.safetensors") == note["weights"]:
                return run
    return None
