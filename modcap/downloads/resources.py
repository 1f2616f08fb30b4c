"""Describes the files that a run needs, and fetches them all or lists what is missing."""

import hashlib
import shutil
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from zipfile import is_zipfile

from modcap.downloads.hub import Commit, ask_hub, hub_cache, remember_commit, resolve_commit
from modcap.downloads.transfer import DownloadError, explain, explain_hub, status_of, transfer
from modcap.errors import DataError
from modcap.utils.console import log
from modcap.utils.files import cache_dir, data_dir, digest, locked, remove

_LOCAL = "named in the config"


@dataclass(frozen=True)
class Download:
    """A file or folder that must be at ``destination``.

    Args:
        address: Where it comes from, by HTTP or HTTPS.
        destination: Where it belongs.
        checksum: As ``"sha256:..."``, ``"md5:..."`` or ``"git:..."``, which is git's name for the file.
        unpack: The address is a zip or tar archive of the folder.
        by_hand: The user must fetch it; ``address`` only says where from.
    """

    address: str
    destination: Path
    checksum: str | None = None
    unpack: bool = False
    by_hand: bool = False

    def fetch(self) -> Path:
        """Download it unless it is there, and return its path. A broken transfer goes on where it stopped."""
        if self.destination.exists():
            return self.destination
        if self.address == _LOCAL:
            raise DownloadError(str(self.destination), "It does not exist.", "Correct the path.")
        if self.by_hand:
            raise DownloadError(self.address, "It must be fetched by hand.", "")
        try:
            with locked(self.destination):
                if not self.destination.exists():
                    self._download()
        except Exception as error:  # The client and each kind of archive have their own exceptions.
            variable = "MODCAP_CACHE" if self.destination.is_relative_to(cache_dir()) else "MODCAP_DATA"
            raise DownloadError(self.address, *explain(error, variable)) from error
        return self.destination

    def is_here(self) -> bool:
        return self.destination.exists()

    def _download(self) -> None:
        log(f"Downloading {self.address}")
        # This folder outlives a failed transfer, so that the next run goes on from its bytes.
        scratch = self.destination.with_name(f".partial-{self.destination.name}-{digest(self.address)}")
        scratch.mkdir(exist_ok=True)
        file = scratch / "file"
        transfer(self.address, file, verified=self.checksum is not None)
        if self.checksum and not _has_checksum(file, self.checksum):
            remove(scratch)
            raise DataError(f"the file received does not have the checksum {self.checksum}")
        if self.unpack:
            file = self._unpack(file, scratch / "unpacked")
        file.replace(self.destination)
        remove(scratch)

    def _unpack(self, archive: Path, folder: Path) -> Path:
        """Unpack into ``folder``, and return the part of it that belongs at the destination."""
        remove(folder)
        # Both keep every file inside the folder: zipfile always, and tarfile with its data filter.
        if is_zipfile(archive):
            shutil.unpack_archive(archive, folder, "zip")
        else:
            with tarfile.open(archive) as tar:
                tar.extractall(folder, filter=_as_new_file)
        if (folder / self.destination.name).is_dir():
            return folder / self.destination.name
        tops = [path for path in folder.iterdir() if path.name != "__MACOSX"]
        return tops[0] if len(tops) == 1 and tops[0].is_dir() else folder


