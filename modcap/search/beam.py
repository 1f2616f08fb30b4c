"""Beam search, batched over images."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modcap.models.decoders.base import Decoder
from modcap.registry import SEARCHES
from modcap.search.base import Hypotheses, Search
from modcap.structures import Visual
from modcap.text.vocabulary import END, PAD, START

_MAX_BEAM_SIZE = 1000
_MAX_LENGTH_PENALTY = 10  # A length to a higher power can overflow fp32.


@SEARCHES.register_module()
class BeamSearch(Search):
    """Keep the likeliest unfinished captions of each image until none can beat a finished one.

    Args:
        beam_size: How many are kept; 1 is greedy.
        length_penalty: Finished captions are ranked by ``log_prob / (words + 1) ** length_penalty``.
        n_best: How many captions to give for an image, at most ``beam_size``.
    """

    def __init__(self, beam_size: int = 3, length_penalty: float = 0.0, n_best: int = 1, **limits: Any) -> None:
        super().__init__(**limits)
        if not 1 <= n_best <= beam_size <= _MAX_BEAM_SIZE:
            raise ValueError(f"expected 1 <= n_best <= beam_size <= {_MAX_BEAM_SIZE}, not {n_best} and {beam_size}.")
        if not 0 <= length_penalty <= _MAX_LENGTH_PENALTY:
            raise ValueError(f"expected 0 <= length_penalty <= {_MAX_LENGTH_PENALTY}, not {length_penalty}.")
        self.beam_size, self.length_penalty, self.n_best = beam_size, length_penalty, n_best

    @torch.no_grad()
    def __call__(self, decoder: Decoder, visual: Visual) -> Hypotheses:
        images = torch.arange(visual.images, device=visual.device)  # Those still being searched.
        finished = _Finished(images, self.n_best, self.max_tokens + 1)
        state, token = decoder.start(visual), torch.full_like(images, START)
        words = images.new_empty(len(images), 1, 0)  # (images, beams, length)
        totals = torch.zeros(len(images), 1, device=images.device)  # (images, beams)

        for _ in range(self.max_tokens + 1):
            logits, state = decoder.step(state, token)
            beams, vocab_size = totals.shape[1], logits.shape[1]
            scores = self.allowed(logits.float().log_softmax(dim=-1), words.flatten(0, 1))
            scores = (scores + totals.view(-1, 1)).view(len(images), -1)

            # Each beam ends in one way only, so this many candidates leave a full beam that goes on.
            totals, choice = scores.topk(min(self.beam_size + beams, scores.shape[1]))
            parent, token = choice // vocab_size, choice % vocab_size
            words = torch.cat([_take(words, parent), token[..., None]], dim=2)
            ended = totals.where(token == END, -torch.inf)[:, : self.beam_size]
            length = self.count_words(words[:, : self.beam_size, :-1]) + 1
            finished.offer(images, words[:, : self.beam_size], ended, ended / length**self.length_penalty)
            totals, live = totals.where(token != END, -torch.inf).topk(ended.shape[1])

            # More words only lower a total, so this is the best rank that the image can still reach.
            reach = totals[:, 0] / (self.max_length + 1) ** self.length_penalty
            hopeful = reach > finished.ranks[images, -1]
            if self.beam_size == 1:  # Greedy search stops at its first end token, whatever the penalty.
                hopeful &= finished.ranks[images, 0].isinf()
            stay = hopeful.nonzero()[:, 0]  # The step's one wait for a GPU.
            if not len(stay):
                break
            rows = parent.gather(1, live)[stay] + stay[:, None] * beams
            state = state.select(rows.flatten(), stay if len(stay) < len(images) else None)
            images, totals, words = images[stay], totals[stay], _take(words, live)[stay]
            token = words[..., -1].flatten()
        return Hypotheses(finished.tokens.where(finished.log_probs.isfinite()[..., None], PAD), finished.log_probs)


class _Finished:
    """The best finished captions of every image, best first."""

    def __init__(self, images: Tensor, count: int, length: int) -> None:
        self.tokens = images.new_full((len(images), count, length), PAD)
        self.log_probs = torch.full((len(images), count), -torch.inf, device=images.device)
        self.ranks = self.log_probs.clone()

    def offer(self, images: Tensor, tokens: Tensor, log_probs: Tensor, ranks: Tensor) -> None:
        _, count, length = self.tokens.shape
        tokens = F.pad(tokens, (0, length - tokens.shape[2]), value=PAD)
        self.ranks[images], best = torch.cat([self.ranks[images], ranks], dim=1).topk(count)
        self.log_probs[images] = torch.cat([self.log_probs[images], log_probs], dim=1).gather(1, best)
        self.tokens[images] = _take(torch.cat([self.tokens[images], tokens], dim=1), best)


def _take(captions: Tensor, which: Tensor) -> Tensor:
    """Pick from ``(images, captions, length)`` each image's captions numbered ``which``, ``(images, chosen)``."""
    return captions.gather(1, which[..., None].expand(-1, -1, captions.shape[2]))
