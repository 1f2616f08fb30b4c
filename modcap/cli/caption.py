"""The caption command."""

from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

from modcap.cli.flags import add_rendering


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("model_dir", help="A run's model/ folder, a short name such as general, or hf:ORG/NAME.")
    # With nargs="*", argparse would settle for no images when a flag follows the model, and refuse those after it.
    command.add_argument("images", nargs="+", help="Image files, or folders of them.").required = False
    command.add_argument("--files-from", metavar="FILE", help="More of them, one on each line; - is standard input.")
    command.add_argument("--output", metavar="FILE", help="Write .json, .jsonl, .csv, .parquet, .geojson or .gpkg.")
    summary = "Write photo.txt beside each photo, or under this folder."
    command.add_argument("--sidecar", nargs="?", const=True, metavar="DIR", help=summary)
    command.add_argument("--resume", action="store_true", help="Caption only what is new, changed or left undone.")
    command.add_argument("--overwrite", action="store_true", help="Replace files that are edited, or not modcap's.")
    command.add_argument("--tile", type=int, metavar="PIXELS", help="Caption each image in tiles of this side.")
    command.add_argument("--overlap", type=int, default=0, metavar="PIXELS", help="How much neighbouring tiles share.")
    add_rendering(command)
    summary = "Images captioned together; by default 16, or 64 files with a small model."
    command.add_argument("--batch-size", type=int, metavar="N", help=summary)
    command.add_argument("--confidence", action="store_true", help="Give each caption's confidence, from 0 to 1.")
    command.add_argument("--show-attention", metavar="DIR", help="Draw where the model looked, one figure per image.")
    command.add_argument("--figure-format", default="png", choices=["png", "pdf"], help="The form of those figures.")
    decoding = command.add_argument_group("Decoding", "By default the model's own search.")
    for flag, kind, summary in (
        ("--beam-size", int, "Captions kept while searching; 1 is greedy."),
        ("--length-penalty", float, "Above 0 favours longer captions."),
        ("--no-repeat-ngram", int, "Forbid repeating a run of this many words."),
        ("--min-length", int, "Fewest words."),
        ("--max-length", int, "Most words."),
        ("--n-best", int, "Captions to give for each image."),
        ("--top-k", int, "Sample from this many likeliest words."),
        ("--top-p", float, "Sample from the likeliest words that reach this probability."),
        ("--temperature", float, "Sample; below 1 favours likelier words."),
        ("--seed", int, "Make sampling repeatable."),
    ):
        decoding.add_argument(flag, type=kind, metavar="N" if kind is int else "X", help=summary)
    decoding.add_argument("--prompt", metavar="TEXT", help="What a pretrained language model is asked.")
    decoding.add_argument("--prefix", metavar="TEXT", help="Begin every caption with this text.")
    decoding.add_argument("--search", metavar="NAME", help="Another registered search.")


def run_caption(
    model_dir: str,
    images: list[str] | None,
    files_from: str | None,
    output: str | None,
    sidecar: str | bool | None,
    resume: bool,
    overwrite: bool,
    batch_size: int | None,
    device: str | None,
    precision: str | None,
    confidence: bool,
    show_attention: str | None,
    figure_format: str,
    tile: int | None,
    overlap: int,
    bands: list[int] | None,
    stretch: list[float] | None,
    seed: int | None,
    **decoding: Any,
) -> None:
    from modcap.inference.job import Job
    from modcap.inference.running import run_job

    job = Job(
        model=model_dir,
        images=images or [],
        files_from=files_from,
        output=Path(output) if output else None,
        sidecar=sidecar is not None,
        sidecar_folder=Path(sidecar) if isinstance(sidecar, str) else None,
        figures=Path(show_attention) if show_attention else None,
        figure_format=figure_format,
        confidence=confidence,
        tile=tile,
        overlap=overlap,
        resume=resume,
        overwrite=overwrite,
        device=device,
        batch_size=batch_size,
        seed=seed,
        loading={"precision": precision or "fp32", "bands": bands, "stretch": stretch},
        decoding=decoding,
    )
    run_job(job)
