"""The config keys that go to MMEngine's Runner."""

from collections.abc import Mapping
from typing import Any

import mmengine.runner  # noqa: F401
from mmengine import registry

import modcap.engine.optimizer  # noqa: F401
from modcap.arguments import check_arguments, check_keys
from modcap.errors import ConfigError, suggest

RUNNER_DEFAULTS: dict[str, Any] = {
    "train_dataloader": {},
    "val_dataloader": {},
    "param_scheduler": [],
    "randomness": {"seed": 0},
    "precision": "fp32",
    "rendering": {},
    "default_hooks": {},
    "custom_hooks": [],
    "visualizer": None,
}
BATCH_SIZE = 32


def check_runner(config: Mapping[str, Any]) -> None:
    """Find the mistakes in the keys that go to MMEngine, which would ignore them or fail late."""
    counts = {
        "train_dataloader": ["batch_size", "num_workers", "num_batch_per_epoch"],
        "val_dataloader": ["batch_size", "num_workers"],
        "train_cfg": ["max_epochs", "val_interval", "val_begin"],
    }
    for section, known in counts.items():
        check_keys(_section(config, section), known, section)
        for key, value in config[section].items():
            least = int(key != "num_workers")
            if not (isinstance(value, int) and value >= least) and (key, value) != ("num_batch_per_epoch", None):
                raise ConfigError(f"{section}.{key}: expected a whole number from {least}, not {value!r}.")
    if config["train_cfg"].get("val_begin", 1) > config["train_cfg"].get("max_epochs", 0):
        raise ConfigError("train_cfg.max_epochs must be set, and be at least val_begin.")
    check_keys(_section(config, "randomness"), ["seed", "deterministic"], "randomness")
    if not (isinstance(seed := config["randomness"].get("seed"), int) and 0 <= seed < 2**32):
        raise ConfigError(f"the seed must be a whole number from 0 to {2**32 - 1}, not {seed!r}.")
    check_keys(_section(config, "default_hooks"), ["logger"], "default_hooks")

    wrapper = {"type": "Updater", **_section(config, "optim_wrapper")}
    for key in ("paramwise_cfg", "constructor"):
        wrapper.pop(key, None)
    _check_part(registry.OPTIM_WRAPPERS, wrapper, "optim_wrapper")
    _check_part(registry.OPTIMIZERS, wrapper.get("optimizer"), "optim_wrapper.optimizer")
    check_keys(
        wrapper.get("clip_grad") or {},
        ["type", "max_norm", "norm_type", "clip_value"],
        "optim_wrapper.clip_grad",
    )
    schedulers = config["param_scheduler"]
    for scheduler in [schedulers] if isinstance(schedulers, dict) else schedulers:
        _check_part(registry.PARAM_SCHEDULERS, scheduler, "param_scheduler", ignore="convert_to_iter_based")
    for hook in [*config["custom_hooks"], *filter(None, config["default_hooks"].values())]:
        _check_part(registry.HOOKS, hook, "hooks", ignore="priority")
    if config["visualizer"] is not None:
        _check_part(registry.VISUALIZERS, {"type": "Visualizer", **config["visualizer"]}, "visualizer")
        for backend in config["visualizer"].get("vis_backends", []):
            _check_part(registry.VISBACKENDS, backend, "visualizer.vis_backends")


def _section(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(config[key], dict):
        raise ConfigError(f"{key}: expected a dict, not {config[key]!r}.")
    return config[key]


def _check_part(parts: Any, spec: Any, where: str, ignore: str = "") -> None:
    name = str(spec.get("type")) if isinstance(spec, dict) else str(spec)
    if name not in parts.module_dict or not isinstance(spec, dict):
        raise ConfigError(f'{where}: "{name}" is no {parts.name} type. {suggest(name, parts.module_dict)}')
    check_arguments(parts.module_dict[name], {k: v for k, v in spec.items() if k not in ("type", ignore)}, where)
