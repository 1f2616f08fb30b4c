"""The command line. Nothing heavy is imported until a command runs."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence

from modcap.cli import commands
from modcap.cli.flags import named_columns
from modcap.cli.parser import build_parser
from modcap.errors import ModcapError


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command. A user's mistake ends in a message and exit status 1."""
    # Huge pages for large tensors spare a convolutional network on a CPU most of its page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Importing torch makes a million lasting objects. Searching them for garbage takes a third of the start.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # Python would search them again as it ends.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A console or a pipe may lack the letters of a caption.
        sys.stdout.reconfigure(errors="backslashreplace")
    parsed = build_parser().parse_args(arguments)
    options = vars(parsed[parsed.subcommand])
    try:
        if plugins := options.pop("plugin"):
            from modcap.utils.plugins import import_plugin

            for plugin in plugins:
                import_plugin(plugin)
        if "columns" in options:
            options["columns"] = named_columns(options["columns"])
        getattr(commands, f"run_{parsed.subcommand}")(**options)
        sys.stdout.flush()  # Here, a closed pipe can still be caught.
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python's last flush must not complain of it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except ModcapError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.")
    except KeyboardInterrupt:
        # Captions that went to standard output are not recorded.
        resumes = "resume" in options and (parsed.subcommand != "caption" or options["output"] or options["sidecar"])
        _fail("interrupted. Add --resume to go on." if resumes else "interrupted.", status=130)


def _fail(message: str, status: int = 1) -> None:
    from modcap.utils.console import printable

    print("error:", printable(message, keep="\n\t"), file=sys.stderr)
    raise SystemExit(status)
