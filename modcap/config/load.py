"""This module reads a config: its file and bases, the options that override it, and the references inside it.

``"${a.b}"`` stands for the value of that key, and ``"@name"`` for the prerequisite of that name. Both are resolved
after bases and options are merged, so that overriding a variable reaches every use of it.
"""

import re
import tempfile
from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config

from modcap.config.options import assign
from modcap.errors import ConfigError, suggest
from modcap.utils.arguments import check_keys
from modcap.utils.console import log
from modcap.utils.nested import map_leaves, walk

_PACKAGE = Path(__file__).parents[1]
# A wheel has the configs inside the package; a checkout has them beside it.
CONFIGS = (_PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs").resolve()

_VARIABLE = re.compile(r"\$\{([\w.]+)\}")
_PREREQUISITE = re.compile(r"@(\w+)")

_VALIDATION = "Each validation decodes the val split: see `val_dataloader` and `train_cfg.val_interval`."
# What to do in place of the keys that MMEngine's users know.
_EQUIVALENTS = {
    "load_from": "Use --init-from MODEL, or `init_from`.",
    "resume": "Use --resume.",
    "work_dir": "Use --work-dir.",
    "seed": "Use --seed, or `randomness.seed`.",
    "max_epochs": "Set `train_cfg.max_epochs`.",
    "batch_size": "Set `train_dataloader.batch_size`.",
    "lr": "Set `optim_wrapper.optimizer.lr`.",
    "optimizer": "Set `optim_wrapper.optimizer`.",
    "auto_scale_lr": "Set `optim_wrapper.optimizer.lr` for your batch size.",
    "data_root": "Set `dataset.root`, or MODCAP_DATA.",
    "train_pipeline": "Use `augmentation`.",
    "vis_backends": "Set `visualizer.vis_backends`.",
    "launcher": "Start it with torchrun.",
    "test_dataloader": "The test split is read as `val_dataloader` says.",
    "val_cfg": _VALIDATION,
    "test_cfg": _VALIDATION,
    "val_evaluator": "Name the scores in `metrics`.",
    "test_evaluator": "Name the scores in `metrics`.",
}


class ConfigFile(NamedTuple):
    """A config merged with its bases.

    Attributes:
        values: Its keys. References such as ``"${width}"`` are left as they are.
        sources: The text of the file and of each base, a file before its bases.
    """

    values: dict[str, Any]
    sources: dict[Path, str]


def shipped_configs() -> list[str]:
    names = (path.relative_to(CONFIGS).with_suffix("").as_posix() for path in CONFIGS.rglob("*.py"))
    return sorted(name for name in names if not name.startswith("_"))


def find_config(name: str, folders: list[Path]) -> Path:
    """Find the file ``name`` in the first of ``folders`` that has it; or else the shipped config of that name."""
    shipped = name.removeprefix("configs/").removesuffix(".py")
    for path in (*(folder / name for folder in folders), CONFIGS / f"{shipped}.py"):
        if path.is_file():
            return path.resolve()
    raise ConfigError(f'there is no config "{name}". {suggest(shipped, shipped_configs())}')


def config_name(path: Path) -> str:
    """Name a config: as in ``pcsftr/ucm`` if it is shipped, and else by the file's stem."""
    return path.relative_to(CONFIGS).with_suffix("").as_posix() if path.is_relative_to(CONFIGS) else path.stem


def read_config(path: Path) -> ConfigFile:
    """Run a config file, and merge it with its bases."""
    sources: dict[Path, str] = {}
    try:
        with tempfile.TemporaryDirectory() as scratch:
            copy = _copy_with_located_bases(path, Path(scratch), sources)
            values = Config.fromfile(copy, import_custom_modules=False, lazy_import=False).to_dict()
    except ConfigError:
        raise
    except Exception as error:  # A config is a program, and can fail in any way.
        raise ConfigError(f"{path} cannot be read: {type(error).__name__}: {error}") from error
    return ConfigFile(values, sources)


def read_shipped(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Read a shipped config that has no prerequisites, with its options and variables, and with no task's defaults."""
    values = read_config(CONFIGS / f"{name}.py").values
    for key, value in options.items():
        assign(values, key, value)
    return Resolver(values, prerequisite=str)(values)


def _copy_with_located_bases(path: Path, scratch: Path, sources: dict[Path, str]) -> Path:
    """Copy ``path`` and its bases into ``scratch``, with each ``_base_`` rewritten to name the copies.

    MMEngine knows no ``modcap::`` prefix, and finds ``mmdet::`` through ``pkg_resources``, which setuptools dropped.
    """
    copy = Path(tempfile.mkdtemp(dir=scratch), path.name)
    Config._substitute_predefined_vars(str(path), str(copy))
    Config._substitute_env_variables(str(copy), str(copy))
    text = sources[path] = copy.read_text(encoding="utf-8")
    Config._pre_substitute_base_vars(str(copy), str(copy))  # Without this, a YAML or JSON file may not parse.
    names = Config._get_base_files(str(copy))
    bases = [_copy_with_located_bases(_locate(name, path), scratch, sources).as_posix() for name in names]
    if path.suffix == ".py":
        text = f"_base_ = {bases!r}\n{text}"  # MMEngine takes the first assignment.
    else:
        for name, base in zip(names, bases, strict=True):
            text = text.replace(name, base, 1)
    copy.write_text(text, encoding="utf-8")
    return copy


def _locate(base: str, child: Path) -> Path:
    """Find a base beside ``child``, or one such as ``modcap::pcsftr/ucm.py`` that an installed package ships."""
    if not (shipped := re.fullmatch(r"(\w+)::(.+)", base)):
        return (child.parent / base).resolve()
    package, name = shipped.groups()
    if package == "modcap":
        return find_config(name, [CONFIGS])
    if not ((spec := find_spec(package)) and spec.origin):
        raise ConfigError(f'{child} builds on "{base}", and {package} is not installed. Install it.')
    return Path(spec.origin).parent / ".mim" / "configs" / f"{name.removesuffix('.py')}.py"


class Resolver:
    """A resolver replaces ``"${key}"`` and ``"@name"`` in a value, and notes in ``read`` the keys that it used."""

    def __init__(self, config: dict[str, Any], prerequisite: Callable[[str], Any]) -> None:
        self.config, self.prerequisite = config, prerequisite
        self.read: set[str] = set()
        self._open: list[str] = []

    def __call__(self, value: Any) -> Any:
        return map_leaves(self._leaf, value)

    def _leaf(self, value: Any) -> Any:
        match = isinstance(value, str) and (_VARIABLE.fullmatch(value) or _PREREQUISITE.fullmatch(value))
        if not match:
            return value
        if value in self._open:
            raise ConfigError(f"references go round in a circle: {' > '.join([*self._open, value])}.")
        self._open.append(value)
        result = self.prerequisite(match[1]) if value.startswith("@") else self._variable(match[1])
        self._open.pop()
        return result

    def _variable(self, key: str) -> Any:
        self.read.add(key)
        node: Any = self.config
        for part in key.split("."):
            node = self(node) if isinstance(node, str) else node
            known = node if isinstance(node, dict) else {}
            if part not in known:
                raise ConfigError(f'"${{{key}}}" refers to nothing: there is no "{part}". {suggest(part, known)}')
            node = known[part]
        return self(node)


def check_unread_keys(file: ConfigFile, known: Collection[str]) -> None:
    """Refuse a top-level key that is a ``known`` one misspelt, and warn of one that was meant as a setting.

    Any other key is taken for a variable of the file. So is one whose value the settings hold, under any name.
    A new value for a base's variable gets a warning, as the base has used the old one already.
    """
    values, (path, *bases) = file.values, file.sources
    settings = list(walk([value for key, value in values.items() if key in known]))
    for key, value in values.items():
        if key in known or key.startswith("_"):
            continue
        if isinstance(value, int | float):  # Settings hold many small numbers by chance.
            is_used = any(isinstance(section, dict) and section.get(key) == value for section in settings)
        else:
            is_used = bool(value) and value in settings
        if is_used:
            continue
        if get_close_matches(key, known, cutoff=0.85):
            check_keys([key], known, str(path))
        if key in _EQUIVALENTS:
            log(f'warning: {path}: nothing reads "{key}". {_EQUIVALENTS[key]}')
        elif get_close_matches(key, known, cutoff=0.75):
            log(f'warning: {path}: nothing reads "{key}". {suggest(key, known)}')
        elif any(read_config(base).values.get(key, value) != value for base in bases):
            log(f'warning: {path}: nothing reads "{key}": a base has used its own. Set the keys that depend on it.')
