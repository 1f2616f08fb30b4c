"""Sends a job's results, as they come, to its journal, output file, sidecars and XMP, or to standard output."""

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from modcap.errors import ConfigError, DataError
from modcap.inference.inputs import absolute, find_inputs
from modcap.inference.journal import Entry, Fields, Journal, JournalNotWrittenError
from modcap.inference.writers.base import Row, Writer
from modcap.inference.writers.sidecars import ImageOutput, Sidecars
from modcap.inference.writers.tables import print_rows
from modcap.inference.writers.xmp import XmpOutput, XmpSettings
from modcap.utils.console import log, printable, rate, track
from modcap.utils.distributed import on_rank_zero
from modcap.utils.files import atomic, cache_dir, content_digest, digest
from modcap.utils.overwriting import check_may_write, is_unchanged

_NO_JOURNAL = "The cache takes no journal, so --resume will go by the sidecars and descriptions that exist."
_WRITING_THREADS = 3  # While ExifTool copies one file, others are checked and go to the disk.
_WORK_PER_REWRITE = 20  # The job works this many times as long as it took to rewrite the output, then does so again.


class Destination(NamedTuple):
    """Says where a job's captions go. The attributes are those of ``Job``."""

    output: Path | None
    writer: Writer | None
    sidecar: Path | bool
    metadata: XmpSettings
    resume: bool
    overwrite: bool

    @property
    def is_files(self) -> bool:
        """Whether captions go to files, and not to standard output."""
        return bool(self.output or self.sidecar or self.metadata.xmp or self.metadata.embed)


