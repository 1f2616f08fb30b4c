"""The work that every contender of speed.py does. Weights are random, so no caption ends before the last step."""

from collections import Counter
from collections.abc import Sequence

import torch

from modcap.data.records import Record
from modcap.text.tokenizer import tokenize
from modcap.text.vocabulary import SPECIAL
from modcap.text.words import Words

# No dropout: the contenders apply it in different places, which would be unequal work.
IMAGES, SIDE, DIM, LAYERS, HEADS, WORDS, DROPOUT = 32, 7, 512, 3, 8, 3000, 0.0
BEAM, STEPS, SAMPLES = 3, 20, 5


class Work:
    """A batch of random features with captions. The batch's images are the first of ``records``."""

    def __init__(self, device: torch.device, records: Sequence[Record]) -> None:
        torch.manual_seed(0)
        self.device, self.records = device, records
        counts = Counter(word for record in self.records for caption in record.captions for word in tokenize(caption))
        self.vocabulary = Words([word for word, _ in counts.most_common(WORDS - len(SPECIAL))])
        self.captions = [[self.vocabulary.encode(text)[:STEPS] for text in r.captions] for r in self.records]
        self.features = torch.randn(IMAGES, SIDE * SIDE, DIM, device=device)
        # What the reward scores: a model's samples are as long as real captions, and share some n-grams with them.
        self.samples = [[own[n][:5] + own[n - 1][5:] for n in range(SAMPLES)] for own in self.captions[:IMAGES]]
