"""Defines the papers' vocabulary, which has one token for each word."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from modcap.registry import VOCABULARIES
from modcap.text.tokenizer import tokenize
from modcap.text.vocabulary import SPECIAL, UNKNOWN, Vocabulary, before_end
from modcap.utils.files import digest, read_json, write_json

# The scorer's tokeniser writes a bracket as an escape, which no reader should see.
_BRACKETS = {tokenize(sign)[0]: sign for sign in "()[]{}"}


@VOCABULARIES.register_module()
class Words(Vocabulary):
    """The training captions' words, in lower case and without punctuation, commonest first.

    Args:
        words: Words to have in any case, before the others.
        min_count: A rarer word is the unknown token.
    """

    def __init__(self, words: Sequence[str] = (), min_count: int = 1, grow: bool = False) -> None:
        super().__init__(grow)
        self.min_count = min_count
        self._number(words)

    def _number(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self.numbers = {word: number for number, word in enumerate(words, len(SPECIAL))}
        self._tokens = [*SPECIAL, *(_BRACKETS.get(word, word) for word in words)]

    def fit(self, captions: Iterable[str]) -> None:
        counts = Counter(word for caption in captions for word in _split(caption))
        common = [word for word, count in counts.items() if count >= self.min_count]
        if not common:
            raise ValueError(f"no word occurs {self.min_count} times in the training captions. Lower min_count.")
        new = sorted((word for word in common if word not in self.numbers), key=lambda word: (-counts[word], word))
        self._number([*self.words, *new])

    def __len__(self) -> int:
        return len(self._tokens)

    def encode(self, caption: str) -> list[int]:
        return [self.numbers.get(word, UNKNOWN) for word in _split(caption)]

    def decode(self, numbers: Iterable[int]) -> str:
        return " ".join(self._tokens[number] for number in before_end(numbers))

    def save(self, folder: Path) -> None:
        write_json(folder / "vocabulary.json", self.words)

    def load(self, folder: Path) -> None:
        words = read_json(folder / "vocabulary.json")
        if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
            raise ValueError("vocabulary.json is not a list of words")
        self._number(words)

    def fingerprint(self) -> str:
        return digest(self.words)


def _split(caption: str) -> list[str]:
    """Split into the scorer's words, except that a last letter keeps its full stop, as in "plan b."

    A resumed run counts its words again, and must find those that it began with.
    """
    return tokenize(f"{caption} more")[:-1]
