"""These hooks show a run's progress, and make it repeatable and safe to kill."""

import io
import math
import time
from collections import defaultdict
from datetime import timedelta
from pathlib import Path
from pickle import UnpicklingError
from statistics import fmean
from typing import Any

import torch
from mmengine.hooks import EMAHook, Hook
from mmengine.runner import Runner, set_random_seed

from modcap.errors import ConfigError, DataError
from modcap.utils.console import ProgressBar, log
from modcap.utils.distributed import copy_from_rank_zero, gather, on_rank_zero
from modcap.utils.files import atomic, digest

History = dict[str, list[dict[str, float]]]
_BatchNorm = torch.nn.BatchNorm1d | torch.nn.BatchNorm2d | torch.nn.BatchNorm3d | torch.nn.SyncBatchNorm


class ReseedHook(Hook):
    """Draw each epoch's randomness from the seed and the epoch alone, so that resuming changes nothing."""

    def before_train_epoch(self, runner: Runner) -> None:
        set_random_seed(int(digest([runner.seed, runner.epoch, runner.rank]), 16) % 2**32)


class FetchTermsHook(Hook):
    """Bring a step's terms to the CPU together. MMEngine's log would wait for the device once for each."""

    priority = "HIGHEST"

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if names := [name for name, value in outputs.items() if not value.is_cpu]:
            fetched = torch.stack([outputs[name].detach().float() for name in names]).cpu()
            outputs.update(zip(names, fetched, strict=True))


class SameBuffersHook(Hook):
    """Give every process the first one's batch-norm statistics, so that all validate the model that is saved."""

    priority = "HIGHEST"

    def after_train_epoch(self, runner: Runner) -> None:
        for value in runner.task.learned_state().values():
            copy_from_rank_zero(value)


class SingleValueNormHook(Hook):
    """Let batch norm use its running statistics on one value, which has no variance: one image on a 1 x 1 grid."""

    def before_train(self, runner: Runner) -> None:
        for module in runner.task.modules():
            if isinstance(module, _BatchNorm):
                module.register_forward_pre_hook(self._pause)
                module.register_forward_hook(self._go_on)
        self._paused: _BatchNorm | None = None

    def _pause(self, norm: _BatchNorm, inputs: tuple[torch.Tensor, ...]) -> None:
        if norm.training and inputs[0].numel() == norm.num_features:
            self._paused = norm.eval()

    def _go_on(self, norm: _BatchNorm, inputs: Any, output: Any) -> None:
        if norm is self._paused:
            norm.train()
            self._paused = None


class ValidateStartHook(Hook):
    """With ``val_begin=0``, validate before the first update. The starting weights then compete as epoch 0."""

    priority = "LOWEST"

    def __init__(self, history: History) -> None:
        self.history = history

    def before_train(self, runner: Runner) -> None:
        if runner.train_loop.val_begin == 0 and not self.history["val"]:  # A resumed run has a history.
            runner.val_loop.run()


class ProgressHook(Hook):
    """Show a progress bar, log a line for each validation, and keep the losses and scores in ``history``."""

    _POINTS_PER_EPOCH = 10

    def __init__(self, name: str) -> None:
        self.name = name
        self.history: History = {"train": [], "val": []}
        self.bar = ProgressBar()
        self._recent: dict[str, list[torch.Tensor]] = defaultdict(list)

    def before_train(self, runner: Runner) -> None:
        self._started, self._first_iter = time.monotonic(), runner.iter
        self._task = self.bar.add_task(f"{self.name}, batches", total=runner.max_iters, completed=runner.iter)

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self.bar.advance(self._task)
        for name, value in outputs.items():
            self._recent[name].append(value.detach())
        batches = len(runner.train_dataloader)
        if (batches - 1 - batch_idx) % math.ceil(batches / self._POINTS_PER_EPOCH) == 0:
            means = {name: torch.stack(values).float().mean().item() for name, values in self._recent.items()}
            if not math.isfinite(means["loss"]):
                raise ConfigError(f"the loss became {means['loss']}. Lower optim_wrapper.optimizer.lr.")
            self.history["train"].append({"epoch": (runner.iter + 1) / batches, **means})
            self._recent.clear()

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        self.history["val"].append({"epoch": runner.epoch, **metrics})
        shown = [name for name in metrics if name not in ("Bleu_1", "Bleu_2", "Bleu_3")]
        scores = [f"{name} {100 * metrics[name]:.1f}" for name in shown]
        if runner.epoch == 0:
            log(f"starting point | val {'  '.join(scores)}")
            return
        points = [point for point in self.history["train"] if point["epoch"] > runner.epoch - 1]
        names = [name for name in points[0] if name != "epoch"]
        if len(names) <= 2:  # A lone term equals the total.
            names = ["loss"]
        terms = [f"{name} {fmean(point[name] for point in points):.3f}" for name in names]
        pace = (time.monotonic() - self._started) / (runner.iter - self._first_iter)
        left = timedelta(seconds=round(pace * (runner.max_iters - runner.iter)))
        log(f"epoch {runner.epoch}/{runner.max_epochs}  {'  '.join(terms)} | val {'  '.join(scores)} | {left} left")


