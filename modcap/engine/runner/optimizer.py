"""``Updater`` takes the optimiser's steps, and ``TrainedWeightsEMAHook`` keeps a moving average of the weights."""

import sys
from collections import defaultdict
from typing import Any

from mmengine import optim
from mmengine.hooks import EMAHook
from mmengine.optim.optimizer import default_constructor
from mmengine.registry import HOOKS, MODELS, OPTIM_WRAPPERS
from mmengine.runner import Runner
from torch import Tensor, nn
from torch.amp import GradScaler


def _uses_mmcv_operators() -> bool:
    """Tell ``paramwise_cfg`` whether the model may have mmcv's deformable convolutions."""
    return "mmcv.ops" in sys.modules


# MMEngine's own test calls `pkgutil.find_loader`, which Python 3.14 lacks.
default_constructor.mmcv_full_available = _uses_mmcv_operators


@OPTIM_WRAPPERS.register_module()
class Updater(optim.OptimWrapper):
    """MMEngine's ``OptimWrapper``, with gradient clipping by group and with loss scaling.

    It clips each ``clip_group`` of ``paramwise_cfg`` apart, lest the critic's gradient shrink the policy's.
    And once ``scaler`` is an enabled one, it scales the loss, as fp16 needs. ``AmpOptimWrapper`` refuses a CPU.
    """

    scaler = GradScaler(enabled=False)

    def backward(self, loss: Tensor, **options: Any) -> None:
        super().backward(self.scaler.scale(loss), **options)

    def step(self, **options: Any) -> None:
        if self.clip_grad_kwargs:
            self.scaler.unscale_(self.optimizer)
            self._clip_grad()
        self.scaler.step(self.optimizer, **options)
        self.scaler.update()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scaler.load_state_dict(state.pop("scaler"))
        super().load_state_dict(state)

    def _clip_grad(self) -> None:
        groups = defaultdict[str | None, list[Tensor]](list)
        for group in self.optimizer.param_groups:
            groups[group.get("clip_group")] += [weights for weights in group["params"] if weights.grad is not None]
        for parameters in filter(None, groups.values()):
            self.clip_func(parameters, **self.clip_grad_kwargs)


@HOOKS.register_module()
class TrainedWeightsEMAHook(EMAHook):
    """Average only the weights that are trained. MMEngine's ``EMAHook`` copies and averages the frozen ones too."""

    def before_run(self, runner: Runner) -> None:
        self.src_model = _module_of(runner.task.learned_state(keep_vars=True))
        self.ema_model = MODELS.build(self.ema_cfg, default_args={"model": self.src_model})


def _module_of(tensors: dict[str, Tensor]) -> nn.Module:
    """Build a module that shares the buffers and the trained parameters among ``tensors``, under their dotted names."""
    root = nn.Module()
    for name, tensor in tensors.items():
        *path, last = name.split(".")
        module = root
        for child in path:
            if not hasattr(module, child):
                module.add_module(child, nn.Module())
            module = module.get_submodule(child)
        if not isinstance(tensor, nn.Parameter):
            module.register_buffer(last, tensor)
        elif tensor.requires_grad:
            module.register_parameter(last, tensor)
    return root
