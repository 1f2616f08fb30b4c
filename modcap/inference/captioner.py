"""The Python interface to any model: it turns inputs into items, and a backend's answers into results."""

import copy
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from PIL import Image

from modcap.data.images.formats import HEIF_SUFFIXES
from modcap.data.images.picture import FURTHER_PAGES, ImageSource, Picture, is_one_image, named_errors, resize_longest
from modcap.data.images.rendering import Rendering
from modcap.data.images.windows import Window
from modcap.data.polygons import read_layer
from modcap.errors import ConfigError, DataError, ModcapError, PluginError, summarize
from modcap.inference.backends.base import Answer, Backend, awaited, open_backend
from modcap.inference.call import Call
from modcap.inference.lists import TextList, read_lines
from modcap.inference.scene import MIN_VALID_SHARE
from modcap.inference.tiles import Length, Tiling
from modcap.inference.types import Caption, Item, Key, Options, Place, Result, Tile
from modcap.utils.arguments import construct
from modcap.utils.console import log
from modcap.utils.files import digest
from modcap.utils.plugins import code_digests, import_plugin, origin

Precision = Literal["fp32", "bf16", "fp16", "int8"]

_MAX_BATCH_SIZE = 1_000_000
_PREVIEW_SIDE = 320
_VERY_LARGE = 16_000_000  # Pixels.
_PHOTOGRAPHS = {".jpg", ".jpeg", ".mpo", ".avif", *HEIF_SUFFIXES}  # These are meant to be captioned whole.
_NAMED_FILES = 10  # So many files with further pages are named.
_USUAL_TILE = 256
_HINT_LOCK = threading.Lock()


class _Read(NamedTuple):
    """An item whose picture the backend has read. The picture itself is let go, as it may be large."""

    key: Key
    place: Place | None
    input: Any
    prompt: str | None
    preview: Image.Image | None
    warnings: tuple[str, ...]
    for_keywords: Any


