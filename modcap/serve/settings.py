"""The settings of ``modcap serve``, and how the paths in them are kept from a browser."""

import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal

from modcap.errors import ConfigError
from modcap.inference.tiles import Tiling
from modcap.utils.console import printable
from modcap.utils.files import cache_dir
from modcap.utils.overwriting import is_model_folder, is_run_folder

DATABASE_NAME = "modcap-review.db"


@dataclass
class Settings:
    """The server's settings, which are the flags of ``modcap serve``.

    Args:
        model: A run's model/ folder; a pretrained model such as general; hf:ORG/NAME on the Hugging Face Hub;
            openai:NAME, of the server at --endpoint; or a plugin's SCHEME:NAME.
        folder: A folder of images to review. It may stand alone, to review the captions that it has with no model.
            Without one, only uploaded images are captioned.
        captions: An annotation file with the images' captions, or a folder of their sidecars. By default the page shows
            the sidecars and the XMP descriptions in the folder of images.
        columns: The names of that table's columns, if they are not recognised, as in image=photo caption=text.
        host: The address to listen on. If other machines can reach it, requests need a token: MODCAP_TOKEN, or else one
            that is printed at the start.
        port: The port to listen on; 0 takes any that is free.
        db: The SQLite file that keeps the review; by default modcap-review.db in the folder of images, which your
            first change makes.
        tile: Cut each image into tiles of this side, in pixels or as 100m, and review each tile. By default a model
            that was trained on georeferenced tiles cuts larger scenes to their size; "whole" leaves them whole.
        overlap: How much neighbouring tiles share.
        area: Keep only the tiles or features that touch the polygons of this vector file, or of FILE:LAYER.
        polygons: Review each feature of this vector file, or of FILE:LAYER, in place of tiles.
        batch_size: The most images that are captioned together; by default 16, or 4 requests to an endpoint.
        prompt: The question or instruction for a model that has a pretrained language model. In it, {name} is the
            file's name without its extension, and {folder} is its folder's.
        length: Write one sentence, which is the default, or several. A model must take prompts to write several.
        prepend: Put this text before every caption, as it is typed, such as a trigger word. The model never sees it.
        loading: The options of ``Captioner.load``.
    """

    model: str | None = None
    folder: Path | None = None
    _: KW_ONLY
    captions: Path | None = None
    columns: Mapping[str, str] | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    db: Path | None = None
    tile: str | int | None = None
    overlap: str | int | None = None
    area: Path | None = None
    polygons: Path | None = None
    batch_size: int | None = None
    prompt: str | None = None
    length: Literal["short", "long"] | None = None
    prepend: str | None = None
    loading: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.model and not self.folder and _holds_no_model(Path(self.model).expanduser()):
            self.folder, self.model = Path(self.model).expanduser(), None
        if not (self.model or self.folder):
            raise ConfigError("name a folder of images to review, a model to serve, or the model and then the folder.")
        self.folder, self.captions = (path and path.resolve() for path in (self.folder, self.captions))
        self.db, self.area, self.polygons = (path and path.absolute() for path in (self.db, self.area, self.polygons))
        if self.folder and not self.folder.is_dir():
            raise ConfigError(f"{self.folder} is no folder. Name the folder that holds the images to review.")
        if not 0 <= self.port < 2**16:
            raise ConfigError(f"the port must lie between 0 and 65535, not {self.port}.")
        is_cut = Tiling.of([], self.tile).size or self.area or self.polygons
        if not self.folder and (flag := self._first_given("captions", "db", "tile", "overlap", "area", "polygons")):
            raise ConfigError(f"{flag} is for reviewing a folder, and none is named. Name one after the model.")
        if not self.model and (flag := self._first_given("prompt", "length", "prepend")):
            raise ConfigError(f"{flag} would need a model. Name one before the folder.")
        if self.columns and not self.captions:
            raise ConfigError("--columns names the columns of --captions. Name that file too.")
        if self.captions and not self.captions.exists():
            raise ConfigError(f"--captions {self.captions} does not exist.")
        if self.captions and (self.polygons or (is_cut and self.captions.is_dir())):
            raise ConfigError("--captions is for whole images, or for tiles if it is a table with their windows.")

    def _first_given(self, *names: str) -> str | None:
        return next((f"--{name}" for name in names if getattr(self, name) is not None), None)


def _holds_no_model(path: Path) -> bool:
    """Tell whether a path is a folder, and neither a model's nor a run's. One that is damaged still counts as that."""
    return path.is_dir() and not (is_model_folder(path) or is_run_folder(path) or _has_weights(path))


def _has_weights(folder: Path) -> bool:
    return any((place / "model.safetensors").exists() for place in (folder, folder / "model"))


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
    if settings.model:
        folders.add(Path(settings.model).expanduser().absolute().parent)
    if settings.folder:
        folders |= {settings.folder, settings.folder.parent}
    folders |= {file.parent for file in (settings.db, settings.captions, settings.area, settings.polygons) if file}
    for folder in sorted(map(str, folders), key=len, reverse=True):
        message = re.sub(rf"(?<![\w.]){re.escape(folder + os.sep)}", "", message)
    return printable(message)
