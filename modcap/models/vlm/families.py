"""A family holds what differs from one kind of vision-language model to the next."""

import math
import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import jinja2
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from modcap.models.vlm.image_processor import ImageProcessor, Resizing
from modcap.models.vlm.token_merging import MergingLayers
from modcap.registry import VLM_FAMILIES

# With these words a chat template looks into its messages. Any other in its strings may end up in the prompt.
_MESSAGE_WORDS = {"role", "system", "user", "assistant", "content", "type", "text", "image", "video", "equalto"}


class Family(ABC):
    """Base of the families. Register one under the ``model_type`` that its models' ``config.json`` has.

    Attributes:
        template: The text before a caption. ``<image>`` stands for the image's tokens, and ``{prompt}`` for the prompt.
            It may begin with ``{bos}``, the token that the model's tokeniser puts before a text.
        end_marker: The token with which the model ends an answer.
        vision_types: The ``model_type`` that its vision tower may have.
        resampling: How an image is resized to the tower's square.
    """

    template: ClassVar[str]
    end_marker: ClassVar[str]
    vision_types: ClassVar[tuple[str, ...]]
    resampling: ClassVar[Image.Resampling] = Image.Resampling.BICUBIC

    @abstractmethod
    def vision_modules(self, model: Any) -> dict[str, nn.Module]:
        """Give the modules of a ``transformers`` model that ``image_tokens`` needs, by any names."""

    @abstractmethod
    def image_tokens(self, modules: nn.ModuleDict, config: Any, pixels: Tensor) -> Tensor:
        """Turn standardised ``pixels`` into the language model's input: ``(batch, side * side, dim)``, row by row."""

    def merge_tokens(self, modules: nn.ModuleDict, share: float) -> None:
        """Make the tower merge this share of its patches. Only model folders of earlier releases ask for that."""
        raise ValueError(f"a {type(self).__name__} tower cannot merge its tokens. Leave merged_share out.")

    def smaller_side(self, config: Any, limit: int) -> int:
        """Give the side nearest to ``limit`` of the squares that ``image_tokens`` takes. By default it takes one."""
        return config.vision_config.image_size

    def check_config(self, config: Any, name: str) -> None:  # noqa: B027
        """Raise ``ValueError`` if ``image_tokens`` would not give the tokens of the published model ``name``."""

    def fits_chat_template(self, source: str | None) -> bool:
        """Tell whether ``template`` is right for a published model that has this chat template, or none."""
        return True

    def resizing(self, processor: ImageProcessor, side: int) -> Resizing:
        """Say how a published model's images become squares of this side. By default they are squashed."""
        return Resizing(self.resampling)


@VLM_FAMILIES.register_module(["idefics3", "smolvlm"])
class SmolVLM(Family):
    """SmolVLM: a SigLIP tower, whose patches are joined into a sixteenth as many tokens."""

    template = (
        "<|im_start|>User:<fake_token_around_image><global-img><image><fake_token_around_image>"
        "{prompt}<end_of_utterance>\nAssistant:"
    )
    end_marker = "<end_of_utterance>"
    vision_types = ("idefics3", "idefics3_vision", "smolvlm_vision")
    resampling = Image.Resampling.LANCZOS

    def vision_modules(self, model: Any) -> dict[str, nn.Module]:
        return {"tower": model.model.vision_model, "connector": model.model.connector}

    def image_tokens(self, modules: nn.ModuleDict, config: Any, pixels: Tensor) -> Tensor:
        tower: Any = modules["tower"]
        if pixels.shape[-1] == config.vision_config.image_size:
            return modules["connector"](tower(pixels)[0])
        # A smaller image has fewer patches. The positions are scaled down to those, and the result is scaled up again.
        patches, full = tower.embeddings.patch_embedding(pixels), tower.embeddings.num_patches_per_side
        positions = _scaled(tower.embeddings.position_embedding.weight[None], patches.shape[-1], "bicubic")
        seen = tower.post_layernorm(tower.encoder(inputs_embeds=patches.flatten(2).mT + positions)[0])
        return modules["connector"](_scaled(seen, full, "bilinear"))

    def smaller_side(self, config: Any, limit: int) -> int:
        patch = config.vision_config.patch_size
        return min(config.vision_config.image_size, max(1, limit // patch) * patch)

    def merge_tokens(self, modules: nn.ModuleDict, share: float) -> None:
        tower: Any = modules["tower"]
        tower.encoder = MergingLayers(tower.encoder.layers, share)

    def fits_chat_template(self, source: str | None) -> bool:
        return source is None or _has_words_of(source, self)


@VLM_FAMILIES.register_module("llava")
class LLaVA(Family):
    """LLaVA 1.5: the patches of a late layer of a CLIP or SigLIP tower, through a two-layer projector."""

    template = "{bos}USER: <image>\n{prompt} ASSISTANT:"
    end_marker = "</s>"
    vision_types = ("clip_vision_model", "siglip_vision_model")

    def vision_modules(self, model: Any) -> dict[str, nn.Module]:
        return {"tower": model.model.vision_tower, "projector": model.model.multi_modal_projector}

    def image_tokens(self, modules: nn.ModuleDict, config: Any, pixels: Tensor) -> Tensor:
        states = modules["tower"](pixels, output_hidden_states=True).hidden_states
        layers = config.vision_feature_layer
        tokens = states[layers] if isinstance(layers, int) else torch.cat([states[layer] for layer in layers], dim=-1)
        patches = (pixels.shape[-1] // config.vision_config.patch_size) ** 2
        return modules["projector"](tokens[:, -patches:])

    def check_config(self, config: Any, name: str) -> None:
        # "default" drops the first token, which is CLIP's class token. SigLIP has none.
        all_patches = "default" if config.vision_config.model_type == "clip_vision_model" else "full"
        if config.vision_feature_select_strategy != all_patches:
            raise ValueError(
                f"{name} does not read exactly its tower's patches, which is not supported: its "
                f'vision_feature_select_strategy is "{config.vision_feature_select_strategy}". Choose another model.'
            )

    def fits_chat_template(self, source: str | None) -> bool:
        """Require a matching chat template, as models of this type are built on many language models."""
        return source is not None and _has_words_of(source, self)

    def resizing(self, processor: ImageProcessor, side: int) -> Resizing:
        return processor.resizing(side)


def _scaled(grid: Tensor, side: int, mode: str) -> Tensor:
    """Resample a square grid, ``(batch, positions, dim)``, to ``side * side`` positions."""
    square = grid.mT.unflatten(2, (math.isqrt(grid.shape[1]), -1))
    return F.interpolate(square, side, mode=mode).flatten(2).mT.contiguous()


def _has_words_of(source: str, family: Family) -> bool:
    """Tell whether a chat template opens the answer as the family's text does, and has no word that this lacks.

    The template is only split into tokens, and never run.
    """
    try:
        texts = [text for _, kind, text in jinja2.Environment().lex(source) if kind in ("data", "string")]
    except jinja2.TemplateSyntaxError:
        return False
    words = set(re.findall(r"\w+", " ".join(texts).replace("\\n", " ")))
    own = re.findall(r"\w+", family.end_marker + family.template)
    return own[-1] in words and words <= {*own, *_MESSAGE_WORDS}