@dataclass(frozen=True)
class HubFile:
    """A file of a model on the Hugging Face Hub, kept in the Hub's own cache.

    A process takes all of a model's files from one commit: the revision's newest, or offline the cached one.

    Attributes:
        repository: The model, as ``ORG/NAME``.
        filename: The file's path in it.
        revision: A branch, a tag or a commit; by default the main branch.
    """

    repository: str
    filename: str = "model.safetensors"
    revision: str | None = None

    @property
    def address(self) -> str:
        return f"https://huggingface.co/{self.repository}/resolve/{self._revision}/{self.filename}"

    @property
    def destination(self) -> str:
        return f"the cache at {hub_cache()}"

    def fetch(self) -> Path:
        """Download it unless it is there, and return its path."""
        from huggingface_hub import hf_hub_download

        with self._explaining_failure():
            commit = self._resolve()
            path = self._cached(commit)
            if not isinstance(path, str):
                if commit.is_offline:  # This fails at once, where the download would go on trying.
                    ask_hub(self.repository, commit.id, self.filename)
                path = hf_hub_download(self.repository, self.filename, revision=commit.id)
        remember_commit(self.repository, self._revision, commit)
        return Path(path)

    def is_here(self) -> bool:
        """Tell whether the cache has this file. The Hub is not asked, and may have a newer one."""
        from huggingface_hub import try_to_load_from_cache

        with self._explaining_failure():
            return isinstance(try_to_load_from_cache(self.repository, self.filename, revision=self._revision), str)

    def exists(self) -> bool:
        """Tell whether the model has this file, without downloading it. Offline, it has what the cache has."""
        with self._explaining_failure():
            try:
                commit = self._resolve()
                cached = self._cached(commit)
                if cached is not None or commit.is_offline:
                    return isinstance(cached, str)
                ask_hub(self.repository, commit.id, self.filename)
            except Exception as error:
                if status_of(error) == HTTPStatus.NOT_FOUND:
                    return False
                raise
        return True

    def commit(self) -> str:
        """Give the commit that ``fetch`` takes the file from."""
        with self._explaining_failure():
            return self._resolve().id

    @property
    def _revision(self) -> str:
        return self.revision or "main"

    def _resolve(self) -> Commit:
        return resolve_commit(self.repository, self._revision, self.filename)

    def _cached(self, commit: Commit) -> object:
        """Give its path as text; ``None`` if the cache has no word of it; or a mark that the commit lacks it."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.repository, self.filename, revision=commit.id)

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each version of the client has its own family of exceptions.
            raise DownloadError(self.address, *explain_hub(error, self.repository, self._revision)) from error


Resource = Download | HubFile


def local_file(path: str | Path) -> Download:
    """Describe a file that the config names, so that its absence is listed with the rest."""
    return Download(_LOCAL, Path(path).expanduser().absolute(), by_hand=True)


def model_files(weights: str | None, revision: str | None, *names: str) -> list[Resource]:
    """List the files ``names`` of ``weights``: a model on the Hugging Face Hub, a folder with one, or ``None``."""
    if weights is None:
        return []
    folder = Path(weights).expanduser()
    return [local_file(folder / name) if folder.is_dir() else HubFile(weights, name, revision) for name in names]


def optional_file(weights: str | None, revision: str | None, name: str) -> Path | None:
    """Fetch the file ``name`` of ``weights``, or give ``None`` if the model has no such file."""
    return model_files(weights, revision, name)[0].fetch() if has_file(weights, revision, name) else None


def has_file(weights: str | None, revision: str | None, name: str) -> bool:
    """Tell whether ``weights`` has the file ``name``, without downloading it."""
    files = model_files(weights, revision, name)
    return any(file.exists() if isinstance(file, HubFile) else file.destination.is_file() for file in files)


def pending_downloads(resources: Iterable[Resource]) -> list[str]:
    """Give the address of each file that ``fetch_all`` would download, and warn of each that it could not."""
    addresses = []
    for resource in dict.fromkeys(resources):
        if resource.is_here():
            continue
        if isinstance(resource, Download) and resource.by_hand:
            log(f"warning: {resource.destination} is missing, and cannot be downloaded.")
        else:
            addresses.append(resource.address)
    return addresses


def fetch_all(resources: Iterable[Resource]) -> None:
    """Fetch what is missing. One error names every failure, with its reason and its cure."""
    failures: dict[Resource, DownloadError] = {}
    failed_models = set()
    for resource in dict.fromkeys(resources):
        if isinstance(resource, HubFile) and resource.repository in failed_models:
            continue  # Its other files would fail alike, each after its own wait.
        try:
            resource.fetch()
        except DownloadError as error:
            failures[resource] = error
            if isinstance(resource, HubFile):
                failed_models.add(resource.repository)
    if failures:
        raise DataError(_failures_message(failures)) from next(iter(failures.values()))


def _failures_message(failures: dict[Resource, DownloadError]) -> str:
    lines = ["these files are missing:"]
    fetchable = []
    for resource, error in failures.items():
        lines += [f"- {error.address}", f"  {error.reason} {error.cure}".rstrip()]
        if isinstance(resource, Download) and resource.address != _LOCAL:
            lines.append(f"  A copy belongs at {resource.destination}")
            fetchable.append(resource)
    if any(download.destination.is_relative_to(data_dir()) for download in fetchable):
        lines.append("If you have the dataset already, point MODCAP_DATA at the folder that holds your datasets.")
        lines.append("To try modcap with no download, run: modcap train demo/pcsftr")
    return "\n".join(lines)


def _as_new_file(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo:
    """Give a tar's member the permissions of any new file. Those that it was packed with may shut colleagues out."""
    return tarfile.data_filter(member, folder).replace(mode=None)  # type: ignore[arg-type]


def _has_checksum(path: Path, checksum: str) -> bool:
    kind, _, expected = checksum.partition(":")
    hasher = hashlib.sha1(b"blob %d\0" % path.stat().st_size) if kind == "git" else hashlib.new(kind)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hasher).hexdigest() == expected
