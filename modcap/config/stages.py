"""A stage is one config that trains one model.

A stage may start from another's model. PCSFTr's captioner, for example, takes its backbone from a scene stage. That
other stage is its prerequisite, and the config refers to it by a name such as ``"@scene"``.
"""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modcap.config.load import ConfigFile, Resolver, check_unread_keys, config_name, find_config, read_config
from modcap.config.options import assign
from modcap.data.records import Splits
from modcap.errors import ConfigError, suggest
from modcap.models.folder import ModelFolder
from modcap.registry import find_task
from modcap.utils.arguments import check_keys
from modcap.utils.nested import dotted_items, map_leaves, walk
from modcap.utils.plugins import import_plugin

if TYPE_CHECKING:
    from modcap.engine import Task

_INHERITED = ("dataset", "precision", "rendering")  # A prerequisite has these of the config that needs it.


@dataclass(frozen=True, eq=False)
class Stage:
    """A config with its options and defaults. It never changes: ``engine.plan`` adds the data and keys to a copy.

    Attributes:
        config: Where the file said ``"@name"``, it holds that prerequisite's stage.
        splits: Its data.
        fingerprint: All that decides its model, as plain data. A run resumes while this is the same.
        cache_key: A hash of that and of the revisions of modcap's code, so that a fix outdates what the fault made.
        folder: Its run folder in the cache, where other stages look for its model.
    """

    name: str
    config: dict[str, Any]
    splits: Splits = field(default_factory=dict)
    fingerprint: dict[str, Any] = field(default_factory=dict)
    cache_key: str = ""
    folder: Path = Path()

    @property
    def task(self) -> "type[Task]":
        return find_task(self.config["task"])

    @property
    def needs(self) -> list["Stage"]:
        """The prerequisites that its own config refers to."""
        return list(dict.fromkeys(value for value in walk(self.config) if isinstance(value, Stage)))

    @property
    def settings(self) -> dict[str, Any]:
        """The config as its task gets it, with each prerequisite's model folder in place of its stage."""
        return self.config_with(lambda need: str(need.folder / "model"))

    def config_with(self, stand_in: Callable[["Stage"], Any]) -> dict[str, Any]:
        """Copy the config, with ``stand_in(prerequisite)`` for each prerequisite."""
        return map_leaves(lambda value: stand_in(value) if isinstance(value, Stage) else value, self.config)

    def in_order(self) -> Iterator["Stage"]:
        """Give every stage that this one needs, each after those that it needs itself, and then this one."""
        yield from dict.fromkeys(stage for need in self.needs for stage in need.in_order())
        yield self

    def changed(self, change: Callable[["Stage"], "Stage"]) -> "Stage":
        """Copy this stage and its prerequisites, with ``change`` made to each."""
        copies: dict[Stage, Stage] = {}

        def copy(stage: Stage) -> Stage:
            if stage not in copies:
                new = change(stage)
                copies[stage] = replace(new, config=new.config_with(copy))
            return copies[stage]

        return copy(self)

    def with_keys(self, **keys: Any) -> "Stage":
        """Copy this stage, with other values for some top-level keys of its config."""
        return replace(self, config=self.config | keys)


def resolve(name: str | Path, options: Mapping[str, Any]) -> Stage:
    """Read the config ``name``, apply ``options``, and do the same for each prerequisite that it refers to."""
    return _Resolution(find_config(str(name), [Path()]), options, parent=None).stage()


