"""Tokenises captions for training and scoring, by the Penn Treebank rules of COCO's scorer and with no Java."""

import re
import unicodedata
from functools import lru_cache

import regex

_MAX_WORDS = 200
_MAX_CHARACTERS = 10_000
LENGTH_LIMIT = f"{_MAX_WORDS} words or {_MAX_CHARACTERS:,} characters"

ABBREVIATIONS = (
    "mr|mrs|ms|dr|prof|jr|sr|st|ave|blvd|rd|mt|ft|vs|etc|inc|co|corp|ltd|bros|dept|bldg"
    "|jan|feb|apr|aug|sept|oct|nov|dec|calif|fla|ky"
)
_CHARACTER = r"[[\p{L}\p{M}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}]]"
_LETTER = r"[\p{L}&&\p{Latin}]"
_CLITIC = rf"(?:n't|'(?:s|d|m|re|ve|ll))(?!{_CHARACTER})"
_TOKEN = regex.compile(
    rf"""
      (?<!\S)-[lr][rsc]b-                                   # a bracket that was tokenised before
    | (?:{ABBREVIATIONS}|[a-z](?:\.[a-z])+)\.(?!{_LETTER})  # st.  t.v.
    | [a-z]\.(?!{_LETTER}|\s*\Z)                            # an initial, but not a caption's last letter
    | \d*(?:[.:,]\d+)+(?:-{_CHARACTER}+)*                   # 12:30  1,000  2.5-inch
    | {_CLITIC} | 'n'
    | (?:can(?=not\b)|gon(?=na\b)|wan(?=na\b)|{_LETTER}+(?=n't\b))
    | (?:[dlo]'(?={_LETTER}{{2}}))?{_CHARACTER}+
      (?: (?:[-_/]|(?<={_LETTER})\.(?={_LETTER})|(?<=[aeiouy])'(?=[aeiou]))   # t-shirt  and/or  ma'am
          {_CHARACTER}+ )*
    | \#{_LETTER}+
    | [^\s\p{{C}}]                                          # a symbol, or a sign of a script with no spaces
    """,
    regex.VERBOSE | regex.VERSION1,
)
_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_KEPT_PUNCTUATION = set("#%&*/@\\_")
_PLAIN = re.compile("[a-z0-9 ]*")
_TWO_IN_ONE = re.compile("cannot|gonna|wanna")


def tokenize(text: str) -> list[str]:
    """Split into lower-case words less punctuation: ``"The dog's ball."`` is ``the``, ``dog``, ``'s``, ``ball``."""
    text = unicodedata.normalize("NFC", text).lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    # The rules are slow, and most captions are plain words up to the last, which has the full stop.
    words, _, last = text.rstrip(" ").rpartition(" ")
    if len(last) < 30 and _PLAIN.fullmatch(words) and not _TWO_IN_ONE.search(words):
        return words.split() + _last_word(last)
    return _tokens(text)


def is_too_long(caption: str) -> bool:
    """Tell whether a caption is too long to train on or score, which cost the square of its length."""
    if len(caption) > _MAX_CHARACTERS:
        return True
    return len(caption) > _MAX_WORDS and len(tokenize(caption)) > _MAX_WORDS  # Tokenising is slow, so spare short ones.


@lru_cache(maxsize=2**15)
def _last_word(word: str) -> list[str]:
    return _tokens(word)


def _tokens(text: str) -> list[str]:
    tokens = (_BRACKETS.get(token, token) for token in _TOKEN.findall(text))
    return [token for token in tokens if len(token) > 1 or not _is_punctuation(token)]


def _is_punctuation(sign: str) -> bool:
    return sign == "`" or (unicodedata.category(sign).startswith("P") and sign not in _KEPT_PUNCTUATION)
