"""Fetching one address into one file, through dropped connections and interrupted runs."""

import time
from http import HTTPStatus
from pathlib import Path

import requests

from modcap.utils.console import ProgressBar, log

PAUSES = (1, 2, 4)  # Seconds before each retry. They start again whenever a try gets further than those before it.
TIMEOUT = 30  # Seconds of silence after which a connection counts as dropped.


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
    """What ``If-Range`` takes: a strong ETag, or else a date."""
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
