"""These functions check that a part keeps its contract. modcap's own parts pass the same checks.

Each builds a part small, and raises ``AssertionError`` with the broken promise.
"""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn

from modcap.data.batches import caption_rows
from modcap.data.images.picture import Picture
from modcap.data.records import Record
from modcap.errors import ConfigError
from modcap.inference import WRITERS, Caption, Key, Options
from modcap.inference.backends.base import awaited, open_backend
from modcap.inference.types import Place
from modcap.models.decoders.base import Decoder, all_features, with_features
from modcap.models.folder import build_model
from modcap.models.regression import CiderRegression
from modcap.models.siglip import image_text
from modcap.registry import BACKBONES, DECODERS, ENCODER_BLOCKS, ENCODERS, LOSSES, REWARDS, SEARCHES
from modcap.search.base import Hypotheses, needs_embedding, needs_regression
from modcap.structures import Batch, Visual, map_tensors
from modcap.text.vocabulary import END, PAD, SPECIAL, START, UNKNOWN, Vocabulary
from modcap.text.words import Words
from modcap.utils.arguments import parameters

__all__ = [
    "check_backbone",
    "check_backend",
    "check_decoder",
    "check_encoder",
    "check_encoder_block",
    "check_loss",
    "check_reward",
    "check_search",
    "check_writer",
    "random_visual",
]

Spec = Mapping[str, Any]
_VOCAB_SIZE = 12
# Three images' captions, which have the eight words that make a vocabulary of that size.
_CAPTIONS = (("one red boat", "one boat on water"), ("two green planes on water", "two planes"), ("one green boat",))


def random_visual(images: int = 3, dim: int = 32, grid: bool = True, regions: bool = False) -> Visual:
    """Make encoded features: a 2 x 3 grid, and four regions of which image ``i`` has ``i % 4 + 1`` real ones."""
    visual = Visual(torch.randn(images, 6, dim), 2, 3) if grid else Visual()
    if not regions:
        return visual
    mask = torch.arange(4) <= torch.arange(images)[:, None] % 4
    boxes = torch.rand(images, 4, 2, 2).sort(dim=2).values.flatten(2)
    return visual._replace(regions=torch.randn(images, 4, dim), mask=mask, boxes=boxes)


@torch.random.fork_rng(devices=[])
def check_encoder_block(spec: Spec, dim: int = 32) -> None:
    """Check a block: shapes on any grid, a batch of one, gradients, images kept apart, and saving and loading."""
    torch.manual_seed(0)
    block = ENCODER_BLOCKS.build(spec, dim=dim).train()
    for batch, height, width in [(1, 7, 7), (2, 1, 1), (3, 2, 5)]:
        x = torch.randn(batch, height * width, dim, requires_grad=True)
        result = block(x, height, width)
        shape = tuple(x.shape)
        _expect(result.shape == shape, f"a block must keep the shape {shape}, not give {tuple(result.shape)}")
        _expect(result.isfinite().all(), f"the result on {batch} x {height} x {width} is not finite")
    _check_gradients(block, result, x)
    block.eval()
    _same(block(x[1:2], 2, 5), block(x, 2, 5)[1:2], "an image's result must not depend on the rest of its batch")
    _check_reload(block, ENCODER_BLOCKS.build(spec, dim=dim), lambda part: part(x, 2, 5))


