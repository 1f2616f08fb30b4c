"""A pretrained SigLIP embeds images and texts in one space, where a cosine says how well a text fits an image."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

from modcap.data.features import FeatureStore, as_stored, feature_file, features_folder, write_features
from modcap.data.images.picture import Picture, read_ahead
from modcap.data.images.rendering import Rendering
from modcap.downloads.resources import Resource, fetch_all, model_files
from modcap.errors import ConfigError, require
from modcap.models.backbones.base import channels_first, normalize
from modcap.models.backbones.hugging_face import HuggingFace
from modcap.models.cpu import PackedWeights
from modcap.models.onnx.exporter import Trace
from modcap.models.onnx.runtime import Graph, int8_graphs
from modcap.models.pretrained import use_int8, weights_digest
from modcap.models.siglip_towers import TextTransformer, TowerConfig, VisionTransformer, map_weights
from modcap.models.vlm.image_processor import ImageProcessor, Resizing
from modcap.structures import Visual
from modcap.utils.cache import cache_entry, making
from modcap.utils.console import log, track_batches
from modcap.utils.devices import Compute, pick_device
from modcap.utils.files import digest, read_json, read_text

T = TypeVar("T")

SIGLIP = "google/siglip-base-patch16-224"
_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
_IMAGES_AT_ONCE, _TEXTS_AT_ONCE = 8, 32
_IMAGES_IN_A_PASS, _TEXTS_IN_A_PASS = 4, 8
_LEAST_LOGGED = 200  # Fewer texts or images, such as one training batch's, are embedded in silence.


class ImageTower(HuggingFace):
    """SigLIP's image half, as a backbone whose only feature is the image's ``embedding``.

    Nothing is trained on top of it, so it resizes an image exactly as the model's own processor does.
    """

    def __init__(self, weights: str, image_size: int) -> None:
        super().__init__(weights, image_size)
        self.resizing = ImageProcessor.read(weights, None).resizing(image_size, "Siglip")
        self.spec = {"type": "SigLIP"}
        if self.resizing != Resizing():  # The spec names the stored embeddings.
            self.spec["resizing"] = asdict(self.resizing)

    def _network(self, family: str, shape: dict[str, Any]) -> VisionTransformer:
        with torch.device("meta"):
            return VisionTransformer(TowerConfig.of(shape))

    def load_pretrained(self) -> None:
        _, weights = self.downloads()
        map_weights(self.network, weights.fetch(), "vision_model.")

    def read(self, picture: Picture) -> Tensor:
        return channels_first(self.resizing.apply(picture.rgb, self.image_size))

    def forward(self, pixels: Tensor) -> Visual:
        pooled = torch.cat([self.tokens(own)[:, 0] for own in _passes(pixels, _IMAGES_IN_A_PASS)])
        return Visual(embedding=F.normalize(pooled.float(), dim=-1))

    def _tokens(self, pixels: Tensor) -> Tensor:
        """Give the pooled embedding alone, in the place of a class token."""
        return self.network(normalize(pixels, *self.colours.values()))[:, None]


class ImageText:
    """A frozen SigLIP. Get one from ``image_text``. Each half is downloaded and loaded when it is first used.

    Embeddings are unit vectors ``(count, dim)``, in fp32 on the CPU. They are rounded as stored features are, so
    a stored embedding is the live one.
    """

    def __init__(self, weights: str, compute: Compute) -> None:
        require("hf", "SigLIP")
        self.weights, self.compute = weights, compute

    def downloads(self) -> list[Resource]:
        return model_files(self.weights, None, *_FILES)

    @property
    def dim(self) -> int:
        return int(self._config.get("vision_config", {}).get("hidden_size", 768))

    def embed_images(self, pictures: Iterable[Picture]) -> Tensor:
        """Embed images that need not be files, such as a large image's tiles. Nothing is stored."""
        return self._joined(list(map(self.see, read_ahead(self.image_tower.read, pictures, _IMAGES_AT_ONCE))))

    def stored_images(self, images: Sequence[Path], rendering: Rendering | None = None) -> Tensor:
        """Give the embeddings of image files. Each is computed once, and kept in the feature store."""
        return self._read(self.image_store(images, rendering or Rendering()))

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Embed texts in any letter case. Only the first 63 tokens of each count, which are about 50 words."""
        places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        distinct = list(places)
        batches = [self._embed(distinct[n : n + _TEXTS_AT_ONCE]) for n in range(0, len(distinct), _TEXTS_AT_ONCE)]
        return self._joined(batches)[[places[text] for text in texts]]

    def stored_texts(self, texts: Sequence[str]) -> Tensor:
        """Give the embeddings of texts that come again, such as references. Each is computed once, and kept."""
        names = list(map(digest, self._tokens(texts)))  # Texts that SigLIP cannot tell apart share a file.
        folder = cache_entry("features", f"SigLIP-texts-{self._text_key}")
        files = [folder / name[:2] / f"{name}.safetensors" for name in names]
        _fill(folder, dict(zip(files, texts, strict=True)), self._embed, _TEXTS_AT_ONCE, "texts")
        return self._read(FeatureStore(files))

    def image_store(self, images: Sequence[Path], rendering: Rendering) -> FeatureStore:
        """Fill and give the store of these images' embeddings. One process may call it alone, as when scoring a run."""
        tower = self.image_tower
        folder = features_folder(tower, self.compute, rendering)
        files = [feature_file(folder, tower, image, 0) for image in images]

        def embed(batch: Sequence[Path]) -> Visual:
            return self.see([tower.read(Picture(image, rendering)) for image in batch])

        _fill(folder, dict(zip(files, images, strict=True)), embed, _IMAGES_AT_ONCE, "images")
        return FeatureStore(files)

    def see(self, pixels: Sequence[Tensor]) -> Visual:
        """Embed images as ``image_tower.read`` gives them. The result's ``embedding`` is on the device."""
        with torch.no_grad(), self.compute.autocast(), self._packed_image_tower.in_use():
            return as_stored(self.image_tower(self.compute.put(torch.stack(list(pixels)))))

    def _tokens(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._tokenizer.encode(text.lower()).ids for text in texts]

    def _embed(self, texts: Sequence[str]) -> Visual:
        tokens = self.compute.put(torch.tensor(self._tokens(texts)))
        with torch.no_grad(), self.compute.autocast(), self._packed_text_tower.in_use():
            if self.compute.precision == "int8":
                pooled = self._text_graph(tokens)[0]
            else:
                pooled = torch.cat([self._text_tower(own) for own in _passes(tokens, _TEXTS_IN_A_PASS)])
        return as_stored(Visual(embedding=F.normalize(pooled.float(), dim=-1)))

    def _read(self, store: FeatureStore) -> Tensor:
        return self._joined([store[range(len(store.files))]] if store.files else [])

    def _joined(self, batches: Sequence[Visual]) -> Tensor:
        embeddings = [batch.embedding.cpu() for batch in batches if batch.embedding is not None]
        return torch.cat(embeddings) if embeddings else torch.empty(0, self.dim)

    def _file(self, name: str) -> Path:
        fetch_all(files := model_files(self.weights, None, name))
        return files[0].fetch()

    @cached_property
    def _config(self) -> dict[str, Any]:
        config = read_json(self._file("config.json"))
        if (kind := config.get("model_type")) != "siglip":
            raise ConfigError(f'{self.weights} is of type "{kind}". Name a SigLIP model, such as {SIGLIP}.')
        return config

    @cached_property
    def image_tower(self) -> ImageTower:
        size = self._config.get("vision_config", {}).get("image_size", 224)
        try:
            tower = ImageTower(self.weights, size)
        except ValueError as error:
            raise ConfigError(str(error)) from error
        fetch_all(tower.downloads())
        tower.load_pretrained()
        if self.compute.precision == "int8":
            use_int8(tower)
        return tower.requires_grad_(False).to(self.compute.device).eval()

    @cached_property
    def _text_tower(self) -> TextTransformer:
        with torch.device("meta"):
            tower = TextTransformer(TowerConfig.of(self._config.get("text_config", {})))
        map_weights(tower, self._file("model.safetensors"), "text_model.")
        return tower.requires_grad_(False).to(self.compute.device).eval()

    @cached_property
    def _text_graph(self) -> Graph:
        tower, config = self._text_tower, self._text_tower.config
        inputs = {"tokens": torch.zeros(2, config.max_position_embeddings, dtype=torch.long)}
        trace = Trace(tower, inputs, ["pooled"], {"tokens": {0: "texts"}}, asdict(config))
        return int8_graphs("TextTower", {"network": trace}, weights_digest(tower))["network"]

    @cached_property
    def _packed_image_tower(self) -> PackedWeights:
        return self._packed(self.image_tower)

    @cached_property
    def _packed_text_tower(self) -> PackedWeights:
        return self._packed(self._text_tower)

    def _packed(self, tower: nn.Module) -> PackedWeights:
        """Pack weights only to save rounding them. In fp32 the copies take 0.3 GB, and gain SigLIP little."""
        return PackedWeights([] if self.compute.precision == "fp32" else tower.parameters())

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        """The tokeniser. It pads every text in full, as SigLIP reads the last position and masks nothing."""
        length = self._text_tower.config.max_position_embeddings
        tokenizer = Tokenizer.from_str(read_text(self._file("tokenizer.json")))
        padding = read_json(self._file("tokenizer_config.json"))["pad_token"]
        tokenizer.encode_special_tokens = True  # "</s>" in a caption is text, and no marker.
        tokenizer.enable_truncation(length)
        tokenizer.enable_padding(length=length, pad_id=tokenizer.token_to_id(padding), pad_token=padding)
        return tokenizer

    @cached_property
    def _text_key(self) -> str:
        return digest([weights_digest(self._text_tower), self._tokenizer.to_str(), self.compute.precision])


