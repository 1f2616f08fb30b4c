"""The train command."""

from typing import Any

from jsonargparse import ArgumentParser

from modcap.cli.flags import add_columns, add_rendering


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("config", help="A config file, or a shipped config such as pcsftr/ucm.")
    command.add_argument("--work-dir", metavar="DIR", help="The run's folder. By default runs/CONFIG-seedN.")
    earlier = command.add_mutually_exclusive_group()
    earlier.add_argument("--resume", action="store_true", help="Go on from the last validation.")
    earlier.add_argument("--overwrite", action="store_true", help="Replace the run that the folder holds.")
    command.add_argument("--dry-run", action="store_true", help="Print the config and the stages that would run.")
    command.add_argument("--folds", type=int, metavar="K", help="Cross-validate: test every image once, in K runs.")
    command.add_argument("--refit", action="store_true", help="After scoring, train the model on all the images.")
    command.add_argument("--seed", type=int, metavar="N", help="By default the config's, which is 0.")
    command.add_argument("--cfg-options", nargs="+", action="extend", metavar="KEY=VALUE", help="Override config keys.")
    command.add_argument("--data", metavar="ANNOTATIONS", help="Train on this annotation file instead.")
    command.add_argument("--images", metavar="DIR", help="Its images. By default the file's folder.")
    add_columns(command)
    command.add_argument("--skip-missing", action="store_true", help="Leave out its images that are not found.")
    command.add_argument("--group-by", metavar="COLUMN", help="Keep images that share this value in one split.")
    command.add_argument("--init-from", metavar="MODEL_DIR", help="Fine-tune this model, adding any new words.")
    add_rendering(command)


def run_train(
    config: str,
    seed: int | None,
    precision: str | None,
    bands: list[int] | None,
    stretch: list[float] | None,
    cfg_options: list[str] | None,
    columns: dict[str, str],
    group_by: str | None,
    dry_run: bool,
    **arguments: Any,
) -> None:
    from modcap import train
    from modcap.cli.tables import print_json, print_scores
    from modcap.engine.options import parse_options
    from modcap.metrics.published import published_scores
    from modcap.utils.console import FIRST_PROCESS, log

    flags = {"randomness.seed": seed, "precision": precision, "rendering.bands": bands, "rendering.stretch": stretch}
    options = parse_options(cfg_options or []) | {key: value for key, value in flags.items() if value is not None}
    if group_by:
        columns = columns | {"group": group_by}
    run = train(config, options=options, columns=columns, dry_run=dry_run, **arguments)
    if not FIRST_PROCESS:
        return
    if dry_run:
        print_json(run.config)
        print(*(f"would {action} {name}" for name, action in run.stages), f"in {run.folder}", sep="\n")
        return
    print_scores(run.metrics | published_scores(run.config.get("published"), run.config["dataset"]["type"]), run.notes)
    report = run.folder / "report.html"
    log(
        f"The model is in {run.model}, and the report in {report}"
        if report.exists()
        else f"The model is in {run.model}"
    )
    if run.model.parent != run.folder:
        log("That is the first fold's model. For one that is trained on all the images, add --refit --resume.")