class _Resolution:
    """This turns one config file into a stage. ``parent`` is the resolution of the config that needs it."""

    def __init__(self, path: Path, options: Mapping[str, Any], parent: "_Resolution | None") -> None:
        self.path = path
        self.file: ConfigFile = read_config(path)
        self.lineage: list[_Resolution] = [self, *parent.lineage] if parent else [self]
        if sum(each.path == path for each in self.lineage) > 3:
            raise ConfigError(f"{path} is its own prerequisite.")
        self.values = _copy(self.file.values)
        self.options, self.handed_down = _sort_options(options, self.values)
        for key, value in self.options.items():
            assign(self.values, key, _copy(value))
        self.resolver = Resolver(self.values, self._prerequisite)
        self.needs: dict[str, Stage] = {}

    def stage(self) -> Stage:
        imports = self._import_plugins()
        kind = self.values.get("task", "caption")
        task = find_task(kind)
        defaults = {"task": kind, **dict.fromkeys(task.required_keys()), **task.all_defaults()}
        given = {key: value for key, value in self.values.items() if value is not None}
        config = {key: self.resolver(given.get(key, default)) for key, default in defaults.items()}
        config["custom_imports"] = imports
        if "init_from" in config:
            _apply_init_from(config)

        known = {*config, "prerequisites", *(key.partition(".")[0] for key in self.resolver.read)}
        check_keys((key.partition(".")[0] for key in self.options), known, f"{config_name(self.path)}, options")
        check_keys(self.handed_down, self.needs, "prerequisites")
        check_unread_keys(self.file, known)
        if missing := [key for key in task.required_keys() if config[key] is None]:
            raise ConfigError(f"{self.path} does not set {' or '.join(missing)}.")
        return Stage(config_name(self.path), config)

    def _prerequisite(self, label: str) -> Stage:
        """Resolve the stage that ``"@label"`` stands for."""
        if label not in self.needs:
            declared = self.values.get("prerequisites") or {}
            options = {key: self.values[key] for key in _INHERITED if key in self.values}
            options |= dict(dotted_items(declared.get(label) or {})) | self.handed_down.get(label, {})
            if "config" not in options:
                raise ConfigError(f'"@{label}" needs prerequisites.{label}.config. {suggest(label, declared)}')
            options = {key: self.resolver(value) for key, value in options.items()}
            name = options.pop("config")
            self.needs[label] = _Resolution(find_config(name, self._folders(name)), options, self).stage()
        return self.needs[label]

    def _folders(self, name: str) -> list[Path]:
        """List where a relative path may start: first beside the file that spells it out, which may be a base."""
        quoted = re.compile(rf"[\"']{re.escape(name)}[\"']")
        naming = [path for each in self.lineage for path, text in each.file.sources.items() if quoted.search(text)]
        return [path.parent for path in (*naming, self.path, *self.file.sources)]

    def _import_plugins(self) -> list[str]:
        """Import ``custom_imports``, modules or files beside the config, and give names that work from any folder."""
        names = self.values.get("custom_imports")
        names = names.get("imports") if isinstance(names, Mapping) else names
        found = []
        for name in [names] if isinstance(names, str) else names or []:
            relative = name if name.endswith(".py") else name.replace(".", os.sep) + ".py"
            files = [folder / relative for folder in (*self._folders(name), Path()) if (folder / relative).is_file()]
            found.append(str(files[0].resolve()) if files and name not in sys.modules else name)
            import_plugin(found[-1])
        return found


def _copy(value: Any) -> Any:
    """Copy the dicts and lists, which later options may change, and keep the same stages in them."""
    return map_leaves(lambda leaf: leaf, value)


def _sort_options(
    options: Mapping[str, Any], values: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Split the options into those for the config itself, and those for each of its prerequisites by label.

    A config that goes on from a prerequisite's model, and describes none itself, has that one. Options about the
    model then go to the prerequisite.
    """
    start = str((values.get("init_from") or {}).get("model"))
    borrows_model = "model" not in values and start.startswith("@") and "init_from.model" not in options
    own, handed_down = {}, defaultdict[str, dict[str, Any]](dict)
    for key, value in options.items():
        match key.split(".", 2):
            case ["prerequisites", label, rest]:
                handed_down[label][rest] = value
            case ["model" | "vocabulary", *_] | ["init_from"] if borrows_model:
                handed_down[start[1:]][key] = value
            case _:
                own[key] = value
    return own, dict(handed_down)


def _apply_init_from(config: dict[str, Any]) -> None:
    """Drop the sources in ``init_from`` that are switched off. With no ``model``, take that of ``init_from.model``."""
    config["init_from"] = {part: source for part, source in config["init_from"].items() if source}
    if config["model"] is None and (source := config["init_from"].get("model")):
        config["model"] = source.config["model"] if isinstance(source, Stage) else ModelFolder(source).architecture()
