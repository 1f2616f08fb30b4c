"""Runs one ExifTool process for many files. It only ever reads them: a changed copy comes back through a pipe.

PyExifTool is not used, as it waits for ever for a process that has died, and passes line breaks on as new arguments.
"""

import io
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from modcap.errors import DataError, MissingExtraError

Tags = dict[str, list[str]]  # Each tag's values, by its group and name, as in "XMP-dc:Subject".

_PIPE_BYTES = 2**18
_CONFIG = Path(__file__).with_name("exiftool.config")
_INSTALL = {"darwin": "brew install exiftool", "win32": "winget install OliverBetz.ExifTool"}
# ExifTool outlives the end of its input. This passes the input on, and then tells it to stop, even after a kill.
_RELAY = """
import os
while data := os.read(0, 65536):
    os.write(1, data)
os.write(1, b"\\n-stay_open\\nFalse\\n")
"""
# -fast2 skips a camera's own notes, which are slow to read. In a PNG, it would skip XMP that follows the pixels too.
_METADATA_COMES_FIRST = re.compile(rb"\xff\xd8|II|MM|FUJIFILM|....ftyp(crx |.*meta)", re.DOTALL)
_OTHER_FORMAT = ("Unknown file type", "File format error")  # Such a file has no metadata that ExifTool could read.
_XMP_DAMAGE = re.compile(r"(?!.*(\[minor\]|IPTCDigest)).*\b(XMP|XML|RDF)\b", re.IGNORECASE)


class Assignment(NamedTuple):
    """Gives a tag a value, or with ``+=`` adds one to its list. An empty value deletes the tag."""

    tag: str
    value: str
    operator: str = "="


class _Process(NamedTuple):
    commands: IO[bytes]
    output: IO[bytes]
    messages: IO[bytes]


class ExifTool:
    """Starts when it is first needed, and again if it has died. Threads take turns.

    Raises:
        MissingExtraError: ExifTool is not installed.
    """

    def __init__(self, purpose: str) -> None:
        if not (program := shutil.which("exiftool")):
            command = _INSTALL.get(sys.platform, "sudo apt install libimage-exiftool-perl")
            raise MissingExtraError(f"{purpose} needs ExifTool (https://exiftool.org). To install it, run: {command}")
        self._program = program
        self._process: _Process | None = None
        self._cleanup, self._turn = ExitStack(), threading.Lock()

    def close(self) -> None:
        self._process = None
        self._cleanup.close()

    def read(self, file: Path, tags: Iterable[str]) -> Tags:
        """Read some tags of a file. A tag's name may have a ``*``."""
        speed = ["-fast2"] if _METADATA_COMES_FIRST.match(_start(file)) else []
        options = ["-json", "-G1", "-a", "-n", "--composite", *speed]
        options += [f"-{tag}" for tag in ("Error", "Warning", *tags)]
        output = io.BytesIO()
        messages = self._run(options, file, output)
        if not output.getvalue().strip():
            raise DataError(f"ExifTool cannot read {file}: {' '.join(messages)}.")
        # ExifTool leaves the quotes off a text that looks like a number.
        (found,) = json.loads(output.getvalue().decode(errors="replace"), parse_int=str, parse_float=str)
        values = {tag: list(map(str, value if isinstance(value, list) else [value])) for tag, value in found.items()}
        errors = [error for error in values.get("ExifTool:Error", []) if error not in _OTHER_FORMAT]
        if problems := [*errors, *filter(_XMP_DAMAGE.match, values.get("ExifTool:Warning", []))]:
            raise DataError(f"ExifTool cannot read {file}: {problems[0]}.")
        return values

    def write_copy(self, file: Path | None, assignments: Sequence[Assignment], copy: IO[bytes]) -> None:
        """Write a changed copy of ``file`` to the empty stream ``copy``. With no file, write a new sidecar.

        Raises:
            ValueError: ExifTool refused.
        """
        # As HTML entities, a value's line breaks and spaces cannot be taken for anything else.
        changes = [f"-{tag}{operator}{_entities(value)}" for tag, value, operator in assignments]
        # Checking a PNG's checksums would take ExifTool a second for every 5 MB. It copies them as they are.
        speed = ["-fast"] if file and _start(file).startswith(b"\x89PNG") else []
        messages = self._run(["-escapeHTML", "-n", *speed, *changes, "-o", "-" if file else "-.xmp"], file, copy)
        problems = [line for line in messages if line.startswith("Error") or _XMP_DAMAGE.match(line)]
        if problems or not copy.tell():
            reason = [*problems, *messages, "it gave nothing"][0].partition(" - ")[0]
            raise ValueError(f'ExifTool says "{reason}"')

    def _run(self, options: Sequence[str], file: Path | None, output: IO[bytes]) -> list[str]:
        """Run one command, write what it prints to ``output``, and give its warnings and errors."""
        number = secrets.randbelow(10**18)
        ready = f"{{ready{number}}}".encode()
        with self._turn, _plain_names(file) as names:
            try:
                self._process = process = self._process or self._start()
                arguments = [*map(str.encode, options), *names, f"-execute{number}".encode()]
                process.commands.write(b"\n".join(arguments) + b"\n")
                process.commands.flush()
                _copy_until(ready, process.output, output)
            except BaseException as error:
                self.close()  # What it still has to say would be taken for the next command's answer.
                if isinstance(error, BrokenPipeError | EOFError):
                    raise DataError(f"ExifTool stopped at {file or 'a new sidecar'}. See that it runs.") from error
                raise
            return process.messages.read().decode(errors="replace").splitlines()

    def _start(self) -> _Process:
        stack, pipe = self._cleanup, subprocess.PIPE
        log = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "messages"
        command = [self._program, "-config", str(_CONFIG), "-stay_open", "True", "-@", "-", "-common_args"]
        command += ["-charset", "filename=utf8", "-api", "LargeFileSupport=1"]
        with log.open("wb") as errors:
            relay = subprocess.Popen([sys.executable, "-ISc", _RELAY], stdin=pipe, stdout=pipe, stderr=errors)
            stack.callback(_stop, relay)
            tool = subprocess.Popen(command, stdin=relay.stdout, stdout=pipe, stderr=errors, pipesize=_PIPE_BYTES)
            stack.callback(_stop, tool)
        assert relay.stdin and relay.stdout and tool.stdout
        relay.stdout.close()
        return _Process(relay.stdin, tool.stdout, stack.enter_context(log.open("rb")))


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


def _copy_until(ready: bytes, source: IO[bytes], output: IO[bytes]) -> None:
    """Copy ``source`` to ``output`` as far as the line that ends with ``ready``."""
    tail = b""
    while not tail.endswith((ready + b"\n", ready + b"\r\n")):
        if not (chunk := os.read(source.fileno(), _PIPE_BYTES)):
            raise EOFError
        output.write(chunk)
        tail = (tail + chunk[-64:])[-64:]
    output.seek(tail.rindex(ready) - len(tail), os.SEEK_CUR)
    output.truncate()


def _start(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(64)


def _entities(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", lambda sign: f"&#{ord(sign[0])};", text)


@contextmanager
def _plain_names(file: Path | None) -> Iterator[list[bytes]]:
    """Give a file's name as one line that is no option. A name with a line break is given by way of a link."""
    if file is None:
        yield []
    elif re.search(r"[\r\n]", str(file.absolute())):
        with tempfile.TemporaryDirectory() as folder:
            link = Path(folder, "file" + re.sub(r"\s", "", file.suffix))
            link.symlink_to(file.absolute())
            yield [os.fsencode(link)]
    else:
        yield [os.fsencode(file.absolute())]
