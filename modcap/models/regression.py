"""Expected CIDEr in closed form: a kernel ridge regression from an image's features to any caption's CIDEr-D.

With the kernel ``k(x, z) = exp(sharpness * (cosine - 1))``, an image gives the training images the weights
``k(x, X) (K + ridge I)^-1``. A caption's expected CIDEr-D is the weighted sum of its CIDEr-D for those images.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import safetensors.numpy

from modcap.errors import DataError
from modcap.text.cider import ORDERS
from modcap.text.cider_vectors import CiderVectors
from modcap.text.tokenizer import LENGTH_LIMIT, is_too_long, tokenize

if TYPE_CHECKING:  # Every model imports this module, so SciPy waits until it is used.
    from scipy.sparse import csr_array

REGRESSION_FILE = "regression.safetensors"
MAX_IMAGES = 150_000
_MAX_LANDMARKS = 2048  # With more training images, the kernel is approximated on this many (Nyström's method).
_MAX_CANDIDATES = 20_000
_SHARPNESSES, _RIDGES = (1.0, 2.0, 4.0), (0.1, 0.3, 1.0, 3.0)
_JUDGED_CAPTIONS = 400  # The leave-one-out error is that of this many captions' CIDEr-D.
_JITTER = 1e-3  # It keeps the kernel's matrix positive definite when images are copies.
_VARIANCE_FLOOR = 0.01  # Of the channels' mean variance. A channel that hardly varies is not blown up.
# Among "a panel" and "a panel with a crack", every image has all of the first, which could then never score.
_LEAST_IDF = 1e-6
_IMAGES_AT_ONCE = 16

Embeddings = Sequence[np.ndarray] | np.ndarray  # One vector for each image.


class Kernel(NamedTuple):
    """The regression's two settings.

    Attributes:
        sharpness: How quickly a training image counts less as it gets less alike.
        ridge: How far the fit is smoothed. 0 would reproduce each training image's own scores.
    """

    sharpness: float
    ridge: float


class Choice(NamedTuple):
    """A training caption for an image. ``confidence`` is its expected CIDEr-D over the most that it could get."""

    text: str
    confidence: float


class CandidateTable(NamedTuple):
    """Holds all that ``choose`` needs as dense arrays, for an export.

    Attributes:
        shares: ``(landmarks, captions)``. An image's likeness to the ``landmarks``, times this, ranks the ``captions``.
    """

    mean: np.ndarray
    spread: np.ndarray
    landmarks: np.ndarray
    sharpness: float
    shares: np.ndarray
    captions: list[str]


class CiderRegression:
    """Predicts the CIDEr-D that any caption would score for an image. Make one with ``fit``.

    Attributes:
        captions: Each training image's captions, as they were written.
        kernel: The settings that it was fitted with.
    """

    def __init__(self, captions: Sequence[Sequence[str]], kernel: Kernel, arrays: dict[str, np.ndarray]) -> None:
        self.captions, self.kernel, self._arrays = captions, kernel, arrays

    @classmethod
    def fit(
        cls,
        embeddings: Embeddings,
        captions: Sequence[Sequence[str]],
        kernel: Kernel | None = None,
        collection: Embeddings | None = None,
    ) -> Self:
        """Fit it to captioned images. To take in more captions, fit it again.

        Args:
            embeddings: One vector for each image, such as ``Caption.embedding``.
            captions: A list of one or more captions for each image.
            kernel: By default, the settings with the least leave-one-out error. Giving them is several times as quick.
            collection: Embeddings of the whole collection, or of a sample, by which each channel is standardised. A
                few captioned images are too few for that.

        Raises:
            ModcapError: The images and the captions do not pair up, or an image has no caption.
        """
        vectors = np.asarray(embeddings, np.float32)
        _check_examples(vectors, captions)
        mean, spread = mean_and_spread(vectors if collection is None else np.asarray(collection, np.float32))
        arrays = {"mean": mean, "spread": spread}
        fitted = cls([list(own) for own in captions], kernel or Kernel(0, 0), arrays)
        keys, sample = fitted._keys(vectors), _evenly_spaced(len(vectors), _MAX_LANDMARKS)
        if kernel is None:
            judged = fitted._candidate_vectors[_evenly_spaced(len(fitted.candidates), _JUDGED_CAPTIONS)]
            fitted.kernel = _best_kernel(keys[sample], (fitted.cider.of_images[sample] @ judged.T).toarray())
        arrays |= {"landmarks": keys[sample], "solution": _solve(keys[sample], keys, fitted.kernel)}
        return fitted

    @cached_property
    def cider(self) -> CiderVectors:
        """CIDEr-D against the training images, with their n-grams' frequencies."""
        return CiderVectors(self.captions, _LEAST_IDF)

    @cached_property
    def candidates(self) -> list[str]:
        """The training captions that ``choose`` picks from, commonest first. Past a limit, rare ones are thinned."""
        counts = Counter(chain(*self.captions))
        shared = [text for text, count in counts.most_common(_MAX_CANDIDATES) if count > 1]
        single = [text for text, count in counts.items() if count == 1]
        return shared + [single[number] for number in _evenly_spaced(len(single), _MAX_CANDIDATES - len(shared))]

    def expected(self, embeddings: Embeddings, texts: Sequence[str]) -> np.ndarray:
        """Give the expected CIDEr-D of any texts, ``(images, texts)``."""
        if isinstance(texts, str):
            raise DataError(f"expected a list of texts, not {texts!r}.")
        return self._expected(embeddings, self.cider.of_candidates(texts))

    def choose(self, embeddings: Embeddings, count: int = 1, allowed: np.ndarray | None = None) -> list[list[Choice]]:
        """Give each image's ``count`` best training captions, best first.

        ``allowed`` is ``True`` for each of ``candidates`` that may be chosen.
        """
        numbers = np.arange(len(self.candidates)) if allowed is None else np.flatnonzero(allowed)
        shares = (self._expected(embeddings, self._candidate_vectors) / self._highest_scores)[:, numbers]
        return [list(islice(self._best_first(numbers, own), count)) for own in shares]

    def table(self, allowed: np.ndarray | None = None) -> CandidateTable:
        """Work out each landmark's part in each candidate's score. ``allowed`` is as in ``choose``."""
        commonest: dict[tuple[str, ...], int] = {}
        for number, text in enumerate(self.candidates):
            if allowed is None or allowed[number]:
                commonest.setdefault(tuple(tokenize(text)), number)
        numbers, solution = list(commonest.values()), self._arrays["solution"]
        vectors, batches = self._candidate_vectors[numbers], range(_IMAGES_AT_ONCE, len(solution), _IMAGES_AT_ONCE)
        scores = np.concatenate([self._weighted(weights, vectors) for weights in np.split(solution, batches)])
        shares = (scores / self._highest_scores[numbers]).astype(np.float32)
        mean, spread, landmarks = (self._arrays[name] for name in ("mean", "spread", "landmarks"))
        captions = [self.candidates[number] for number in numbers]
        return CandidateTable(mean, spread, landmarks, self.kernel.sharpness, shares, captions)

    def nearness(self, embeddings: Embeddings) -> np.ndarray:
        """Give each image's cosine with the nearest training image, once both are standardised."""
        return (self._keys(np.asarray(embeddings, np.float32)) @ self._arrays["landmarks"].T).max(axis=1)

    def _best_first(self, numbers: np.ndarray, shares: np.ndarray) -> Iterator[Choice]:
        """Give these candidates in order. Of those that differ only in case or punctuation, give the commonest."""
        given = set()
        for place in np.argsort(-shares, kind="stable"):
            text = self.candidates[numbers[place]]
            if (words := tuple(tokenize(text))) not in given:
                given.add(words)
                yield Choice(text, float(shares[place].clip(0, 1)))

    @cached_property
    def _candidate_vectors(self) -> "csr_array":
        return self.cider.of_candidates(self.candidates)

    @cached_property
    def _highest_scores(self) -> np.ndarray:
        """A caption of one word has no longer n-grams, so it cannot score above 2.5. It must not lose for that."""
        return np.array([10 * np.clip(len(tokenize(text)), 1, ORDERS) / ORDERS for text in self.candidates])

    def _expected(self, embeddings: Embeddings, vectors: "csr_array") -> np.ndarray:
        keys, scores = self._keys(np.asarray(embeddings, np.float32)), []
        for first in range(0, len(keys), _IMAGES_AT_ONCE):
            likeness = _likeness(
                keys[first : first + _IMAGES_AT_ONCE], self._arrays["landmarks"], self.kernel.sharpness
            )
            scores.append(self._weighted(likeness @ self._arrays["solution"], vectors))
        return np.concatenate(scores)

    def _weighted(self, weights: np.ndarray, vectors: "csr_array") -> np.ndarray:
        """Sum each text's CIDEr-D over the training images, by each row of ``weights``: ``(rows, texts)``."""
        return (vectors @ (self.cider.of_images.T @ weights.T)).T

    def _keys(self, vectors: np.ndarray) -> np.ndarray:
        """Standardise each channel, and give each image's vector a length of 1."""
        mean, spread = self._arrays["mean"], self._arrays["spread"]
        if vectors.shape[1:] != mean.shape or not np.isfinite(vectors).all():
            raise DataError(f"expected finite embeddings of the shape (images, {len(mean)}), not {vectors.shape}.")
        standard = (vectors - mean) / spread
        return standard / np.linalg.norm(standard, axis=1, keepdims=True).clip(min=1e-12)

    def save(self, folder: Path) -> None:
        """Write ``regression.safetensors`` into a folder."""
        record = json.dumps({"kernel": self.kernel._asdict(), "captions": self.captions}).encode()
        arrays = {name: np.ascontiguousarray(array) for name, array in self._arrays.items()}
        (folder / REGRESSION_FILE).write_bytes(
            safetensors.numpy.save(arrays | {"json": np.frombuffer(record, np.uint8)})
        )

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """Read the regression of a model folder."""
        arrays = safetensors.numpy.load_file(Path(folder, REGRESSION_FILE))
        record = json.loads(arrays.pop("json").tobytes())
        if arrays["solution"].shape != (len(arrays["landmarks"]), len(record["captions"])):
            raise ValueError("its captions do not fit its weights")
        return cls(record["captions"], Kernel(**record["kernel"]), arrays)


