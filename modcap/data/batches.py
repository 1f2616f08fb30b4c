"""Turns records into batches of images, each with all its captions."""

import io
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from modcap.data.features import AnyStore, FeatureStore
from modcap.data.images.picture import Picture
from modcap.data.images.rendering import Rendering
from modcap.data.records import Record
from modcap.structures import Batch, Visual
from modcap.text.vocabulary import END, PAD, START, Vocabulary
from modcap.utils.plugins import import_plugin, imported_files


class Batches(Dataset[Batch]):
    """A torch dataset that reads one split a batch at a time.

    Args:
        records: The split.
        stores: Features of the frozen backbones, in the order of ``records``.
        read: Makes the input of a backbone that is being trained.
        rendering: How ``read`` is shown the images.
        vocabulary: Without one, the batches hold no captions.
    """

    metainfo: ClassVar[dict[str, Any]] = {}  # MMEngine's loops ask for it.

    def __init__(
        self,
        records: Sequence[Record],
        stores: Sequence[FeatureStore | AnyStore] = (),
        read: Callable[[Picture], Tensor] | None = None,
        rendering: Rendering | None = None,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        self.records, self.stores, self.read, self.vocabulary = records, stores, read, vocabulary
        self.rendering = rendering

    def __len__(self) -> int:
        return len(self.records)

    def __getitems__(self, indices: list[int]) -> Batch:
        records = [self.records[index] for index in indices]
        visual = reduce(Visual.merge, (store[indices] for store in self.stores), Visual())
        pixels = None
        if self.read:
            pixels = torch.stack([self.read(Picture(record.image, self.rendering)) for record in records])
        captions = [list(map(self.vocabulary.encode, r.captions)) if self.vocabulary else [] for r in records]
        return Batch(torch.tensor(indices), visual, pixels, *caption_rows(captions))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it for a loader process that is spawned, as on Windows.

        That process must import the one-file plugins before it can unpickle their classes.
        """
        content = io.BytesIO()
        _WithoutWeights(content).dump((type(self), vars(self)))
        return _unpickled, (imported_files(), content.getvalue())


def caption_rows(captions: Sequence[Sequence[Sequence[int]]]) -> tuple[Tensor, Tensor]:
    """Make ``Batch.tokens`` and ``Batch.weights`` for each image's captions. A repeated caption is one row."""
    counted = [Counter((START, *words, END) for words in image) for image in captions]
    per_image = max(map(len, counted))
    rows: list[tuple[tuple[int, ...], int]] = []
    for image in counted:
        empty_rows = [((), 0)] * (per_image - len(image))
        rows += [*image.items(), *empty_rows]
    length = max((len(tokens) for tokens, _ in rows), default=0)
    padded = [[*tokens, *[PAD] * (length - len(tokens))] for tokens, _ in rows]
    return torch.tensor(padded, dtype=torch.long), torch.tensor([float(count) for _, count in rows])


class _WithoutWeights(pickle.Pickler):
    """Pickles a backbone without its weights, which may be large and on a GPU. Its ``read`` needs none of them."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, nn.Parameter):
            return nn.Parameter, (torch.empty(value.shape, dtype=value.dtype, device="meta"), False)
        if isinstance(value, Tensor) and value.device.type not in ("cpu", "meta"):
            return value.cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _unpickled(plugins: Sequence[str], content: bytes) -> Batches:
    for plugin in plugins:
        import_plugin(plugin)
    kind, attributes = pickle.loads(content)
    batches = kind.__new__(kind)
    vars(batches).update(attributes)
    return batches
