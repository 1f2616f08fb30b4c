"""The command line. Nothing heavy is imported until a command runs."""

import atexit
import gc
import inspect
import io
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pkgutil import resolve_name
from typing import Any

from modcap import __version__
from modcap.cli.commands import COMMANDS, Command
from modcap.cli.parser import SignatureParser
from modcap.errors import ModcapError
from modcap.utils.console import printable
from modcap.utils.plugins import import_plugin

_ABOUT = "Train image captioners, score them and caption new images. Try: modcap train demo/pcsftr"


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command. A user's mistake ends in a message and exit status 1."""
    # Huge pages for large tensors spare a convolutional network on a CPU most of its page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Importing torch makes a million lasting objects. Searching them for garbage takes a third of the start.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # Python would search them again as it ends.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A console or a pipe may lack the letters of a caption.
        sys.stdout.reconfigure(errors="backslashreplace")
    flags, run = _parse(list(sys.argv[1:] if arguments is None else arguments))
    try:
        for plugin in flags["plugin"] or []:
            import_plugin(plugin)
        run()
        sys.stdout.flush()  # Here, a closed pipe can still be caught.
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python's last flush must not complain of it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except ModcapError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.")
    except KeyboardInterrupt:
        # Captions that go to standard output are not recorded.
        prints_captions = "sidecar" in flags and not any(flags[name] for name in ("output", "sidecar", "xmp", "embed"))
        can_resume = "resume" in flags and not prints_captions
        _fail("interrupted. Add --resume to go on." if can_resume else "interrupted.", 130)


def _parse(arguments: list[str]) -> tuple[dict[str, Any], Callable[[], None]]:
    """Give the flags' values, and the call that they ask for. Only the named command's API is imported."""
    parser = SignatureParser(prog="modcap", description=_ABOUT, version=__version__)
    subcommands, calls = parser.add_subcommands(), {}
    for name, command in COMMANDS.items():
        summary = inspect.cleandoc(command.run.__doc__ or "").partition("\n")[0]
        subparser = SignatureParser(description=summary)
        if name in arguments[:1]:
            calls[name] = _add_flags(subparser, command)
        subcommands.add_subcommand(name, subparser, help=summary)
    parsed = parser.parse_args(arguments)
    flags = vars(parsed[parsed.subcommand])
    return flags, partial(calls[parsed.subcommand], flags)


def _add_flags(parser: SignatureParser, command: Command) -> Callable[[dict[str, Any]], None]:
    """Add a command's flags, and give the function that runs it with their values."""
    own_names = inspect.signature(command.run).parameters.keys()
    names: dict[str, list[str]] = {}
    for group, api in command.apis.items():
        target = resolve_name(api)
        skip = {*own_names, "plugins"}
        if names:  # Only the first API has positional arguments.
            skip |= {name for name, p in inspect.signature(target).parameters.items() if p.kind is not p.KEYWORD_ONLY}
        names[group] = parser.add_signature(target, skip)
    own = parser.add_signature(command.run, skip=command.apis)
    parser.add_argument("--plugin", action="append", metavar="FILE", help="Load a plugin's .py file; may be repeated.")

    def run(flags: dict[str, Any]) -> None:
        groups = {group: parser.arguments(flags, members) for group, members in names.items()}
        command.run(**groups, **parser.arguments(flags, own))

    return run


def _fail(message: str, status: int = 1) -> None:
    print("error:", printable(message, keep="\n\t"), file=sys.stderr)
    raise SystemExit(status)
