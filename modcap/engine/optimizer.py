"""The update of the weights."""

import sys
from collections import defaultdict
from typing import Any

from mmengine import optim
from mmengine.optim.optimizer import default_constructor
from mmengine.registry import OPTIM_WRAPPERS
from torch import Tensor
from torch.amp import GradScaler


def _uses_mmcv_operators() -> bool:
    """Tell ``paramwise_cfg`` whether the model may have mmcv's deformable convolutions."""
    return "mmcv.ops" in sys.modules


# MMEngine's own test calls `pkgutil.find_loader`, which Python 3.14 lacks.
default_constructor.mmcv_full_available = _uses_mmcv_operators


@OPTIM_WRAPPERS.register_module()
class Updater(optim.OptimWrapper):
    """MMEngine's wrapper, with two more things.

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
