"""``Sampling`` draws captions at random."""

from typing import Any

import torch
from torch import Tensor

from modcap.models.decoders.base import Decoder
from modcap.registry import SEARCHES
from modcap.search.base import Hypotheses, Search
from modcap.structures import Visual
from modcap.text.vocabulary import END, PAD, START

_MAX_SAMPLES = 1000


@SEARCHES.register_module()
class Sampling(Search):
    """Draw each word from the decoder's distribution.

    Args:
        n_best: How many captions to draw for an image. They are given likeliest first.
        temperature: Below 1 favours the likelier words.
        top_k: Draw from this many likeliest words; 0 for all.
        top_p: Draw from the fewest likeliest words whose probabilities reach this sum (nucleus sampling).
        generator: The source of random numbers, which a call with a seed supplies. By default torch's global one.
    """

    def __init__(
        self,
        n_best: int = 1,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        generator: torch.Generator | None = None,
        **limits: Any,
    ) -> None:
        super().__init__(**limits)
        if not (1 <= n_best <= _MAX_SAMPLES and temperature > 0 and top_k >= 0 and 0 < top_p <= 1):
            raise ValueError(f"expected 1 <= n_best <= {_MAX_SAMPLES}, temperature > 0, top_k >= 0 and 0 < top_p <= 1.")
        self.n_best, self.temperature, self.top_k, self.top_p = n_best, temperature, top_k, top_p
        self.generator = generator

    def __call__(self, decoder: Decoder, visual: Visual) -> Hypotheses:
        tokens, log_probs = self.draw(decoder, visual)
        log_probs, order = log_probs.sort(descending=True)
        return Hypotheses(tokens.gather(1, order[..., None].expand_as(tokens)), log_probs)

    @torch.no_grad()
    def draw(self, decoder: Decoder, visual: Visual) -> Hypotheses:
        """Sample each image's captions, and give them in the order drawn."""
        state = decoder.start(visual).repeat(self.n_best)
        token = torch.full((visual.images * self.n_best,), START, device=visual.device)
        words, totals = token.new_empty(len(token), 0), torch.zeros(len(token), device=token.device)
        ended = torch.zeros_like(token, dtype=torch.bool)
        while not ended.all():
            logits, state = decoder.step(state, token)
            log_probs = logits.float().log_softmax(dim=-1)
            token = self._pick(self.allowed(log_probs, words)).masked_fill(ended, PAD)
            totals += log_probs.gather(1, token[:, None])[:, 0].masked_fill(ended, 0)
            words, ended = torch.cat([words, token[:, None]], dim=1), ended | (token == END)
        return Hypotheses(words.unflatten(0, (-1, self.n_best)), totals.view(-1, self.n_best))

    def _pick(self, scores: Tensor) -> Tensor:
        scores = scores / self.temperature
        if 0 < self.top_k < scores.shape[1]:
            scores = scores.masked_fill(scores < scores.topk(self.top_k).values[:, -1:], -torch.inf)
        probs = scores.softmax(dim=-1)
        if self.top_p < 1:
            ranked, order = probs.sort(descending=True)
            probs = probs.scatter(1, order, ranked.masked_fill(ranked.cumsum(dim=-1) - ranked >= self.top_p, 0))
        # One random number per row, where torch.multinomial draws one per word of the vocabulary.
        bounds = probs.cumsum(dim=-1)
        uniform = torch.rand(len(bounds), 1, generator=self.generator, device=bounds.device)
        choice = torch.searchsorted(bounds, (1 - uniform) * bounds[:, -1:])[:, 0]
        return choice.masked_fill(bounds[:, -1].isnan(), END)  # The rules left no word to say.
