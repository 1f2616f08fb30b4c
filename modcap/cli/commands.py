"""The commands. Each imports what it needs, which keeps ``--help`` quick."""

from pathlib import Path

from modcap.cli.caption import run_caption as run_caption
from modcap.cli.evaluate import run_evaluate as run_evaluate
from modcap.cli.serve import run_serve as run_serve
from modcap.cli.train import run_train as run_train
from modcap.errors import ConfigError, suggest
from modcap.utils.files import typed_paths


def run_test(
    run_dir: str, split: str, output: str | None, overwrite: bool, json: bool, device: str | None, precision: str | None
) -> None:
    from modcap.cli.tables import print_json, print_scores
    from modcap.data.records import split_name
    from modcap.engine.runs import RunFolder
    from modcap.engine.scoring import score_run
    from modcap.metrics.published import published_scores
    from modcap.utils.console import FIRST_PROCESS, log

    run, split = RunFolder(Path(run_dir)), split_name(split)
    scores, notes = score_run(run, split, device, Path(output) if output else None, precision, overwrite)
    if not FIRST_PROCESS:
        return
    settings = run.read()["config"]
    if json:
        print_json(scores)
        for note in notes:
            log(note)
    else:
        print_scores({split: scores} | published_scores(settings.get("published"), settings["dataset"]["type"]), notes)


def run_inspect(annotations: str, images: str | None, columns: dict[str, str], json: bool) -> None:
    from modcap.cli.tables import print_audit, print_json
    from modcap.data.audit import inspect
    from modcap.data.custom import Custom

    dataset = Custom(annotations, images, columns)
    records = dataset.located()
    is_image_folder = dataset.annotations.is_dir() or dataset.annotations.stem == "metadata"
    audit = inspect(records, bool(images) or is_image_folder or any(record.image.is_file() for record in records))
    (print_json if json else print_audit)(audit)


def run_compare(run_dirs: list[str], split: str, format: str) -> None:
    from modcap.cli.tables import print_comparison
    from modcap.data.records import split_name
    from modcap.engine.comparison import compare
    from modcap.engine.runs import RunFolder

    runs = [RunFolder(folder) for name in run_dirs for folder in typed_paths(name)]
    for title, rows in compare(runs, split_name(split)):
        print_comparison(title, rows, format)


def run_download(dataset: str) -> None:
    from modcap.data.audit import read_splits
    from modcap.downloads import fetch_all
    from modcap.registry import DATASETS

    names = {name.lower(): name for name in DATASETS.parts()}
    if dataset.lower() not in names:
        raise ConfigError(f'there is no dataset "{dataset}". {suggest(dataset, names)}')
    built = DATASETS.build({"type": names[dataset.lower()]}, "dataset")
    fetch_all(built.downloads())
    sizes = ", ".join(f"{len(records)} {split}" for split, records in read_splits(built).items())
    print(f"{names[dataset.lower()]} is ready: {sizes} images")


def run_cache(clean: bool) -> None:
    from rich.filesize import decimal

    from modcap import cache

    report = cache(clean=clean)
    print(f"{report.folder}\n\n{'':<10}{'needed':>12}{'removed' if clean else 'not needed':>12}")
    for kind in report.needed:
        print(f"{kind:<10}{decimal(report.needed[kind]):>12}{decimal(report.unneeded[kind]):>12}")
    if report.unfinished_runs:
        print("\nUnfinished runs:", *report.unfinished_runs, sep="\n  ")
    if not clean and (unneeded := sum(report.unneeded.values())):
        print(f"\nTo free {decimal(unneeded)}, run: modcap cache --clean")


def run_list(registry: str | None) -> None:
    from modcap.cli.tables import print_configs, print_parts, print_pretrained
    from modcap.registry import REGISTRIES

    known = [*REGISTRIES, "configs", "pretrained"]
    for name in [registry.lower().replace("-", "_")] if registry else known:
        if name not in known:
            raise ConfigError(f'there is no registry "{registry}". {suggest(name, known)}')
        if name == "configs":
            print_configs()
        elif name == "pretrained":
            print_pretrained()
        else:
            print_parts(REGISTRIES[name])
