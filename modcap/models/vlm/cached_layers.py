"""A language model's layers as one ONNX graph, with a cache of keys and values. It reads a prefix and a step alike.

``transformers``' own code gives several times the nodes, which are slow to step. And as the layers differ only in their
weights, one is traced for all, which takes seconds in place of minutes.
"""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modcap.models.onnx.exporter import Trace
from modcap.models.onnx.runtime import Graph
from modcap.models.vlm.shared_prefix import Memory

_OPSET = 23  # That has RMSNormalization and RotaryEmbedding.
_LAYER = "modcap::Layer"
_TOKENS_AT_ONCE = 256  # More are no faster, and ONNX Runtime keeps the memory of its largest pass.
_IMAGES, _TOKENS, _CACHED = 2, 5, {"prefix": 7, "earlier": 3}  # The lengths in the examples that are traced.


class _Layers(nn.Module):
    """The layers of a Llama or a Qwen2. It is only for tracing, as each layer is a stand-in for ``_Layer``'s graph."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.layers, self.norm, self.rotary = network.layers, network.norm, network.rotary_emb
        self.key_heads, self.heads_per_key, self.width = _heads(network)

    def forward(self, embeddings: Tensor, positions: Tensor, visible: Tensor, *cache: Tensor) -> tuple[Tensor, ...]:
        """Read each image's new tokens.

        Args:
            embeddings: ``(images, tokens, dim)``.
            positions: ``(images, tokens)``.
            visible: ``(images, tokens, prefix + earlier + tokens)``, ``True`` for the keys that a token may see.
            *cache: For each layer, the keys and values of the prefix, and then those of the captions' earlier tokens.
                Each is ``(images, key heads, length, head width)``, and may be of length 0.

        Returns:
            The last layer's output ``(images, tokens, dim)``; the mean attention of all heads and layers, shaped like
            ``visible``; and each layer's keys and values for the new tokens.
        """
        cos, sin = (part[..., : self.width // 2] for part in self.rotary(embeddings, positions))
        mask = torch.where(visible, 0.0, -1e30)[:, None, :, None].expand(-1, -1, -1, self.heads_per_key, -1)
        mask, (images, tokens, _) = mask.flatten(2, 3), embeddings.shape
        new = (images, self.key_heads, tokens, self.width)
        shapes = [embeddings.shape, (images, self.key_heads, *mask.shape[2:]), new, new]
        x, maps, made = embeddings, [], []
        for number, layer in enumerate(self.layers):
            inputs = [x, cos, sin, mask, *cache[4 * number : 4 * number + 4], *layer.parameters()]
            x, weights, *own = torch.onnx.ops.symbolic_multi_out(_LAYER, inputs, dtypes=[x.dtype] * 4, shapes=shapes)
            maps.append(weights)
            made += own
        total = sum(maps[1:], maps[0]).unflatten(2, (-1, self.heads_per_key))
        return _rms_norm(self.norm, x), total.mean(dim=(1, 3)) / len(self.layers), *made


class _Layer(nn.Module):
    """The first layer. The heads that share their keys ask as one, which makes fewer and larger products."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.layer = network.layers[0]
        self.key_heads, self.heads_per_key, self.width = _heads(network)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, *cache: Tensor) -> tuple[Tensor, ...]:
        """Give its output, its attention, and the new keys and values.

        ``mask`` is added to the scores, and is ``(images, 1, tokens * heads per key, keys)``.
        """
        layer, attention, by_key_head = self.layer, self.layer.self_attn, (x.shape[0], self.key_heads, -1)
        normed = _rms_norm(layer.input_layernorm, x)
        query = self._split(self._rotated(attention.q_proj(normed), cos, sin))
        key = self._split(self._rotated(attention.k_proj(normed), cos, sin))
        value = self._split(attention.v_proj(normed))
        keys, values = torch.cat([*cache[::2], key], dim=2), torch.cat([*cache[1::2], value], dim=2)
        weights = (query.reshape(*by_key_head, self.width) @ keys.mT * attention.scaling + mask).softmax(dim=-1)
        attended = (weights @ values).view(*by_key_head, self.heads_per_key * self.width)
        x = x + attention.o_proj(attended.transpose(1, 2).flatten(2))
        return x + layer.mlp(_rms_norm(layer.post_attention_layernorm, x)), weights, key, value

    def _rotated(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return torch.onnx.ops.rotary_embedding(x, cos, sin, num_heads=x.shape[-1] // self.width)

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.key_heads, -1)).transpose(1, 2)


