"""The registries. A config names a part by its ``type``; a plugin adds one with ``register_module``.

Every part's arguments follow the same rules:

- One that is a ``dict(type=...)`` of the part's own registry, or of a reward, is a part, and is built first. The class
  attribute ``part_arguments`` maps any other that holds parts to an ``Inner``.
- One with a name in ``PATH_NAMES``, or in the class attribute ``path_arguments``, may be a file or a folder. The cache
  knows it by its content.
- Those in the class attribute ``shared_arguments`` are handed down to the inner parts, as a model's ``dim`` is.
"""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import mmengine

from modcap.errors import ConfigError, suggest
from modcap.utils.arguments import check_arguments, construct
from modcap.utils.nested import is_spec, map_leaves, walk
from modcap.utils.plugins import check_name_is_free, import_installed, origin

__all__ = [
    "BACKBONES",
    "DATASETS",
    "DECODERS",
    "ENCODERS",
    "ENCODER_BLOCKS",
    "LOSSES",
    "METRICS",
    "MODELS",
    "REWARDS",
    "SEARCHES",
    "TASKS",
    "VLM_FAMILIES",
    "VOCABULARIES",
    "Inner",
]

PATH_NAMES = ("weights", "path", "config", "init_from", "policy", "network", "critic", "members")
_WIDTHS = ("grid_dim", "region_dim")
_DATA = ("vocabulary", "records", "rendering", "compute")


class Inner(NamedTuple):
    """An argument that holds a part, or a list of them.

    Attributes:
        registry: Where the part's ``type`` is registered.
        factory: Pass a function that builds the part, for a constructor that needs several of it.
        width: The name under which the parts that are built later are told this one's ``dim``.
    """

    registry: "Registry"
    factory: bool = False
    width: str | None = None


class Registry(mmengine.Registry):
    """An MMEngine registry that checks arguments, and never takes a name as code to import.

    Args:
        name: What its parts are called.
        locations: The modules that register modcap's own parts.
        supplied: The arguments that a part gets from around it, and not from its config.
        default_type: The part that a config with no ``type`` means.
    """

    def __init__(
        self, name: str, locations: Sequence[str], supplied: Sequence[str] = (), default_type: str | None = None
    ) -> None:
        super().__init__(name, scope="modcap", locations=[f"modcap.{module}" for module in locations])
        self.supplied, self.default_type = supplied, default_type

    def parts(self) -> dict[str, type]:
        """Give every registered part by name, installed plugins included."""
        for location in self._locations:
            importlib.import_module(location)
        import_installed()
        return self.module_dict

    def get(self, key: str) -> type | None:
        return self.parts().get(key)

    def find(self, spec: Any, where: str) -> Any:
        """Give the class that ``spec`` names."""
        name = spec.get("type", self.default_type) if isinstance(spec, Mapping) else None
        if name is None:
            raise ConfigError(f'{where}: expected dict(type="...", ...) naming one of the {self.name}, not {spec!r}.')
        if (part := self.get(str(name))) is None:
            raise ConfigError(f'{where}: "{name}" is not among the {self.name}. {suggest(str(name), self.parts())}')
        return part

    def check(self, spec: Any, where: str) -> None:
        """Check the names and arguments of a part and of those inside it, without building any."""
        part = self.find(spec, where)
        inner_parts, shared = self._declarations(part, spec)
        check_arguments(part, _arguments(spec), where, shared)
        for key, inner in inner_parts.items():
            for item in filter(_needs_building, _as_list(spec.get(key))):
                inner.registry.check(item, f"{where}.{key}")

    def build(self, cfg: Any, where: str = "config", **context: Any) -> Any:
        """Build a part, inner parts first. It gets the items of ``context`` that it has arguments for."""
        part, arguments = self.find(cfg, where), _arguments(cfg)
        inner_parts, shared = self._declarations(part, cfg)
        check_arguments(part, arguments, where, shared)
        context |= {key: arguments.pop(key) for key in shared if key in arguments}
        for key, inner in inner_parts.items():
            if arguments.get(key) is None and inner.registry.default_type:
                arguments[key] = {}
            if arguments.get(key) is not None:
                arguments[key] = _build_inner(inner, arguments[key], f"{where}.{key}", context)
                if inner.width:
                    context[inner.width] = arguments[key].dim
        built = construct(part, arguments, where, **context)
        if hasattr(built, "portable_spec"):  # A pretrained part or a vocabulary makes that from its config.
            built.spec = dict(cfg)
        return built

    def _declarations(self, part: type, spec: Mapping[str, Any]) -> tuple[Mapping[str, Inner], Sequence[str]]:
        """Find which of a part's arguments hold other parts, and which are shared with those."""
        inner_parts = dict(getattr(part, "part_arguments", {}))
        for key, value in spec.items():
            names = [str(item["type"]) for item in _as_list(value) if is_spec(item)]
            registry = next((own for own in (self, REWARDS) if any(map(own.get, names))), None)
            if registry and key not in inner_parts:
                inner_parts[key] = Inner(registry)
        return inner_parts, getattr(part, "shared_arguments", ())

    def _register_module(self, module: type, module_name: Any = None, force: bool = False) -> None:
        names = [module_name] if isinstance(module_name, str) else module_name or [module.__name__]
        for name in [] if force else names:
            check_name_is_free(name, module, self.module_dict, self.name)
        super()._register_module(module, names, force)


