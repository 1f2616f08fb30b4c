"""The backend of modcap's own models: backbones, an encoder, a decoder and a search."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modcap.data.features import as_stored
from modcap.data.images.picture import Picture
from modcap.data.images.rendering import Rendering
from modcap.errors import ConfigError, DataError
from modcap.inference.backends.base import Backend
from modcap.inference.types import Attention, Caption, Key, Options
from modcap.models.backbones.base import Backbone
from modcap.models.caption import CaptionModel
from modcap.models.cpu import PackedWeights
from modcap.models.decoders.base import Decoder
from modcap.models.outliers import OutlierDetector, summaries
from modcap.models.regression import CiderRegression
from modcap.models.siglip import ImageText, image_text
from modcap.registry import SEARCHES
from modcap.search.base import USUAL_LENGTH, Search, needs_embedding, needs_regression
from modcap.search.options import LONG_PROMPT, with_alternatives, with_options
from modcap.structures import Visual
from modcap.text.vocabulary import PAD, START, Vocabulary
from modcap.utils.console import log
from modcap.utils.devices import Compute
from modcap.utils.files import content_digest, digest

_SMALL_MODEL = 30_000_000  # Weights. Below this, a search step costs more in calls than in arithmetic.
_SMALL_MODEL_BATCH = 64
_INT8_BATCH = 4  # A language model in int8 is no faster with more images, and each has megabytes of keys and values.


class _Call(NamedTuple):
    """One call's options, with the parts that they choose."""

    options: Options
    backbones: list[Backbone]
    decoder: Decoder
    search: Search
    generator: torch.Generator | None


class _Input(NamedTuple):
    """One picture as each backbone takes it."""

    pixels: list[Tensor]
    is_blank: bool


