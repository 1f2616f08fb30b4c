"""Training a task with MMEngine's Runner."""

import io
import logging
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mmengine.hooks
import mmengine.optim
import mmengine.runner
from mmengine import registry
from mmengine.dataset import DefaultSampler
from mmengine.evaluator import BaseMetric, Evaluator
from torch.utils.data import DataLoader

import modcap.engine.optimizer  # noqa: F401
from modcap.arguments import check_arguments, check_keys
from modcap.data.batches import Batches
from modcap.engine.hooks import CheckpointHook, History, ProgressHook, ReseedHook
from modcap.engine.tasks.base import Task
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


class Runner(mmengine.runner.Runner):
    """MMEngine's Runner on the task's own device, resuming from our checkpoint."""

    def wrap_model(self, model_wrapper_cfg: Any, model: Task) -> Task:
        return model.to(model.compute.device)

    def load_or_resume(self) -> None:
        next(hook for hook in self.hooks if isinstance(hook, CheckpointHook)).restore(self)

    def dump_config(self) -> None:
        """The run's ``run.json`` has the config."""

    def _log_env(self, env_cfg: Any) -> None:
        """Skip MMEngine's survey of the machine, which starts compilers to ask their versions."""


class _Sampler(DefaultSampler):
    """A seeded order for each epoch, optionally cut short."""

    def __init__(self, batches: Batches, shuffle: bool, seed: int, limit: int | None) -> None:
        super().__init__(batches, shuffle=shuffle, seed=seed, round_up=shuffle)
        self.limit = min(limit or self.num_samples, self.num_samples)

    def __iter__(self) -> Iterator[int]:
        return islice(super().__iter__(), self.limit)

    def __len__(self) -> int:
        return self.limit


def _as_is(batch: Any) -> Any:
    return batch


def _loader(
    task: Task,
    split: str,
    batch_size: int = BATCH_SIZE,
    num_workers: int = 0,
    num_batch_per_epoch: int | None = None,
) -> DataLoader[Any]:
    batches, limit = task.batches(split), num_batch_per_epoch and num_batch_per_epoch * batch_size
    sampler = _Sampler(batches, split == "train", task.config["randomness"]["seed"], limit)
    pinned = task.compute.device.type == "cuda"
    return DataLoader(
        batches, batch_size, sampler=sampler, num_workers=num_workers, collate_fn=_as_is, pin_memory=pinned
    )


class _Validation(BaseMetric):
    default_prefix = ""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def process(self, data_batch: Any, data_samples: Sequence[Any]) -> None:
        # MMEngine would rebuild a list or a named tuple as a plain one while it moves tensors to the CPU.
        self.results.extend(SimpleNamespace(value=result) for result in data_samples)

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        return self.task.score([result.value for result in results], self.task.splits["val"])


def fit(task: Task, name: str, folder: Path) -> History:
    """Train ``task``, from the checkpoint in ``folder`` if there is one, and leave it at its best epoch."""
    config = task.config
    loaders = {
        f"{split}_dataloader": _loader(task, split, **config[f"{split}_dataloader"]) for split in ("train", "val")
    }
    progress = ProgressHook(name)
    # MMEngine's logger holds on to the standard output of this moment. Its log file has the same lines.
    with redirect_stdout(io.StringIO()):
        runner = Runner(
            task,
            str(folder / "logs"),
            **loaders,
            train_cfg={"by_epoch": True, **config["train_cfg"]},
            val_cfg={},
            val_evaluator=Evaluator([_Validation(task)]),
            optim_wrapper=mmengine.ConfigDict(config["optim_wrapper"]),
            param_scheduler=config["param_scheduler"] or None,
            default_hooks={**config["default_hooks"], "checkpoint": None},
            custom_hooks=[
                *config["custom_hooks"],
                ReseedHook(),
                progress,
                CheckpointHook(folder / "checkpoint.pt", progress.history),
            ],
            visualizer=config["visualizer"] and {"type": "Visualizer", **config["visualizer"]},
            randomness=config["randomness"],
            # Runners of one name share their logger and their message hub.
            experiment_name=f"{name.replace('/', '-')}-{uuid.uuid4().hex[:8]}",
        )
    try:
        with progress.bar, warnings.catch_warnings():
            # With gradient accumulation, the first step of the schedule does come before the first update.
            warnings.filterwarnings("ignore", r"Detected call of `scheduler.step\(\)` before")
            runner.train()
    finally:
        for handler in runner.logger.handlers:
            if isinstance(handler, logging.FileHandler):
                handler.close()
    return progress.history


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
            if not (isinstance(value, int) and value >= least) and (key, value) != (
                "num_batch_per_epoch",
                None,
            ):
                raise ConfigError(f"{section}.{key}: expected a whole number from {least}, not {value!r}.")
    if config["train_cfg"].get("val_begin", 1) > config["train_cfg"].get("max_epochs", 0):
        raise ConfigError("train_cfg.max_epochs must be set, and be at least val_begin.")
    check_keys(_section(config, "randomness"), ["seed", "deterministic"], "randomness")
    if not (isinstance(seed := config["randomness"].get("seed"), int) and 0 <= seed < 2**32):
        raise ConfigError(f"the seed must be a whole number from 0 to {2**32 - 1}, not {seed!r}.")
    check_keys(_section(config, "default_hooks"), ["logger"], "default_hooks")

    wrapper = {"type": "OptimWrapper", **_section(config, "optim_wrapper")}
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
