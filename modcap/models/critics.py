"""These networks judge captions: they give the learned rewards, and the value of an unfinished caption.

They read the backbones' features or SigLIP's as they are, so they suit any encoder and decoder.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modcap.models.cpu import Linear
from modcap.models.decoders.packed import CausalTransformer, Packing
from modcap.models.layers import masked_mean
from modcap.models.siglip import image_text
from modcap.registry import MODELS
from modcap.structures import Visual
from modcap.text.vocabulary import PAD


class MeanFeatures(nn.ModuleList):
    """The mean of the grid and the mean of the regions, each mapped to ``dim``, for those that a model has."""

    def __init__(self, dim: int, grid_dim: int | None, region_dim: int | None, dropout: float = 0.0) -> None:
        widths = filter(None, (grid_dim, region_dim))
        super().__init__(nn.Sequential(nn.LayerNorm(w), nn.Dropout(dropout), Linear(w, dim)) for w in widths)

    def forward(self, visual: Visual) -> list[Tensor]:
        """Give one ``(images, dim)`` for the grid and one for the regions."""
        sources = [(x, mask) for x, mask in ((visual.grid, None), (visual.regions, visual.mask)) if x is not None]
        return [project(masked_mean(*source)) for project, source in zip(self, sources, strict=True)]


@MODELS.register_module()
class RewardNetwork(nn.Module):
    """Embed images and captions in one space, where their cosine is the reward (A2C, eq. 13 to 15)."""

    def __init__(
        self,
        vocab_size: int,
        grid_dim: int | None = None,
        region_dim: int | None = None,
        dim: int = 512,
        num_layers: int = 1,
        num_heads: int = 8,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        self.image = MeanFeatures(dim, grid_dim, region_dim, dropout)
        self.embedding = nn.Embedding(vocab_size, dim)
        self.semantic = CausalTransformer(dim, num_layers, num_heads, ff_ratio=2, dropout=dropout)
        self.text = Linear(dim, dim)

    def embed_images(self, visual: Visual) -> Tensor:
        """Give unit vectors ``(images, dim)``."""
        return F.normalize(torch.stack(self.image(visual)).mean(dim=0).float(), dim=-1)

    def embed_prefixes(self, tokens: Tensor) -> Tensor:
        """Give unit vectors ``(rows, length, dim)`` of the caption up to each token; padding repeats the last.

        ``tokens`` has words and the end token. A prefix is the mean of its tokens' semantics.
        """
        packing = Packing.of(tokens != PAD)
        semantics, _ = self.semantic(self.embedding(packing.pack(tokens)), packing, self.semantic.begin(len(tokens)))
        return F.normalize(packing.unpack(self.text(semantics)).float().cumsum(dim=1), dim=-1)

    def forward(self, visual: Visual, tokens: Tensor) -> Tensor:
        """Give the cosine ``(rows, length)`` of each prefix with its image. Rows are image-major."""
        images = self.embed_images(visual).repeat_interleave(len(tokens) // visual.images, dim=0)
        return (self.embed_prefixes(tokens) * images[:, None]).sum(dim=-1)


@MODELS.register_module()
class SigLIPHeads(nn.Module):
    """A linear map after each half of a frozen SigLIP. Both start as the identity, and weight decay draws them to it.

    Args:
        weights: The SigLIP, on the Hugging Face Hub or in a folder; by default that of the ``SigLIP`` score.
    """

    def __init__(self, weights: str | None = None) -> None:
        super().__init__()
        self.weights, dim = weights, image_text(weights).dim
        self.image, self.text = (nn.Parameter(torch.zeros(dim, dim)) for _ in range(2))

    def embed_images(self, embeddings: Tensor) -> Tensor:
        """Map SigLIP's image embeddings, ``(..., dim)``, to tuned unit vectors of that shape."""
        return F.normalize(embeddings + embeddings @ self.image, dim=-1)

    def embed_texts(self, embeddings: Tensor) -> Tensor:
        return F.normalize(embeddings + embeddings @ self.text, dim=-1)


@MODELS.register_module()
class ValueNetwork(nn.Module):
    """Predict the reward still to come, from the image and the words so far (A2C, section 3.3)."""

    def __init__(
        self, vocab_size: int, grid_dim: int | None = None, region_dim: int | None = None, dim: int = 512
    ) -> None:
        super().__init__()
        self.image = MeanFeatures(dim, grid_dim, region_dim)
        self.embedding = nn.Embedding(vocab_size, dim)
        self.lstm = nn.LSTM(dim, dim, batch_first=True)
        self.head = nn.Sequential(Linear((len(self.image) + 1) * dim, dim), nn.ReLU(), Linear(dim, 1))

    def forward(self, visual: Visual, tokens: Tensor) -> Tensor:
        """Give the value ``(rows, length)`` after each of ``tokens``, which begin with the start token."""
        with torch.autocast(tokens.device.type, enabled=False):  # Advantages are small differences of values.
            image = [x.repeat_interleave(len(tokens) // len(x), dim=0) for x in self.image(visual)]
            hidden = image[0].tanh()[None]
            words, _ = self.lstm(self.embedding(tokens), (hidden, torch.zeros_like(hidden)))
            return self.head(torch.cat([*(x[:, None].expand_as(words) for x in image), words], dim=-1))[..., 0]