@torch.random.fork_rng(devices=[])
def check_encoder(spec: Spec, dim: int = 32, grid: bool = True, regions: bool = False) -> None:
    """Check an encoder: the width of its result, gradients, images kept apart, masks, and saving and loading."""
    torch.manual_seed(0)
    # An encoder that takes no `dim` cannot change the features' width.
    width = dim + 16 if "dim" in parameters(ENCODERS.find(spec, "encoder")) else dim
    context: dict[str, Any] = {"dim": dim}
    context |= {"grid_dim": width if grid else None, "region_dim": width if regions else None}
    encoder, visual = ENCODERS.build(spec, **context).eval(), random_visual(3, width, grid, regions)
    visual.leading.requires_grad_()

    def features(part: nn.Module, seen: Visual = visual) -> Tensor:
        encoded = part(seen)
        _expect(isinstance(encoded, Visual), "an encoder must give a Visual")
        last, mask = all_features(encoded)
        _expect(all(x.shape == last.shape for x in encoded.earlier_layers), "earlier layers must have the last's shape")
        both = torch.stack([*encoded.earlier_layers, last], dim=1)
        return (both if mask is None else both * mask[:, None, :, None]).flatten(1, 2)

    result = features(encoder)
    _expect(result.shape[::2] == (3, dim), f"expected (images, positions, {dim}), not {tuple(result.shape)}")
    _check_gradients(encoder, result, visual.leading)
    second = map_tensors(lambda x: x[1:2], visual)
    _same(features(encoder, second), result[1:2], "an image's result must not depend on the rest of its batch")
    if visual.regions is not None and visual.mask is not None:
        noisy = visual._replace(regions=visual.regions.where(visual.mask[..., None], 9.0))
        _same(features(encoder, noisy), result, "regions that the mask hides must not change the result")
    _check_reload(encoder, ENCODERS.build(spec, **context), features)


@torch.random.fork_rng(devices=[])
def check_decoder(
    spec: Spec,
    dim: int = 32,
    grid: bool = True,
    regions: bool = False,
    vocabulary: Vocabulary | None = None,
    earlier_layers: int = 0,
) -> None:
    """Check a decoder: shapes, gradients, causality, image-major rows, masks, cached steps, and saving and loading.

    The decoder gets a vocabulary of a few words, unless it needs another ``vocabulary``; and the results of
    that many ``earlier_layers`` of an encoder.
    """
    torch.manual_seed(0)
    vocabulary = vocabulary or _training_data(dim)[0]
    size = len(vocabulary)
    context: dict[str, Any] = {"dim": dim, "vocabulary": vocabulary, "vocab_size": size}
    context |= {"grid_dim": dim if grid else None, "region_dim": dim if regions else None}
    decoder = DECODERS.build(spec, **context).eval()
    visual = random_visual(3, dim, grid, regions)
    sequence, real = all_features(visual)
    visual = visual._replace(earlier_layers=tuple(torch.randn_like(sequence) for _ in range(earlier_layers)))
    features = visual.grid if grid else visual.regions
    assert features is not None
    features.requires_grad_()
    tokens = torch.randint(len(SPECIAL), size, (6, 5)).index_fill(1, torch.tensor(0), START)
    logits = decoder(visual, tokens)
    _expect(logits.shape == (6, 5, size), f"expected (rows, length, vocabulary), not {tuple(logits.shape)}")
    _check_gradients(decoder, logits, features)

    changed = torch.cat([tokens[:, :3], torch.full((6, 2), UNKNOWN)], dim=1)
    _same(decoder(visual, changed)[:, :3], logits[:, :3], "later words must not change earlier logits")
    second = map_tensors(lambda x: x[1:2], visual)
    _same(decoder(second, tokens[2:4]), logits[2:4], "rows 2 and 3 of six must read the second of three images")
    keep = torch.arange(5) < torch.tensor([5, 2, 3, 0, 1, 4])[:, None]
    _same(decoder.logits_at(visual, tokens.where(keep, PAD), keep), logits[keep], "logits_at must equal forward")
    if real is not None:
        *earlier, last = (x.where(real[..., None], 9.0) for x in (*visual.earlier_layers, sequence))
        noisy = with_features(visual, last)._replace(earlier_layers=tuple(earlier))
        _same(decoder(noisy, tokens), logits, "regions that the mask hides must not change the logits")
    _check_steps(decoder, visual, tokens, logits)
    _check_reload(decoder, DECODERS.build(spec, **context), lambda part: part(visual, tokens))