class CheckpointHook(Hook):
    """After each validation, save all that resuming needs to one file, whole or not at all.

    MMEngine's own hook deletes before it writes, and its files do not open under torch's safe loader.
    When training ends, the task has the weights of the best epoch; of equally good ones, the last.
    If a ``last_epoch`` is given, training ends there, and that epoch is kept whatever its score.
    """

    priority = "LOWEST"

    def __init__(self, path: Path, history: History, last_epoch: int | None = None) -> None:
        self.path, self.history, self.last_epoch = path, history, last_epoch
        self.best: dict[str, Any] = {"score": -math.inf}

    def restore(self, runner: Runner) -> None:
        if not self.path.exists():
            return
        try:
            saved = torch.load(self.path, map_location="cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, UnpicklingError) as error:
            cure = "Copy it again, or delete it to train this stage from its start."
            raise DataError(f"{self.path} is cut short or damaged. {cure}") from error
        if saved.get("vocabulary") not in (None, _vocabulary_fingerprint(runner)):
            raise DataError(f"{self.path} was trained with another vocabulary. Delete it to train from the start.")
        runner.task.load_state_dict(saved["weights"], strict=False)
        for name, gradient in saved["gradients"].items():
            # A fused optimiser takes a gradient to lie in memory as its weights do, which may be channels last.
            weights = runner.task.get_parameter(name)
            weights.grad = torch.empty_like(weights).copy_(gradient)
        runner.optim_wrapper.load_state_dict(saved["optimizer"])
        for scheduler, state in zip(runner.param_schedulers or [], saved["schedulers"], strict=True):
            scheduler.load_state_dict(state)
        for average, state in zip(_averages(runner), saved["averages"], strict=True):
            average.load_state_dict(state, strict=False)  # An older checkpoint has frozen weights too.
        runner.train_loop._epoch, runner.train_loop._iter = saved["epoch"], saved["iter"]
        self.history.update(saved["history"])
        self.best = saved["best"]
        log(f"Resuming after epoch {saved['epoch']}")

    def before_train(self, runner: Runner) -> None:
        self._stop_if_last(runner)  # A kill may have come between the last checkpoint and the export.

    def _stop_if_last(self, runner: Runner) -> None:
        if self.last_epoch is not None and self.best.get("epoch", -1) >= self.last_epoch:
            runner.train_loop.stop_training = True

    def before_val_epoch(self, runner: Runner) -> None:
        # A hook such as MMEngine's EMAHook puts other weights in place for validation only.
        self._validated = {name: value.to("cpu", copy=True) for name, value in runner.task.learned_state().items()}

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        task = runner.task
        if self.last_epoch is not None or metrics[task.best_by] >= self.best["score"]:
            self.best = {"score": float(metrics[task.best_by]), "epoch": runner.epoch, "weights": self._validated}
        self._save(runner, _pending_gradients(task))
        self._stop_if_last(runner)

    @on_rank_zero
    def _save(self, runner: Runner, gradients: dict[str, torch.Tensor]) -> None:
        saved = {
            "weights": runner.task.learned_state(),
            "gradients": gradients,
            "optimizer": runner.optim_wrapper.state_dict(),
            "schedulers": [_without_functions(scheduler.state_dict()) for scheduler in runner.param_schedulers or []],
            "averages": [average.state_dict() for average in _averages(runner)],
            "epoch": runner.epoch,
            "iter": runner.iter,
            "history": self.history,
            "best": self.best,
            "vocabulary": _vocabulary_fingerprint(runner),
        }
        content = io.BytesIO()  # On a full disk, torch's own writing fails with no word of the cause.
        torch.save(saved, content)
        with atomic(self.path) as file:
            file.write_bytes(content.getbuffer())

    def after_train(self, runner: Runner) -> None:
        runner.task.load_state_dict(self.best["weights"], strict=False)
        if self.best["epoch"] == 0 and runner.epoch:
            log("warning: every epoch was worse on validation than the starting point, so the model is unchanged.")
        log(f"Keeping epoch {self.best['epoch']}, with validation {runner.task.best_by} {100 * self.best['score']:.1f}")


def _without_functions(state: dict[str, Any]) -> dict[str, Any]:
    """Drop the functions from a scheduler's state. It makes them anew, and the safe loader would refuse them."""
    return {name: value for name, value in state.items() if not callable(value)}


def _vocabulary_fingerprint(runner: Runner) -> str | None:
    return runner.task.vocabulary.fingerprint() if runner.task.vocabulary else None


def _averages(runner: Runner) -> list[torch.nn.Module]:
    return [hook.ema_model for hook in runner.hooks if isinstance(hook, EMAHook)]


def _pending_gradients(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Average the processes' gradients, as an epoch can end in the middle of a gradient accumulation."""
    shares = gather({name: p.grad.cpu() for name, p in model.named_parameters() if p.grad is not None})
    names = set().union(*shares)
    return {name: torch.stack([own[name] for own in shares if name in own]).sum(dim=0) / len(shares) for name in names}
