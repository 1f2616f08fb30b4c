"""Defines a vocabulary of word pieces, which keeps text as it was written, and what a search must know of them."""

import copy
import json
import re
import string
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

from modcap.downloads.resources import Resource, model_files
from modcap.registry import VOCABULARIES
from modcap.text.vocabulary import SPECIAL, UNKNOWN, Vocabulary, before_end
from modcap.utils.devices import send
from modcap.utils.files import digest, read_text

# The first bytes of kana and of Chinese characters. These scripts have no spaces, so each sign is a word.
_UNSPACED = range(0xE3, 0xEA)
_CONTROL = bytes([*range(32), 127])
_PUNCTUATION = string.punctuation.encode()
# Byte-level tokenisers spell each byte as a sign: the printable ones as themselves, and the rest from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_SIGN = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF_SIGN |= {chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Pieces:
    """Tells how a vocabulary's tokens make words. Its tables are on the CPU, and each mask is ``(vocabulary,)``.

    Args:
        texts: Each token's bytes. Those of a special token are empty.

    Attributes:
        begins_word: It starts with a space, or with a sign of a script that has none.
        is_space: It is a space alone, which the next token must continue.
        unspeakable: It is a special token, or has a line break, a control character or a space after its start.
        is_full_stop: It is a full stop, with or without a space before it.
        after_a_word: The numbers of the tokens that start with a space or are unspeakable, and so continue no word.
    """

    def __init__(self, texts: Sequence[bytes]) -> None:
        self.texts = texts
        self.has_space = torch.tensor([text[:1] == b" " for text in texts])
        self.begins_word = self.has_space | torch.tensor([bool(text) and text[0] in _UNSPACED for text in texts])
        self.is_space = torch.tensor([text == b" " for text in texts])
        unspeakable = [not text or b" " in text[1:] or text.translate(None, _CONTROL) != text for text in texts]
        self.unspeakable = torch.tensor(unspeakable)
        self.is_full_stop = torch.tensor([text in (b".", b" .") for text in texts])
        self.after_a_word = (self.has_space | self.unspeakable).nonzero()[:, 0]
        self._copies: dict[torch.device, Pieces] = {}

    def on(self, device: torch.device) -> "Pieces":
        """Give a copy whose tables are on ``device``. They are sent there once."""
        if device not in self._copies:
            moved = copy.copy(self)
            for name in ("has_space", "begins_word", "is_space", "unspeakable", "is_full_stop", "after_a_word"):
                setattr(moved, name, send(getattr(self, name), device))
            self._copies[device] = moved
        return self._copies[device]

    def word_starts(self, tokens: Tensor) -> Tensor:
        """Mark each of ``(..., length)`` tokens that is a word's first."""
        tables = self.on(tokens.device)
        starts = tables.begins_word[tokens] & ~F.pad(tables.is_space[tokens], (1, 0))[..., :-1]
        starts[..., :1] = True
        return starts

    def spans(self, tokens: Sequence[int]) -> list[range]:
        """Give the places of each word's tokens."""
        firsts = self.word_starts(torch.tensor(tokens, dtype=torch.long)).nonzero()[:, 0].tolist()
        return list(map(range, firsts, [*firsts[1:], len(tokens)]))

    def words(self, tokens: Sequence[int]) -> list[bytes]:
        """Give the bytes of each word."""
        return [b"".join(self.texts[tokens[place]] for place in span) for span in self.spans(tokens)]

    def spelling(self, letters: bytes, new_word: bool) -> list[int]:
        """List the tokens that add ``letters``, as ``bare`` gives them, to the last word or as a new one."""
        return self._by_letters.get((letters, new_word), [])

    @cached_property
    def _by_letters(self) -> dict[tuple[bytes, bool], list[int]]:
        table = defaultdict(list)
        for token, (text, begins) in enumerate(zip(self.texts, self.begins_word.tolist(), strict=True)):
            table[bare(text), begins].append(token)
        return table


def bare(text: bytes) -> bytes:
    """Strip a word of spaces and punctuation, and lower its case if Latin, so that its repeats compare equal."""
    return text.translate(None, b" " + _PUNCTUATION).lower()


