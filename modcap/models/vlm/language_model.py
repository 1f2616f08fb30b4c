"""A pretrained language model as a decoder, and its tuning by low-rank adaptation (LoRA; Hu et al. 2022)."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modcap.downloads.resources import Resource
from modcap.errors import ConfigError, require
from modcap.models.cpu import use_fast_linear_layers
from modcap.models.decoders.base import Decoder, State, all_features
from modcap.models.decoders.packed import KeysValues, Packing
from modcap.models.onnx.exporter import Trace
from modcap.models.pretrained import Pretrained, full_weight
from modcap.models.vlm.cached_layers import read_by_graph, trace_layers
from modcap.models.vlm.hub_model import HubModel
from modcap.models.vlm.learned_prompt import LearnedPrompt
from modcap.models.vlm.shared_prefix import CaptionsInLine, Memory, attend_with_memory, by_image, by_row
from modcap.registry import DECODERS
from modcap.structures import Visual
from modcap.text.subwords import Subwords
from modcap.text.vocabulary import END, SPECIAL, START, Vocabulary
from modcap.utils.console import log
from modcap.utils.devices import send
from modcap.utils.files import content_digest, digest

_MAX_PROMPT_TOKENS = 2000
_TEXT_TEMPLATE = "<image>{prompt}\n"
_NEVER = -1e4  # The logit of a token that the model does not have. Unlike -inf, it leaves every loss finite.


@DECODERS.register_module()
class LanguageModel(Decoder, Pretrained):
    """A pretrained language model that reads the image's features as tokens, then a prompt. It needs the ``hf`` extra.

    The image and the prompt are a prefix, which all of an image's captions or beams share. The vocabulary must be the
    model's own: ``Subwords`` with the same ``weights``.

    Args:
        weights: A vision-language or a text-only model on the Hugging Face Hub, a folder that holds one, or ``None``
            for random weights.
        revision: A branch, a tag or a commit of the weights on the Hub; by default the main branch.
        prompt: What the model is asked.
        template: All the text before the caption, with ``<image>`` and ``{prompt}`` in it; by default the family's.
            It may begin with ``{bos}``, the model's first token.
        architecture: The model's ``config.json``. By default, from ``weights``.
        dim: Given by ``model.dim``, if that is set: features of this width get a learned projection to the model's.
        learned_tokens: So many of the last tokens before the caption have an offset added to their embeddings, which
            ``prompt_tuning`` learns. Another prompt that is given for one call has none.
        learned_prompt: Start from the offsets of this name that ship with modcap, which set ``learned_tokens``. With
            other weights or another text than they were learned on, the plain prompt is used.
    """

    loading_arguments = ("weights", "revision", "learned_prompt")
    runs_under_autocast = True

    def __init__(
        self,
        vocabulary: Vocabulary,
        weights: str | None = "HuggingFaceTB/SmolVLM-256M-Instruct",
        revision: str | None = None,
        prompt: str = "Describe the image in one short sentence.",
        template: str | None = None,
        architecture: dict[str, Any] | None = None,
        dim: int | None = None,
        grid_dim: int | None = None,
        region_dim: int | None = None,
        learned_tokens: int = 0,
        learned_prompt: str | None = None,
    ) -> None:
        super().__init__()
        self.hub_model = HubModel(weights, revision, architecture)
        family = self.hub_model.family
        if family and not (template or architecture or family.fits_chat_template(self.hub_model.chat_template())):
            raise ValueError(
                f"{weights} does not have the chat template of {type(family).__name__}, so how to ask it is unknown. "
                "Choose another model, or give its text as model.decoder.template in a config such as vlm/published."
            )
        self.template = template or (family.template if family else _TEXT_TEMPLATE)
        if self.template.count("<image>") != 1:
            raise ValueError("the template must have <image> once.")
        self.vocabulary: Any = vocabulary
        self.prompt = prompt
        self.network, self.classifier = _text_modules(self.hub_model.build())
        _share_prefixes(self.network)
        use_fast_linear_layers(self)
        width = self.network.config.hidden_size
        if dim is None and {grid_dim, region_dim} - {None, width}:
            raise ValueError(f"the model reads features {width} wide. Set model.dim to give these a projection.")
        self.project = nn.Identity() if dim is None else _projection(dim, width)
        self._shipped = LearnedPrompt.shipped(learned_prompt) if learned_prompt else None
        self.learned_tokens = len(self._shipped.offsets) if self._shipped else learned_tokens
        if not 0 <= self.learned_tokens <= _MAX_PROMPT_TOKENS:
            raise ValueError(f"expected 0 <= learned_tokens <= {_MAX_PROMPT_TOKENS}, not {learned_tokens}.")
        if self.learned_tokens:
            self.offsets = nn.Parameter(torch.zeros(self.learned_tokens, width), requires_grad=False)

    def downloads(self) -> list[Resource]:
        if self.hub_model.weights and not (isinstance(self.vocabulary, Subwords) and self.vocabulary.weights):
            own = f'dict(type="Subwords", weights="{self.hub_model.weights}")'
            raise ConfigError(f"a pretrained language model needs its own tokens. Set vocabulary = {own}.")
        return self.hub_model.downloads()

    def load_pretrained(self) -> None:
        if self.hub_model.weights:
            for own, loaded in zip((self.network, self.classifier), _text_modules(self.hub_model.load()), strict=True):
                own.load_state_dict(loaded.state_dict())
        self.load_learned_prompt()

    def load_learned_prompt(self) -> None:
        """Take the offsets that ``learned_prompt`` names, once, if they fit this model."""
        shipped, self._shipped = self._shipped, None
        if shipped and shipped.learned_on == self.prompt_fingerprint():
            self.offsets.data.copy_(shipped.offsets)
        elif shipped:
            log(
                f"The learned prompt was made for other weights than those of {self.hub_model.name} now, "
                "or for another text. Using the plain prompt."
            )

    def prompt_fingerprint(self) -> str:
        """Hash all that a learned prompt depends on: the published weights and the text."""
        files = (file.fetch() for file in self.hub_model.downloads())
        return digest([[content_digest(f) for f in files if f.suffix == ".safetensors"], self.template, self.prompt])

    def portable_spec(self) -> dict[str, Any]:
        settings = {"architecture": self.hub_model.architecture, "template": self.template, "prompt": self.prompt}
        learned = {"learned_tokens": self.learned_tokens} if self.learned_tokens else {}
        return super().portable_spec() | settings | learned

    def traces(self) -> dict[str, Trace]:
        tokens, hidden = torch.zeros(2, dtype=torch.long), torch.zeros(1, 2, self.network.config.hidden_size)
        embedding = self.network.get_input_embeddings()
        return {
            "embedding": Trace(embedding, {"tokens": tokens}, ["embeddings"], {"tokens": {0: "tokens"}}, None),
            "layers": trace_layers(self.network, self.hub_model.architecture),
            "classifier": Trace(self.classifier, {"hidden": hidden}, ["logits"], {"hidden": {1: "tokens"}}, None),
        }

    def with_prompt(self, prompt: str) -> "LanguageModel":
        """Give a decoder that shares these weights and is asked ``prompt``, in place of any learned one."""
        steered = copy.copy(self)
        steered.prompt, steered.learned_tokens = prompt, 0
        return steered

    def forward(self, visual: Visual, tokens: Tensor) -> Tensor:
        return self.logits_at(visual, tokens, torch.ones_like(tokens, dtype=torch.bool)).unflatten(0, tokens.shape)

    def logits_at(self, visual: Visual, tokens: Tensor, keep: Tensor) -> Tensor:
        line = CaptionsInLine(keep, visual.images)
        packing = Packing.of(line.real)  # It waits for the device, which costs least before the layers are queued.
        return self._logits(packing.pack(self._teacher_forced(visual, tokens, line, None)))

    def attention(self, visual: Visual, tokens: Tensor) -> Tensor:
        maps: list[Tensor] = []
        self._teacher_forced(visual, tokens, CaptionsInLine(torch.ones_like(tokens), visual.images), maps)
        first = len(self._prompt_tokens()[0])
        on_image = torch.stack(maps).float().mean(dim=0)[..., first : first + all_features(visual)[0].shape[1]]
        return F.normalize(on_image, p=1, dim=-1).reshape(*tokens.shape, -1)

    def start(self, visual: Visual) -> State:
        """Read the prefix. ``shared`` has its keys and values, and which tokens are real; ``own`` has each row's."""
        features, mask = all_features(visual)
        before, after = (send(torch.tensor(part, dtype=torch.long), visual.device) for part in self._prompt_tokens())
        # The prompt's last token stands in for the start token.
        text = [part.expand(visual.images, -1, -1) for part in (self._embed(before), self._embed_prompt(after[:-1]))]
        image = torch.cat([text[0], self.project(features).to(text[0].dtype)], dim=1)
        real = features.new_ones(features.shape[:2], dtype=torch.bool) if mask is None else mask
        real = F.pad(real, (len(before), len(after) - 1), value=True)
        prefix = self._read_prefix(image, text[1], real)
        nothing_yet = [(keys[:, :, :0], values[:, :, :0]) for keys, values in prefix]
        return State((prefix, real, after[-1].expand(visual.images, 1)), nothing_yet)

    def _read_prefix(self, image: Tensor, prompt: Tensor, real: Tensor) -> list[KeysValues]:
        """Give each layer's keys and values for the embeddings up to the image's last, and for those after them."""
        positions, first = real.cumsum(dim=1) - 1, Memory()
        visible = real.new_ones(real.shape[1], real.shape[1]).tril() & real[:, None]
        if not (self.learned_tokens and prompt.requires_grad and prompt.shape[1]):
            self._read(torch.cat([image, prompt], dim=1), positions, visible, first)
            return first.made
        # In a pass of their own, the image's tokens are spared the backward pass of prompt tuning.
        length = image.shape[1]
        self._read(image, positions[:, :length], visible[:, :length, :length], first)
        second = Memory([[layer] for layer in first.made])
        self._read(prompt, positions[:, length:], visible[:, length:], second)
        layers = zip(first.made, second.made, strict=True)
        return [(torch.cat([a[0], b[0]], dim=2), torch.cat([a[1], b[1]], dim=2)) for a, b in layers]

    def step(self, state: State, token: Tensor) -> tuple[Tensor, State]:
        (prefix, real, _), pasts = state
        images, length = len(real), pasts[0][0].shape[2]
        tokens = token.reshape(images, -1)
        itself = torch.eye(tokens.shape[1], dtype=torch.bool, device=token.device).expand(images, -1, -1)
        own = [(by_image(keys, images), by_image(values, images)) for keys, values in pasts]
        memory = Memory([list(pieces) for pieces in zip(prefix, own, strict=True)])
        visible = torch.cat([itself.repeat_interleave(length, dim=2), itself], dim=2)
        hidden = self._after_prefix(state, tokens, torch.full_like(tokens, length), visible, memory)
        longer = [
            (torch.cat([keys, by_row(key)], dim=2), torch.cat([values, by_row(value)], dim=2))
            for (keys, values), (key, value) in zip(pasts, memory.made, strict=True)
        ]
        return self._logits(hidden.flatten(0, 1)), State(state.shared, longer)

    def _teacher_forced(
        self, visual: Visual, tokens: Tensor, line: CaptionsInLine, maps: list[Tensor] | None
    ) -> Tensor:
        state = self.start(visual)
        memory = Memory([[layer] for layer in state.shared[0]], maps=maps)
        return self._after_prefix(state, line.line_up(tokens), line.positions, line.visible, memory)

    def _after_prefix(self, state: State, tokens: Tensor, positions: Tensor, visible: Tensor, memory: Memory) -> Tensor:
        """Give the last layer's output for ``tokens``, ``(images, tokens)``. They see the prefix and ``visible``."""
        _, real, start = state.shared
        visible = torch.cat([real[:, None].expand(-1, tokens.shape[1], -1), visible], dim=2)
        embeddings = self._embed(tokens.where(tokens != START, start))
        return self._read(embeddings, real.sum(dim=1, keepdim=True) + positions, visible, memory)

    def _read(self, embeddings: Tensor, positions: Tensor, visible: Tensor, memory: Memory) -> Tensor:
        if self.graphs:
            return read_by_graph(self.graphs["layers"], self.network, embeddings, positions, visible, memory)
        inputs = {"inputs_embeds": embeddings, "position_ids": positions, "attention_mask": visible[:, None]}
        return self.network(**inputs, use_cache=False, memory=memory)[0]

    # The model's own number for a token is four less than the vocabulary's, which begins with the special tokens.

    def _embed(self, tokens: Tensor) -> Tensor:
        own = (tokens - len(SPECIAL)).clamp(min=0)
        if self.graphs:
            return self.graphs["embedding"](own.flatten())[0].unflatten(0, own.shape)
        return self.network.get_input_embeddings()(own)

    def _embed_prompt(self, tokens: Tensor) -> Tensor:
        """Embed the tokens after the image, and add the learned offsets to the last of them."""
        if not self.learned_tokens:
            return self._embed(tokens)
        return self._embed(tokens) + F.pad(self.offsets, (0, 0, len(tokens) - self.learned_tokens, 0))

    def _logits(self, hidden: Tensor) -> Tensor:
        """Give logits ``(tokens, vocabulary)``, in which the model's end markers have become the end token."""
        own = self.graphs["classifier"](hidden[None])[0][0] if self.graphs else self.classifier(hidden)
        logits = F.pad(own[:, : len(self.vocabulary) - len(SPECIAL)], (len(SPECIAL), 0), value=_NEVER)
        markers = self._end_markers()
        # A list as an index would be copied to the device, with a wait.
        logits[:, END] = torch.stack([logits[:, marker] for marker in markers], dim=1).logsumexp(dim=1)
        for marker in markers:
            logits[:, marker] = _NEVER
        return logits

    def _end_markers(self) -> list[int]:
        """Give the tokens that end a text: the family's, or else those of the model's config."""
        family, own = self.hub_model.family, self.network.config.eos_token_id
        if family and (marker := self.vocabulary.marker(family.end_marker)) is not None:
            return [marker]
        if own in (None, []) or (family and self.template == family.template):
            raise ConfigError("the vocabulary has no token with which this language model ends a text.")
        return sorted({token + len(SPECIAL) for token in (own if isinstance(own, list) else [own])})

    def _prompt_tokens(self) -> tuple[list[int], list[int]]:
        """Give the tokens before the image, and those after it."""
        text = self.template.removeprefix("{bos}").replace("{prompt}", self.prompt.replace("<image>", ""))
        if (image := self.vocabulary.marker("<image>")) is None:
            before, after = map(self.vocabulary.encode_prompt, text.split("<image>", 1))
        else:
            tokens = self.vocabulary.encode_prompt(text)
            before, after = tokens[: tokens.index(image)], tokens[tokens.index(image) + 1 :]
        # Written into the text, this marker would cost the first word the space that SentencePiece gives it.
        if self.template.startswith("{bos}") and (bos := self.network.config.bos_token_id) is not None:
            before = [bos + len(SPECIAL), *before]
        if not after or len(before) + len(after) > _MAX_PROMPT_TOKENS:
            raise ConfigError(f"the prompt must end in text, and have at most {_MAX_PROMPT_TOKENS} tokens.")
        return before, after


