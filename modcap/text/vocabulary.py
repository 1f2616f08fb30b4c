"""Words as numbers."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import takewhile

from modcap.text.tokenizer import tokenize

PAD, START, END, UNKNOWN = range(4)
SPECIAL = ("<pad>", "<start>", "<end>", "<unk>")


class Vocabulary:
    """The four special tokens, then ``words``."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self._tokens = [*SPECIAL, *words]
        self._numbers = {word: number for number, word in enumerate(words, len(SPECIAL))}

    @classmethod
    def from_captions(cls, captions: Iterable[str], min_count: int = 1) -> "Vocabulary":
        """The words seen at least ``min_count`` times, commonest first."""
        counts = Counter(word for caption in captions for word in tokenize(caption))
        words = [word for word, count in counts.items() if count >= min_count]
        if not words:
            raise ValueError(f"no word occurs {min_count} times in the training captions. Lower min_count.")
        return cls(sorted(words, key=lambda word: (-counts[word], word)))

    def extended(self, other: "Vocabulary") -> "Vocabulary":
        """These words under their numbers, then those that only ``other`` has."""
        return Vocabulary([*self.words, *(word for word in other.words if word not in self._numbers)])

    def __len__(self) -> int:
        return len(self._tokens)

    def encode(self, caption: str) -> list[int]:
        """The caption's words as numbers, with no start or end token."""
        return [self._numbers.get(word, UNKNOWN) for word in tokenize(caption)]

    def decode(self, numbers: Iterable[int]) -> str:
        """The words before the first end token or padding."""
        return " ".join(self._tokens[n] for n in takewhile(lambda n: n not in (END, PAD), numbers))
