"""The commands' arguments."""

from argparse import SUPPRESS, Action

from jsonargparse import ArgumentParser, DefaultHelpFormatter

from modcap import __version__
from modcap.cli import caption, evaluate, serve, train
from modcap.cli.flags import add_columns


class PlainHelp(DefaultHelpFormatter):
    """Each flag's own words, and its default if that is a value. jsonargparse would add Python's types and ``null``."""

    def _get_help_string(self, action: Action) -> str:
        text = action.help or ""
        if action.default is None or action.default is False or action.default == SUPPRESS:
            return text
        return f"{text} (default: %(default)s)"


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="modcap",
        description="Train image captioners, score them and caption new images. Try: modcap train demo/pcsftr",
        version=__version__,
        formatter_class=PlainHelp,
    )
    subcommands = parser.add_subcommands()

    def command(name: str, summary: str, device: bool = False) -> ArgumentParser:
        sub = ArgumentParser(description=summary, formatter_class=PlainHelp)
        sub.add_argument("--plugin", action="append", metavar="FILE", help="A one-file plugin; may be repeated.")
        if device:
            sub.add_argument("--device", help="cpu, cuda, cuda:1... By default a GPU if there is one.")
            about = (
                "By default fp32 or, in train and test, the config's. 16 bits pay on GPUs, and on CPUs that have bf16."
            )
            sub.add_argument("--precision", choices=["fp32", "bf16", "fp16"], help=about)
        subcommands.add_subcommand(name, sub, help=summary)
        return sub

    train.add_arguments(command("train", "Train a config, its missing prerequisites first, and score it.", device=True))

    test = command("test", "Score a run's model on a split of its dataset.", device=True)
    test.add_argument("run_dir", help="A finished run's folder.")
    test.add_argument("--split", default="test", metavar="NAME", help="Such as train, val or test.")
    test.add_argument("--output", metavar="FILE", help="Write the predictions here, in COCO's results form.")
    test.add_argument("--overwrite", action="store_true", help="Replace that file if it is edited, or not modcap's.")
    test.add_argument("--json", action="store_true", help="Print the scores as JSON.")

    caption.add_arguments(command("caption", "Caption images with a trained or a pretrained model.", device=True))

    serve.add_arguments(command("serve", "Caption over HTTP, and review the captions in a browser.", device=True))

    evaluate.add_arguments(command("evaluate", "Score any system's predictions against references."))

    inspect = command("inspect", "Audit a dataset.")
    inspect.add_argument("annotations", help="An annotation file, or a folder of images with their captions.")
    inspect.add_argument(
        "--images", metavar="DIR", help="Its images. Without this, they are checked if they lie beside it."
    )
    add_columns(inspect)
    inspect.add_argument("--json", action="store_true", help="Print all of it as JSON.")

    compare = command("compare", "Show finished runs side by side, each tested against the first.")
    compare.add_argument("run_dirs", nargs="+", help="The runs' folders.")
    compare.add_argument("--split", default="test", metavar="NAME", help="Such as val or test.")
    compare.add_argument(
        "--format", default="terminal", choices=["terminal", "markdown", "latex"], help="The table's form."
    )

    download = command("download", "Download a dataset into MODCAP_DATA.")
    download.add_argument("dataset", help="Its name, such as ucm.")

    cache = command("cache", "Show how much room the cache takes.")
    cache.add_argument("--clean", action="store_true", help="Remove what no unfinished run or job needs.")

    listing = command("list", "List the registered parts, the shipped configs and the pretrained models.")
    listing.add_argument("registry", nargs="?", help="One registry, such as encoder_blocks; configs; or pretrained.")
    return parser
