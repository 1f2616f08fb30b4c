"""This module checks the config keys that go to MMEngine's Runner, and translates them for it."""

import math
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import mmengine.runner  # noqa: F401  # It fills the registries that the checks read.
from mmengine import registry
from mmengine.hooks import EMAHook

from modcap.engine.runner.optimizer import TrainedWeightsEMAHook, Updater
from modcap.errors import ConfigError, suggest
from modcap.utils.arguments import check_arguments, check_keys, parameters
from modcap.utils.distributed import world_size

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
STOP_AT = "stop_at"  # A refit adds this to `train_cfg`: the share of the schedule after which it stops.
_MOST_VALIDATIONS = 5
_PARAMWISE = (
    *("custom_keys", "bypass_duplicate", "bias_lr_mult", "dcn_offset_lr_mult"),
    *("bias_decay_mult", "norm_decay_mult", "dwconv_decay_mult", "flat_decay_mult"),
)
# MMEngine imports each tracker's library only once training has begun.
_TRACKERS = {
    f"{name}VisBackend": name.lower()
    for name in ("Tensorboard", "Wandb", "MLflow", "ClearML", "Neptune", "DVCLive", "Aim")
}


def hook_configs(hooks: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Give ``custom_hooks``, with ``TrainedWeightsEMAHook`` in place of MMEngine's ``EMAHook``."""
    return [{**hook, "type": TrainedWeightsEMAHook.__name__} if hook["type"] == "EMAHook" else hook for hook in hooks]


def train_loader_config(config: Mapping[str, Any], device_type: str, images: int) -> dict[str, Any]:
    """Give ``train_dataloader``, with one number in place of a ``batch_size`` of ``dict(cpu=..., gpu=...)``.

    A GPU's batch is larger than a CPU's only as far as an epoch of ``images`` still has ``min_updates``. So a small
    dataset is trained alike on both.
    """
    section = config["train_dataloader"]
    if not isinstance(sizes := section.get("batch_size"), dict):
        return section
    batches = config["train_cfg"].get("min_updates", 1) * config["optim_wrapper"].get("accumulative_counts", 1)
    on_gpu = min(sizes["gpu"], max(sizes["cpu"], images // (batches * world_size())))
    return section | {"batch_size": sizes["cpu"] if device_type == "cpu" else on_gpu}


def schedule(train_cfg: Mapping[str, int], updates_per_epoch: float) -> dict[str, int]:
    """Give MMEngine's ``train_cfg``. With no ``max_epochs``, train until ``min_updates`` and ``min_epochs`` are met."""
    given = {key: value for key, value in train_cfg.items() if key not in ("min_updates", "min_epochs", STOP_AT)}
    if "max_epochs" in given or "min_updates" not in train_cfg:
        return given
    epochs = max(math.ceil(train_cfg["min_updates"] / updates_per_epoch), train_cfg.get("min_epochs", 1))
    return {"max_epochs": epochs, "val_interval": math.ceil(epochs / _MOST_VALIDATIONS)} | given


def last_epoch(train_cfg: Mapping[str, Any], updates_per_epoch: float) -> int | None:
    """Give the validated epoch that is nearest to ``stop_at``, or ``None`` if validation is to choose."""
    if STOP_AT not in train_cfg:
        return None
    if train_cfg[STOP_AT] == 0:  # The folds kept the model that they started from.
        return 0
    own = schedule(train_cfg, updates_per_epoch)
    epochs, interval = own["max_epochs"], own.get("val_interval", 1)
    validated = [*(epoch for epoch in range(own.get("val_begin", 1), epochs) if epoch % interval == 0), epochs]
    return min(validated, key=lambda epoch: abs(epoch - train_cfg[STOP_AT] * epochs))


def wrapper_config(section: Mapping[str, Any]) -> dict[str, Any]:
    """Give ``optim_wrapper``, with ``Updater`` in place of MMEngine's plain wrapper."""
    kind = section.get("type", "OptimWrapper")
    return {**section, "type": Updater.__name__ if kind == "OptimWrapper" else kind}


def check_runner(config: Mapping[str, Any]) -> None:
    """Find the mistakes in the keys that go to MMEngine, which would ignore them or fail late."""
    _check_counts(config)
    _check_optimizer(config)
    _check_hooks(config)


def _check_counts(config: Mapping[str, Any]) -> None:
    counts = {
        "train_dataloader": ["batch_size", "num_workers", "num_batch_per_epoch"],
        "val_dataloader": ["batch_size", "num_workers"],
        "train_cfg": ["max_epochs", "min_updates", "min_epochs", "val_interval", "val_begin"],
    }
    for section, known in counts.items():
        check_keys(_section(config, section), known, section)
        for key, value in config[section].items():
            if (section, key) == ("train_dataloader", "batch_size") and isinstance(value, dict):
                check_keys(value, ["cpu", "gpu"], f"{section}.{key}")
                for kind in ("cpu", "gpu"):
                    _check_count(value.get(kind), 1, f"{section}.{key}.{kind}")
            elif value is not None or key not in ("num_batch_per_epoch", "num_workers"):
                _check_count(value, 0 if key in ("num_workers", "val_begin") else 1, f"{section}.{key}")
    epochs = schedule(config["train_cfg"], updates_per_epoch=1).get("max_epochs", 0)
    if epochs < config["train_cfg"].get("val_begin", 1):
        raise ConfigError("train_cfg.max_epochs or min_updates must be set, and give at least val_begin epochs.")
    check_keys(_section(config, "randomness"), ["seed", "deterministic"], "randomness")
    if not (isinstance(seed := config["randomness"].get("seed"), int) and 0 <= seed < 2**32):
        raise ConfigError(f"the seed must be a whole number from 0 to {2**32 - 1}, not {seed!r}.")


def _check_count(value: Any, least: int, where: str) -> None:
    if not (isinstance(value, int) and value >= least):
        raise ConfigError(f"{where}: expected a whole number from {least}, not {value!r}.")


def _check_optimizer(config: Mapping[str, Any]) -> None:
    wrapper = wrapper_config(_section(config, "optim_wrapper"))
    if wrapper["type"] == "AmpOptimWrapper":
        raise ConfigError("optim_wrapper.type: in place of AmpOptimWrapper, pass --precision bf16 or fp16.")
    by_parameter = wrapper.pop("paramwise_cfg", None) or {}
    if not wrapper.pop("constructor", None):
        check_keys(by_parameter, _PARAMWISE, "optim_wrapper.paramwise_cfg")
    _check_part(registry.OPTIM_WRAPPERS, wrapper, "optim_wrapper")
    _check_part(registry.OPTIMIZERS, wrapper.get("optimizer"), "optim_wrapper.optimizer")
    clipping = wrapper.get("clip_grad") or {}
    check_keys(clipping, ["type", "max_norm", "norm_type", "clip_value"], "optim_wrapper.clip_grad")
    schedulers = config["param_scheduler"]
    for scheduler in [schedulers] if isinstance(schedulers, dict) else schedulers:
        _check_part(registry.PARAM_SCHEDULERS, scheduler, "param_scheduler", ignore=["convert_to_iter_based"])
        own = parameters(registry.PARAM_SCHEDULERS.module_dict[scheduler["type"]]).values()
        given = (*scheduler, "optimizer", "param_name")  # MMEngine supplies these two.
        if missing := [p.name for p in own if p.default is p.empty and p.name not in given]:
            raise ConfigError(f"param_scheduler: {scheduler['type']} needs {' and '.join(missing)}.")


def _check_hooks(config: Mapping[str, Any]) -> None:
    check_keys(_section(config, "default_hooks"), ["logger"], "default_hooks")
    for hook in [*config["custom_hooks"], *filter(None, config["default_hooks"].values())]:
        _check_part(registry.HOOKS, hook, "hooks", ignore=["priority"])
        if hook["type"] == "EMAHook":  # It hands the arguments that it does not know to its averaged model.
            average = hook | {"type": hook.get("ema_type", "ExponentialMovingAverage")}
            _check_part(registry.MODELS, average, "hooks", ignore=["priority", *parameters(EMAHook)])
    if config["visualizer"] is not None:
        _check_part(registry.VISUALIZERS, {"type": "Visualizer", **config["visualizer"]}, "visualizer")
        for backend in config["visualizer"].get("vis_backends", []):
            _check_part(registry.VISBACKENDS, backend, "visualizer.vis_backends")
            if (library := _TRACKERS.get(backend["type"])) and not find_spec(library):
                raise ConfigError(f"visualizer: {backend['type']} needs {library}. Run: pip install {library}")


def _section(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(config[key], dict):
        raise ConfigError(f"{key}: expected a dict, not {config[key]!r}.")
    return config[key]


def _check_part(parts: Any, spec: Any, where: str, ignore: Sequence[str] = ()) -> None:
    """Check that ``spec`` names a class in one of MMEngine's registries, and only arguments that it takes."""
    name = str(spec.get("type")) if isinstance(spec, dict) else str(spec)
    if name not in parts.module_dict or not isinstance(spec, dict):
        raise ConfigError(f'{where}: "{name}" is no {parts.name} type. {suggest(name, parts.module_dict)}')
    check_arguments(parts.module_dict[name], {k: v for k, v in spec.items() if k not in ("type", *ignore)}, where)
