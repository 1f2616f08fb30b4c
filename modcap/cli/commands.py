"""The commands. Each imports what it needs, which keeps ``--help`` quick.

A command's flags are its own parameters, and those of the API that its decorator names. It gets each API's as a dict.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import modcap
from modcap.cli import tables
from modcap.errors import ConfigError, require, suggest
from modcap.utils.console import FIRST_PROCESS, log
from modcap.utils.files import typed_paths
from modcap.utils.overwriting import check_may_write, output_file

F = TypeVar("F", bound=Callable[..., None])
Arguments = dict[str, Any]


class Command(NamedTuple):
    """Pairs a command's function with the API behind each of its dicts, which is named as ``MODULE:NAME``."""

    run: Callable[..., None]
    apis: dict[str, str]


COMMANDS: dict[str, Command] = {}
_LOAD = "modcap.inference.captioner:Captioner.load"


def command(name: str, **apis: str) -> Callable[[F], F]:
    """Register a command. Each of ``apis`` is a parameter of its function, which gets that API's arguments."""

    def register(function: F) -> F:
        COMMANDS[name] = Command(function, apis)
        return function

    return register


@command("train", arguments="modcap.engine.api:train")
def train(arguments: Arguments) -> None:
    """Train and score a config, after any missing stages that it starts from."""
    from modcap.metrics.published_scores import published_scores

    run = modcap.train(**arguments)
    if not FIRST_PROCESS:
        return
    if arguments["dry_run"]:
        tables.print_json(run.config)
        steps = [*((address, "download") for address in run.downloads), *run.stages]
        print(*(f"would {action} {name}" for name, action in steps), f"in {run.folder}", sep="\n")
        return
    published = published_scores(run.config.get("published"), run.config["dataset"]["type"])
    tables.print_scores(run.metrics | published, run.notes)
    report = run.folder / "report.html"
    log(f"The model is in {run.model}" + (f", and the report in {report}" if report.exists() else ""))
    if run.model.parent != run.folder:
        log("That is the first fold's model. For one that is trained on all the images, add --refit --resume.")


@command("test")
def test(
    run_dir: Path,
    *,
    split: str = "test",
    output: Path | None = None,
    overwrite: bool = False,
    json: bool = False,
    device: str | None = None,
    precision: Literal["fp32", "bf16", "fp16", "int8"] | None = None,
) -> None:
    """Score a run's model on a split of its dataset.

    Args:
        run_dir: A finished run's folder.
        split: The split to score, such as train, val or test.
        output: Write the predictions to this file, in COCO's results format.
        overwrite: Replace the output file even if it was edited, or modcap did not write it.
        json: Print the scores as JSON.
        device: Where to run, such as cpu or cuda:1. By default a CUDA GPU if there is one, and else the CPU.
        precision: The number format; by default the one that the run was trained in.
    """
    from modcap.data.records import split_name
    from modcap.engine.evaluate import score_run
    from modcap.engine.run_folder import RunFolder
    from modcap.metrics.published_scores import published_scores

    run, split = RunFolder(run_dir), split_name(split)
    scores, notes = score_run(run, split, device, output, precision, overwrite)
    if not FIRST_PROCESS:
        return
    if json:
        tables.print_json(scores)
        for note in notes:
            log(note)
        return
    config = run.read()["config"]
    tables.print_scores({split: scores} | published_scores(config.get("published"), config["dataset"]["type"]), notes)


@command("caption", job="modcap.inference.job:Job", loading=_LOAD, decoding="modcap.inference.types:Decoding")
def caption(job: Arguments, loading: Arguments, decoding: Arguments) -> None:
    """Caption images with a trained or a pretrained model."""
    from modcap.inference.job import Job
    from modcap.inference.types import Decoding

    Job(**job, loading=loading, decoding=Decoding(**decoding)).run()


@command("serve", settings="modcap.serve.settings:Settings", loading=_LOAD)
def serve(settings: Arguments, loading: Arguments) -> None:
    """Serve a model over HTTP, with a web page for reviewing and correcting captions."""
    require("serve", "serving")
    from modcap.serve import server
    from modcap.serve.settings import Settings

    server.serve(Settings(**settings, loading=loading))


@command("export", arguments="modcap.exporting.api:export")
def export(arguments: Arguments) -> None:
    """Write a model as a folder that runs without modcap: ONNX graphs, or a transformers model."""
    log(f"The export is in {modcap.export(**arguments)}")


