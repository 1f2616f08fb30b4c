"""``fit`` trains a task with MMEngine's Runner."""

import io
import logging
import os
import uuid
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from multiprocessing import get_start_method
from pathlib import Path
from typing import Any

import mmengine.runner
import torch
from mmengine.dist import is_distributed
from mmengine.evaluator import BaseMetric, Evaluator
from mmengine.model import MMDistributedDataParallel
from torch import nn
from torch.amp import GradScaler

from modcap.engine.runner import hooks
from modcap.engine.runner.config import hook_configs, last_epoch, schedule, train_loader_config, wrapper_config
from modcap.engine.runner.loaders import build_loader
from modcap.engine.tasks.base import Task
from modcap.errors import ConfigError
from modcap.models.pretrained import to_device
from modcap.utils.distributed import gather_shards, on_rank_zero


class Runner(mmengine.runner.Runner):
    """MMEngine's Runner, changed to use the task's own device and to resume from ``CheckpointHook``'s file."""

    def wrap_model(self, model_wrapper_cfg: Any, model: Task) -> nn.Module:
        self.task = to_device(model, model.compute, trains=True)
        if not self.distributed:
            return model
        # Buffers, most of which are frozen, are made equal once an epoch. A backbone may have layers that it skips.
        return MMDistributedDataParallel(model, broadcast_buffers=False, find_unused_parameters=True)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        wrapper, compute = super().build_optim_wrapper(optim_wrapper), self.task.compute
        wrapper.scaler = GradScaler(compute.device.type, enabled=compute.precision == "fp16")
        return wrapper

    def load_or_resume(self) -> None:
        next(hook for hook in self.hooks if isinstance(hook, hooks.CheckpointHook)).restore(self)

    def dump_config(self) -> None:
        """Write nothing, as the run's ``run.json`` has the config."""

    def _log_env(self, env_cfg: Any) -> None:
        """Skip MMEngine's survey of the machine, which starts compilers to ask their versions."""


class _Validation(BaseMetric):
    default_prefix = ""
    results: list[Any]

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def process(self, data_batch: Any, data_samples: Sequence[Any]) -> None:
        self.results.extend(data_samples)

    def evaluate(self, size: int) -> dict[str, float]:
        """Gather and score the results. MMEngine's own method passes them through files in the current folder."""
        results, self.results = gather_shards(self.results), []
        return self.compute_metrics(results)

    @on_rank_zero
    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        return self.task.score(results, self.task.splits["val"])


def fit(task: Task, name: str, logs: Path, checkpoint: Path) -> hooks.History:
    """Train ``task``, from ``checkpoint`` if that exists, and leave it at its best epoch."""
    config = task.config
    training = train_loader_config(config, task.compute.device.type, len(task.splits["train"]))
    loaders = {
        "train_dataloader": build_loader(task, "train", **training),
        "val_dataloader": build_loader(task, "val", **config["val_dataloader"]),
    }
    updates_per_epoch = len(loaders["train_dataloader"]) / config["optim_wrapper"].get("accumulative_counts", 1)
    # MMEngine keeps MLflow's runs in files unless it is given a server, and MLflow now wants to be asked for that.
    os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
    progress = hooks.ProgressHook(name)
    stop_after = last_epoch(config["train_cfg"], updates_per_epoch)
    val_begin = 0 if task.validates_start else 1
    # MMEngine's logger holds on to the standard output of this moment. Its log file has the same lines.
    with redirect_stdout(io.StringIO()):
        runner = Runner(
            task,
            str(logs),
            **loaders,
            train_cfg={"by_epoch": True, "val_begin": val_begin, **schedule(config["train_cfg"], updates_per_epoch)},
            val_cfg={},
            val_evaluator=Evaluator([_Validation(task)]),
            optim_wrapper=mmengine.ConfigDict(wrapper_config(config["optim_wrapper"])),
            param_scheduler=config["param_scheduler"] or None,
            default_hooks={**config["default_hooks"], "checkpoint": None},
            custom_hooks=[
                *hook_configs(config["custom_hooks"]),
                hooks.ReseedHook(),
                hooks.FetchTermsHook(),
                hooks.SameBuffersHook(),
                hooks.SingleValueNormHook(),
                progress,
                hooks.CheckpointHook(checkpoint, progress.history, stop_after),
                hooks.ValidateStartHook(progress.history),
            ],
            visualizer=config["visualizer"] and {"type": "Visualizer", **config["visualizer"]},
            launcher="pytorch" if is_distributed() else "none",
            # MMEngine would force "fork" on a program that has chosen how its processes start.
            env_cfg={"dist_cfg": {}, "mp_cfg": {"mp_start_method": get_start_method(allow_none=True) or "fork"}},
            randomness=config["randomness"],
            # Runners of one name share their logger and their message hub.
            experiment_name=f"{name.replace('/', '-')}-{uuid.uuid4().hex[:8]}",
        )
    if config["visualizer"]:  # A tracker logs this as the hyperparameters. MLflow also keeps the files in `work_dir`.
        runner.visualizer.add_config(mmengine.Config(config | {"work_dir": runner.log_dir}))
    try:
        with progress.bar, warnings.catch_warnings():
            # With gradient accumulation, the first step of the schedule does come before the first update.
            warnings.filterwarnings("ignore", r"Detected call of `scheduler.step\(\)` before")
            runner.train()
    except torch.OutOfMemoryError as error:
        sizes = " or ".join(f"{key}.batch_size ({loader.batch_size})" for key, loader in loaders.items())
        raise ConfigError(f"{name}: there is too little memory on {task.compute.device}. Lower {sizes}.") from error
    finally:
        for handler in runner.logger.handlers:
            if isinstance(handler, logging.FileHandler):
                handler.close()
    return progress.history