@torch.random.fork_rng(devices=[])
@torch.no_grad()
def check_backbone(spec: Spec) -> None:
    """Check a backbone: any size of image, the shapes in ``Visual``, images kept apart, and saving and rebuilding."""
    torch.manual_seed(0)
    backbone = BACKBONES.build(spec).eval()
    _draw_unset_weights(backbone)
    noise = np.random.default_rng(0)
    pictures = [Picture(noise.integers(256, size=(*size, 3), dtype=np.uint8)) for size in [(64, 64), (50, 90)]]
    pixels = torch.stack([backbone.read(picture) for picture in pictures])
    visual = backbone(pixels)
    _expect(isinstance(visual, Visual), "a backbone must give a Visual")
    if visual.grid is not None:
        expected = (2, visual.height * visual.width, backbone.dim)
        _expect(visual.grid.shape == expected, f"the grid must be {expected}, not {tuple(visual.grid.shape)}")
    else:
        _expect(visual.regions is not None and visual.mask is not None, "expected a grid, or regions and a mask")
        _expect(visual.regions.shape == (*visual.mask.shape, backbone.dim), "regions must be (images, regions, dim)")
        _expect(visual.mask.dtype == torch.bool, "the mask must be boolean")

    def features(part: nn.Module, images: Tensor = pixels) -> Tensor:
        seen = part(images)
        return seen.regions * seen.mask[..., None] if seen.grid is None else seen.grid

    _same(features(backbone, pixels[1:]), features(backbone)[1:], "an image's features must not depend on its batch")
    _check_reload(backbone, BACKBONES.build(backbone.portable_spec()), features)


@torch.random.fork_rng(devices=[])
@torch.no_grad()
def check_search(spec: Spec) -> None:
    """Check a search: shapes, one end token per caption, no special token as a word, log-probabilities, and seeds."""
    torch.manual_seed(0)
    decoder = DECODERS.build({"type": "Transformer"}, dim=32, vocab_size=_VOCAB_SIZE).eval()
    visual = random_visual()
    if needs_embedding(SEARCHES.find(spec, "search")):
        visual = visual._replace(embedding=nn.functional.normalize(torch.randn(3, image_text().dim), dim=1))
    supplied: dict[str, Any] = {"vocabulary": _training_data(32)[0]}
    if needs_regression(SEARCHES.find(spec, "search")):
        supplied["regression"] = CiderRegression.fit(torch.randn(len(_CAPTIONS), 8).numpy(), _CAPTIONS)
        visual = visual._replace(summary=torch.randn(3, 8))

    def search() -> Hypotheses:
        return SEARCHES.build(spec, generator=torch.Generator().manual_seed(0), **supplied)(decoder, visual)

    tokens, log_probs = search()
    again = search().tokens
    _expect(torch.equal(tokens, again), "a search must draw its random numbers from the generator that it is given")
    _expect(tokens.ndim == 3 and tokens.shape[:2] == log_probs.shape and len(tokens) == 3, "see Hypotheses for shapes")
    best = tokens[:, 0]
    _expect(((best == END).sum(dim=1) == 1).all(), "each caption must have one end token")
    is_word = (best == END).cumsum(dim=1) == 0
    _expect((best[is_word] >= len(SPECIAL)).all(), "a special token must not be a word")
    _expect((best[~is_word & (best != END)] == PAD).all(), "only padding may follow the end token")
    if not getattr(SEARCHES.find(spec, "search"), "uses_decoder", True):
        return
    inputs = nn.functional.pad(best[:, :-1], (1, 0), value=START)
    chosen = decoder(visual, inputs).log_softmax(dim=-1).gather(2, best[..., None])[..., 0]
    _same(log_probs[:, 0], (chosen * (best != PAD)).sum(dim=1), "log_probs must be those of the decoder")


@torch.random.fork_rng(devices=[])
def check_loss(spec: Spec, dim: int = 32) -> None:
    """Check a loss: finite, named terms on a batch with padding, a gradient for the model, and its mode kept."""
    torch.manual_seed(0)
    vocabulary, records, batch = _training_data(dim)
    # The batch has the features, so the backbone only gives their width, and reads no file.
    backbone = {"type": "PrecomputedRegions", "path": "", "dim": dim}
    parts = {"type": "CaptionModel", "dim": dim, "backbone": backbone, "decoder": {"type": "Transformer"}}
    model = build_model(parts, vocabulary).train()
    terms = LOSSES.build(spec, vocabulary=vocabulary, records=records, starting_model=model)(model, batch)
    _expect(isinstance(terms, dict), "a loss must give a dict of named terms")
    for name, term in terms.items():
        _expect(isinstance(term, Tensor) and term.isfinite().all(), f'the term "{name}" must be a finite tensor')
    summed = [term.mean() for name, term in terms.items() if "loss" in name]
    _expect(any(term.requires_grad for term in summed), 'a term with "loss" in its name must have a gradient')
    _expect(model.training, "the model must be left in training mode")
    torch.stack(summed).sum().backward()
    gradients = [weights.grad for weights in model.parameters() if weights.grad is not None]
    _expect(any(gradient.any() for gradient in gradients), "no gradient reaches the model")
    _expect(all(gradient.isfinite().all() for gradient in gradients), "the model's gradient is not finite")


