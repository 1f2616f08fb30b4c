"""Why a download failed, in plain words, with the cure for that cause."""

import errno
import os
import socket
import ssl
from collections.abc import Iterator
from http import HTTPStatus

from modcap.errors import DataError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)
# By name, because requests and each version of the Hub's client have their own classes.
_NO_CONNECTION = {"ConnectionError", "TimeoutError", "Timeout", "TransportError", "ChunkedEncodingError", "URLError"}
_LOG_IN = "run `hf auth login`, or set HF_TOKEN"


class DownloadError(DataError):
    """A file is missing and cannot be fetched. ``reason`` and ``cure`` are sentences."""

    def __init__(self, address: str, reason: str, cure: str) -> None:
        super().__init__(address, reason, cure)
        self.address, self.reason, self.cure = address, reason, cure

    def __str__(self) -> str:
        return f"{self.address}: {self.reason} {self.cure}".rstrip()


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
