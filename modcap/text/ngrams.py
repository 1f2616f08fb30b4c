"""Counting n-grams in tensors of tokens."""

from collections.abc import Iterator

import torch
from torch import Tensor

ORDERS = 4
SIGMA = 6.0  # Of CIDEr-D's penalty on a difference in length.


def matches(left: Tensor, right: Tensor) -> Iterator[Tensor]:
    """For each order: how often the n-gram at each position of ``left`` occurs in ``right``."""
    pairs = torch.broadcast_shapes(left.shape[:-1], right.shape[:-1])
    # Captions are short and pairs are many, so with pairs as the last axis the loops are long enough to vectorise.
    left, right = (x.int().movedim(-1, 0).expand(-1, *pairs).flatten(1).contiguous() for x in (left, right))
    same_word = same = (left[:, None] == right).view(torch.uint8)
    for n in range(ORDERS):
        if n:
            same = same[:-1, :-1] & same_word[n:, n:]
        yield same.sum(dim=1, dtype=torch.uint8).T.contiguous().double().view(*pairs, -1)  # Under 256 tokens.
