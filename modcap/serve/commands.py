"""The commands that the page shows for training on the checked captions, quoted for the machine's shell."""

import platform
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from modcap.serve.export import GROUP_COLUMN
from modcap.serve.settings import Settings
from modcap.utils.console import printable

_PLAIN_ON_WINDOWS = re.compile(r"[\w./\\:=-]+")
# Even between double quotes, cmd expands %NAME%, and PowerShell expands $NAME, obeys ` and ends at a curly quote.
_UNQUOTABLE_ON_WINDOWS = re.compile(r'%.+%|\$(?!\\|$)|[`"“”„]')
_PLACEHOLDERS = {"FOLDER": "the images' folder", "DATABASE": "the file that --db named"}


class Commands(NamedTuple):
    """Lines for a terminal, and a ``note`` that says what to put for any placeholder in them."""

    lines: list[str]
    note: str


def next_commands(settings: Settings, config: str, file: str, hide_paths: bool) -> Commands:
    """Give the commands that train ``config`` on the downloaded ``file``, and serve the new model on this review.

    A placeholder stands for each path if ``hide_paths`` is set, and for a path that cannot be quoted.
    """
    notes = []

    def path_or(placeholder: str, path: Path | None) -> str:
        if not hide_paths and _can_be_quoted(str(path)):
            return str(path)
        notes.append(f"For {placeholder}, put the path of {_PLACEHOLDERS[placeholder]}.")
        return placeholder

    rendering = [
        f"--{flag}={','.join(map(str, settings.loading[flag]))}"
        for flag in ("bands", "stretch")
        if settings.loading.get(flag)
    ]
    name, folder = Path(file).stem, path_or("FOLDER", settings.folder)
    run = f"runs/{name}"
    train, serve = ["modcap", "train", config], ["modcap", "serve", f"{run}/model", folder, *rendering]
    if settings.db:
        serve += ["--db", path_or("DATABASE", settings.db)]
    if settings.tile:
        commands = [
            ["python", "-m", "zipfile", "--extract", file, name],
            [*train, "--data", f"{name}/captions.jsonl", "--group-by", GROUP_COLUMN, "--work-dir", run],
            [*serve, "--tile", str(settings.tile)],
        ]
    else:
        commands = [[*train, "--data", file, "--images", folder, *rendering, "--work-dir", run], serve]
    return Commands([" ".join(map(_quoted, command)) for command in commands], " ".join(notes))


def _can_be_quoted(word: str) -> bool:
    if platform.system() == "Windows" and _UNQUOTABLE_ON_WINDOWS.search(word):
        return False
    return printable(word) == word


def _quoted(word: str) -> str:
    """Quote ``word`` for a POSIX shell, or on Windows for cmd and PowerShell alike."""
    if platform.system() != "Windows":
        return shlex.quote(word)
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    # A single backslash at the end would escape the closing quote.
    return f'"{word}\\"' if word.endswith("\\") else f'"{word}"'
