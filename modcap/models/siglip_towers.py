"""SigLIP's two Transformers (Zhai et al. 2023), whose weights stay where they lie in the published file.

``transformers`` has them too, but importing its models takes 0.24 GB, and several seconds. Layers and sizes have the
names that the published files give them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from modcap.errors import DataError, summarize
from modcap.models.cpu import Linear, LinearWithGELU

_ACTIVATION = "gelu_pytorch_tanh"


@dataclass
class TowerConfig:
    """Holds a tower's sizes. A published config leaves out those that are SigLIP-base's."""

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    hidden_act: str = _ACTIVATION
    layer_norm_eps: float = 1e-6
    image_size: int = 224
    patch_size: int = 16
    vocab_size: int = 32_000
    max_position_embeddings: int = 64
    projection_size: int | None = None

    def __post_init__(self) -> None:
        if self.hidden_act != _ACTIVATION:
            raise DataError(f"a SigLIP's activation is {_ACTIVATION}, not {self.hidden_act}. Choose another model.")

    @classmethod
    def of(cls, published: Mapping[str, Any]) -> Self:
        """Pick the sizes out of a tower's published config."""
        return cls(**{field.name: published[field.name] for field in fields(cls) if field.name in published})


class VisionTransformer(nn.Module):
    """Embeds an image: its patches go through the encoder, and a learned probe attends to them."""

    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        self.config = config
        width, patch = config.hidden_size, config.patch_size
        self.embeddings = nn.ModuleDict()
        self.embeddings["patch_embedding"] = nn.Conv2d(3, width, patch, stride=patch)
        self.embeddings["position_embedding"] = _table((config.image_size // patch) ** 2, width)
        self.encoder = _Encoder(config)
        self.post_layernorm = _norm(config)
        self.head = _AttentionPooling(config)

    def forward(self, pixels: Tensor) -> Tensor:
        """``pixels`` are standardised, ``(batch, 3, image_size, image_size)``. The result is ``(batch, width)``."""
        patches = self.embeddings["patch_embedding"](pixels).flatten(2).mT
        x = patches + self.embeddings["position_embedding"].weight
        return self.head(self.post_layernorm(self.encoder(x)))


class TextTransformer(nn.Module):
    """Embeds a text as what the encoder makes of its last position. Padding is not masked."""

    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        self.embeddings = nn.ModuleDict()
        self.embeddings["token_embedding"] = _table(config.vocab_size, width)
        self.embeddings["position_embedding"] = _table(config.max_position_embeddings, width)
        self.encoder = _Encoder(config)
        self.final_layer_norm = _norm(config)
        self.head = Linear(width, config.projection_size or width)

    def forward(self, tokens: Tensor) -> Tensor:
        """``tokens`` are ``(batch, max_position_embeddings)``. The result is ``(batch, projection_size)``."""
        x = self.embeddings["token_embedding"](tokens) + self.embeddings["position_embedding"].weight
        return self.head(self.final_layer_norm(self.encoder(x))[:, -1])


def map_weights(tower: nn.Module, file: Path, prefix: str) -> None:
    """Give ``tower`` the weights whose names have this prefix, as views of the file. A copy would double the memory."""
    names = list(tower.state_dict())
    try:
        with safe_open(file, "pt") as stored:
            if missing := sorted({prefix + name for name in names} - set(stored.keys())):
                raise DataError(f"{file} lacks weights: {summarize(missing, 3)}. Choose another model.")
            tower.load_state_dict({name: stored.get_tensor(prefix + name).float() for name in names}, assign=True)
    except (SafetensorError, RuntimeError) as error:
        raise DataError(f"{file} is damaged, or does not fit its config.json. Download the model again.") from error


class _Encoder(nn.Module):
    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(_Layer(config) for _ in range(config.num_hidden_layers)))

    def forward(self, x: Tensor) -> Tensor:
        """``x`` and the result are ``(batch, positions, width)``, here and in each layer."""
        return self.layers(x)


class _Layer(nn.Module):
    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        self.layer_norm1 = _norm(config)
        self.self_attn = _SelfAttention(config)
        self.layer_norm2 = _norm(config)
        self.mlp = _MLP(config)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.self_attn(self.layer_norm1(x))
        return x + self.mlp(self.layer_norm2(x))


class _SelfAttention(nn.Module):
    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.num_heads = config.num_attention_heads
        self.k_proj, self.v_proj, self.q_proj, self.out_proj = (Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            project(x).unflatten(2, (self.num_heads, -1)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        return self.out_proj(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


class _MLP(nn.Module):
    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        self.fc1 = LinearWithGELU(config.hidden_size, config.intermediate_size)
        self.fc2 = Linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.fc1(x))


class _AttentionPooling(nn.Module):
    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        self.probe = nn.Parameter(torch.empty(1, 1, config.hidden_size))
        self.attention = nn.MultiheadAttention(config.hidden_size, config.num_attention_heads, batch_first=True)
        self.layernorm = _norm(config)
        self.mlp = _MLP(config)

    def forward(self, x: Tensor) -> Tensor:
        """Pool ``(batch, positions, width)`` to ``(batch, width)``."""
        pooled, _ = self.attention(self.probe.expand(x.shape[0], -1, -1), x, x)
        return (pooled + self.mlp(self.layernorm(pooled)))[:, 0]


def _norm(config: TowerConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, config.layer_norm_eps)


def _table(rows: int, width: int) -> nn.Embedding:
    """Make an embedding with no values yet. Drawing them on the meta device would import torch's compiler."""
    return nn.Embedding.from_pretrained(torch.empty(rows, width))