class _AnyLayer(nn.Module):
    """``_Layer``, with its weights as further inputs."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.first = _Layer(network)
        self.names = [name for name, _ in self.first.named_parameters()]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        count = len(inputs) - len(self.names)
        return torch.func.functional_call(
            self.first, dict(zip(self.names, inputs[count:], strict=True)), inputs[:count]
        )


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _heads(network: Any) -> tuple[int, int, int]:
    """Give the number of key heads, how many heads share each, and a head's width."""
    attention = network.layers[0].self_attn
    return network.config.num_key_value_heads, attention.num_key_value_groups, attention.head_dim


def trace_layers(network: Any, settings: Any) -> Trace:
    """Describe the graph of a ``transformers`` model's stack of language layers."""
    inputs = {
        "embeddings": torch.zeros(_IMAGES, _TOKENS, network.config.hidden_size),
        "positions": torch.zeros(_IMAGES, _TOKENS, dtype=torch.long),
        "visible": torch.ones(_IMAGES, _TOKENS, sum(_CACHED.values()) + _TOKENS, dtype=torch.bool),
    }
    axes = {name: {0: "images", 1: "tokens"} for name in inputs}
    axes["visible"][2] = "keys"
    outputs = ["hidden", "attention"]
    for number in range(len(network.layers)):
        cache, cache_axes = _example_cache(network, f"_{number}")
        inputs, axes = inputs | cache, axes | cache_axes
        outputs += [f"keys_{number}", f"values_{number}"]
    return Trace(_Layers(network), inputs, outputs, axes, settings, _OPSET, {_LAYER: _trace_layer(network)})


def _trace_layer(network: Any) -> Trace:
    _, heads_per_key, width = _heads(network)
    inputs = {"x": torch.zeros(_IMAGES, _TOKENS, network.config.hidden_size)}
    inputs |= {name: torch.zeros(_IMAGES, _TOKENS, width // 2) for name in ("cos", "sin")}
    axes = {name: {0: "images", 1: "tokens"} for name in inputs} | {"mask": {0: "images", 2: "queries", 3: "keys"}}
    inputs["mask"] = torch.zeros(_IMAGES, 1, _TOKENS * heads_per_key, sum(_CACHED.values()) + _TOKENS)
    cache, cache_axes = _example_cache(network, "")
    inputs |= cache | {name: torch.empty(weight.shape) for name, weight in network.layers[0].named_parameters()}
    return Trace(_AnyLayer(network), inputs, ["y", "weights", "key", "value"], axes | cache_axes, None, _OPSET)


def _example_cache(network: Any, suffix: str) -> tuple[dict[str, Tensor], dict[str, dict[int, str]]]:
    """Give one layer's four inputs for its cache, and their axes."""
    (key_heads, _, width), inputs, axes = _heads(network), {}, {}
    for (piece, length), kind in product(_CACHED.items(), ("keys", "values")):
        name = f"{piece}_{kind}{suffix}"
        inputs[name], axes[name] = torch.zeros(_IMAGES, key_heads, length, width), {0: "images", 2: piece}
    return inputs, axes


def read_by_graph(
    graph: Graph, network: Any, embeddings: Tensor, positions: Tensor, visible: Tensor, memory: Memory
) -> Tensor:
    """Do with the graph what a pass through ``network`` does with ``attend_with_memory``."""
    key_heads, _, width = _heads(network)
    nothing = (torch.empty(len(embeddings), key_heads, 0, width),) * 2
    cache: list[Tensor] = []
    for pieces in memory.earlier or [[]] * len(network.layers):
        prefix, earlier, *_ = *pieces, nothing, nothing
        cache += [*prefix, *earlier]
    images_at_once = max(1, _TOKENS_AT_ONCE // embeddings.shape[1])
    shares = zip(*(each.split(images_at_once) for each in (embeddings, positions, visible, *cache)), strict=True)
    hidden, attention, *made = map(torch.cat, zip(*(graph(*share) for share in shares), strict=True))
    memory.made += zip(made[::2], made[1::2], strict=True)
    if memory.maps is not None:
        memory.maps.append(attention)
    return hidden
