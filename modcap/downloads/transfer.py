"""Fetches one address into one file through dropped connections, and says in plain words why a download failed."""

import errno
import os
import socket
import ssl
import time
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path

import requests

from modcap.errors import DataError
from modcap.utils.console import ProgressBar, log

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)
# By name, because requests and each version of the Hub's client have their own classes.
_NO_CONNECTION = {"ConnectionError", "TimeoutError", "Timeout", "TransportError", "ChunkedEncodingError", "URLError"}
_LOG_IN = "run `hf auth login`, or set HF_TOKEN"
PAUSES = (1, 2, 4)  # Seconds before each retry. They start again whenever a try gets further than those before it.
TIMEOUT = 30  # Seconds of silence after which a connection counts as dropped.


class DownloadError(DataError):
    """A file is missing and cannot be fetched. ``reason`` and ``cure`` are sentences."""

    def __init__(self, address: str, reason: str, cure: str) -> None:
        super().__init__(address, reason, cure)
        self.address, self.reason, self.cure = address, reason, cure

    def __str__(self) -> str:
        return f"{self.address}: {self.reason} {self.cure}".rstrip()


def transfer(address: str, file: Path, verified: bool) -> None:
    """Complete ``file``, which may hold the start of ``address`` from an earlier try.

    ``verified`` says that the caller has a checksum, so it is safe to go on even if the server names no version.
    """
    pauses, furthest = iter(PAUSES), _size(file)
    while True:
        try:
            return _fetch_rest(address, file, verified)
        except requests.RequestException as error:
            if _size(file) > furthest:
                pauses, furthest = iter(PAUSES), _size(file)
            pause = next(pauses, None)
            if pause is None or not _is_temporary(error):
                raise
            log(f"The download failed ({type(error).__name__}). Trying again in {pause} s.")
            time.sleep(pause)


def explain(error: Exception, variable: str) -> tuple[str, str]:
    """Give the reason and the cure for any download. ``variable`` is the one that moves its destination."""
    causes = list(_causes(error))
    for cause in causes:
        # The Hub's transfer library reports a full disk only as text.
        if getattr(cause, "errno", None) in _FULL or os.strerror(errno.ENOSPC) in str(cause):
            return "The disk is full.", f"Make room, or point {variable} at a disk that has some."
        if isinstance(cause, ssl.SSLCertVerificationError):
            cure = "If your network has its own certificate, name its file in SSL_CERT_FILE and REQUESTS_CA_BUNDLE."
            return "The server's certificate is not trusted.", cure
    if status := status_of(error):
        if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
            return f"It is not at that address: the server answered {status}.", "Look for another copy."
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return f"Access is refused: the server answered {status}.", "Ask its owner for access."
        return f"The server answered {status}.", "Try again later."
    for cause in causes:
        if isinstance(cause, socket.gaierror) or _NO_CONNECTION & {kind.__name__ for kind in type(cause).__mro__}:
            return "There is no connection to the server.", "Check the network and any proxy, and try again."
    if getattr(error, "errno", None) in _READ_ONLY:
        return "Its folder cannot be written.", f"Point {variable} at a folder that you may write to."
    summary = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return f"The download failed: {summary}.", "Try again."


def explain_hub(error: Exception, repository: str, revision: str) -> tuple[str, str]:
    """Give the reason and the cure for a file of a model on the Hugging Face Hub."""
    from huggingface_hub import errors

    for cause in _causes(error):
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return "It is not in the cache, and HF_HUB_OFFLINE forbids downloads.", "Unset that for one run."
        if isinstance(cause, errors.HFValidationError):
            return f"{repository} is no folder, and no name of a model.", "Name a folder, or a model as ORG/NAME."
        if isinstance(cause, errors.GatedRepoError):
            cure = f"Accept its terms at https://huggingface.co/{repository}. Then {_LOG_IN}."
            return f"{repository} is gated: its owner must grant you access.", cure
        if isinstance(cause, errors.RepositoryNotFoundError):  # The Hub does not let a stranger tell these two apart.
            cure = f"Check the name. For a private model, {_LOG_IN}."
            return f"The Hub has no model {repository}, or it is private.", cure
        if isinstance(cause, errors.RevisionNotFoundError):
            return f'{repository} has no branch, tag or commit "{revision}".', "Check the revision."
    status = status_of(error)
    if status == HTTPStatus.NOT_FOUND:
        cure = "Check the name, or choose a model that has it. Weights are only read as safetensors."
        return f"The Hub has no such file of {repository}.", cure
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"The Hub refuses access to {repository}.", f"With a token that may read it, {_LOG_IN}."
    return explain(error, "HF_HOME")


def status_of(error: Exception) -> int | None:
    """Give the HTTP status behind an error, if a server answered."""
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response.status_code for response in responses if response is not None), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def _is_temporary(error: requests.RequestException) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        status = error.response.status_code
        return status >= 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    return isinstance(error, requests.ConnectionError | requests.Timeout | requests.exceptions.ChunkedEncodingError)


def _fetch_rest(address: str, file: Path, verified: bool) -> None:
    version_file = file.with_name(f"{file.name}.version")
    version = version_file.read_text(encoding="utf-8") if version_file.exists() else ""
    headers = {"Accept-Encoding": "identity"}  # A range counts the bytes as they are sent.
    if _size(file) and (version or verified):
        headers["Range"] = f"bytes={_size(file)}-"
        if version:
            headers["If-Range"] = version  # A server whose file has changed since sends all of the new one.
    with requests.get(address, headers=headers, stream=True, timeout=TIMEOUT) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and "Range" in headers:
            if response.headers.get("Content-Range") != f"bytes */{_size(file)}":  # Or else the file is whole already.
                file.unlink()
                _fetch_rest(address, file, verified)
            return
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            file.write_bytes(b"")
            version_file.write_text(_version(response), encoding="utf-8")
        _append(response, file)


def _version(response: requests.Response) -> str:
    """Give what ``If-Range`` takes: a strong ETag, or else a date."""
    tag = response.headers.get("ETag", "")
    return tag if tag.startswith('"') else response.headers.get("Last-Modified", "")


def _append(response: requests.Response, file: Path) -> None:
    length = response.headers.get("Content-Length", "")
    megabytes = (_size(file) + int(length)) / 1e6 if length.isdecimal() else None
    with file.open("ab") as output, ProgressBar() as bar:
        task = bar.add_task("Megabytes", total=megabytes)
        for chunk in response.iter_content(2**16):
            output.write(chunk)
            bar.update(task, completed=output.tell() / 1e6)