def mean_and_spread(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give what standardises each channel of ``vectors``, ``(images, channels)``."""
    variance = vectors.var(axis=0)
    return vectors.mean(axis=0), np.sqrt(variance + _VARIANCE_FLOOR * variance.mean() + 1e-12)


def _check_examples(vectors: np.ndarray, captions: Sequence[Sequence[str]]) -> None:
    if vectors.ndim != 2 or len(vectors) != len(captions) or not np.isfinite(vectors).all():
        raise DataError(
            f"expected a finite vector for each of the {len(captions)} images, not the shape {vectors.shape}."
        )
    if len(vectors) > MAX_IMAGES:
        raise DataError(f"the regression takes up to {MAX_IMAGES:,} images, not {len(vectors):,}. Give it a sample.")
    for number, own in enumerate(captions):
        if isinstance(own, str) or not own or not all(any(map(str.isalnum, text)) for text in own):
            raise DataError(f"image {number} needs a list of captions, each with a word, not {own!r}.")
        if any(map(is_too_long, own)):
            raise DataError(f"a caption may have at most {LENGTH_LIMIT}, and image {number} has a longer one.")


def _evenly_spaced(size: int, most: int) -> np.ndarray:
    """Give up to ``most`` of the numbers below ``size``."""
    return np.linspace(0, size, min(size, most), endpoint=False).astype(int)


def _likeness(keys: np.ndarray, others: np.ndarray, sharpness: float) -> np.ndarray:
    return np.exp(sharpness * (keys @ others.T - 1))


def _best_kernel(keys: np.ndarray, scores: np.ndarray) -> Kernel:
    """Find the settings that best predict each image's ``scores``, ``(images, captions)``, from all the others'.

    With ``G = (K + ridge I)^-1``, leaving out image ``i`` gives the residual ``(G scores)[i] / G[i, i]``.
    """
    from scipy import linalg

    errors = {}
    for sharpness in _SHARPNESSES:
        values, basis = linalg.eigh(_likeness(keys, keys, sharpness), driver="evd")
        projected = basis.T @ scores
        for ridge in _RIDGES:
            scaled = basis / (values + ridge)
            residuals = (scaled @ projected) / (scaled * basis).sum(axis=1, keepdims=True)
            errors[Kernel(sharpness, ridge)] = np.square(residuals).mean()
    return min(errors, key=errors.__getitem__)


def _solve(landmarks: np.ndarray, keys: np.ndarray, kernel: Kernel) -> np.ndarray:
    """Give the matrix ``(landmarks, images)`` that turns likeness to the landmarks into weights of the images.

    It is ridge regression on features whose dot products approximate the kernel. If every image is a landmark, that
    is ``(K + ridge I)^-1``.
    """
    from scipy import linalg

    identity = np.eye(len(landmarks), dtype=np.float32)
    root = linalg.cholesky(_likeness(landmarks, landmarks, kernel.sharpness) + _JITTER * identity, lower=True)
    features = linalg.solve_triangular(root, _likeness(keys, landmarks, kernel.sharpness).T, lower=True)
    gram = linalg.cho_factor(features @ features.T + kernel.ridge * identity)
    return linalg.solve_triangular(root, linalg.cho_solve(gram, features), lower=True, trans="T")
