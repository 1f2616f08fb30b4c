"""The evaluate command."""

from pathlib import Path

from jsonargparse import ArgumentParser

from modcap.cli.flags import add_columns, named_columns
from modcap.errors import ConfigError
from modcap.utils.overwriting import check_may_write, output_file

_TABLES = (".json", ".jsonl", ".csv")


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("predictions", help="COCO results, or any table of images and captions.")
    command.add_argument("references", nargs="?", help="An annotation file. Leave it out if one table holds both.")
    command.add_argument("--images", metavar="DIR", help="The images, for SigLIP, which needs no references.")
    command.add_argument("--split", metavar="NAME", help="By default the split that the predictions are for.")
    command.add_argument(
        "--metrics",
        nargs="+",
        metavar="NAME",
        help="By default BLEU, ROUGE_L, CIDEr and, with Java, METEOR. --images adds SigLIP and RefSigLIP. Also SPICE.",
    )
    command.add_argument("--intervals", action="store_true", help="Add 95 percent bootstrap intervals.")
    command.add_argument("--per-image", metavar="FILE", help="Write each image's scores: .json, .jsonl or .csv.")
    command.add_argument("--overwrite", action="store_true", help="Replace that file if it is edited, or not modcap's.")
    add_columns(command)
    command.add_argument(
        "--prediction-columns",
        nargs="+",
        action="extend",
        metavar="ROLE=NAME",
        help="The predictions' columns, as in: image=photo caption=output. --columns names the references'.",
    )
    command.add_argument("--json", action="store_true", help="Print the scores as JSON.")


def run_evaluate(
    predictions: str,
    references: str | None,
    split: str | None,
    metrics: list[str] | None,
    intervals: bool,
    columns: dict[str, str],
    prediction_columns: list[str] | None,
    images: str | None,
    per_image: str | None,
    overwrite: bool,
    json: bool,
) -> None:
    from modcap import evaluate
    from modcap.cli.tables import print_json, print_scores
    from modcap.inference.outputs import write_rows

    if per_image is not None:
        if Path(per_image).suffix.lower() not in _TABLES:
            raise ConfigError(f"--per-image {per_image}: expected a file that ends in {', '.join(_TABLES)}.")
        check_may_write(Path(per_image), "--per-image", overwrite, [predictions, references])
    scores = evaluate(
        predictions,
        references,
        split=split,
        metrics=metrics,
        intervals=intervals,
        columns=columns,
        prediction_columns=named_columns(prediction_columns, "--prediction-columns"),
        images=images,
        per_image=per_image is not None,
    )
    if per_image is not None:
        with output_file(Path(per_image)) as partial:
            write_rows(partial, Path(per_image).suffix, scores.per_image)
    if json:
        print_json(scores | ({"intervals": scores.intervals} if intervals else {}))
        return
    rows: dict[str, dict[str, float]] = {f"{scores.images} images": scores}
    if scores.intervals:
        rows["95 % from"] = {name: low for name, (low, _) in scores.intervals.items()}
        rows["to"] = {name: high for name, (_, high) in scores.intervals.items()}
    print_scores(rows)
