"""One optimiser for two networks."""

from collections import defaultdict

from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from torch import Tensor


@OPTIM_WRAPPERS.register_module()
class GroupClipOptimWrapper(OptimWrapper):
    """Clips each ``clip_group`` of ``paramwise_cfg`` apart, lest the critic's gradient shrink the policy's."""

    def _clip_grad(self) -> None:
        groups = defaultdict[str | None, list[Tensor]](list)
        for group in self.optimizer.param_groups:
            groups[group.get("clip_group")] += [
                parameter for parameter in group["params"] if parameter.grad is not None
            ]
        for parameters in filter(None, groups.values()):
            self.clip_func(parameters, **self.clip_grad_kwargs)
