"""The encoder brings features to the model's width, and runs layers of blocks over the grid."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from modcap.models.cpu import Linear
from modcap.models.layers import FeedForward, sinusoids
from modcap.registry import ENCODER_BLOCKS, ENCODERS, Inner
from modcap.structures import Visual

_VARIANCE_FLOOR = 0.01  # Of the channels' mean variance. A channel that hardly varies is not blown up.


class EncoderLayer(nn.Module):
    """The residuals, norms and feed-forward network around a block."""

    def __init__(self, block: nn.Module, dim: int, ff_ratio: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.block = block
        self.dropout = nn.Dropout(dropout)
        self.feed_forward = FeedForward(dim, ff_ratio, dropout)

    def forward(self, x: Tensor, height: int, width: int) -> Tensor:
        """``x`` and the result are ``(batch, positions, dim)``."""
        x = x + self.dropout(self.block(self.norm(x), height, width))
        return x + self.feed_forward(x)


@ENCODERS.register_module()
class Encoder(nn.Module):
    """Project the grid and the regions to ``dim``, and refine the grid.

    Args:
        block: Makes the block of each layer.
        num_layers: 0 leaves the projection alone, as in PCSFTr's Baseline.
        positional: Add each position's row and column, as sinusoids.
        ff_ratio: Width of the feed-forward network, in multiples of ``dim``.
    """

    part_arguments: ClassVar = {"block": Inner(ENCODER_BLOCKS, factory=True)}

    def __init__(
        self,
        dim: int,
        grid_dim: int | None = None,
        region_dim: int | None = None,
        block: Callable[[], nn.Module] | None = None,
        num_layers: int = 0,
        positional: bool = True,
        ff_ratio: int = 4,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        if not isinstance(dim, int) or dim < 1:
            raise ValueError(f"expected model.dim to be the width of the encoder and decoder, not {dim!r}.")
        if num_layers and not (block and grid_dim):
            raise ValueError("encoder layers need a block and a grid backbone. Add them, or set num_layers=0.")
        self.positional = positional
        self.project_grid = _projection(grid_dim, dim, dropout)
        self.project_regions = _projection(region_dim, dim, dropout)
        blocks = [block() for _ in range(num_layers)] if block else []
        self.layers = nn.ModuleList(EncoderLayer(block, dim, ff_ratio, dropout) for block in blocks)
        self.norm = nn.LayerNorm(dim) if num_layers else nn.Identity()

    def forward(self, visual: Visual) -> Visual:
        """The result's grid and regions are ``dim`` wide, and every image has at least one region."""
        if visual.grid is not None:
            x = self.project_grid(visual.grid)
            if self.positional:
                x = x + grid_positions(visual.height, visual.width, x.shape[-1], x.device)
            for layer in self.layers:
                x = layer(x, visual.height, visual.width)
            visual = visual._replace(grid=self.norm(x))
        if visual.regions is not None and visual.mask is not None:
            regions = self.project_regions(visual.regions.where(visual.mask[..., None], 0))
            # An image with no detection attends to one blank region: a softmax over none would be NaN.
            mask = visual.mask.clone()
            mask[:, 0] |= ~visual.mask.any(dim=1)
            visual = visual._replace(regions=regions, mask=mask)
        return visual


@ENCODERS.register_module()
class Identity(nn.Module):
    """The backbone's features as they are, for a language model that was trained to read them."""

    def forward(self, visual: Visual) -> Visual:
        return visual


@ENCODERS.register_module()
class StandardizedEncoder(Encoder):
    """``Encoder``, after each channel of the grid is standardised by its mean and variance in the training images.

    A backbone's features of like images share most of their length. Without that share, a short training learns more
    from what tells them apart.
    """

    batches: Tensor
    mean: Tensor
    mean_square: Tensor

    def __init__(self, dim: int, grid_dim: int | None = None, region_dim: int | None = None, **options: Any) -> None:
        super().__init__(dim, grid_dim, region_dim, **options)
        if grid_dim is None:
            raise ValueError("it standardises a grid, and the model has no grid backbone. Use Encoder.")
        self.register_buffer("batches", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(grid_dim))
        self.register_buffer("mean_square", torch.ones(grid_dim))

    def forward(self, visual: Visual) -> Visual:
        assert visual.grid is not None
        if self.training:
            self._observe(visual.grid.detach().float())
        variance = (self.mean_square - self.mean**2).clamp(min=0)
        spread = (variance + _VARIANCE_FLOOR * variance.mean() + 1e-6).sqrt()
        return super().forward(visual._replace(grid=(visual.grid - self.mean) / spread))

    def _observe(self, grid: Tensor) -> None:
        """Keep the means over all batches so far. One batch's own would be too rough."""
        self.batches += 1
        self.mean.lerp_(grid.mean(dim=(0, 1)), 1 / self.batches)
        self.mean_square.lerp_(grid.square().mean(dim=(0, 1)), 1 / self.batches)


def _projection(in_dim: int | None, dim: int, dropout: float) -> nn.Module:
    if in_dim is None:
        return nn.Identity()
    linear = nn.Identity() if in_dim == dim else Linear(in_dim, dim)
    return nn.Sequential(linear, nn.LayerNorm(dim), nn.Dropout(dropout))


def grid_positions(height: int, width: int, dim: int, device: torch.device) -> Tensor:
    """Encode each cell's place as ``(height * width, dim)``: half the channels for the row, and half for the column."""
    index = torch.arange(height * width, device=device)
    return torch.cat([sinusoids(index // width, dim // 2), sinusoids(index % width, dim - dim // 2)], dim=-1)