class ModelBackend(Backend):
    """Captions with a ``CaptionModel`` on its device, given its vocabulary and the config of its search.

    Args:
        source: Its model folder; or, for a published vision-language model, a hash of its settings and commit.
    """

    gives_confidence = gives_embeddings = True

    def __init__(
        self,
        model: CaptionModel,
        vocabulary: Vocabulary,
        search: Mapping[str, Any],
        rendering: Rendering,
        compute: Compute,
        outlier_detector: OutlierDetector | None = None,
        source: Path | str = "",
        regression: CiderRegression | None = None,
    ) -> None:
        self.model, self.vocabulary, self.search, self.rendering = model, vocabulary, search, rendering
        self.compute, self.outlier_detector, self.source = compute, outlier_detector, source
        self.regression, self._has_told_of_one_sentence = regression, False
        self._packed, self.precision = PackedWeights(model.parameters()), compute.precision
        self.decoding_options = ("prompt", "length") if hasattr(model.decoder, "with_prompt") else ()
        self.gives_attention = type(model.decoder).attention is not Decoder.attention
        if sum(weights.numel() for weights in model.parameters()) < _SMALL_MODEL:
            self.batch_size = _SMALL_MODEL_BATCH
        elif getattr(model.decoder, "graphs", None):
            self.batch_size = _INT8_BATCH

    def identity(self) -> str:
        # Journals and review databases of earlier releases hold the model's hash alone.
        own = self._model_digest()
        return own if self.precision == "fp32" else digest([own, self.precision])

    def _model_digest(self) -> str:
        """Hash what the model is made of, wherever it lies. A README or an output beside that does not count."""
        if not isinstance(self.source, Path):
            return self.source
        visible = (path for path in sorted(self.source.iterdir()) if not path.name.startswith("."))
        names = {"config.json", "vocabulary.json"}
        parts = [path for path in visible if path.is_dir() or path.suffix == ".safetensors" or path.name in names]
        return digest([content_digest(path) for path in parts])

    def prepare(self, options: Options) -> _Call:
        """Choose the call's decoder, search and backbones. Any option but the prompt goes to the search."""
        decoder: Any = self.model.decoder
        if "prompt" in options.decoding and "prompt" not in self.decoding_options:
            raise ConfigError("this model takes no prompt, as it has no pretrained language model. Try --prefix.")
        if "length" in options.decoding and "length" not in self.decoding_options:
            raise ConfigError(
                "this model writes captions as long as those that it was trained on. "
                "For --length long, take one that has a pretrained language model, such as general."
            )
        if options.decoding.keys() & {"prompt", "length"}:
            decoder = decoder.with_prompt(options.decoding.get("prompt", LONG_PROMPT))
        spec = with_options(self.search, options.decoding)
        generator = None if options.seed is None else torch.Generator(self.compute.device)
        spec = with_alternatives(spec) if options.alternatives else spec
        search = self.build_search(spec, generator)
        self._tell_of_one_sentence(search, options.decoding)
        backbones = self.model.backbones()
        if needs_embedding(search):
            backbones.append(self._siglip().image_tower)
        return _Call(options, backbones, decoder, search, generator)

    def _tell_of_one_sentence(self, search: Search, decoding: Mapping[str, Any]) -> None:
        """Say, once, that room for more words than the model's own limit gives no second sentence."""
        asks_for_more = decoding.get("max_length", 0) > self.search.get("max_length", USUAL_LENGTH)
        if asks_for_more and getattr(search, "one_sentence", False) and not self._has_told_of_one_sentence:
            self._has_told_of_one_sentence = True
            log("Each caption ends with its first sentence, whatever --max-length is. For several, add --length long.")

    def build_search(self, spec: Mapping[str, Any], generator: torch.Generator | None = None) -> Search:
        if self.regression is None and needs_regression(SEARCHES.find(spec, "search")):
            raise ConfigError(f"this model was not trained for the search {spec['type']}. Set that in its config.")
        supplied = {"generator": generator, "vocabulary": self.vocabulary, "regression": self.regression}
        return SEARCHES.build(spec, "search", **supplied)

    def read(self, picture: Picture, call: _Call) -> _Input:
        pixels = [backbone.read(picture) for backbone in call.backbones]
        if is_blank := all(map(_is_blank, pixels)):
            picture.notes.append("is all one colour, so its caption is a guess.")
        return _Input(pixels, is_blank)

    def caption(self, pictures: Mapping[Key, _Input], call: _Call) -> dict[Key, Caption | DataError]:
        if call.generator is not None:
            call.generator.manual_seed(call.options.seed_of_batch(next(iter(pictures))))
        try:
            captions = self._caption(list(pictures.values()), call)
        except (MemoryError, torch.OutOfMemoryError) as error:
            message = f"there is too little memory for {len(pictures)} images at once. Lower --batch-size."
            raise ConfigError(message) from error
        empty = DataError(
            "the model gave an empty caption. Relax --min-length, --max-length or --no-repeat-ngram if they are set; "
            "if not, the model's training failed."
        )
        outcomes = [caption if caption.text.strip() else empty for caption in captions]
        return dict(zip(pictures, outcomes, strict=True))

    @torch.no_grad()
    def _caption(self, inputs: list[_Input], call: _Call) -> list[Caption]:
        visual = Visual()
        with self.compute.autocast(), self._packed.in_use():
            for number, backbone in enumerate(self.model.backbones()):
                seen = backbone(self.compute.put(torch.stack([each.pixels[number] for each in inputs])))
                visual = visual.merge(as_stored(seen) if backbone in self.model.frozen_backbones() else seen)
            if needs_embedding(call.search):
                visual = visual.merge(self._siglip().see([each.pixels[-1] for each in inputs]))
            captions = self.decode(call.decoder, call.search, visual, call.options.attention)
        if self.outlier_detector:
            flags = zip(captions, self.outlier_detector.unfamiliar(visual), inputs, strict=True)
            captions = [replace(caption, unfamiliar=is_far or each.is_blank) for caption, is_far, each in flags]
        if call.options.embedding:
            vectors = zip(captions, summaries(visual).numpy(), strict=True)
            captions = [replace(caption, embedding=vector) for caption, vector in vectors]
        return captions

    def decode(self, decoder: Decoder, search: Search, visual: Visual, attention: bool) -> list[Caption]:
        """Caption the backbones' features, whether live or stored, with this model's words and class names."""
        class_names = self.model.backbones()[-1].class_names
        return decode(self.model.encoder, decoder, self.vocabulary, search, visual, attention, class_names)

    def _siglip(self) -> ImageText:
        """Give SigLIP, which runs in fp32 whatever the model's precision, as it does for the score."""
        return image_text(compute=Compute(self.compute.device))


