"""The commands. Each imports what it needs, which keeps ``--help`` quick."""

from pathlib import Path

from modcap.cli.caption import run_caption as run_caption
from modcap.errors import ConfigError, suggest


def run_train(
    config: str,
    work_dir: str | None,
    resume: bool,
    overwrite: bool,
    seed: int | None,
    device: str | None,
    cfg_options: list[str] | None,
) -> None:
    from modcap.cli.tables import print_scores
    from modcap.console import log
    from modcap.engine.config import parse_options
    from modcap.engine.train import train
    from modcap.files import read_json
    from modcap.metrics.published import published_scores

    options = parse_options(cfg_options or []) | ({} if seed is None else {"randomness.seed": seed})
    run = train(config, options, Path(work_dir) if work_dir else None, device, resume, overwrite)
    settings = run.read()["config"]
    print_scores(read_json(run.metrics) | published_scores(settings.get("published"), settings["dataset"]["type"]))
    log(f"The model is in {run.model}" + f", and the report in {run.report}" * run.report.exists())


def run_test(run_dir: str, split: str, output: str | None, json: bool, device: str | None) -> None:
    from modcap.cli.tables import print_json, print_scores
    from modcap.data.annotations import split_name
    from modcap.engine.runs import Run
    from modcap.engine.train import test
    from modcap.metrics.published import published_scores

    run, split = Run(Path(run_dir)), split_name(split)
    scores = test(run, split, device, Path(output) if output else None)
    settings = run.read()["config"]
    if json:
        print_json(scores)
    else:
        print_scores({split: scores} | published_scores(settings.get("published"), settings["dataset"]["type"]))


def run_evaluate(predictions: str, references: str, split: str | None, metrics: list[str] | None, json: bool) -> None:
    from modcap.cli.tables import print_json, print_scores
    from modcap.data.annotations import read_annotations, split_name
    from modcap.data.records import select_split
    from modcap.metrics.predictions import align, covered_split, read_predictions
    from modcap.metrics.scorers import Scorer

    scorer, records = Scorer(metrics), read_annotations(Path(references))
    pairs = read_predictions(Path(predictions), records)
    records = select_split(records, split_name(split), references) if split else covered_split(pairs, records)
    scores = scorer(align(pairs, records, Path(predictions)), [record.captions for record in records])
    if json:
        print_json(scores)
    else:
        print_scores({f"{len(records)} images": scores})


def run_download(dataset: str) -> None:
    from modcap.data.records import read_splits
    from modcap.downloads import fetch_all
    from modcap.registry import DATASETS

    names = {name.lower(): name for name in DATASETS.parts()}
    if dataset.lower() not in names:
        raise ConfigError(f'there is no dataset "{dataset}". {suggest(dataset, names)}')
    built = DATASETS.build({"type": names[dataset.lower()]}, "dataset")
    fetch_all(built.downloads())
    sizes = ", ".join(f"{len(records)} {split}" for split, records in read_splits(built).items())
    print(f"{names[dataset.lower()]} is ready: {sizes} images")


def run_list(registry: str | None) -> None:
    from modcap.cli.tables import print_configs, print_parts
    from modcap.registry import REGISTRIES

    known = [*REGISTRIES, "configs"]
    for name in [registry.lower().replace("-", "_")] if registry else known:
        if name not in known:
            raise ConfigError(f'there is no registry "{registry}". {suggest(name, known)}')
        if name == "configs":
            print_configs()
        else:
            print_parts(REGISTRIES[name])
