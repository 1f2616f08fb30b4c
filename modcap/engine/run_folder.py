"""``RunFolder`` names the files of a run, and writes and replaces them without touching the user's."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from modcap.config.stages import Stage
from modcap.data.records import Splits
from modcap.engine.tasks.base import Task
from modcap.errors import ConfigError, summarize
from modcap.registry import TASKS
from modcap.utils.console import log
from modcap.utils.distributed import on_rank_zero
from modcap.utils.files import digest, move_into, read_json, remove, write_json
from modcap.utils.overwriting import check_work_dir, is_run_folder, own_model_files

# `engine.migration` resumes format 1.
FORMAT_VERSION = 2
_HELD_OUT = ("val", "test")


class RunFolder:
    """The files of one run. ``run.json`` is written first, and ``metrics.json`` last, which marks it as finished.

    A run with ``--folds`` or ``--refit`` has a run folder inside it for each fold, and one for the refit. Under
    ``torchrun``, only the first process writes, and it tells the others what work the folder holds.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.record = folder / "run.json"
        self.checkpoint = folder / "checkpoint.pt"
        self.history = folder / "history.json"
        self.model = folder / "model"
        self.report = folder / "report.html"
        self.split = folder / "split.json"
        self.references = folder / "references.json"
        self.summary = folder / "summary.json"
        self.metrics = folder / "metrics.json"
        self.logs = folder / "logs"
        self.captions = folder / "captions.jsonl.gz"  # Only a fold has this and the next.
        self.kept_epochs = folder / "kept_epochs.json"
        self._subfolders = [folder / "folds", folder / "refit"]

    def fold(self, number: int) -> "RunFolder":
        """Give the run folder of a fold. Folds count from 1."""
        return RunFolder(self.folder / "folds" / str(number))

    def folds(self) -> list["RunFolder"]:
        """List the folds' run folders. A run with neither ``--folds`` nor ``--refit`` has none."""
        count = read_json(self.record).get("folds", 0) if self.is_run() else 0
        return [self.fold(number) for number in range(1, count + 1)]

    @property
    def refit(self) -> "RunFolder":
        return RunFolder(self.folder / "refit")

    def predictions(self, split: str) -> Path:
        return self.folder / ("predictions.json" if split == "test" else f"predictions_{split}.json")

    def results(self, splits: Iterable[str]) -> list[Path]:
        """List all that a run on these splits writes, besides its record and its logs, with ``metrics.json`` last."""
        predictions = [self.predictions(split) for split in splits if split != "train"]
        others = [self.checkpoint, self.history, self.model, self.report, self.split, self.references, self.summary]
        return [*others, *predictions, self.metrics]

    def splits(self) -> list[str]:
        return list(read_json(self.split)) if self.split.exists() else []

    def splits_digest(self) -> str:
        """Hash which images are in which split."""
        return digest({split: sorted(map(str, ids)) for split, ids in read_json(self.split).items()})

    def is_run(self) -> bool:
        return is_run_folder(self.folder)

    @on_rank_zero
    def has_model(self) -> bool:
        """Tell whether the model is saved. ``model/`` alone proves nothing, as it may hold only the user's files."""
        return (self.model / "config.json").is_file()

    @on_rank_zero
    def has_work(self) -> bool:
        """Tell whether the run or one of its folds has a checkpoint, a model or scores."""
        own = self.is_run() and (self.metrics.exists() or self.checkpoint.exists() or self.has_model())
        return own or any(fold.has_work() for fold in self.folds())

    @on_rank_zero
    def is_finished(self) -> bool:
        return self.metrics.exists()

    def begun_runs(self) -> list["RunFolder"]:
        """List what ``--resume`` may go on with: an unfinished replacement, and then the run itself."""
        return [run for run in (self.replacement, self) if run.has_work()]

    @on_rank_zero
    def check_free(
        self, resume_or_overwrite: bool, splits: Iterable[str] = _HELD_OUT, with_folds: bool = False
    ) -> None:
        """Refuse a folder in which a run on ``splits`` would replace the user's files, or work that is not given up."""
        check_work_dir(self.folder)
        taken = [path.name for path in self._subfolders if os.path.lexists(path)]
        if taken and with_folds and not self.folds():
            names = summarize(taken)
            raise ConfigError(f"{self.folder} has its own {names}, which a run would replace. Pass --work-dir.")
        if not self.is_run():
            in_the_way = [path.name for path in (self.record, *self.results(splits)) if os.path.lexists(path)]
            if in_the_way:
                raise ConfigError(
                    f"{self.folder} is no run folder, and a run would replace its {summarize(in_the_way)}. "
                    "Pass another --work-dir."
                )
        elif self.has_work() and not resume_or_overwrite:
            state = "a finished run. Pass" if self.metrics.exists() else "an unfinished run. Pass --resume to go on,"
            raise ConfigError(f"{self.folder} holds {state} --work-dir for a new folder, or --overwrite to replace it.")

    @on_rank_zero
    def begin(self, stage: Stage, **notes: Any) -> None:
        """Make the folder this stage's, unless it holds work already. The ``notes`` go into its record."""
        if not self.has_work():
            self._remove_folds()
            header = {"format_version": FORMAT_VERSION, "name": stage.name, "cache_key": stage.cache_key}
            write_json(self.record, header | {"config": stage.settings, "fingerprint": stage.fingerprint} | notes)

    @on_rank_zero
    def write_split(self, splits: Splits) -> None:
        """Save each split's image ids for ``modcap test``, as the dataset may grow, and a fold has its own splits."""
        write_json(self.split, {split: [record.id for record in records] for split, records in splits.items()})

    @on_rank_zero
    def mark_finished(self, scores: object) -> None:
        write_json(self.metrics, scores)

    @on_rank_zero
    def note(self, **notes: Any) -> None:
        """Add keys to ``run.json``."""
        write_json(self.record, read_json(self.record) | notes)

    def score_notes(self) -> list[str]:
        """Give the warnings that belong beside the run's scores, such as of leaked test images."""
        return read_json(self.record).get("score_notes", [])

    def _remove_folds(self) -> None:
        if self.folds():  # In any other run, folders of these names are the user's.
            for inner in (*self.folds(), self.refit):
                inner._remove_results()
                for path in (inner.captions, inner.kept_epochs, inner.logs, inner.record):
                    remove(path)
                _remove_if_empty(inner.folder)
            _remove_if_empty(self.folder / "folds")

    def _remove_results(self) -> None:
        """Delete what the run wrote, and nothing that the user has put beside it."""
        for path in reversed(self.results(self.splits())):
            if path != self.model:
                remove(path)
            elif path.is_symlink():
                log(f"{path} was a link, and is replaced. What it led to, {path.resolve()}, is as it was.")
                remove(path)
            elif path.is_dir():
                # config.json lists the others, so it goes last.
                for name in sorted(own_model_files(path), key=lambda name: name == "config.json"):
                    remove(path / name)
                _remove_if_empty(path)

    def read(self) -> dict[str, Any]:
        """Read ``run.json``. Config keys that were added after it was written get their defaults."""
        if not self.is_run():
            raise ConfigError(f"{self.folder} is no run folder: it has no run.json. Name the folder around model/.")
        record = read_json(self.record)
        if record["format_version"] > FORMAT_VERSION:
            raise ConfigError(f"{self.folder} was made by a newer modcap. Upgrade modcap.")
        # `compare` reads a run without its plugins, and a plugin's task has no defaults then.
        task: Any = TASKS.get(record["config"]["task"]) or Task
        return record | {"config": task.all_defaults() | record["config"]}

    @property
    def replacement(self) -> "RunFolder":
        """The subfolder where ``--overwrite`` trains, so that the old run stays until the new one is whole."""
        return RunFolder(self.folder / ".partial-run")

    @on_rank_zero
    def take_replacement(self, give_up_unfinished: bool = False) -> None:
        """Put a finished replacement in place of this run. After a kill, calling it again completes it."""
        new = self.replacement
        if new.metrics.exists():
            if new.record.exists():
                self._remove_results()
                self._remove_folds()
                new.record.replace(self.record)
            self.logs.mkdir(exist_ok=True)
            for path in [*new.logs.glob("*"), *new._subfolders, *new.results(new.splits() or self.splits())]:
                if path.exists():
                    move_into(path, self.folder / path.relative_to(new.folder))
        if give_up_unfinished or not new.has_work():
            remove(new.folder)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