def _is_blank(pixels: Tensor) -> bool:
    """Tell whether a backbone's input is a picture of one colour. Its first row settles that for nearly all."""
    return pixels.ndim == 3 and all(bool((part == pixels[:, :1, :1]).all()) for part in (pixels[:, :1], pixels))


@torch.no_grad()
def decode(
    encoder: nn.Module,
    decoder: Decoder,
    vocabulary: Vocabulary,
    search: Search,
    visual: Visual,
    attention: bool,
    class_names: Sequence[str] = (),
) -> list[Caption]:
    """Turn the backbones' features into captions, as users get them."""
    encoded = encoder(visual)
    summary = summaries(visual) if needs_regression(search) else None
    tokens, log_probs = search(decoder, encoded._replace(embedding=visual.embedding, summary=summary))
    weights = None
    if attention:
        longest = max(1, int((tokens[:, 0] != PAD).sum(dim=1).max()))
        weights = decoder.attention(encoded, F.pad(tokens[:, 0, : longest - 1], (1, 0), value=START))

    # A plugin's search need not have called its base's constructor.
    prefix, has_several = getattr(search, "prefix", ""), bool(getattr(search, "sentences", ()))
    as_sentence = has_several or getattr(search, "one_sentence", False)
    captions = []
    for image, (own_tokens, own_log_probs) in enumerate(zip(tokens.tolist(), log_probs.tolist(), strict=True)):
        hypotheses = list(zip(own_tokens, own_log_probs, strict=True))
        if has_several:
            hypotheses = [search.in_whole_sentences(*hypothesis) for hypothesis in hypotheses]
        best, *others = (_caption(vocabulary, *hypothesis, prefix, as_sentence) for hypothesis in hypotheses)
        looked = None
        if weights is not None:
            spans = vocabulary.word_spans(hypotheses[0][0])
            by_word = [weights[image, span.start : span.stop].mean(dim=0) for span in spans]
            looked = _attention(torch.stack(by_word) if by_word else weights[image, :0], visual, image, class_names)
        captions.append(replace(best, alternatives=tuple(other for other in others if other.text), attention=looked))
    return captions


def _caption(vocabulary: Vocabulary, tokens: list[int], log_prob: float, prefix: str, as_sentence: bool) -> Caption:
    """Turn tokens into a ``Caption``, in which a ``prefix`` comes back as it was typed.

    Without a prefix, a sentence gets a capital, unless it begins as "iPhone" does.
    """
    text = vocabulary.decode(tokens)
    words = [vocabulary.decode(tokens[span.start : span.stop]) for span in vocabulary.word_spans(tokens)]
    spelt = vocabulary.decode(vocabulary.encode(prefix))
    if spelt and text.startswith(spelt):
        text = " ".join(prefix.split()) + text.removeprefix(spelt)
    elif as_sentence and words and words[0].islower():
        text, words[0] = (part[:1].upper() + part[1:] for part in (text, words[0]))
    return Caption(text, math.exp(log_prob / (len(words) + 1)), words=tuple(words))


def _attention(weights: Tensor, visual: Visual, image: int, class_names: Sequence[str]) -> Attention:
    """Split one image's ``(words, cells + regions)`` weights into its grid and its real regions."""
    values, cells = weights.float().cpu().numpy(), visual.height * visual.width
    grid = values[:, :cells].reshape(-1, visual.height, visual.width) if cells else None
    if visual.mask is None or visual.boxes is None:
        return Attention(grid, values[:, :0], np.zeros((0, 4)))
    real = visual.mask[image].cpu().numpy()
    boxes = visual.boxes[image].float().cpu().numpy()[real]
    numbers = [] if visual.labels is None else visual.labels[image].long().cpu().numpy()[real].tolist()
    labels = tuple(class_names[number] if 0 <= number < len(class_names) else str(number) for number in numbers)
    scores = None if visual.scores is None else visual.scores[image].float().cpu().numpy()[real]
    return Attention(grid, values[:, cells:][:, real], boxes, labels, scores)
