"""Measures the cache for ``modcap cache``, and frees what no unfinished run or job needs."""

import re
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from modcap.errors import DataError
from modcap.inference.journal import Journal
from modcap.utils.files import cache_dir, lock_file, read_json, remove
from modcap.utils.nested import walk
from modcap.utils.overwriting import is_run_folder

_HASH = "[0-9a-f]{16}"
# Each kind of entry, with the form of its names. MODCAP_CACHE may be a folder that holds other things too.
_KINDS = {
    "stages": rf".+-{_HASH}",
    "features": rf".+-{_HASH}",
    "graphs": rf".+-{_HASH}",
    "embedded": _HASH,
    "scenes": r"v\d+-\d+x\d+-seed-?\d+",
    "weights": r".+-[0-9a-f]{8}\.pth",
    "jobs": rf"{_HASH}\.journal",
    "audits": _HASH,
    "reviews": rf"{_HASH}\.db",
}


@dataclass(frozen=True)
class CacheReport:
    """Holds what ``modcap.cache`` found. Sizes are in bytes, by the kind of entry, such as ``"features"``.

    Attributes:
        folder: The cache's folder.
        needed: What unfinished runs and jobs need.
        unneeded: The rest. With ``clean``, it has been removed.
        unfinished_runs: The folders of those runs.
    """

    folder: Path
    needed: dict[str, int]
    unneeded: dict[str, int]
    unfinished_runs: list[Path]


def cache(*, clean: bool = False) -> CacheReport:
    """Measure how much disk space the cache takes, and free it on request.

    Args:
        clean: Remove every entry that no unfinished run or job needs. An entry is made again when it is next used.
    """
    folder, needs = cache_dir(), _needs_of_unfinished_runs(clean)
    claimed = set().union(*needs.values())
    report = CacheReport(folder, dict.fromkeys(_KINDS, 0), dict.fromkeys(_KINDS, 0), sorted(needs))
    for kind, entry in _entries(folder):
        size = _size(entry)
        if f"{kind}/{entry.name}" in claimed or _is_in_use(entry) or (kind == "jobs" and _is_unfinished_job(entry)):
            report.needed[kind] += size
        else:
            report.unneeded[kind] += size
            if clean:
                _remove_entry(entry)
    return report


def _entries(folder: Path) -> Iterator[tuple[str, Path]]:
    for kind, form in _KINDS.items():
        for entry in sorted(folder.glob(f"{kind}/[!.]*")):
            if re.fullmatch(form, entry.name):
                yield kind, entry


def _needs_of_unfinished_runs(clean: bool) -> dict[Path, set[str]]:
    """Give the entries that each unfinished run needs. With ``clean``, remove the claims of all other runs."""
    needs: dict[Path, set[str]] = {}
    for claim in cache_dir().glob("claims/[!.]*"):
        if not re.fullmatch(rf"{_HASH}-\d+", claim.name):
            continue
        run, *entries = claim.read_text(encoding="utf-8", errors="surrogateescape").split("\n")
        if _is_in_use(claim) or _is_unfinished(Path(run)):
            needs.setdefault(Path(run), set()).update(entries)
        elif clean:
            _remove_entry(claim)
    # A run that was moved has no claim, but its record names the prerequisites that it goes on from.
    for record in Path("runs").glob("*/run.json"):
        if _is_unfinished(run_folder := record.parent.resolve()):
            needs.setdefault(run_folder, set()).update(_recorded_stages(run_folder))
    return needs


def _is_unfinished(run: Path) -> bool:
    """Tell whether a run has work left, which may be a replacement or a refit inside a finished one."""
    if not is_run_folder(run):
        return False
    is_refitting = (run / "refit").exists() and not (run / "model" / "config.json").exists()
    return not (run / "metrics.json").exists() or (run / ".partial-run").exists() or is_refitting


def _recorded_stages(run: Path) -> Iterator[str]:
    """Give the entries in ``stages`` that a run and its folds name, with those that these name in turn."""
    for record in run.rglob("run.json"):
        if is_run_folder(record.parent):
            for value in walk(read_json(record)["config"]):
                if isinstance(value, str) and Path(value).match("stages/*/model"):
                    yield f"stages/{Path(value).parent.name}"
                    yield from _recorded_stages(Path(value).parent)


def _is_unfinished_job(journal_file: Path) -> bool:
    try:
        with closing(Journal(journal_file, [])) as journal:
            return not journal.note("finished")
    except DataError:  # A job is writing it now.
        return True


def _is_in_use(entry: Path) -> bool:
    """Tell whether a process holds the entry's lock."""
    if not lock_file(entry).exists():
        return False
    try:
        with suppress(PermissionError), FileLock(lock_file(entry), blocking=False):
            pass
    except Timeout:
        return True
    return False


def _remove_entry(entry: Path) -> None:
    """Rename an entry and then delete it, so that an interrupted removal leaves nothing that looks whole."""
    removed = entry.with_name(f".partial-{entry.name}")
    remove(removed)
    entry.replace(removed)
    remove(removed)
    remove(lock_file(entry))


def _size(entry: Path) -> int:
    files = entry.rglob("*") if entry.is_dir() else [entry]
    return sum(file.lstat().st_size for file in files if not file.is_dir())
