"""The Python interface to a trained model."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from modcap.data.images import FURTHER_PAGES, ImageSource, Picture, fitted, is_one_image, named_errors, read_ahead
from modcap.data.readers import HEIF_SUFFIXES
from modcap.data.rendering import Rendering
from modcap.data.store import as_stored
from modcap.data.windows import Window
from modcap.errors import ConfigError, DataError, ModcapError
from modcap.inference.lanes import map_in_lanes
from modcap.inference.loading import load_model
from modcap.inference.results import Caption, describe
from modcap.inference.tiles import MIN_VALID_SHARE, Crop, Tile, Tiling, captioned_tiles
from modcap.models.backbones.base import Backbone
from modcap.models.caption import CaptionModel
from modcap.models.decoders.base import Decoder
from modcap.models.familiarity import Familiarity, summaries
from modcap.models.image_text import ImageText, image_text
from modcap.models.linear import PackedWeights
from modcap.registry import SEARCHES
from modcap.search.base import Search, needs_embedding
from modcap.search.options import with_options
from modcap.structures import Visual
from modcap.text.vocabulary import Vocabulary
from modcap.utils.arguments import construct, parameters
from modcap.utils.console import log
from modcap.utils.devices import Compute, pick_device
from modcap.utils.plugins import import_plugin, origin

MAX_BATCH_SIZE = 1_000_000
_PREVIEW = 320
_VERY_LARGE = 16_000_000  # Pixels.
_PHOTOGRAPHS = {".jpg", ".jpeg", ".mpo", ".avif", *HEIF_SUFFIXES}  # These are meant to be captioned whole.
_NAMED_FILES = 10  # So many files with further pages are named.
_SEED_STEP = 0x9E3779B97F4A7C15  # From one batch's seed to the next: far, so that near seeds share no batch's.
_GLOBAL_GENERATOR, _HINTING = threading.Lock(), threading.Lock()


class _Input(NamedTuple):
    """One image, ready for the model: the input of each backbone, and a small copy to draw attention on."""

    pixels: list[Tensor]
    preview: Image.Image | None
    name: str
    is_blank: bool


class Captioner:
    """A trained model that captions images. Get one from ``Captioner.load``. Several threads may share it."""

    def __init__(
        self,
        model: CaptionModel,
        vocabulary: Vocabulary,
        search: Mapping[str, Any],
        rendering: Rendering,
        compute: Compute,
        familiarity: Familiarity | None = None,
        source: Path | str | None = None,
    ) -> None:
        self.model, self.vocabulary, self._familiarity, self.source = model, vocabulary, familiarity, source
        self.search, self.rendering, self._compute = search, rendering, compute
        self._hints = Counter[str]()
        self._packed = PackedWeights(model.parameters())
        self._in_lanes = False  # Only a job sets it, as that has the process's threads to itself.

    @classmethod
    def load(
        cls,
        folder: str | Path,
        *,
        device: str | None = None,
        precision: str = "fp32",
        plugins: Sequence[str | Path] = (),
        bands: Sequence[int] | None = None,
        stretch: Sequence[float] | None = None,
    ) -> "Captioner":
        """Open a model. A folder needs no network, and any other model needs it only the first time.

        Args:
            folder: A run's ``model/`` or the run's folder; a short name such as ``"general"``; or ``"hf:ORG/NAME"``
                for a vision-language model or a modcap model on the Hugging Face Hub, with ``@REVISION`` if wanted.
            device: By default a CUDA GPU if there is one, and else the CPU.
            precision: ``"bf16"`` or ``"fp16"``, for a GPU; or ``"bf16"``, for a CPU that has it.
            plugins: The one-file plugins that the model was trained with.
            bands: The bands to show as red, green and blue, from 1, in place of the model's own.
            stretch: The values to show as black and white, in place of the model's own. They are stored numbers,
                once any offset that a file declares is applied.
        """
        for plugin in plugins:
            import_plugin(plugin)
        compute = Compute(pick_device(device), precision)
        model, vocabulary, search, stored_rendering, familiarity, source = load_model(folder)
        given: dict[str, Any] = {} if bands is None else {"bands": bands}
        if stretch is not None:
            given |= {"stretch": stretch, "scale": 1}
        rendering = construct(Rendering, stored_rendering | given, "rendering")
        return cls(model.to(compute.device), vocabulary, search, rendering, compute, familiarity, source)

    def caption(
        self,
        images: ImageSource | Iterable[ImageSource],
        *,
        batch_size: int = 16,
        attention: bool = False,
        seed: int | None = None,
        **decoding: Any,
    ) -> list[Caption]:
        """One caption per image.

        Args:
            images: One image or many: paths, a file's bytes, PIL images, ``(height, width, 3)`` arrays or
                ``(3, height, width)`` tensors. Floats run from 0 to 1 or to 255, unless the model has a stretch.
            batch_size: How many are captioned together.
            attention: Also give where the model looked for each word.
            seed: Makes sampling repeatable, for the same images and batch size.
            **decoding: Changes to the model's own search: ``beam_size``, ``length_penalty``, ``no_repeat_ngram``,
                ``min_length``, ``max_length``, ``n_best``; ``top_k``, ``top_p`` or ``temperature``, which switch
                to sampling; or ``search``, the name of any registered search. Also ``prefix``, with which every
                caption begins, and ``prompt``, which a pretrained language model is asked.

        Raises:
            ModcapError: An image cannot be read or gets an empty caption, or an option is wrong.
        """
        captions = []
        for result in self.stream(images, batch_size=batch_size, attention=attention, seed=seed, **decoding):
            if isinstance(result, ModcapError):
                raise result
            captions.append(result)
        return captions

    def stream(
        self,
        images: ImageSource | Iterable[ImageSource],
        *,
        batch_size: int = 16,
        attention: bool = False,
        seed: int | None = None,
        skip: Callable[[Any], bool] | None = None,
        embedding: bool = False,
        **decoding: Any,
    ) -> Iterator[Caption | ModcapError]:
        """Each image's caption as soon as it is made, or the error that says why it has none.

        It takes what ``caption`` takes, and reads one batch ahead, so ``images`` may be endless.

        Args:
            skip: Asked of each image in turn. One that is skipped has no result but keeps its place in its batch,
                so a job that skips whole batches gives the others exactly the captions that they would have had.
            embedding: Also give each image's embedding.

        Raises:
            ModcapError: An option is wrong.
        """
        sources: Any = [images] if is_one_image(images) else images
        pictures = (None if skip and skip(source) else Picture(source, self.rendering) for source in sources)
        return filter(None, self._captions(pictures, batch_size, attention, embedding, seed, decoding))

    def tiles(
        self,
        scenes: str | Path | Iterable[str | Path],
        size: int | None = 256,
        *,
        overlap: int = 0,
        need_footprint: bool = False,
        batch_size: int = 16,
        attention: bool = False,
        seed: int | None = None,
        skip: Callable[[Path, Window], bool] | None = None,
        embedding: bool = False,
        **decoding: Any,
    ) -> Iterator[Tile | ModcapError]:
        """Each tile of large scenes as soon as it is captioned, or an error. Footprints need the ``geo`` extra.

        The other arguments are those of ``caption``.

        Args:
            scenes: One file or many.
            size: A tile's side in pixels; ``None`` makes each file one tile.
            overlap: How many pixels neighbours share.
            need_footprint: Give an error for a file with no place on the ground, in place of its tiles.
            skip: As in ``stream``, but asked of each scene and window.
            embedding: As in ``stream``.

        Raises:
            ModcapError: An option is wrong.
        """
        tiling = Tiling(size, overlap, self.rendering, need_footprint, skip)
        paths = map(Path, [scenes] if isinstance(scenes, str | Path) else scenes)
        return captioned_tiles(
            paths, tiling, lambda crops: self._captions(crops, batch_size, attention, embedding, seed, decoding)
        )

    def _captions(
        self,
        pictures: Iterable[Picture | Crop | DataError | None],
        batch_size: int,
        attention: bool,
        embedding: bool,
        seed: int | None,
        decoding: Mapping[str, Any],
    ) -> Iterator[Caption | ModcapError | None]:
        """Check the options now, and caption when the results are asked for. Errors and ``None`` pass through."""
        if not 1 <= batch_size <= MAX_BATCH_SIZE:
            raise ConfigError(f"the batch size must be at least 1 and at most {MAX_BATCH_SIZE:,}, not {batch_size}.")
        if seed is not None and not -(2**63) <= seed < 2**64:
            raise ConfigError(f"the seed must fit in 64 bits, and {seed} does not.")
        generator = None if seed is None else torch.Generator(self._compute.device)
        decoder = self._decoder(decoding.get("prompt"))
        spec = with_options(self.search, decoding)
        search = SEARCHES.build(spec, "search", generator=generator, vocabulary=self.vocabulary)

        backbones = self.model.backbones()
        if needs_embedding(search):
            backbones.append(self._siglip().image_tower)
        read = partial(self._read, backbones=backbones, preview=attention)

        def caption_batch(numbered: tuple[int, list[_Input | DataError | None]]) -> list[Caption | DataError | None]:
            number, batch = numbered
            if generator is not None and seed is not None:
                generator.manual_seed((int(seed) + number * _SEED_STEP) % 2**64)
            readable = [item for item in batch if isinstance(item, _Input)]
            with _seeding_plugin(search, generator), _naming_batch_size(len(readable)):
                captions = iter(self._describe(readable, decoder, search, attention, embedding) if readable else [])
            return [_unless_empty(next(captions), item) if isinstance(item, _Input) else item for item in batch]

        def results() -> Iterator[Caption | ModcapError | None]:
            # Batches that share a generator, or a plugin's search that may keep state, must go one by one.
            in_lanes = self._in_lanes and generator is None and origin(type(search)) == "modcap"
            batches = enumerate(read_ahead(read, pictures, batch_size))
            for captions in map_in_lanes(caption_batch, batches) if in_lanes else map(caption_batch, batches):
                yield from captions

        return results()

    def _siglip(self) -> ImageText:
        """In fp32 whatever the model's precision, as for the score."""
        return image_text(compute=Compute(self._compute.device))

    def _decoder(self, prompt: str | None) -> Decoder:
        if prompt is None:
            return self.model.decoder
        if (with_prompt := getattr(self.model.decoder, "with_prompt", None)) is None:
            raise ConfigError("this model takes no prompt, as it has no pretrained language model. Try --prefix.")
        return with_prompt(prompt)

    def _read(
        self, item: Picture | Crop | DataError | None, backbones: Sequence[Backbone], preview: bool
    ) -> _Input | DataError | None:
        if item is None or isinstance(item, DataError):
            return item
        picture, name, scene, scene_notes = item if isinstance(item, Crop) else Crop(item, str(item.path or "image"))
        try:
            with named_errors(name):
                pixels = [backbone.read(picture) for backbone in backbones]
                small = fitted(picture.rgb, _PREVIEW) if preview else None
        except DataError as error:
            return DataError(str(error))  # Without its traceback, which would keep the decoded image in memory.
        if not picture.valid_share:
            return DataError(f"{name}: every pixel is transparent or has no data, so there is nothing to caption.")
        for note in (*scene_notes, *picture.notes):
            self._hint(str(scene or name), note, _NAMED_FILES if note == FURTHER_PAGES else 1)
        if picture.valid_share < MIN_VALID_SHARE:
            self._hint(name, "is nearly all no-data pixels, which the model sees as black.")
        if is_blank := all(map(_is_blank, pixels)):
            self._hint(name, "is all one colour, so its caption is a guess.")
        if picture.path and picture.path.suffix.lower() not in _PHOTOGRAPHS and picture.pixels >= _VERY_LARGE:
            self._hint(name, "is very large, and is shrunk to be captioned whole. For a scene, try --tile 256.")
        return _Input(pixels, small, name, is_blank)

    def _hint(self, name: str, hint: str, times: int = 1) -> None:
        """Give each hint only for the first image that it fits, or for the first few."""
        with _HINTING:
            if self._hints[hint] < times:
                self._hints[hint] += 1
                log(f"{name} {hint}")

    @torch.no_grad()
    def _describe(
        self, inputs: list[_Input], decoder: Decoder, search: Search, attention: bool, embedding: bool
    ) -> list[Caption]:
        visual = Visual()
        with self._compute.autocast(), self._packed.in_use():
            for number, backbone in enumerate(self.model.backbones()):
                seen = backbone(self._compute.put(torch.stack([item.pixels[number] for item in inputs])))
                visual = visual.merge(as_stored(seen) if backbone in self.model.frozen_backbones() else seen)
            if needs_embedding(search):
                visual = visual.merge(self._siglip().see([item.pixels[-1] for item in inputs]))
            captions = describe(self.model.encoder, decoder, self.vocabulary, search, visual, attention)
        flags: list[bool | None] = [None] * len(inputs)
        if self._familiarity:
            flags = [
                far or item.is_blank for far, item in zip(self._familiarity.unfamiliar(visual), inputs, strict=True)
            ]
        for item in compress(inputs, flags):
            self._hint(item.name, "is unlike the model's training images. --confidence marks each image that is.")
        vectors = summaries(visual).numpy() if embedding else [None] * len(inputs)
        return [
            replace(caption, preview=item.preview, unfamiliar=flag, embedding=vector)
            for caption, item, flag, vector in zip(captions, inputs, flags, vectors, strict=True)
        ]


def _is_blank(pixels: Tensor) -> bool:
    """Whether a backbone's input is a picture of one colour. Its first row settles that for nearly all."""
    return pixels.ndim == 3 and all(bool((part == pixels[:, :1, :1]).all()) for part in (pixels[:, :1], pixels))


def _unless_empty(caption: Caption, item: _Input) -> Caption | DataError:
    if caption.text.strip():
        return caption
    return DataError(
        f"{item.name}: the model gave an empty caption. Relax --min-length or --no-repeat-ngram if they are set; "
        "if not, the model's training failed."
    )


@contextmanager
def _naming_batch_size(images: int) -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise ConfigError(f"there is too little memory for {images} images at once. Lower --batch-size.") from error


@contextmanager
def _seeding_plugin(search: Search, generator: torch.Generator | None) -> Iterator[None]:
    """A plugin's search that takes no ``generator`` may draw from torch's global one, so seed that for a while."""
    if generator is None or origin(type(search)) == "modcap" or "generator" in parameters(type(search)):
        yield
        return
    with _GLOBAL_GENERATOR, torch.random.fork_rng():
        torch.manual_seed(torch.randint(2**62, (), generator=generator, device=generator.device).item())
        yield
