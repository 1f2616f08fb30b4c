"""Token merging (Bolya et al., 2023): a vision tower treats patches that are alike as one, and so does less work.

No recipe uses it. Model folders that were trained with it need it to give their captions.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modcap.models.layers import split_heads

_MAX_MERGED_SHARE = 0.75
_MERGES = 3


class MergingLayers(nn.Module):
    """Stands in for the ``encoder`` of a SigLIP-style tower, with the same weights under the same names.

    Each of the first three layers merges tokens with like keys after its attention, until ``share`` of them are gone.
    At the end every patch takes the token that it was merged into, so the grid is whole.
    """

    def __init__(self, layers: Any, share: float) -> None:
        super().__init__()
        if not 0 < share <= _MAX_MERGED_SHARE:
            raise ValueError(f"the share of tokens to merge must be from 0 to {_MAX_MERGED_SHARE}, not {share}.")
        self.layers, self.share = layers, share

    def forward(self, inputs_embeds: Tensor, attention_mask: None = None) -> Any:
        """``inputs_embeds`` is ``(images, patches, dim)``, with no padding."""
        from transformers.modeling_outputs import BaseModelOutput

        tokens = inputs_embeds
        images, patches, _ = tokens.shape
        sizes = tokens.new_ones(images, patches)  # How many patches each token stands for.
        token_of_patch = torch.arange(patches, device=tokens.device).expand(images, -1)
        for number, layer in enumerate(self.layers, 1):
            normed, attention = layer.layer_norm1(tokens), layer.self_attn
            # Adding the log of its size to the scores gives a token the attention of all its patches.
            tokens = tokens + attention(normed, attention_mask=sizes.log()[:, None, None])[0]
            if number <= _MERGES:
                kept = round(patches * (1 - self.share) ** (number / _MERGES))
                groups = group_alike(split_heads(attention.k_proj(normed), attention.num_heads).mean(dim=1), kept)
                tokens, sizes = _means(tokens, sizes, groups, kept)
                token_of_patch = groups.gather(1, token_of_patch)
            tokens = tokens + layer.mlp(layer.layer_norm2(tokens))
        whole: Any = tokens.gather(1, token_of_patch[..., None].expand(-1, -1, tokens.shape[2]))
        return BaseModelOutput(last_hidden_state=whole)


def group_alike(keys: Tensor, count: int) -> Tensor:
    """Put the tokens in ``count`` groups by their ``keys``, ``(images, tokens, dim)``, and give each token's group.

    Every even token picks the odd one that is most like it, and the closest of these pairs are joined.
    """
    directions = F.normalize(keys, dim=-1)
    likeness, picks = (directions[:, ::2] @ directions[:, 1::2].mT).max(dim=-1)
    closest = likeness.topk(keys.shape[1] - count).indices
    joining, joined = 2 * closest, 2 * picks.gather(1, closest) + 1
    groups = picks.new_ones(keys.shape[:2]).scatter(1, joining, 0).cumsum(dim=1) - 1
    return groups.scatter(1, joining, groups.gather(1, joined))


def _means(tokens: Tensor, sizes: Tensor, groups: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Give each group's mean over its patches, and how many those are."""
    totals = sizes.new_zeros(len(tokens), count).scatter_add(1, groups, sizes)
    sums = tokens.new_zeros(len(tokens), count, tokens.shape[2])
    sums = sums.scatter_add(1, groups[..., None].expand_as(tokens), tokens * sizes[..., None])
    return sums / totals[..., None], totals
