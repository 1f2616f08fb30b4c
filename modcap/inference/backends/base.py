"""The backend contract, and the backend that a model's name stands for."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from modcap.data.images.picture import Picture
from modcap.data.images.rendering import Rendering
from modcap.errors import ConfigError, ModcapError, ModelFolderError, PluginError, suggest
from modcap.inference.types import Caption, Key, Options
from modcap.utils.arguments import construct, parameters
from modcap.utils.plugins import PlainRegistry

BACKENDS = PlainRegistry(
    "backends",
    ["modcap.inference.backends.choose", "modcap.inference.backends.endpoint"],
    supplied=("name", "device", "precision", "endpoint"),
)
_SCHEME = re.compile(r"([A-Za-z][\w-]+):(.*)", re.DOTALL)  # One letter would be a drive of Windows.

Answer = Caption | ModcapError


class Backend(ABC):
    """Base of the backends, which give pictures their captions.

    One that is registered as ``"toy"`` serves the models ``toy:NAME``. Its constructor gets ``name``, which is that
    ``NAME``, and ``device``, ``precision`` and ``endpoint``, if it has arguments for them. Several threads may use it
    at once.

    Attributes:
        decoding_options: The decoding options that it takes, such as ``"prompt"``. Any other is refused.
        gives_confidence: Whether its captions have a ``confidence``.
        gives_attention: Whether they have ``attention`` and ``words``, when the options ask for that.
        gives_embeddings: Whether they have an ``embedding``, when the options ask for that.
        is_ranking: Whether it ranks a list. A job then always gives its confidence, and its runners-up as columns.
        batch_size: How many pictures it is best given at once.
        batches_ahead: How many further batches it is given before the first one's futures are waited for.
        precision: The precision that it runs in, if it has chosen one. A job resumes only in that.
        rendering: The bands and the stretch that it was trained with.
        ground_size: The side in metres of the georeferenced tiles that it was trained on, if it was.
        files: The user's files that it reads, which no output may replace.
    """

    decoding_options: Collection[str] = ()
    gives_confidence: bool = False
    gives_attention: bool = False
    gives_embeddings: bool = False
    is_ranking: bool = False
    batch_size: int = 16
    batches_ahead: int = 0
    precision: str | None = None
    rendering: Rendering = Rendering()
    ground_size: float | None = None
    files: Collection[Path] = ()

    @abstractmethod
    def identity(self) -> str:
        """Give a text that changes whenever its captions would. A job resumes only with the same one."""

    def prepare(self, options: Options) -> Any:
        """Check a call's options before any picture is read. What it returns is given to ``read`` and ``caption``."""
        for name in options.decoding:
            if name not in self.decoding_options:
                raise ConfigError(f"this model takes no --{name.replace('_', '-')}. Leave it out.")
        return options

    def read(self, picture: Picture, options: Any) -> Any:
        """Make one picture ready for ``caption``. Threads do this ahead of time. By default it is an RGB PIL image."""
        return picture.rgb

    @abstractmethod
    def caption(self, pictures: Mapping[Key, Any], options: Any) -> Mapping[Key, Answer | Future]:
        """Give each picture's caption under its key, or the error that says why it has none.

        An error that is raised stops the whole job, which can then be resumed. A backend that works elsewhere may give
        a ``Future`` of each answer, which is cancelled if the job stops first.
        """


def awaited(answer: Answer | Future) -> Answer:
    """Give an answer, once it has come."""
    return answer.result() if isinstance(answer, Future) else answer


def open_backend(model: str | Path, device: str | None, precision: str | None, endpoint: str | None = None) -> Backend:
    """Open the backend for ``SCHEME:NAME``. A folder that exists, or any other name, is one of modcap's own models."""
    exists = os.path.exists(model)  # noqa: PTH110 - Path.exists can raise.
    named = None if exists else _SCHEME.fullmatch(str(model))
    if not exists and str(model) in BACKENDS.imported_parts():
        raise ModelFolderError(f'"{model}" is a backend. Name one of its models, as in {model}:NAME.')
    if exists and Path(model).suffix.lower() == ".txt" and Path(model).is_file():
        raise ModelFolderError(f"{model} is no model. To choose among its lines, name it as choose:{model}")
    no_endpoint = ConfigError(f"{model} takes no --endpoint. Name a server's model as openai:NAME.")
    if named is None or named[1] == "hf":
        if endpoint is not None:
            raise no_endpoint
        from modcap.inference.backends.loading import load_model

        return load_model(model, device, precision)
    kind = BACKENDS.get(named[1])
    if endpoint is not None and (kind is None or "endpoint" not in parameters(kind)):
        raise no_endpoint
    if kind is None:
        known = suggest(named[1], ["hf", *BACKENDS.parts()])
        raise ModelFolderError(f'{model} is no folder, and there is no backend "{named[1]}". {known} Or add --plugin.')
    if missing := sorted(getattr(kind, "__abstractmethods__", ())):
        raise PluginError(f'the backend "{named[1]}" must define the method {" and ".join(missing)}.')
    supplied = {"name": named[2], "device": device, "precision": precision or "fp32", "endpoint": endpoint}
    return construct(kind, {}, str(model), **supplied)