def _passes(batch: Tensor, size: int) -> Sequence[Tensor]:
    """Split a batch for a CPU, on which a larger one takes more memory and hardly less time."""
    return batch.split(size) if batch.is_cpu else [batch]


def _fill(folder: Path, sources: Mapping[Path, T], embed: Callable[[list[T]], Visual], size: int, kind: str) -> None:
    """Write those files in ``folder`` that are missing, a batch at a time, so that a stop loses little."""
    if all(file.exists() for file in sources):
        return
    with making(folder):
        missing = [file for file in sources if not file.exists()]
        is_logged = len(missing) >= _LEAST_LOGGED
        if is_logged:
            log(f"Embedding {len(missing)} {kind} with SigLIP")
        batches = [missing[first : first + size] for first in range(0, len(missing), size)]
        for batch in track_batches(batches, f"SigLIP, {kind}") if is_logged else batches:
            write_features(batch, embed([sources[file] for file in batch]))


def prompted(captions: Iterable[str]) -> list[str]:
    """Put CLIPScore's prompt before each caption, as scores, rewards and searches do before they embed it."""
    return [f"A photo depicts {caption}" for caption in captions]


def image_text(weights: str | None = None, compute: Compute | None = None) -> ImageText:
    """Give the SigLIP of this name on the Hugging Face Hub, or in this folder. All who ask for one share it.

    Args:
        weights: By default ``google/siglip-base-patch16-224``, which is 0.8 GB.
        compute: By default fp32, on a CUDA GPU if there is one.
    """
    return _shared(str(weights or SIGLIP), compute or Compute(pick_device()))


_shared = lru_cache(maxsize=2)(ImageText)
