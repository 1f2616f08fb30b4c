"""The commands' arguments."""

from argparse import ArgumentTypeError

from jsonargparse import ArgumentParser

from modcap import __version__


def _numbers(text: str | list[float]) -> list[float]:
    """``4,3,2`` as a list. jsonargparse converts a value twice."""
    try:
        numbers = list(map(float, text.split(",") if isinstance(text, str) else text))
    except ValueError as error:
        raise ArgumentTypeError(f'expected numbers with commas between, not "{text}"') from error
    return [int(number) if number.is_integer() else number for number in numbers]


def _add_rendering(command: ArgumentParser) -> None:
    command.add_argument("--bands", type=_numbers, metavar="R,G,B", help="The bands to show as colours, from 1.")
    command.add_argument("--stretch", type=_numbers, metavar="LOW,HIGH", help="Black and white, beyond 8 bits.")


def _add_columns(command: ArgumentParser) -> None:
    summary = "A table's columns by role, as in: image=photo caption=text. Also id, split and scene."
    command.add_argument("--columns", nargs="+", action="extend", metavar="ROLE=NAME", help=summary)


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="modcap",
        description="Train image captioners, score them and caption new images. Try: modcap train demo/pcsftr",
        version=__version__,
    )
    subcommands = parser.add_subcommands()

    def command(name: str, summary: str, device: bool = False) -> ArgumentParser:
        sub = ArgumentParser(description=summary)
        sub.add_argument("--plugin", action="append", metavar="FILE", help="A one-file plugin; may be repeated.")
        if device:
            sub.add_argument("--device", help="cpu, cuda, cuda:1... By default a GPU if there is one.")
            about = (
                "By default fp32 or, in train and test, the config's. 16 bits pay on GPUs, and on CPUs that have bf16."
            )
            sub.add_argument("--precision", choices=["fp32", "bf16", "fp16"], help=about)
        subcommands.add_subcommand(name, sub, help=summary)
        return sub

    train = command("train", "Train a config, its missing prerequisites first, and score it.", device=True)
    train.add_argument("config", help="A config file, or a shipped config such as pcsftr/ucm.")
    train.add_argument("--work-dir", metavar="DIR", help="The run's folder. By default runs/CONFIG-seedN.")
    earlier = train.add_mutually_exclusive_group()
    earlier.add_argument("--resume", action="store_true", help="Go on from the last validation.")
    earlier.add_argument("--overwrite", action="store_true", help="Replace the run that the folder holds.")
    train.add_argument("--seed", type=int, metavar="N", help="By default the config's, which is 0.")
    train.add_argument("--cfg-options", nargs="+", action="extend", metavar="KEY=VALUE", help="Override config keys.")
    train.add_argument("--data", metavar="ANNOTATIONS", help="Train on this annotation file instead.")
    train.add_argument("--images", metavar="DIR", help="Its images. By default the file's folder.")
    _add_columns(train)
    train.add_argument("--group-by", metavar="COLUMN", help="Keep images that share this value in one split.")
    train.add_argument("--init-from", metavar="MODEL_DIR", help="Fine-tune this model, adding any new words.")
    _add_rendering(train)

    test = command("test", "Score a run's model on a split of its dataset.", device=True)
    test.add_argument("run_dir", help="A finished run's folder.")
    test.add_argument("--split", default="test", metavar="NAME", help="Such as train, val or test.")
    test.add_argument("--output", metavar="FILE", help="Write the predictions here, in COCO's results form.")
    test.add_argument("--json", action="store_true", help="Print the scores as JSON.")

    caption = command("caption", "Caption images with a trained model.", device=True)
    caption.add_argument("model_dir", help="A run's model/ folder.")
    caption.add_argument("images", nargs="+", help="Image files, or folders of them.")
    caption.add_argument("--output", metavar="FILE", help="Write a .json, .jsonl, .csv or .geojson file.")
    caption.add_argument("--tile", type=int, metavar="PIXELS", help="Caption each image in tiles of this side.")
    _add_rendering(caption)
    caption.add_argument("--batch-size", type=int, default=16, metavar="N", help="Images captioned together.")
    caption.add_argument("--confidence", action="store_true", help="Give each caption's confidence, from 0 to 1.")
    caption.add_argument("--show-attention", metavar="DIR", help="Draw where the model looked, one figure per image.")
    decoding = caption.add_argument_group("Decoding", "By default the model's own search.")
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
    decoding.add_argument("--search", metavar="NAME", help="Another registered search.")

    evaluate = command("evaluate", "Score any system's predictions against references.")
    evaluate.add_argument("predictions", help="COCO results, or any table of images and captions.")
    evaluate.add_argument("references", help="An annotation file.")
    evaluate.add_argument("--split", metavar="NAME", help="By default the split that the predictions are for.")
    evaluate.add_argument(
        "--metrics",
        nargs="+",
        metavar="NAME",
        help="By default BLEU, ROUGE_L, CIDEr and, with Java, METEOR. Also SPICE.",
    )
    evaluate.add_argument("--intervals", action="store_true", help="Add 95 percent bootstrap intervals.")
    _add_columns(evaluate)
    evaluate.add_argument("--json", action="store_true", help="Print the scores as JSON.")

    inspect = command("inspect", "Audit a dataset.")
    inspect.add_argument("annotations", help="An annotation file.")
    inspect.add_argument(
        "--images", metavar="DIR", help="Its images. Without this, they are checked if they lie beside it."
    )
    _add_columns(inspect)
    inspect.add_argument("--json", action="store_true", help="Print all of it as JSON.")

    compare = command("compare", "Show finished runs side by side, each tested against the first.")
    compare.add_argument("run_dirs", nargs="+", help="The runs' folders.")
    compare.add_argument("--split", default="test", metavar="NAME", help="Such as val or test.")
    compare.add_argument(
        "--format", default="terminal", choices=["terminal", "markdown", "latex"], help="The table's form."
    )

    download = command("download", "Download a dataset into MODCAP_DATA.")
    download.add_argument("dataset", help="Its name, such as ucm.")

    listing = command("list", "List the registered parts and the shipped configs.")
    listing.add_argument("registry", nargs="?", help="One registry, such as encoder_blocks; or configs.")
    return parser