@torch.random.fork_rng(devices=[])
def check_reward(spec: Spec, dim: int = 32) -> None:
    """Check a reward: one finite number per token, nothing for padding, no gradient, and image-major rows."""
    torch.manual_seed(0)
    vocabulary, records, batch = _training_data(dim)
    reward = REWARDS.build(spec, vocabulary=vocabulary, records=records).train()
    said = ("one boat", "two red planes", "two planes on water", "water", "one green boat", "two boat")
    tokens = caption_rows([[vocabulary.encode(caption) for caption in said]])[0][:, 1:]
    earned = reward(batch, tokens)
    _expect(earned.shape == tokens.shape, f"expected (rows, length) like the tokens, not {tuple(earned.shape)}")
    _expect(earned.isfinite().all() and not earned.requires_grad, "rewards must be finite, and have no gradient")
    _expect(not earned[tokens == PAD].any(), "padding must earn nothing")
    _same(reward(batch, nn.functional.pad(tokens, (0, 2)))[:, :-2], earned, "more padding must change no reward")
    swapped = torch.tensor([1, 0, 3, 2, 5, 4])
    _same(reward(batch, tokens[swapped]), earned[swapped], "rows 2 and 3 of six must belong to the second image")


def check_backend(model: str | Path) -> None:
    """Check the backend of ``model``, such as ``"toy:NAME"``: its identity, its keys, and what it says it gives."""
    backend, options = open_backend(model, "cpu", "fp32"), Options(seed=0, attention=True, embedding=True)
    identity = backend.identity()
    _expect(identity and isinstance(identity, str), "identity() must give a text")
    _expect(open_backend(model, "cpu", "fp32").identity() == identity, "the same model must have the same identity")
    try:
        backend.prepare(Options({"no_such_option": 1}))
    except ConfigError:
        pass
    else:
        raise AssertionError("prepare() must refuse an unknown decoding option with a ConfigError")

    prepared = backend.prepare(options)
    keys = [Key(2 * number, _image(number)) for number in range(3)]  # As if those between them were skipped.
    pictures = {key: backend.read(Picture(_image(key.number // 2)), prepared) for key in keys}
    answers = backend.caption(pictures, prepared)
    _expect(isinstance(answers, Mapping) and answers.keys() == pictures.keys(), "expected a dict with the same keys")
    for key, answer in answers.items():
        caption = awaited(answer)
        assert isinstance(caption, Caption), f"expected a Caption for a sound picture, not {caption!r}"
        _expect(caption.text.strip(), "a caption must have text")
        for field, flag in (("confidence", "gives_confidence"), ("embedding", "gives_embeddings")):
            has_field = getattr(caption, field) is not None
            _expect(has_field == getattr(backend, flag), f"a caption has its {field} if and only if {flag} is set")
        _expect(0 <= (caption.confidence or 0) <= 1, "a confidence must lie between 0 and 1")
        _expect(caption.attention is None or backend.gives_attention, "a caption has attention, so set gives_attention")
        alone = awaited(backend.caption({key: pictures[key]}, prepared)[key])
        _expect(getattr(alone, "text", None) == caption.text, "a caption must not depend on the rest of its batch")


def check_writer(suffix: str) -> None:
    """Check the writer of files that end in ``suffix``: it takes every kind of row, and writes only its own file."""
    kind: Any = WRITERS.get(suffix)
    _expect(suffix == suffix.lower() and suffix.startswith("."), 'an ending has a dot and lower case, as ".md" has')
    assert kind, f'no writer has the ending "{suffix}"'
    square = {"type": "Polygon", "coordinates": [[[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]]}
    place = kind().place_fields(Place(square, square, "EPSG:4326")) if kind.needs_place else {}
    tile = {"left": 0, "top": 0, "width": 16, "height": 16}
    detail = {"confidence": 0.5, "unfamiliar": False, "alternatives": [{"caption": "a boat", "confidence": 0.25}]}

    def written(caption: str, fields: dict[str, Any]) -> bytes:
        rows = [{"image": f"é {number}.png", "caption": caption} | fields | place for number in range(2)]
        with TemporaryDirectory() as folder:
            kind().write(path := Path(folder, f"captions{suffix}"), iter(rows[: 1 if kind.is_sidecar else 2]))
            _expect(list(Path(folder).iterdir()) == [path], "it must write the file that it is given, and no other")
            return path.read_bytes()

    for fields in ({}, tile, detail):
        _expect(written('猫, "a" <b>', fields) != written("two planes", fields), "the file must hold the captions")


@cache
def _scratch() -> TemporaryDirectory[str]:
    """Give a temporary folder that lasts as long as the process."""
    return TemporaryDirectory()


def _image(number: int) -> Path:
    """Write a file of noise, for a reward that looks at its records' images."""
    path = Path(_scratch().name, f"{number}.png")
    Image.fromarray(np.random.default_rng(number).integers(256, size=(16, 16, 3), dtype=np.uint8)).save(path)
    return path


def _training_data(dim: int) -> tuple[Words, list[Record], Batch]:
    records = [Record(number, _image(number), captions, "train") for number, captions in enumerate(_CAPTIONS)]
    vocabulary = Words()
    vocabulary.fit(caption for captions in _CAPTIONS for caption in captions)
    rows = caption_rows([list(map(vocabulary.encode, captions)) for captions in _CAPTIONS])
    return vocabulary, records, Batch(torch.arange(len(records)), random_visual(len(records), dim), None, *rows)


def _check_steps(decoder: Decoder, visual: Visual, tokens: Tensor, logits: Tensor) -> None:
    state, rows = decoder.start(visual).repeat(2), torch.arange(6)
    for position in range(tokens.shape[1]):
        if position == 2:  # As in beam search: the second image leaves, and the others' rows swap or double.
            rows = torch.tensor([1, 0, 5, 5])
            state = state.select(rows, images=torch.tensor([0, 2]))
        stepped, state = decoder.step(state, tokens[rows, position])
        _same(stepped, logits[rows, position], f"step {position} must equal teacher forcing")


def _check_gradients(part: nn.Module, result: Tensor, source: Tensor) -> None:
    (result * torch.randn_like(result)).sum().backward()
    _expect(source.grad is not None and source.grad.any(), "no gradient reaches the features")
    for name, parameter in part.named_parameters():
        if parameter.requires_grad:
            _expect(parameter.grad is not None and parameter.grad.isfinite().all(), f"{name} gets no finite gradient")


def _check_reload(part: nn.Module, fresh: nn.Module, run: Callable[[nn.Module], Tensor]) -> None:
    saved = safetensors.torch.save({name: value.contiguous().clone() for name, value in part.state_dict().items()})
    fresh.load_state_dict(safetensors.torch.load(saved))
    _same(run(fresh.eval()), run(part), "a saved and loaded part must give the same result: is a tensor unregistered?")


def _expect(condition: object, promise: str) -> None:
    if not condition:
        raise AssertionError(promise)


def _draw_unset_weights(part: nn.Module) -> None:
    """Give random weights to the networks of ``transformers``, which are left unset until they are loaded."""
    if type(part).__module__.startswith("transformers."):
        for weight in part.parameters():
            nn.init.normal_(weight, mean=float(weight.ndim == 1), std=0.1)  # A norm's scale stays near 1.
    else:
        for child in part.children():
            _draw_unset_weights(child)


def _same(actual: Tensor, expected: Tensor, promise: str) -> None:
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, msg=lambda detail: f"{promise}\n{detail}")
