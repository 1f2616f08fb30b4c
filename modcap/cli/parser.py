"""The commands' arguments."""

from jsonargparse import ArgumentParser

from modcap import __version__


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
        subcommands.add_subcommand(name, sub, help=summary)
        return sub

    train = command("train", "Train a config, its missing prerequisites first, and score it.", device=True)
    train.add_argument("config", help="A config file, or a shipped config such as pcsftr/ucm.")
    train.add_argument("--work-dir", metavar="DIR", help="The run's folder. By default runs/CONFIG-seedN.")
    earlier = train.add_mutually_exclusive_group()
    earlier.add_argument("--resume", action="store_true", help="Go on from the last finished epoch.")
    earlier.add_argument("--overwrite", action="store_true", help="Replace the run that the folder holds.")
    train.add_argument("--seed", type=int, metavar="N", help="By default the config's, which is 0.")
    train.add_argument("--cfg-options", nargs="+", action="extend", metavar="KEY=VALUE", help="Override config keys.")

    test = command("test", "Score a run's model on a split of its dataset.", device=True)
    test.add_argument("run_dir", help="A finished run's folder.")
    test.add_argument("--split", default="test", metavar="NAME", help="train, val or test.")
    test.add_argument("--output", metavar="FILE", help="Write the predictions here, in COCO's results form.")
    test.add_argument("--json", action="store_true", help="Print the scores as JSON.")

    caption = command("caption", "Caption images with a trained model.", device=True)
    caption.add_argument("model_dir", help="A run's model/ folder.")
    caption.add_argument("images", nargs="+", help="Image files, or folders of them.")
    caption.add_argument("--output", metavar="FILE", help="Write a .json, .jsonl or .csv file.")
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
    evaluate.add_argument("predictions", help="COCO results, or the JSON of modcap caption.")
    evaluate.add_argument("references", help="An annotation file.")
    evaluate.add_argument("--split", metavar="NAME", help="By default the split that the predictions are for.")
    evaluate.add_argument("--metrics", nargs="+", metavar="NAME", help="By default all that this machine can run.")
    evaluate.add_argument("--json", action="store_true", help="Print the scores as JSON.")

    download = command("download", "Download a dataset into MODCAP_DATA.")
    download.add_argument("dataset", help="Its name, such as ucm.")

    listing = command("list", "List the registered parts and the shipped configs.")
    listing.add_argument("registry", nargs="?", help="One registry, such as encoder_blocks; or configs.")
    return parser
