"""Orders images by how much checking them is worth a person's time.

Each next image is the one that best stands for those that nothing checked or picked so far stands for, with doubtful
and unfamiliar images counting for more. This is greedy weighted facility location. Sorting by doubt or by distance
alone would put oddities first, and their near copies next.
"""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from modcap.models.regression import mean_and_spread
from modcap.serve.review.store import Store, Summary

T = TypeVar("T")

MAX_COMPARED = 2000  # Of more images than this, an even sample is compared, as the work grows with the square.
MAX_PICKS = 300
_SHARPNESS = 2  # A cosine to this power is how well one image stands for another.


def weights(confidence: np.ndarray, unfamiliar: np.ndarray) -> np.ndarray:
    """Weigh each image from 1 to 2 by its rank in doubt, as confidence is not calibrated; add 1 if it is unfamiliar."""
    doubt = 1 - np.searchsorted(np.sort(confidence), confidence, side="right") / len(confidence)
    return 1 + doubt + unfamiliar


def pick(embeddings: np.ndarray, weight: np.ndarray, checked: np.ndarray, count: int) -> list[int]:
    """Choose up to ``count`` rows of ``embeddings``, the most worthwhile first.

    Args:
        embeddings: ``(images, dim)``, of the images that are not checked.
        weight: ``(images,)``, from ``weights``.
        checked: ``(checked images, dim)``.
    """
    # A backbone's embeddings all point much the same way. Standardised, as for learning, they tell images apart.
    vectors = np.concatenate([embeddings, checked], dtype=np.float32)
    mean, spread = mean_and_spread(vectors)
    vectors = (vectors - mean) / spread
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
    images = len(embeddings)
    worth = (vectors[:images] @ vectors.T).clip(min=0) ** _SHARPNESS * weight[:, None].astype(np.float32)
    # lack[i, j] is how much better image i would be stood for, if image j were checked.
    lack = (worth[:, :images] - worth[:, images:].max(axis=1, initial=0, keepdims=True)).clip(min=0)
    gains, picked = lack.sum(axis=0, dtype=np.float64), []
    for _ in range(min(count, images)):
        best = int(gains.argmax())
        picked.append(best)
        helped = lack[:, best].nonzero()[0]
        met = np.minimum(lack[helped], lack[helped, best, None])
        lack[helped] -= met
        gains -= met.sum(axis=0, dtype=np.float64)
        gains[best] = -np.inf
    return picked


def by_worth(store: Store, key: str, found: Sequence[Summary]) -> list[int]:
    """Order the ids of ``found``: the picks, others that a model has seen by their weight, the rest, and the checked.

    Args:
        key: The name of the embeddings in the store.
    """
    checked, embedded = store.ids("checked"), store.embedded(key)
    done = set(checked)
    seen = [item for item in found if item.id not in done and (item.id in embedded or item.confidence is not None)]
    first: list[int] = []
    if seen:
        values = weights(np.array([i.confidence or 0 for i in seen]), np.array([i.unfamiliar for i in seen]))
        weight = dict(zip((item.id for item in seen), values.tolist(), strict=True))
        compared = even_sample([id for id in weight if id in embedded], MAX_COMPARED)
        for ids, embeddings in store.embeddings(key, compared, MAX_COMPARED):
            covered = [vectors for _, vectors in store.embeddings(key, even_sample(checked, MAX_COMPARED))]
            own = np.array([weight[id] for id in ids])
            first += [ids[row] for row in pick(embeddings, own, np.concatenate([embeddings[:0], *covered]), MAX_PICKS)]
        first += sorted(weight, key=lambda id: -weight[id])
    checked_last = sorted((item.id for item in found), key=lambda id: id in done)
    return list(dict.fromkeys([*first, *checked_last]))


def even_sample(items: list[T], most: int) -> list[T]:
    if len(items) <= most:
        return items
    return [items[n * len(items) // most] for n in range(most)]