BACKBONES = Registry(
    "backbones",
    [
        *(f"models.backbones.{name}" for name in ("timm", "hugging_face", "joined", "mmdet", "precomputed")),
        "models.vlm.vision_tower",
    ],
)
ENCODERS = Registry("encoders", ["models.encoders.encoder"], ("dim", *_WIDTHS), default_type="Encoder")
ENCODER_BLOCKS = Registry("encoder_blocks", ["models.encoders.attention", "models.encoders.fusion"], ("dim",))
DECODERS = Registry(
    "decoders",
    [*(f"models.decoders.{name}" for name in ("transformer", "lstm", "up_down")), "models.vlm.language_model"],
    ("dim", "vocab_size", "vocabulary", *_WIDTHS),
)
VOCABULARIES = Registry("vocabularies", ["text.words", "text.subwords"], default_type="Words")
VLM_FAMILIES = Registry("vlm_families", ["models.vlm.families"])
LOSSES = Registry("losses", ["objectives.cross_entropy", "objectives.policy_gradient"], (*_DATA, "starting_model"))
REWARDS = Registry("rewards", ["objectives.rewards"], _DATA)
DATASETS = Registry(
    "datasets", [f"data.datasets.{name}" for name in ("remote_sensing", "photographs", "generated", "custom", "subset")]
)
SEARCHES = Registry(
    "searches",
    [f"search.{name}" for name in ("beam", "sampling", "rerank", "retrieval")],
    ("vocabulary", "generator", "regression"),
)
METRICS = Registry("metrics", ["metrics.scorers", "metrics.siglip"])
MODELS = Registry(
    "models",
    [f"models.{name}" for name in ("caption", "scene", "backbones.mmdet", "critics", "baselines", "ensemble")],
    ("vocab_size", "vocabulary", *_WIDTHS),
)
TASKS = Registry(
    "tasks",
    [f"engine.tasks.{name}" for name in ("caption", "baselines", "ensemble", "scene", "detector", "critics")],
    ("config", "splits", "compute"),
)

REGISTRIES = {
    registry.name: registry
    for registry in (
        *(BACKBONES, ENCODERS, ENCODER_BLOCKS, DECODERS, VOCABULARIES, VLM_FAMILIES),
        *(LOSSES, REWARDS, DATASETS, SEARCHES, METRICS, MODELS, TASKS),
    )
}

BACKBONE_PARTS = {"backbone": Inner(BACKBONES, width="grid_dim"), "regions": Inner(BACKBONES, width="region_dim")}
CAPTIONER_PARTS = BACKBONE_PARTS | {"encoder": Inner(ENCODERS), "decoder": Inner(DECODERS)}


def find_task(name: str) -> Any:
    """Give the class that a config's ``task`` names."""
    if (task := TASKS.get(str(name))) is None:
        raise ConfigError(f'there is no task "{name}". {suggest(str(name), TASKS.parts())}')
    return task


def plugin_parts(config: Any) -> Iterator[tuple[str, type]]:
    """Find the parts that ``config`` names by a ``type``, at any depth, which are not modcap's own."""
    for spec in filter(is_spec, walk(config)):
        for registry in REGISTRIES.values():
            part = None if registry is TASKS else registry.get(str(spec["type"]))
            if part is not None and origin(part) != "modcap":
                yield spec["type"], part


def map_paths(function: Callable[[Any], Any], config: Any, task: type | None = None) -> Any:
    """Copy a ``task``'s config, or any part of it, with ``function(value)`` for each value that may be a path."""
    if isinstance(config, list | tuple):
        return type(config)(map_paths(function, item) for item in config)
    if not isinstance(config, Mapping):
        return config
    owners = [task, *(registry.get(str(config["type"])) for registry in REGISTRIES.values() if "type" in config)]
    names = {*PATH_NAMES, *(name for owner in owners for name in getattr(owner, "path_arguments", ()))}
    return {
        key: map_leaves(function, value) if key in names else map_paths(function, value)
        for key, value in config.items()
    }


def _arguments(spec: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in spec.items() if key != "type"}


def _as_list(value: Any) -> Sequence[Any]:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _needs_building(value: Any) -> bool:
    """Python code may pass a part that it has built. A bare name is a slip, which ``find`` explains."""
    return isinstance(value, Mapping | str)


def _build_inner(inner: Inner, value: Any, where: str, context: Mapping[str, Any]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_build_inner(inner, item, where, context) for item in value)
    if not _needs_building(value):
        return value
    supplied = {name: context[name] for name in inner.registry.supplied if name in context}
    if inner.factory:
        inner.registry.check(value, where)
        return partial(inner.registry.build, value, where, **supplied)
    return inner.registry.build(value, where, **supplied)