@dataclass
class Batch:
    """Holds the results of one batch: each caption's fields, and a message for each failure."""

    captions: list[tuple[Entry, Fields]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


class _OutputInUseError(DataError):
    """Another program has the output open, or has saved it, while the job runs."""


class Recorder:
    """Keeps a job's results. Only the first process's recorder does anything.

    The journal's notes are the job's ``settings``; whether it is ``finished``; the digests of the ``versions`` of the
    output that it may replace; and whether that is an ``earlier`` job's, which stays until this one is whole.

    Attributes:
        unit: What the messages count: ``images``, ``tiles`` or ``features``.
    """

    def __init__(self, destination: Destination) -> None:
        self._destination, self.unit = destination, "images"
        self._journal_path = Path()
        self._files: list[str] = []
        self._journal: Journal | None = None
        self._image_outputs: list[ImageOutput] = []
        self._failures: dict[str, None] = {}  # In order and without repeats: each process finds a scene's error.
        self._row_count = 0
        self._is_output_behind, self._next_rewrite = False, 0.0
        self._captions_made, self._started = 0, time.monotonic()
        self._has_warned = False

    @on_rank_zero
    def find_files(self, names: Sequence[str], files_from: str | None) -> list[str]:
        """Check that there is somewhere to write, and give the files to caption."""
        to, inputs = self._destination, find_inputs(names, files_from)
        self._files = inputs.files
        folder = to.sidecar if isinstance(to.sidecar, Path) else None
        if to.output:
            self._journal_path = to.output.resolve().with_name(f".{to.output.resolve().name}.journal")
            read = [files_from, *(file for file in inputs.files if file.endswith(to.output.suffix))]
            check_may_write(to.output, "--output", to.overwrite, read, self._versions_written())
        else:
            places = [place and absolute(place) for place in (folder, files_from, *names)]
            self._journal_path = cache_dir() / "jobs" / f"{digest(places)}.journal"
        if to.sidecar:
            self._image_outputs.append(Sidecars(inputs, folder, to.overwrite, files_from))
        if to.metadata.xmp or to.metadata.embed:
            self._image_outputs.append(XmpOutput(to.metadata, to.overwrite))
        return self._files

    @on_rank_zero
    def begin(self, settings: dict[str, Any]) -> set[Entry]:
        """Start or resume the journal, and give the entries that need no caption."""
        to = self._destination
        try:
            self._journal = Journal(self._journal_path, self._files)
            return self._begin(self._journal, settings)
        except JournalNotWrittenError:
            if to.output:
                raise
            self.close()
            log(_NO_JOURNAL)
            self._journal = Journal(None, self._files)
            return self._begin(self._journal, settings)

    def _begin(self, journal: Journal, settings: dict[str, Any]) -> set[Entry]:
        to = self._destination
        if not (to.overwrite or self._may_replace_output(journal)):  # It was saved while the model was loading.
            raise self._edited_meanwhile()
        if to.resume and not journal.is_empty():  # A job that got no caption, as at a wrong address, binds no other.
            _check_same(journal.note("settings"), settings, has_output=bool(to.output))
            journal.set_notes(finished=False, versions=self._output_version())
            journal.follow_metadata_changes()
        else:
            if to.output and not (journal.note("finished") or journal.is_empty() or to.overwrite):
                cure = "Add --resume to go on, or --overwrite to start again."
                raise ConfigError(f"{to.output} belongs to a job that did not finish. {cure}")
            journal.clear()
            versions = self._output_version()
            journal.set_notes(settings=settings, finished=False, versions=versions, earlier=bool(versions))
        if journal.path and to.output and to.output.exists():
            with suppress(OSError):  # Only its owner can, and only where there are modes.
                shutil.copymode(to.output, journal.path)  # A private output's captions stay private.

        done = set(map(Entry.of, self._rows(journal)))
        if done:
            log(f"Resuming: {len(done):,} {self.unit} are captioned already")
        if self._image_outputs:
            done |= self._resume_image_outputs(journal)
        return done

    def start_clock(self) -> None:
        """Start to time the job, so that its rate leaves out the loading of the model."""
        self._started = time.monotonic()

    def add(self, batch: Batch) -> None:
        """Commit a batch to the journal and write it beside its images; or print it, if there is no journal."""
        self._failures.update(dict.fromkeys(batch.failures))
        self._captions_made += len(batch.captions)
        if self._journal is None:
            print_rows({"image": entry.file} | fields for entry, fields in batch.captions)
            return
        try:
            self._journal.add(batch.captions)
        except JournalNotWrittenError:
            if self._destination.output:
                raise
            log(_NO_JOURNAL)
            self._journal.move_to_memory()
        if self._image_outputs:
            self._write_batch_beside(self._journal, batch)
        self._is_output_behind = True
        if time.monotonic() >= self._next_rewrite:
            self.write_so_far()

    def write_so_far(self) -> None:
        """Bring the output up to the journal. If it is in use, the job goes on and tries again later."""
        if not self._journal or not self._is_output_behind or self._journal.note("earlier"):
            return
        start = time.monotonic()
        try:
            self._write_output(self._journal)
        except _OutputInUseError:
            if not self._has_warned:
                log(f"{self._destination.output} is in use, so it is left as it is for now. The captions are kept.")
            self._has_warned = True
        self._next_rewrite = time.monotonic() + max(1, _WORK_PER_REWRITE * (time.monotonic() - start))

    def finish(self) -> None:
        """Write the whole output, and say what was done.

        Raises:
            DataError: Some files or tiles failed, or the output is in use.
        """
        to, seconds = self._destination, time.monotonic() - self._started
        done = []
        if self._journal:
            if self._write_output(self._journal):
                done.append(f"Wrote the captions of {self._counted(self._row_count)} to {to.output}")
                self._journal.set_notes(earlier=False)
            self._journal.set_notes(finished=True)
        done += [output.summary() for output in self._image_outputs]
        if self._captions_made:
            speed = rate(self._captions_made, seconds)
            done.append(f"Captioned {self._counted(self._captions_made)} in {seconds:,.1f} s, at {speed}")
        if done:
            log(". ".join(done) + ".")
        if self._failures:
            what = f"of {len(self._files)} images" if self.unit == "images" else f"{self.unit} or files"
            heading = f"{len(self._failures)} {what} were not captioned:"
            raise DataError("\n- ".join([heading, *map(printable, self._failures)]))

    def rows(self) -> Iterator[Row]:
        """Give every row that the journal has, those of the job that this one resumes included."""
        return self._rows(self._journal) if self._journal else iter(())

    def close(self) -> None:
        if self._journal:
            self._journal.close()
        for output in self._image_outputs:
            output.close()

    def _counted(self, count: int) -> str:
        return f"1 {self.unit.removesuffix('s')}" if count == 1 else f"{count:,} {self.unit}"

    def _output_version(self) -> list[str]:
        output = self._destination.output
        return [content_digest(output)] if output and output.exists() else []

    def _versions_written(self) -> list[str]:
        """Give the digests of what earlier jobs left at the output's path."""
        if not os.path.exists(self._journal_path):  # noqa: PTH110 - Path.exists can raise.
            return []
        with closing(Journal(self._journal_path, [])) as journal:
            versions = journal.note("versions", [])
            return versions[-1:] if journal.note("finished") else versions

    def _may_replace_output(self, journal: Journal) -> bool:
        return not self._destination.output or is_unchanged(self._destination.output, journal.note("versions", []))

    def _edited_meanwhile(self) -> DataError:
        return _OutputInUseError(
            f"{self._destination.output} was changed while the job ran, and is left as it is. The captions are kept: "
            "move that file away, then add --resume to write them."
        )

    def _rows(self, journal: Journal) -> Iterator[Row]:
        self._row_count = 0
        for file in self._files:
            for fields in journal.captions(file):
                self._row_count += 1
                yield {"image": file} | fields

    def _write_output(self, journal: Journal) -> bool:
        """Rewrite the output from the journal. Tell whether there was an output to write, and a row for it."""
        output, writer = self._destination.output, self._destination.writer
        if not output or not writer or not any(self._rows(journal)):
            return False
        try:
            with atomic(output) as partial:
                writer.write(partial, self._rows(journal))
                if not self._may_replace_output(journal):
                    raise self._edited_meanwhile()
                # A kill may come on either side of the renaming.
                journal.set_notes(versions=[*self._output_version(), content_digest(partial)])
        except PermissionError as error:  # Windows lets nobody replace a file that Excel has open.
            raise _OutputInUseError(
                f"{output} cannot be replaced, as when another program has it open. The captions are kept: "
                "close it, then add --resume to write them."
            ) from error
        self._is_output_behind = False
        return True

    def _resume_image_outputs(self, journal: Journal) -> set[Entry]:
        """Bring the sidecars and the XMP up to the journal, and give the files whose captions would go nowhere."""
        unwanted = set()
        for file in track(self._files, "Checking what is written"):
            if fields := next(journal.captions(file), None):
                failures = self._write_beside(file, fields, list(journal.outdated(file)), is_repeat=True)
                self._failures.update(dict.fromkeys(failures))
            elif not self._destination.output and not self._needs_caption(journal, file):
                unwanted.add(Entry(file))
        return unwanted

    def _needs_caption(self, journal: Journal, file: str) -> bool:
        outdated, is_needed = list(journal.outdated(file)), False
        for output in self._image_outputs:
            try:
                is_needed |= output.needs_caption(file, outdated)
            except DataError as error:
                self._failures[str(error)] = None
        return is_needed

    def _write_batch_beside(self, journal: Journal, batch: Batch) -> None:
        names_of_file = defaultdict(list)  # One thread takes all the names that lead to one file.
        for entry, fields in batch.captions:
            names_of_file[os.path.realpath(entry.file)].append((entry.file, fields, list(journal.outdated(entry.file))))

        def write(names: list[tuple[str, Fields, list[Fields]]]) -> list[str]:
            return [failure for name in names for failure in self._write_beside(*name, is_repeat=False)]

        with ThreadPoolExecutor(_WRITING_THREADS) as pool:
            for failures in pool.map(write, names_of_file.values()):
                self._failures.update(dict.fromkeys(failures))

    def _write_beside(self, file: str, fields: Fields, outdated: list[Fields], is_repeat: bool) -> list[str]:
        """Write one caption to every output beside its image, and give the failures."""
        failures = []
        for output in self._image_outputs:
            try:
                output.write(file, fields, outdated, is_repeat)
            except DataError as error:
                failures.append(str(error))
        return failures


def _check_same(before: dict[str, Any], now: dict[str, Any], has_output: bool) -> None:
    """Refuse to resume a job with other settings than it was started with."""
    before, now = ({"precision": "fp32"} | settings for settings in (before, now))
    differing = [name for name in before | now if before.get(name) != now.get(name)]
    if {"model", "precision"} <= set(differing):  # A model's identity covers its precision.
        differing.remove("model")
    changes = [
        "another model" if name == "model" else f"--{name.replace('_', '-')} {before.get(name, 'unset')}"
        for name in differing
    ]
    if changes:
        # Beside the images, what is written stays without --resume, and --overwrite would replace it.
        other_way = "start afresh with --overwrite in place of --resume" if has_output else "leave out --resume"
        cure = f"Give the same again, or {other_way}."
        raise ConfigError(f"the job cannot be resumed, as it was started with {' and '.join(changes)}. {cure}")
