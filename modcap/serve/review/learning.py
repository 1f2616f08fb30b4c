"""Suggests captions for unchecked images from the checked ones, by a regression that is refitted after each check."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from modcap.models.regression import CiderRegression, Kernel
from modcap.serve.review.background import Background
from modcap.serve.review.items import Suggestion
from modcap.serve.review.order import even_sample
from modcap.serve.review.store import Store
from modcap.text.tokenizer import is_too_long, tokenize

# These four were chosen on UCM's training and validation tiles.
_KERNEL = Kernel(sharpness=2, ridge=1)
_NEAR = 0.3  # An image gets a suggestion if its cosine with a checked one is at least this.
_VERY_NEAR = 0.5  # From here on, the suggestion takes the place of a model's caption that is unlike it.
_UNLIKE = 0.5  # That caption is expected to score less than this share of what the suggestion does.

_MAX_EXAMPLES, _LATEST = 2000, 500  # Of more checks than that, it learns from the latest and a sample of the others.
_AT_ONCE = 128
_SWITCH = "learning"


class _Fit(NamedTuple):
    """A regression, and the ids of the items whose suggestions are from it."""

    regression: CiderRegression
    suggested: set[int]


class _Collection:
    """What a refit needs of all the items. It is read once and not after each check, as a save would wait for that."""

    def __init__(self, store: Store, key: str) -> None:
        self._store, self._key, self.additions = store, key, store.additions

    @cached_property
    def do_captions_repeat(self) -> bool:
        """Whether the captions of the files and the model come twice on average."""
        captioned, different = self._store.repeats()
        return captioned >= max(20, 2 * different)

    @cached_property
    def embedded(self) -> dict[int, None]:
        """The ids of the items that have an embedding, in order."""
        embedded = self._store.embedded(self._key)
        return dict.fromkeys(id for id in self._store.ids() if id in embedded)

    @cached_property
    def sample(self) -> np.ndarray:
        return self.vectors(even_sample(list(self.embedded), _MAX_EXAMPLES))

    def vectors(self, ids: Sequence[int]) -> np.ndarray:
        return np.concatenate([part for _, part in self._store.embeddings(self._key, ids, _AT_ONCE)])


class Learner:
    """Keeps ``store.suggestions`` up to date, in a thread of its own. It never writes a caption to the database.

    Args:
        key: The name of the embeddings in the store.
        is_tiled: Whether the items are parts of scenes, whose captions are sure to repeat.
    """

    def __init__(self, store: Store, key: str, is_tiled: bool, idle: threading.Event) -> None:
        self._store, self._key, self._is_tiled = store, key, is_tiled
        self._collection = _Collection(store, key)
        self._fit: _Fit | None = None
        self._fitted_to: object = None
        self._fitting, self._is_outdated = threading.Lock(), False
        self._is_offered, self._revision, self._version = False, 0, 0
        self._work = Background(self._steps, idle)

    def update(self) -> None:
        """Refit in the background, if the checks or the embeddings have changed, and then go through the collection."""
        self._is_outdated = True
        self._work.start()

    def switch(self, is_on: bool) -> None:
        self._store.switch(_SWITCH, is_on)
        self.update()

    def close(self) -> None:
        self._work.close()

    def progress(self) -> dict[str, Any]:
        """Say how far it is. ``revision`` is the last change that it knows, and ``version`` follows its suggestions."""
        return {
            "is_offered": self._is_offered,
            "is_on": self._store.is_on(_SWITCH),
            "examples": len(fit.regression.captions) if (fit := self._fit) else 0,
            "revision": self._revision,
            "version": self._version,
            "error": self._work.error,
        }

    def suggest(self, ids: Sequence[int]) -> bool:
        """Give these items suggestions from the last fit, and tell whether any lacked one. It waits for no refit."""
        if not (fit := self._fit):
            return False
        wanted, found_any = [id for id in ids if id not in fit.suggested], False
        for own, embeddings in self._store.embeddings(self._key, wanted, _AT_ONCE):
            said = {item.id: item.caption for item in self._store.items(own)}
            found = suggestions(fit.regression, embeddings, [said.get(id) for id in own])
            if fit is self._fit:
                self._store.suggestions.update(zip(own, found, strict=True))
                fit.suggested.update(own)
            found_any = True
        return found_any

    def catch_up(self, ids: Sequence[int]) -> None:
        """Give these items suggestions from all the checks so far, however long that takes."""
        self._refit()
        self.suggest(ids)

    def _steps(self) -> Iterator[None]:
        self._is_outdated = False
        self._refit()
        ids, found_any = list(self._collection.embedded) if self._fit else [], False
        for first in range(0, len(ids), _AT_ONCE):
            yield
            if self._is_outdated:
                break
            found_any |= self.suggest(ids[first : first + _AT_ONCE])
        self._version += found_any

    def _refit(self) -> None:
        with self._fitting:
            revision, checks = self._store.revision(), self._examples()
            if self._collection.additions != self._store.additions:
                self._collection = _Collection(self._store, self._key)
            self._is_offered = self._is_tiled or _do_repeat(checks) or self._collection.do_captions_repeat
            is_wanted = bool(checks) and self._is_offered and self._store.is_on(_SWITCH)
            embedded = self._collection.embedded if is_wanted else {}
            examples = {id: captions for id, captions in checks.items() if id in embedded}
            # The collection's mean and spread are measured again whenever twice as much of it is embedded.
            fitted_to = (examples, len(embedded).bit_length())
            if fitted_to != self._fitted_to:
                self._fit = _Fit(self._regression(examples), set()) if examples else None
                if not self._fit:
                    self._store.suggestions.clear()
                self._fitted_to = fitted_to
                self._version += 1
            self._revision = revision

    def _examples(self) -> dict[int, list[str]]:
        checks = self._store.checks()
        ids = list(checks)
        ids = even_sample(ids[:-_LATEST], _MAX_EXAMPLES - _LATEST) + ids[-_LATEST:]
        return {id: usable for id in ids if (usable := list(filter(can_be_learned, checks[id])))}

    def _regression(self, examples: Mapping[int, list[str]]) -> CiderRegression:
        vectors = self._collection.vectors(list(examples))
        return CiderRegression.fit(vectors, list(examples.values()), _KERNEL, self._collection.sample)


def can_be_learned(caption: str) -> bool:
    """Tell whether training takes a caption: it has a word, and is not too long."""
    return any(map(str.isalnum, caption)) and not is_too_long(caption)


def suggestions(
    regression: CiderRegression, embeddings: np.ndarray, model_captions: Sequence[str | None]
) -> list[Suggestion | None]:
    """Suggest a caption for each image that is near a checked one."""
    found: list[Suggestion | None] = [None] * len(embeddings)
    nearness = regression.nearness(embeddings)
    if not (rows := np.flatnonzero(nearness >= _NEAR).tolist()):
        return found
    best = [choices[0].text for choices in regression.choose(embeddings[rows])]
    rivals = [model_captions[row] or "" for row in rows]
    columns = {text: column for column, text in enumerate(dict.fromkeys([*best, *rivals]))}
    expected = regression.expected(embeddings[rows], list(columns))
    for row, text, rival, scores in zip(rows, best, rivals, expected, strict=True):
        is_unlike = scores[columns[rival]] < _UNLIKE * scores[columns[text]]
        found[row] = Suggestion(text, bool(nearness[row] >= _VERY_NEAR and is_unlike))
    return found


def _do_repeat(checks: Mapping[int, list[str]]) -> bool:
    """Tell whether a tenth of the checked captions, and at least four, are also those of other images."""
    uses = Counter(words for captions in checks.values() for words in {tuple(tokenize(text)) for text in captions})
    return sum(count for count in uses.values() if count > 1) >= max(4, uses.total() / 10)