class LoRA:
    """The config's ``lora``: adapters on every linear layer of the language model. It needs the ``hf`` extra.

    Args:
        rank: The inner width of each adapter.
        alpha: An adapter's output is scaled by ``alpha / rank``; by default 2.
        dropout: On each adapter's input.
    """

    def __init__(self, decoder: nn.Module, rank: int = 16, alpha: float | None = None, dropout: float = 0.0) -> None:
        if not isinstance(decoder, LanguageModel):
            raise ValueError(f"it adapts a LanguageModel, not a {type(decoder).__name__}. Set lora=None.")
        if rank < 1 or not 0 <= dropout < 1:
            raise ValueError("expected rank >= 1 and 0 <= dropout < 1.")
        require("hf", "LoRA")
        self.decoder = decoder
        self.settings = {"r": rank, "lora_alpha": 2 * rank if alpha is None else alpha, "lora_dropout": dropout}

    def attach(self) -> None:
        """Freeze the language model, and add the adapters to it."""
        from peft import LoraConfig, LoraModel

        self.decoder.classifier.requires_grad_(False)
        config = LoraConfig(target_modules="all-linear", **self.settings)
        self._adapted = LoraModel(self.decoder.network, config, "default")

    @torch.no_grad()
    def merge(self) -> None:
        """Add what the adapters have learned to the weights, which leaves a plain model of the first size."""
        from peft.tuners.lora import LoraLayer

        for layer in self.decoder.network.modules():
            # In a weight of 16 bits, rounding would take most of what is added.
            if isinstance(layer, LoraLayer) and (weight := full_weight(layer.get_base_layer())) is not None:
                weight += layer.get_delta_weight("default").cpu()
        self._adapted.merge_and_unload()


def _text_modules(model: Any) -> tuple[Any, nn.Module]:
    """Give a ``transformers`` model's stack of language layers, and its output layer."""
    return model.get_decoder(), model.get_output_embeddings()


def _share_prefixes(network: Any) -> None:
    from transformers import AttentionInterface

    AttentionInterface.register("modcap_shared_prefix", attend_with_memory)
    network.set_attn_implementation("modcap_shared_prefix")


def _projection(dim: int, width: int) -> nn.Module:
    """Make a linear layer whose output starts near the size of a word's embedding, a tenth of an encoder's output."""
    layer = nn.Linear(dim, width)
    nn.init.normal_(layer.weight, std=0.1 / dim**0.5)
    return layer
