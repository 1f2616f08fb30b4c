"""Self-attention over positions and over channels.

A block maps ``(batch, positions, dim)`` and the grid's height and width to the same shape.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from modcap.models.cpu import Linear
from modcap.models.layers import attend, check_heads, merge_heads, split_heads
from modcap.registry import ENCODER_BLOCKS


@ENCODER_BLOCKS.register_module()
class PMSA(nn.Module):
    """Positions attend to positions, with channels split among the heads (PCSFTr, eq. 2 to 4)."""

    bias = False

    def __init__(self, dim: int, num_heads: int = 8) -> None:
        super().__init__()
        check_heads(dim, num_heads)
        self.num_heads = num_heads
        self.qkv = Linear(dim, 3 * dim, bias=self.bias)
        self.out = Linear(dim, dim, bias=self.bias)

    def forward(self, x: Tensor, height: int, width: int) -> Tensor:
        """``x`` and the result are ``(batch, positions, dim)``."""
        query, key, value = (split_heads(part, self.num_heads) for part in self.qkv(x).chunk(3, dim=-1))
        return self.out(merge_heads(attend(query, key, value)))


@ENCODER_BLOCKS.register_module()
class Vanilla(PMSA):
    """The standard Transformer's self-attention: PMSA with biases in its projections."""

    bias = True


@ENCODER_BLOCKS.register_module()
class CMSA(nn.Module):
    """Channels attend to channels, with positions split among the heads (PCSFTr, eq. 5 to 7).

    By default each row of the grid is a head, which gives 7 heads at 7 x 7. Where ``num_heads`` does not
    divide the positions, the last are filled with zeros, which add nothing to a dot product.
    """

    def __init__(self, dim: int, num_heads: int | None = None) -> None:
        super().__init__()
        if num_heads is not None and num_heads < 1:
            raise ValueError("num_heads must be at least 1, or None for one head per row.")
        self.num_heads = num_heads
        self.out = Linear(dim, dim, bias=False)

    def forward(self, x: Tensor, height: int, width: int) -> Tensor:
        """``x`` and the result are ``(batch, positions, dim)``."""
        positions, num_heads = x.shape[1], self.num_heads or height
        channels = split_heads(F.pad(x.mT, (0, -positions % num_heads)), num_heads).contiguous()
        attended = merge_heads(attend(channels, channels, channels))
        return self.out(attended[..., :positions].mT)
