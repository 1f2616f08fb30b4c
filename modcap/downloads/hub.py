"""Decides which commit of a model on the Hugging Face Hub is used. A process takes all its files from one."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from modcap.errors import DataError
from modcap.utils.console import log
from modcap.utils.files import atomic

TIMEOUT = 3.0  # Seconds to wait for the Hub's newest commit, when the cache has one to use in its place.
_COMMIT = re.compile(r"[0-9a-f]{40}")


class Commit(NamedTuple):
    """The commit that a revision stands for.

    Attributes:
        is_from_hub: Whether the Hub named it. Any other was pinned, or comes from the cache.
        is_offline: Whether the Hub was asked for it and did not answer.
    """

    id: str
    is_from_hub: bool = False
    is_offline: bool = False


_RESOLVED: dict[tuple[Path, str], Commit] = {}  # By the Hub's cache and "ORG/NAME@REVISION".
_PINNED: ContextVar[Mapping[str, str] | None] = ContextVar("pinned commits", default=None)


def hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def resolve_commit(repository: str, revision: str, filename: str) -> Commit:
    """Give the commit of a branch or a tag. The Hub is asked once in a process, by way of ``filename``."""
    if _COMMIT.fullmatch(revision):
        return Commit(revision)
    name, pins = f"{repository}@{revision}", _PINNED.get()
    if pins and name in pins:
        return Commit(pins[name])
    key = hub_cache(), name
    if key not in _RESOLVED:
        _RESOLVED.setdefault(key, _look_up(repository, revision, filename))  # Of two threads, the first one wins.
    return _RESOLVED[key]


def commits_in_use() -> dict[str, str]:
    """Give the commit of each ``ORG/NAME@REVISION`` that this process has used, for a run to record."""
    resolved = {name: commit.id for (cache, name), commit in _RESOLVED.items() if cache == hub_cache()}
    return resolved | dict(_PINNED.get() or {})


@contextmanager
def pinned_commits(commits: Mapping[str, str] | None) -> Iterator[None]:
    """Use the commits that a run recorded, and keep any other model as the cache has it. ``None`` pins nothing."""
    token = _PINNED.set(commits)
    try:
        yield
    finally:
        _PINNED.reset(token)


def ask_hub(repository: str, revision: str, filename: str, timeout: float | None = None) -> str:
    """Ask the Hub for a file's commit, with no retries. It raises if the file cannot be had."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    address = hf_hub_url(repository, filename, revision=revision)
    commit = get_hf_file_metadata(address, timeout=timeout or constants.HF_HUB_ETAG_TIMEOUT).commit_hash
    if not _COMMIT.fullmatch(commit or ""):
        raise ConnectionError("something other than the Hub answered, such as a network's login page")
    return str(commit)


def remember_commit(repository: str, revision: str, commit: Commit) -> None:
    """Make ``commit`` the one that is used offline, once the cache has its weights.

    The Hub's client does not do so for a file that is fetched by its commit.
    """
    earlier = _cached_commit(repository, revision)
    if not commit.is_from_hub or earlier == commit.id:
        return
    snapshots = _folder(repository) / "snapshots"
    weights = (snapshots / earlier).glob("*.safetensors") if earlier else []
    if all((snapshots / commit.id / file.name).exists() for file in weights):
        # The files are there, so a cache that is full or read-only need not stop the work.
        with suppress(OSError, DataError), atomic(_folder(repository) / "refs" / revision) as partial:
            partial.write_text(commit.id, encoding="utf-8")


def _look_up(repository: str, revision: str, filename: str) -> Commit:
    from huggingface_hub.constants import is_offline_mode

    cached = _cached_commit(repository, revision)
    if cached is None:
        return Commit(_newest_commit(repository, revision, filename), is_from_hub=True)
    if is_offline_mode():
        return Commit(cached, is_offline=True)
    if _PINNED.get() is not None or not os.access(_folder(repository), os.W_OK):
        return Commit(cached)
    try:
        return Commit(_newest_commit(repository, revision, filename, TIMEOUT), is_from_hub=True)
    except Exception:  # Each version of the client has its own family of exceptions.
        log(f"The Hub did not name the newest commit of {repository}. Using the cached one, {cached[:7]}.")
        return Commit(cached, is_offline=True)


def _newest_commit(repository: str, revision: str, filename: str, timeout: float | None = None) -> str:
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        return ask_hub(repository, revision, filename, timeout)
    except RemoteEntryNotFoundError as error:  # The Hub also names the commit that lacks a file.
        if not _COMMIT.fullmatch(commit := error.response.headers.get("X-Repo-Commit", "")):
            raise
        return commit


def _folder(repository: str) -> Path:
    return hub_cache() / f"models--{repository.replace('/', '--')}"


def _cached_commit(repository: str, revision: str) -> str | None:
    reference = _folder(repository) / "refs" / revision
    commit = reference.read_text(encoding="utf-8").strip() if reference.is_file() else ""
    return commit if _COMMIT.fullmatch(commit) else None