class Captioner:
    """A model that captions images. Get one from ``Captioner.load``. Several threads may share it."""

    def __init__(self, backend: Backend, rendering: Rendering | None = None, device: str | None = None) -> None:
        self.backend, self.rendering, self._device = backend, rendering or backend.rendering, device
        self._keywords: TextList | None = None
        self._decoding: dict[str, Any] = {}
        self._hints = Counter[str]()

    def with_decoding(self, **decoding: Any) -> "Captioner":
        """Give a captioner of the same model whose calls have these options, unless they give their own."""
        other = copy.copy(self)
        other._decoding = self._decoding | _given(decoding)
        if other._decoding.get("length") == "short":  # That is the default, and so must not change the identity.
            del other._decoding["length"]
        return other

    def identity(self) -> str:
        """Give a text that changes whenever the captions would. It covers the code of a plugin's backend."""
        kind, identity = type(self.backend), self.backend.identity()
        if origin(kind) != "modcap":
            identity = digest([identity, code_digests(kind)])
        return digest([identity, self._decoding]) if self._decoding else identity

    @classmethod
    def load(
        cls,
        folder: str | Path,
        *,
        device: str | None = None,
        precision: Precision | None = None,
        endpoint: str | None = None,
        plugins: Sequence[str | Path] = (),
        bands: Sequence[int] | None = None,
        stretch: Sequence[float] | None = None,
    ) -> "Captioner":
        """Open a model. A folder needs no network, and any other model needs it only the first time.

        Args:
            folder: A run's ``model/`` or the run's folder; a short name such as ``"general"``; ``"hf:ORG/NAME"``
                for a vision-language model or a modcap model on the Hugging Face Hub, with ``@REVISION`` if wanted;
                ``"choose:FILE"``, whose caption is the line of that file that fits best;
                ``"openai:NAME"`` for a model of the server at ``endpoint``;
                or ``"SCHEME:NAME"`` for a plugin's backend.
            device: Where to run, such as cpu or cuda:1. By default a CUDA GPU if there is one, and else the CPU.
            precision: The number format. 16 bits are faster on GPUs, and int8 on CPUs. By default fp32; but on a CPU,
                int8 for general, general-fast and a model that was trained in it.
            endpoint: The address of a server that speaks OpenAI's chat completions, for a model ``openai:NAME``, such
                as http://localhost:11434/v1. Its key, if it needs one, is read from MODCAP_API_KEY.
            plugins: The one-file plugins that the model was trained with, or that register its backend.
            bands: The raster bands to show as red, green and blue, counted from 1, in place of the model's own.
            stretch: The pixel values to show as black and white, in place of the model's own. They are stored numbers,
                once any offset that a file declares is applied.
        """
        for plugin in plugins:
            import_plugin(plugin)
        backend = open_backend(folder, device, precision, endpoint)
        return cls(backend, changed_rendering(backend.rendering, bands, stretch), device)

    def caption(
        self,
        images: ImageSource | Iterable[ImageSource],
        *,
        batch_size: int = 16,
        attention: bool = False,
        seed: int | None = None,
        keywords: str | Path | None = None,
        **decoding: Any,
    ) -> list[Caption]:
        """Give one caption for each image, in the order of the images.

        Args:
            images: One image or many: paths, a file's bytes, PIL images, ``(height, width, 3)`` arrays or
                ``(3, height, width)`` tensors. Floats run from 0 to 1 or to 255, unless the model has a stretch.
            batch_size: How many are captioned together.
            attention: Also give where the model looked for each word.
            seed: Makes sampling repeatable, for the same images and batch size.
            keywords: A file with one keyword on each line. Each caption gets those that fit its image, by SigLIP.
            **decoding: Changes to the model's own search: ``beam_size``, ``length_penalty``, ``no_repeat_ngram``,
                ``min_length``, ``max_length``, ``n_best``; ``top_k``, ``top_p`` or ``temperature``, which switch
                to sampling; or ``search``, the name of any registered search. Also ``prefix``, with which every
                caption begins, and ``prepend``, a text to put before it. A pretrained language model also takes
                ``length="long"``, and a ``prompt``, in which ``{name}`` and ``{folder}`` are those of each file.

        Raises:
            ModcapError: An image cannot be read or gets an empty caption, or an option is wrong.
        """
        captions = []
        options: dict[str, Any] = {"batch_size": batch_size, "attention": attention, "seed": seed, "keywords": keywords}
        for result in self.stream(images, **options, **decoding):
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
        keywords: str | Path | None = None,
        **decoding: Any,
    ) -> Iterator[Caption | ModcapError]:
        """Give each image's caption as soon as it is made, or the error that says why it has none.

        It takes what ``caption`` takes, and reads one batch ahead, so ``images`` may be endless.

        Args:
            skip: Tells whether to skip an image. One that is skipped has no result but keeps its place in its batch,
                so a job that skips whole batches gives the others exactly the captions that they would have had.
            embedding: Also give each image's embedding.

        Raises:
            ModcapError: An option is wrong.
        """
        sources: Any = [images] if is_one_image(images) else images
        items = self.items(sources, lambda _, source: not (skip and skip(source)))
        options = Options(_given(decoding), batch_size, seed, attention, embedding, keywords=keywords)
        batches = self.results(items, options)
        return (result.outcome for batch in batches for result in batch)

    def tiles(
        self,
        scenes: str | Path | Iterable[str | Path],
        size: Length | None = "auto",
        *,
        overlap: Length = 0,
        area: str | Path | None = None,
        polygons: str | Path | None = None,
        preview: str | Path | None = None,
        need_footprint: bool = False,
        batch_size: int = 16,
        attention: bool = False,
        seed: int | None = None,
        skip: Callable[[Path, Window], bool] | None = None,
        embedding: bool = False,
        keywords: str | Path | None = None,
        **decoding: Any,
    ) -> Iterator[Tile | ModcapError]:
        """Cut large images into tiles, and give each as soon as it is captioned, or else its error.

        Footprints need the ``geo`` extra. The other arguments are those of ``caption``.

        Args:
            scenes: One file or many.
            size: A tile's side in pixels, or on the ground, as in ``"100m"``; ``None`` makes each file one tile.
                By default it is the ground size of the model's training tiles, or else 256 pixels.
            overlap: How much neighbours share, in either unit.
            area: A vector file. Only the tiles that touch its polygons are kept.
            polygons: A vector file. Each of its features gets one caption in place of tiles, or else an error.
            preview: A ``.png`` file. After the last tile, the scene is drawn there with a colour for each caption.
            need_footprint: Give an error for a file with no place on the ground, in place of its tiles.
            skip: As in ``stream``, but it is given a file and a window.
            embedding: As in ``stream``.

        Raises:
            ModcapError: An option is wrong.
        """
        paths: Iterable[Path] = map(Path, [scenes] if isinstance(scenes, str | Path) else scenes)

        def is_wanted(key: Key) -> bool:
            return not (skip and key.file and key.window and skip(key.file, key.window))

        model_size = None
        if size == "auto":
            size, model_size = None if polygons else _USUAL_TILE, self.backend.ground_size
        tiling = Tiling(size, overlap, need_footprint, read_layer(area), read_layer(polygons), model_size)
        if area or preview:
            tiling.check_area(paths := list(paths))
        items = tiling.items(paths, self.rendering, is_wanted)
        options = Options(_given(decoding), batch_size, seed, attention, embedding, keywords=keywords)
        batches = self.results(items, options)
        tiles = (_as_tile(result) for batch in batches for result in batch)
        if preview is None:
            return tiles
        from modcap.inference.preview import check_preview, previewed  # Importing matplotlib takes a while.

        check_preview(Path(preview), list(map(str, paths)), overwrite=False)
        return previewed(tiles, Path(preview), self.rendering, tiling.polygons)

    def items(self, sources: Iterable[ImageSource], is_wanted: Callable[[Key, Any], bool]) -> Iterator[Item]:
        """Give an item for each whole image that is wanted. Nothing is decoded yet."""
        for number, source in enumerate(sources):
            picture = Picture(source, self.rendering)
            if is_wanted(key := Key(number, picture.path), source):
                yield Item(key, picture)

    def results(self, items: Iterable[Item], options: Options) -> Iterator[list[Result]]:
        """Check the options now, and then give the results of each batch as they are asked for."""
        if not 1 <= options.batch_size <= _MAX_BATCH_SIZE:
            raise ConfigError(
                f"the batch size must be at least 1 and at most {_MAX_BATCH_SIZE:,}, not {options.batch_size}."
            )
        if options.seed is not None and not -(2**63) <= options.seed < 2**64:
            raise ConfigError(f"the seed must fit in 64 bits, and {options.seed} does not.")
        call = Call(self.backend, replace(options, decoding={**self._decoding, **options.decoding}))
        keywords = self.keyword_list(options.keywords) if options.keywords else None
        if call.unknown_fields:
            hint = "in the prompt stays as it is. Only {name} and {folder} are filled in."
            self._hint(summarize(call.unknown_fields), hint)
        read = partial(self._read, call=call, with_preview=options.attention, keywords=keywords)
        return self._captioned(_read_ahead(read, items, options), call, keywords)

    def keyword_list(self, file: str | Path) -> TextList:
        """Give the keywords in ``file``. They are embedded again only when they have changed."""
        path, known = Path(file).expanduser(), self._keywords
        if known is None or known.lines != read_lines(path):
            self._keywords = known = TextList(path, self._device)
        return known

    def _read(self, item: Item, call: Call, with_preview: bool, keywords: TextList | None) -> _Read | Result:
        key, picture = item.key, item.picture
        if isinstance(picture, ModcapError):
            return Result(key, picture)
        name = str(picture.path or key)
        try:
            prompt = call.prompt_for(item)
            with named_errors(name):
                ready = self.backend.read(picture, call.prepared)
                preview = resize_longest(picture.rgb, _PREVIEW_SIDE) if with_preview else None
                for_keywords = keywords.read(picture) if keywords else None
        except DataError as error:
            return Result(key, DataError(str(error)))  # Its traceback would keep the decoded image in memory.
        if not picture.valid_share:
            reason = "every pixel is transparent or has no data, so there is nothing to caption."
            return Result(key, DataError(f"{name}: {reason}"))
        warnings = list(picture.notes)
        if picture.valid_share < MIN_VALID_SHARE:
            warnings.append("is nearly all no-data pixels, which the model sees as black.")
        if picture.path and picture.path.suffix.lower() not in _PHOTOGRAPHS and picture.pixels >= _VERY_LARGE:
            warnings.append("is very large, and is shrunk to be captioned whole. For a raster, try --tile 256.")
        for subject, notes in ((str(key.file), item.notes), (name, warnings)):
            for note in notes:
                self._hint(subject, note, _NAMED_FILES if note == FURTHER_PAGES else 1)
        return _Read(key, item.place, ready, prompt, preview, tuple(warnings), for_keywords)

    def _captioned(
        self, batches: Iterator[list[_Read | Result]], call: Call, keywords: TextList | None
    ) -> Iterator[list[Result]]:
        """Give each batch's results, with as many further batches in the backend's hands as it asks for."""
        asked = ((batch, self._ask(batch, call)) for batch in batches)
        in_hand = deque[tuple[list[_Read | Result], dict[Key, Answer | Future]]]()
        try:
            while True:
                in_hand.extend(islice(asked, self.backend.batches_ahead + 1 - len(in_hand)))
                if not in_hand:
                    return
                batch, answers = in_hand[0]
                results = [
                    self._result(each, awaited(answers[each.key]), call) if isinstance(each, _Read) else each
                    for each in batch
                ]
                in_hand.popleft()
                yield _tagged(results, batch, keywords)
        finally:
            for _, answers in in_hand:
                for answer in answers.values():
                    if isinstance(answer, Future):
                        answer.cancel()

    def _ask(self, batch: list[_Read | Result], call: Call) -> dict[Key, Answer | Future]:
        """Hand the backend a batch. Pictures that have the same prompt go together."""
        by_prompt = defaultdict[str | None, dict[Key, Any]](dict)
        for each in batch:
            if isinstance(each, _Read):
                by_prompt[each.prompt][each.key] = each.input
        method = f"{type(self.backend).__name__}.caption"
        answers: dict[Key, Answer | Future] = {}
        for prompt, inputs in by_prompt.items():
            own = self.backend.caption(inputs, call.prepared_for(prompt))
            if not isinstance(own, Mapping):
                raise PluginError(f"{method} must give a dict with each picture's key, not a {type(own).__name__}.")
            if lacks := [key for key in inputs if key not in own]:
                raise PluginError(
                    f"{method} must give a Caption or an error for each key. It lacks {summarize(lacks)}."
                )
            answers |= {key: own[key] for key in inputs}
        return answers

    def _result(self, read: _Read, answer: Answer, call: Call) -> Result:
        if isinstance(answer, ModcapError):
            return Result(read.key, DataError(f"{read.key}: {answer}"))
        if not isinstance(answer, Caption):
            raise PluginError(f"{type(self.backend).__name__}.caption must give Captions, not {answer!r}.")
        if self.backend.gives_confidence and answer.confidence is None:
            raise PluginError(f"{type(self.backend).__name__} sets gives_confidence, and gave none for {read.key}.")
        if not answer.text.strip():
            return Result(read.key, DataError(f"{read.key}: the model gave an empty caption."))
        if answer.unfamiliar:
            self._hint(str(read.key), "is unlike the model's training images. --confidence marks each image that is.")
        return Result(
            read.key, replace(call.prepended(answer), preview=read.preview, warnings=read.warnings), read.place
        )

    def _hint(self, name: str, hint: str, times: int = 1) -> None:
        """Give each hint only for the first image that it fits, or for the first few."""
        with _HINT_LOCK:
            if self._hints[hint] < times:
                self._hints[hint] += 1
                log(f"{name} {hint}")


