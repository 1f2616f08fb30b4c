"""What a browser is told of the machine's paths: a file's own name, and not where it lies."""

import os
import re
import tempfile
from pathlib import Path

from modcap.serve.settings import Settings
from modcap.utils.console import printable
from modcap.utils.files import cache_dir


def model_name(model: str) -> str:
    """Shorten a model folder's path to its name, with its run's name if its own is just ``model``."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        return printable(model)
    folder = folder.resolve()
    return printable(f"{folder.parent.name}/model" if folder.name == "model" else folder.name)


def without_paths(message: str, settings: Settings) -> str:
    """Take the folders that the server works in off the front of each path in ``message``."""
    folders = {Path.home(), Path(tempfile.gettempdir()), cache_dir().parent}
    folders.add(Path(settings.model).expanduser().absolute().parent)
    if settings.folder:
        folders |= {settings.folder, settings.folder.parent}
    if settings.db:
        folders.add(settings.db.parent)
    for folder in sorted(map(str, folders), key=len, reverse=True):
        message = re.sub(rf"(?<![\w.]){re.escape(folder + os.sep)}", "", message)
    return printable(message)