@command("evaluate", arguments="modcap.metrics.evaluation:evaluate")
def evaluate(
    arguments: Arguments, *, per_image: Path | None = None, overwrite: bool = False, json: bool = False
) -> None:
    """Score any system's predicted captions against reference captions.

    Args:
        per_image: Write each image's scores to this .json, .jsonl or .csv file.
        overwrite: Replace the --per-image file even if it was edited, or modcap did not write it.
        json: Print the scores as JSON.
    """
    from modcap.inference.writers.base import writer_for

    if per_image:
        if per_image.suffix.lower() not in (".json", ".jsonl", ".csv"):
            raise ConfigError(f"--per-image {per_image}: expected a file that ends in .json, .jsonl, .csv.")
        check_may_write(per_image, "--per-image", overwrite, [arguments["predictions"], arguments.get("references")])
    scores = modcap.evaluate(**arguments, per_image=per_image is not None)
    if per_image:
        with output_file(per_image) as partial:
            writer_for(per_image).write(partial, iter(scores.per_image))
    if json:
        tables.print_json(scores | ({"intervals": scores.intervals} if arguments["intervals"] else {}))
        return
    rows: dict[str, dict[str, float]] = {f"{scores.images} images": scores}
    if scores.intervals:
        rows["95 % from"] = {name: low for name, (low, _) in scores.intervals.items()}
        rows["to"] = {name: high for name, (_, high) in scores.intervals.items()}
    tables.print_scores(rows)


@command("inspect", dataset="modcap.data.audit:inspect")
def inspect(dataset: Arguments, *, json: bool = False) -> None:
    """Check a dataset for problems, and print its statistics.

    Args:
        json: Print the whole audit as JSON.
    """
    from modcap.data import audit

    show = tables.print_json if json else tables.print_audit
    show(audit.inspect(**dataset))


@command("compare")
def compare(
    run_dirs: Sequence[str], *, split: str = "test", format: Literal["terminal", "markdown", "latex"] = "terminal"
) -> None:
    """Show finished runs' scores side by side, with a significance test against the first.

    Args:
        run_dirs: The runs' folders. The first is the baseline.
        split: The split whose scores are compared, such as val or test.
        format: The format of the table.
    """
    from modcap.data.records import split_name
    from modcap.engine import compare as comparison
    from modcap.engine.run_folder import RunFolder

    runs = [RunFolder(folder) for name in run_dirs for folder in typed_paths(name)]
    for title, rows in comparison.compare(runs, split_name(split)):
        tables.print_comparison(title, rows, format)


@command("download")
def download(dataset: str) -> None:
    """Download a dataset into the folder that MODCAP_DATA names, or else into ./data.

    Args:
        dataset: The dataset's name, such as ucm. To see them all, run: modcap list datasets
    """
    from modcap.data.audit import read_splits
    from modcap.downloads.resources import fetch_all
    from modcap.registry import DATASETS

    names = {name.lower(): name for name in DATASETS.parts()}
    if dataset.lower() not in names:
        raise ConfigError(f'there is no dataset "{dataset}". {suggest(dataset, names)}')
    built = DATASETS.build({"type": names[dataset.lower()]}, "dataset")
    fetch_all(built.downloads())
    sizes = ", ".join(f"{len(records)} {split}" for split, records in read_splits(built).items())
    print(f"{names[dataset.lower()]} is ready: {sizes} images")


@command("cache", arguments="modcap.cleaning:cache")
def cache(arguments: Arguments) -> None:
    """Show how much disk space the cache takes, or free it."""
    tables.print_cache(modcap.cache(**arguments), arguments["clean"])


@command("list")
def list_parts(registry: str | None = None) -> None:
    """List the registered parts, the shipped configs and the pretrained models.

    Args:
        registry: List only this: configs, pretrained, or one kind of part, such as datasets or encoder_blocks.
    """
    from modcap.inference import BACKENDS, WRITERS
    from modcap.registry import REGISTRIES

    registries: dict[str, Any] = {**REGISTRIES, BACKENDS.name: BACKENDS, WRITERS.name: WRITERS}
    others = {"configs": tables.print_configs, "pretrained": tables.print_pretrained}
    known = [*registries, *others]
    wanted = [registry.lower().replace("-", "_")] if registry else known
    for name in wanted:
        if name not in known:
            raise ConfigError(f'there is no registry "{registry}". {suggest(name, known)}')
        if name in others:
            others[name]()
        else:
            tables.print_parts(registries[name])
