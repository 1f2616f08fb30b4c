"""Blocks side by side, and the fusion of their results."""

from collections.abc import Sequence
from functools import reduce
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modcap.models.cpu import Linear
from modcap.registry import ENCODER_BLOCKS, Inner


class ChannelNorm(nn.BatchNorm1d):
    """Batch norm over the last axis. One value has no variance, so it meets the running statistics."""

    def forward(self, x: Tensor) -> Tensor:
        values = x.flatten(0, -2)
        if len(values) > 1:
            return super().forward(values).view_as(x)
        return F.batch_norm(values, self.running_mean, self.running_var, self.weight, self.bias).view_as(x)


class Bottleneck(nn.Sequential):
    """Narrow the channels and widen them again, position by position (PCSFTr, eq. 10 and 11)."""

    def __init__(self, dim: int, reduction: int) -> None:
        if not 1 <= reduction <= dim:
            raise ValueError(f"reduction must lie between 1 and the width {dim}.")
        super().__init__(
            Linear(dim, dim // reduction, bias=False),
            ChannelNorm(dim // reduction),
            nn.ReLU(),
            Linear(dim // reduction, dim, bias=False),
            ChannelNorm(dim),
        )


class FeatureFusion(nn.Module):
    """Blend two feature maps with a learned gate per position and channel (PCSFTr, eq. 8 to 11)."""

    def __init__(self, dim: int, reduction: int = 4) -> None:
        super().__init__()
        self.local_context = Bottleneck(dim, reduction)
        self.global_context = Bottleneck(dim, reduction)

    def forward(self, position: Tensor, channel: Tensor) -> Tensor:
        """Both inputs and the result are ``(batch, positions, dim)``."""
        both = position + channel
        pooled = both.mean(dim=1, keepdim=True)
        gate = torch.sigmoid(self.local_context(both) + self.global_context(pooled))
        return gate * position + (1 - gate) * channel


@ENCODER_BLOCKS.register_module()
class Parallel(nn.Module):
    """Run blocks side by side and fuse them. PMSA and CMSA with ``"FF"`` are PCSFTr's PCMSA.

    Args:
        branches: Any blocks. ``"FF"`` takes them in order, with one gate for each after the first.
        fusion: The learned gate ``"FF"``, or ``"sum"``.
        reduction: How much FF's bottlenecks narrow the channels: the paper's ``r``.
    """

    part_arguments: ClassVar = {"branches": Inner(ENCODER_BLOCKS)}

    def __init__(
        self, dim: int, branches: Sequence[nn.Module], fusion: Literal["FF", "sum"] = "FF", reduction: int = 4
    ) -> None:
        super().__init__()
        if len(branches) < 2:
            raise ValueError("Parallel needs at least two branches.")
        self.branches = nn.ModuleList(branches)
        self.gates = nn.ModuleList(FeatureFusion(dim, reduction) for _ in branches[1:] if fusion == "FF")

    def forward(self, x: Tensor, height: int, width: int) -> Tensor:
        """``x`` and the result are ``(batch, positions, dim)``."""
        fused, *others = (branch(x, height, width) for branch in self.branches)
        if not self.gates:
            return reduce(torch.add, others, fused)
        for gate, other in zip(self.gates, others, strict=True):
            fused = gate(fused, other)
        return fused
