"""CIDEr-D as a reward, on tensors."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from modcap.data.records import Record
from modcap.registry import REWARDS
from modcap.structures import Batch
from modcap.text.ngrams import ORDERS, SIGMA, matches
from modcap.text.tokenizer import tokenize
from modcap.text.vocabulary import END, PAD, SPECIAL, Vocabulary

_IMAGES_AT_ONCE = 256


@REWARDS.register_module()
class CiderReward(nn.Module):
    """CIDEr-D against the image's references, paid at the end token. Frequencies are the training split's.

    Args:
        score_end: Count the end token as a word. Without it, a policy learns to stop at "a dog with a".
    """

    def __init__(self, vocabulary: Vocabulary, records: Sequence[Record], score_end: bool = True) -> None:
        super().__init__()
        self.score_end = score_end
        # Each reference word outside the vocabulary gets a number of its own: as <unk> they would all match.
        numbers = {word: number for number, word in enumerate(vocabulary.words, len(SPECIAL))}

        def encode(caption: str) -> list[int]:
            words = [numbers.setdefault(word, len(SPECIAL) + len(numbers)) for word in tokenize(caption)]
            return [*words, *[END] * score_end, PAD]

        self.references = [_padded([encode(caption) for caption in record.captions]) for record in records]
        self.rarity = _Rarity(self.references, base=len(SPECIAL) + len(numbers))
        self.norms = [
            norms
            for first in range(0, len(records), _IMAGES_AT_ONCE)
            for norms in self._norms(_stacked(self.references[first : first + _IMAGES_AT_ONCE]).long())
        ]

    def forward(self, batch: Batch, tokens: Tensor) -> Tensor:
        return (tokens == END) * self.scores(batch.indices.tolist(), tokens).float()[:, None]

    def scores(self, images: Sequence[int], tokens: Tensor) -> Tensor:
        """CIDEr-D ``(rows,)`` of image-major captions of the records numbered ``images``."""
        own = [self.references[image] for image in images]
        wanted = _stacked(own).to(tokens)[:, None]
        wanted_norms = pad_sequence([self.norms[image][: len(self.references[image])] for image in images], True)
        tokens = F.pad(tokens if self.score_end else tokens.masked_fill(tokens == END, PAD), (0, ORDERS - 1))
        said = tokens.view(len(images), -1, 1, tokens.shape[1])  # Axes: image, caption, reference, position.

        similarity = torch.zeros((), device=tokens.device)
        orders = zip(
            self._terms(said), wanted_norms.to(tokens.device)[:, None].unbind(-1), matches(said, wanted), strict=True
        )
        for (weight, count, norm), wanted_norm, found in orders:
            # A sum over positions meets an n-gram `count` times, and the formula only once.
            overlap = (weight**2 / count * count.minimum(found) * found).sum(dim=-1)
            similarity = similarity + overlap / (norm * wanted_norm).clamp(min=1e-300)
        # pycocoevalcap takes the number of bigrams as a caption's length.
        said_length, wanted_length = (((x != PAD).sum(dim=-1) - 1).clamp(min=0).double() for x in (said, wanted))
        similarity = similarity * torch.exp(-((said_length - wanted_length) ** 2) / (2 * SIGMA**2))
        counts = similarity.new_tensor([len(captions) for captions in own])
        return (10 / ORDERS * similarity.sum(dim=-1) / counts[:, None]).flatten()

    def _norms(self, captions: Tensor) -> Tensor:
        """The TF-IDF norm of each order, as the last axis."""
        return torch.stack([norm for _, _, norm in self._terms(captions)], dim=-1)

    def _terms(self, captions: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each order: the rarity and the count of the n-gram at each position, and the TF-IDF norm."""
        for weight, count in zip(self.rarity(captions), matches(captions, captions), strict=True):
            yield weight, count, (weight**2 * count).sum(dim=-1).sqrt()


def _padded(captions: list[list[int]]) -> Tensor:
    width = max(map(len, captions))
    return torch.tensor([caption + [PAD] * (width - len(caption)) for caption in captions], dtype=torch.int32)


def _stacked(references: Sequence[Tensor]) -> Tensor:
    """``(images, captions, length)``, padded."""
    count, width = (max(captions.shape[axis] for captions in references) for axis in (0, 1))
    stack = references[0].new_full((len(references), count, max(ORDERS, width)), PAD)
    for place, captions in zip(stack.numpy(), references, strict=True):
        place[: len(captions), : captions.shape[1]] = captions.numpy()
    return stack


class _Rarity(nn.Module):
    """Inverse document frequencies. An n-gram's key is the table row of its first n - 1 words, and its last word."""

    def __init__(self, references: Sequence[Tensor], base: int) -> None:
        super().__init__()
        self.base, self.unseen = base, math.log(len(references))
        words = torch.cat([captions.flatten() for captions in references]).long()
        image = torch.repeat_interleave(torch.tensor([captions.numel() for captions in references]))
        # Padding ends every caption, so no n-gram that goes on from `starts` runs into the next one.
        starts = torch.arange(len(words))
        rows = torch.zeros_like(starts)
        for n in range(ORDERS):
            real = words[starts + n] != PAD
            starts = starts[real]
            keys, rows = (rows[real] * base + words[starts + n]).unique(return_inverse=True)
            images_with = torch.bincount((rows * len(references) + image[starts]).unique() // len(references))
            # A last key above all others gives every search a row to land on.
            self.register_buffer(f"keys{n}", F.pad(keys, (0, 1), value=2**62), persistent=False)
            self.register_buffer(
                f"rarity{n}", F.pad(self.unseen - images_with.double().log(), (0, 1)), persistent=False
            )

    def forward(self, captions: Tensor) -> Iterator[Tensor]:
        """For each order: the weight of the n-gram at each position, and 0 where it reaches into padding."""
        rows = torch.zeros_like(captions)
        for n in range(ORDERS):
            keys, last = self.get_buffer(f"keys{n}"), captions[..., n:]
            wanted = rows[..., : last.shape[-1]] * self.base + last
            # Searching is most of the reward's time, so it is spared padding and n-grams with an unknown start.
            sought = (wanted >= 0) & (last != PAD)
            rows = torch.zeros_like(wanted).masked_scatter_(sought, torch.searchsorted(keys, wanted[sought]))
            known = keys.take(rows) == wanted
            yield self.get_buffer(f"rarity{n}").take(rows).where(known, self.unseen) * (last != PAD)
            rows = rows.where(known, -1)
