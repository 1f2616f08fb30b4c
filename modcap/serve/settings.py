"""The settings of ``modcap serve``, and how the paths in them are kept from a browser."""

import os
import re
import tempfile
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal

from modcap.errors import ConfigError
from modcap.inference.tiles import Tiling
from modcap.utils.console import printable
from modcap.utils.files import cache_dir

DATABASE_NAME = "modcap-review.db"


@dataclass
class Settings:
    """The server's settings, which are the flags of ``modcap serve``.

    Args:
        model: A run's model/ folder; a pretrained model such as general; hf:ORG/NAME on the Hugging Face Hub; or a
            plugin's SCHEME:NAME.
        folder: A folder of images to caption and review. Without one, only uploaded images are captioned.
        host: The address to listen on. If other machines can reach it, requests need a token: MODCAP_TOKEN, or else one
            that is printed at the start.
        port: The port to listen on; 0 takes any that is free.
        db: The SQLite file that keeps the review; by default modcap-review.db in the folder of images.
        tile: Cut each image into square tiles of this side, and review each tile.
        batch_size: The most images that are captioned together; by default 16, or 4 requests to an endpoint.
        prompt: The question or instruction for a model that has a pretrained language model. In it, {name} is the
            file's name without its extension, and {folder} is its folder's.
        length: Write one sentence, which is the default, or several. A model must take prompts to write several.
        prepend: Put this text before every caption, as it is typed, such as a trigger word. The model never sees it.
        loading: The options of ``Captioner.load``.
    """

    model: str
    folder: Path | None = None
    _: KW_ONLY
    host: str = "127.0.0.1"
    port: int = 8000
    db: Path | None = None
    tile: int | None = None
    batch_size: int | None = None
    prompt: str | None = None
    length: Literal["short", "long"] | None = None
    prepend: str | None = None
    loading: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.folder = self.folder and self.folder.resolve()
        self.db = self.db and self.db.absolute()
        if self.folder and not self.folder.is_dir():
            raise ConfigError(f"{self.folder} is no folder. Name the folder that holds the images to review.")
        if not self.folder and (self.db or self.tile is not None):
            raise ConfigError("--db and --tile are for reviewing a folder. Name one after the model.")
        if not 0 <= self.port < 2**16:
            raise ConfigError(f"the port must lie between 0 and 65535, not {self.port}.")
        Tiling(self.tile)  # It checks the side.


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
