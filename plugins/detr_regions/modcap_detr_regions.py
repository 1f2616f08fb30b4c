"""Region features from DETR (Carion et al. 2020)."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights
from torchvision.ops import box_convert

from modcap import ModcapError
from modcap.downloads import Resource
from modcap.models import Backbone, model_files, normalize
from modcap.registry import BACKBONES
from modcap.structures import Visual

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# DETR numbers COCO's classes as torchvision's detectors do, with gaps.
_COCO_CLASSES = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
# Other text in a DetrConfig can make transformers fetch a model or a kernel by name, and run its code.
_SAFE_TEXT = (
    "activation_function",
    "position_embedding_type",
    "hidden_act",
    "layer_type",
    "out_features",
    "stage_names",
)
# These change what a DETR computes, though its weights would still load.
_SAME_SHAPES = ("dilation", "activation_function", "encoder_attention_heads", "decoder_attention_heads")
_TIMM_NAME = r"[\w.]+"  # With no "hf-hub:" and no slash.


@BACKBONES.register_module()
class DetrRegions(Backbone):
    """DETR's most confident object queries as regions.

    Args:
        weights: A model on the Hugging Face Hub, a folder that holds one, or ``None`` for random weights.
        image_size: Side of the input.
        max_regions: The most confident queries are kept, up to this many.
        min_score: Less confident ones are dropped.
        architecture: Arguments of ``DetrConfig``, where the model is not shaped like ``detr-resnet-50``.
        revision: A branch, a tag or a commit of the weights on the Hub; by default the main branch.
    """

    loading_arguments = ("weights", "revision")

    def __init__(
        self,
        weights: str | None = "facebook/detr-resnet-50",
        image_size: int = 512,
        max_regions: int = 20,
        min_score: float = 0.05,
        architecture: dict[str, Any] | None = None,
        revision: str | None = None,
    ) -> None:
        # Every modcap command imports every installed plugin, so what is slow to import waits until here.
        from transformers import DetrConfig, DetrForObjectDetection

        super().__init__()
        self.weights, self.image_size, self.max_regions, self.min_score = weights, image_size, max_regions, min_score
        self.revision = revision
        config = DetrConfig(**{"num_labels": 91, **(architecture or {})})
        if not 1 <= max_regions <= config.num_queries:
            raise ValueError(f"max_regions must lie between 1 and DETR's {config.num_queries} queries.")
        self.detr = DetrForObjectDetection(config).to(memory_format=torch.channels_last)
        self.dim = config.d_model
        if "id2label" in (architecture or {}):
            self.class_names = [str(config.id2label.get(number, number)) for number in range(config.num_labels)]
        elif config.num_labels == len(_COCO_CLASSES):
            self.class_names = _COCO_CLASSES
        # DETR's frozen batch norm is several passes over each map. In evaluation mode, torch's does the same in one.
        for name, module in list(self.detr.named_modules()):
            if type(module).__name__ == "DetrFrozenBatchNorm2d":
                self.detr.set_submodule(name, nn.BatchNorm2d(len(module.weight)))

    @classmethod
    def check_stored(cls, spec: dict[str, Any]) -> None:
        _check_architecture(spec.get("architecture") or {})

    def downloads(self) -> list[Resource]:
        return model_files(self.weights, self.revision, "config.json", "model.safetensors")

    def load_pretrained(self) -> None:
        from transformers import logging

        if self.weights is None:
            return
        files = [file.fetch() for file in self.downloads()]
        # The published file has batch norm's step counters, which transformers would list as unexpected.
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        published = type(self.detr).from_pretrained(files[0].parent, use_safetensors=True)
        for key in _SAME_SHAPES:
            if (wanted := getattr(published.config, key, None)) != getattr(self.detr.config, key, None):
                raise ModcapError(f"{self.weights} has {key}={wanted!r}. Set that in DetrRegions' architecture.")
        self.detr.load_state_dict(published.state_dict())

    def why_no_regions(self) -> str:
        return f"No query has a score of {self.min_score:g}. Lower its min_score, or check its weights."

    def forward(self, pixels: Tensor) -> Visual:
        """``pixels`` are bytes ``(batch, 3, height, width)``."""
        found = self.detr(normalize(pixels, IMAGENET_MEAN, IMAGENET_STD))
        scores, labels = found.logits.float().softmax(dim=-1)[..., :-1].max(dim=-1)  # The last class is "no object".
        scores, best = scores.topk(self.max_regions)
        image = torch.arange(len(pixels), device=pixels.device)[:, None]
        return Visual(
            regions=found.last_hidden_state[image, best],
            mask=scores >= self.min_score,
            boxes=box_convert(found.pred_boxes[image, best].float(), "cxcywh", "xyxy").clamp(0, 1),
            labels=labels[image, best],
            scores=scores,
        )


def _check_architecture(architecture: dict[str, Any]) -> None:
    """Allow sizes, the names of activations and labels, and a backbone that is a ResNet or is built by timm."""
    for key, value in architecture.items():
        if key in ("backbone_config", "backbone_kwargs") and isinstance(value, dict):
            _check_architecture(value)
            continue
        if key == "backbone":
            allowed = value is None or (
                re.fullmatch(_TIMM_NAME, str(value)) and architecture.get("use_timm_backbone", True)
            )
        elif key == "model_type":
            allowed = value in ("detr", "resnet", "timm_backbone")
        else:
            items = value if isinstance(value, list | tuple) else [value]
            is_size = all(isinstance(item, int | float | None) for item in items) and "remote_code" not in key
            allowed = is_size or key in (*_SAFE_TEXT, "id2label", "label2id")
        if not allowed:
            raise ValueError(f"a stored DetrRegions may not set architecture.{key} to {value!r}: it could fetch code.")