def changed_rendering(rendering: Rendering, bands: Sequence[int] | None, stretch: Sequence[float] | None) -> Rendering:
    """Put a user's ``bands`` and ``stretch``, where they are given, in place of a model's own."""
    given: dict[str, Any] = {} if bands is None else {"bands": bands}
    if stretch is not None:
        given |= {"stretch": stretch, "scale": 1}
    return construct(Rendering, asdict(rendering) | given, "rendering")


def _given(decoding: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in decoding.items() if value is not None}


def _tagged(results: list[Result], batch: list[_Read | Result], keywords: TextList | None) -> list[Result]:
    """Give each caption of a batch the keywords that fit its picture."""
    pixels = {each.key: each.for_keywords for each in batch if isinstance(each, _Read)}
    if not keywords or not pixels:
        return results
    found = dict(zip(pixels, keywords.keywords(keywords.embed(list(pixels.values()))), strict=True))
    return [
        Result(key, replace(outcome, keywords=found[key]) if isinstance(outcome, Caption) else outcome, place)
        for key, outcome, place in results
    ]


def _as_tile(result: Result) -> Tile | ModcapError:
    (_, file, window, feature), outcome, place = result
    if isinstance(outcome, ModcapError):
        return outcome
    assert file and window
    return Tile(outcome, file, window, **(place._asdict() if place else {}), feature=feature)


def _read_ahead(
    read: Callable[[Item], _Read | Result], items: Iterable[Item], options: Options
) -> Iterator[list[_Read | Result]]:
    """Give batches of ``read(item)``. Threads read the next batch while the caller works on this one."""
    with ThreadPoolExecutor() as pool:
        groups = groupby(items, lambda item: options.batch_of(item.key))
        batches = (pool.map(read, group) for _, group in groups)
        pending = next(batches, None)
        while pending:
            batch = list(pending)
            pending = next(batches, None)
            yield batch