@VOCABULARIES.register_module()
class Subwords(Vocabulary):
    """Byte-pair pieces that keep case, punctuation, digits and any script. Only runs of white space become one space.

    Args:
        weights: Take the tokeniser of this model on the Hugging Face Hub, or in this folder. By default one is trained
            on the captions.
        revision: A branch, a tag or a commit of that model; by default the main branch.
        size: The most tokens that a trained one has.
        min_count: A rarer run of letters is spelt in smaller pieces.
    """

    pieces: list[bytes]

    def __init__(
        self,
        weights: str | None = None,
        revision: str | None = None,
        size: int = 8000,
        min_count: int = 1,
        grow: bool = False,
    ) -> None:
        super().__init__(grow)
        if size < len(_BYTE_OF_SIGN) or min_count < 1:
            raise ValueError(f"expected size >= {len(_BYTE_OF_SIGN)}, a token for each byte, and min_count >= 1.")
        self.weights, self.revision, self.size, self.min_count = weights, revision, size, min_count
        self.pieces = [b""] * len(SPECIAL)
        self._source: str | None = None

    def downloads(self) -> list[Resource]:
        return model_files(self.weights, self.revision, "tokenizer.json")

    def fit(self, captions: Iterable[str]) -> None:
        """Load or train the tokeniser, once. It can then spell any text, so it never grows."""
        if self._source is None:
            files = self.downloads()
            self._use(read_text(files[0].fetch()) if files else self._trained(captions))

    def _trained(self, captions: Iterable[str]) -> str:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=self.size, min_frequency=self.min_count, initial_alphabet=[*_BYTE_OF_SIGN], show_progress=False
        )
        tokenizer.train_from_iterator((" " + " ".join(caption.split()) for caption in captions), trainer)
        return tokenizer.to_str()

    def _use(self, source: str) -> None:
        try:
            self._plain, self._marked = Tokenizer.from_str(source), Tokenizer.from_str(source)
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"tokenizer.json is no tokeniser: {error}") from error
        self._plain.encode_special_tokens = True  # "<image>" in a caption is text, and no marker.
        for tokenizer in (self._plain, self._marked):
            tokenizer.no_truncation()
            tokenizer.no_padding()
        self._source, self._byte_level = source, "ByteLevel" in json.dumps(json.loads(source)["decoder"])
        markers = {number for number, token in self._plain.get_added_tokens_decoder().items() if token.special}
        own = range(self._plain.get_vocab_size())
        self.pieces = [b""] * len(SPECIAL) + [b"" if n in markers else self._bytes(n) for n in own]

    def _bytes(self, own_number: int) -> bytes:
        token = self._plain.id_to_token(own_number) or ""
        if self._byte_level and set(token) <= _BYTE_OF_SIGN.keys():
            return bytes(_BYTE_OF_SIGN[sign] for sign in token)
        # SentencePiece has a sign for the space, and a token for each byte that it has no letter for.
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
            return bytes.fromhex(byte[1])
        return token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def __len__(self) -> int:
        return len(self.pieces)

    def encode(self, caption: str) -> list[int]:
        text = " ".join(caption.split())
        # The first word gets a space, so that it has the tokens that it has elsewhere. SentencePiece adds that itself.
        own = self._plain.encode(f" {text}" if self._byte_level and text else text, add_special_tokens=False).ids
        numbers = [number + len(SPECIAL) for number in own]
        return [number if self.pieces[number] else UNKNOWN for number in numbers]

    def encode_prompt(self, prompt: str) -> list[int]:
        """Encode a language model's prompt with its white space, and markers such as ``<image>`` as single tokens."""
        return [number + len(SPECIAL) for number in self._marked.encode(prompt, add_special_tokens=False).ids]

    def marker(self, name: str) -> int | None:
        """Give the token of a marker such as ``<image>``, if the tokeniser has it."""
        number = self._marked.token_to_id(name)
        return None if number is None else number + len(SPECIAL)

    def decode(self, numbers: Iterable[int]) -> str:
        text = b"".join(self.pieces[number] for number in before_end(numbers))
        return text.decode(errors="ignore").strip()  # A model may leave a letter's bytes unfinished.

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_text(str(self._source), encoding="utf-8")

    def load(self, folder: Path) -> None:
        self._use(read_text(folder / "tokenizer.json"))

    def fingerprint(self) -> str:
        return digest([piece.hex() for piece in self.pieces])
