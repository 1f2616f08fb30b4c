"""A caption job: many files, in one process or in all that ``torchrun`` starts.

Whole batches are dealt out to the processes in turn, so each batch is the same in any of them. The first process finds
the files and does all the writing, so machines need share only the images' paths.
"""

import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import KW_ONLY, asdict, dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from modcap.data.images.picture import FIGURE_SUFFIX, named_errors
from modcap.errors import ConfigError, DataError, ModcapError
from modcap.inference.backends.base import Backend
from modcap.inference.captioner import Captioner
from modcap.inference.inputs import absolute
from modcap.inference.journal import Entry
from modcap.inference.recorder import Batch, Destination, Recorder
from modcap.inference.rows import caption_fields, feature_fields, under_free_names
from modcap.inference.tiles import Tiling
from modcap.inference.types import Caption, Decoding, Key, Options, Result
from modcap.inference.writers.base import Row, Writer, with_runners_up, writer_for
from modcap.inference.writers.xmp import XmpSettings
from modcap.utils.console import ProgressBar
from modcap.utils.distributed import gather, gather_shards, join_processes, rank, world_size
from modcap.utils.files import digest
from modcap.utils.overwriting import check_folder, check_may_write, is_unchanged

_USUAL_BATCH = 16


@dataclass(frozen=True)
class Job:
    """Captions image files with a trained or a pretrained model, and writes the captions.

    Args:
        model: A run's model/ folder; a pretrained model such as general; hf:ORG/NAME on the Hugging Face Hub;
            choose:FILE, whose caption is the line of that file that fits best; openai:NAME, of the server at
            --endpoint; or a plugin's SCHEME:NAME.
        images: Image files, or folders of them.
        files_from: Also caption the files and folders that this file lists, one on each line; - is standard input.
        output: Write the captions to this file, and not to standard output. Its extension chooses the format: .json,
            .jsonl, .csv, .parquet, .geojson, .gpkg, or a plugin's.
        sidecar: Write each caption to a text file of its own: photo.txt beside photo.jpg, or under this folder.
        xmp: Merge each caption into the image's XMP sidecar, for a photo library: photo.jpg.xmp, or photo.xmp for a
            RAW file.
        embed: Merge each caption into the image's own metadata. A RAW file gets a sidecar instead.
        replace_descriptions: With --xmp or --embed, also replace the descriptions that a person wrote.
        resume: Go on with an earlier job, and caption only the images that are new, changed or left undone.
        overwrite: Replace output files even if they were edited, or modcap did not write them.
        keywords: Tag each image with the lines of this file that fit it, by SigLIP.
        tile: Cut each image into square tiles of this side, and caption each tile. It is in pixels, as 256, or on the
            ground, as 100m; and so may the overlap be. By default a model that was trained on georeferenced tiles cuts
            larger rasters to their size, unless this is the word whole.
        overlap: How many pixels neighbouring tiles share.
        area: Keep only the tiles or features that touch the polygons of this vector file, or of FILE:LAYER.
        polygons: Give one caption to each feature of this vector file, or of FILE:LAYER, in place of tiles.
        preview: Draw the scene with a colour for each caption, and the legend, in this .png file.
        batch_size: How many images are captioned together; by default 16, or 64 whole files with a small model. For
            an endpoint, how many requests are sent at once; by default 4.
        confidence: Also give each caption's confidence, from 0 to 1, and mark images unlike the training images.
        show_attention: Draw where the model looked for each word, and save a figure for each image in this folder.
        figure_format: The file format of the attention figures.
        seed: The random seed, which makes sampling repeatable.
        loading: The options of ``Captioner.load``.
        decoding: Changes to the model's own search.
    """

    model: str
    images: Sequence[str] = ()
    _: KW_ONLY
    files_from: str | None = None
    output: Path | None = None
    sidecar: Path | bool = False
    xmp: bool = False
    embed: bool = False
    replace_descriptions: bool = False
    resume: bool = False
    overwrite: bool = False
    keywords: Path | None = None
    tile: str | int | None = None
    overlap: str | int = "0"
    area: Path | None = None
    polygons: Path | None = None
    preview: Path | None = None
    batch_size: int | None = None
    confidence: bool = False
    show_attention: Path | None = None
    figure_format: Literal["png", "pdf"] = "png"
    seed: int | None = None
    loading: dict[str, Any] = field(default_factory=dict)
    decoding: Decoding = field(default_factory=Decoding)

    def __post_init__(self) -> None:
        if Tiling.of([], self.tile).size or self.polygons:
            parts, flag = ("polygons", "--polygons") if self.polygons else ("tiles", "--tile")
            if self.sidecar:
                raise ConfigError(f"a sidecar holds one caption, and {parts} have many. Use --output with {flag}.")
            if self.xmp or self.embed:
                raise ConfigError(f"an image has one description, and {parts} have many. Use --output with {flag}.")
        if self.keywords and self.sidecar and not (self.output or self.xmp or self.embed):
            raise ConfigError("a sidecar has no place for --keywords. Add --output, --xmp or --embed.")
        if self.replace_descriptions and not (self.xmp or self.embed):
            raise ConfigError("--replace-descriptions is for --xmp and --embed. Add one of them.")
        if self.figure_format != "png" and not self.show_attention:
            raise ConfigError("--figure-format is for the figures of --show-attention DIR. Add it.")
        if self.resume and not (self.output or self.sidecar or self.xmp or self.embed):
            raise ConfigError("--resume needs --output, --sidecar, --xmp or --embed: standard output is not recorded.")

    @cached_property
    def writer(self) -> Writer | None:
        return writer_for(self.output) if self.output else None

    @property
    def needs_place(self) -> bool:
        return bool(self.writer and self.writer.needs_place)

    def run(self) -> None:
        """Caption every input that needs it.

        Raises:
            DataError: Some inputs failed. The others have their captions.
        """
        device = join_processes(self.loading.get("device"))
        metadata = XmpSettings(self.xmp, self.embed, self.replace_descriptions, keywords=bool(self.keywords))
        destination = Destination(self.output, self.writer, self.sidecar, metadata, self.resume, self.overwrite)
        with closing(Recorder(destination)) as recorder:
            if self.show_attention:
                check_folder(self.show_attention, f"--show-attention {self.show_attention}")
            files = recorder.find_files(self.images, self.files_from)
            self._check_preview(files)
            loading: dict[str, Any] = self.loading | {"device": device}
            captioner = Captioner.load(self.model, **loading)
            shard = _Shard(self, captioner, files)
            recorder.unit = shard.tiling.unit
            if self.writer and shard.tiling.polygons:
                self.writer.field_types = under_free_names(shard.tiling.polygons.field_types)
            self._check_inputs_are_kept(captioner, shard.tiling)
            done = recorder.begin(self._settings(captioner, shard, files)) if destination.is_files else set()
            printed: list[Row] = []
            try:
                # On one terminal, the bar would be drawn over the captions.
                with ProgressBar(hidden=not destination.is_files and sys.stdout.isatty()) as bar:
                    total = len(files) if recorder.unit == "images" and not self.area else None
                    task = bar.add_task("Captioning", total=total, completed=len(done))
                    recorder.start_clock()
                    for batch in _gathered(shard, done):
                        recorder.add(batch)
                        if self.preview and not destination.is_files:
                            printed += ({"image": entry.file} | fields for entry, fields in batch.captions)
                        bar.advance(task, len(batch.captions) + len(batch.failures))
            except BaseException:
                recorder.write_so_far()
                raise
            if rank() == 0:
                try:
                    recorder.finish()
                except DataError:  # What failed is left out of the preview, as it is of the output.
                    self._draw_preview(printed or recorder.rows(), captioner, shard.tiling)
                    raise
                self._draw_preview(printed or recorder.rows(), captioner, shard.tiling)

    def _check_preview(self, files: Sequence[str]) -> None:
        if self.preview:
            from modcap.inference.preview import check_preview  # Importing matplotlib takes a while.

            check_preview(self.preview, files, self.overwrite)

    def _draw_preview(self, rows: Iterable[Row], captioner: Captioner, tiling: Tiling) -> None:
        if self.preview:
            from modcap.inference.preview import draw_preview

            draw_preview(self.preview, rows, captioner.rendering, tiling.polygons)

    def _check_inputs_are_kept(self, captioner: Captioner, tiling: Tiling) -> None:
        """Refuse an output that is one of the job's lists or layers, even with ``--overwrite``."""
        layers = [layer.file for layer in (tiling.area, tiling.polygons) if layer]
        if self.output:
            check_may_write(self.output, "--output", True, [*layers, *captioner.backend.files, self.keywords])

    def _settings(self, captioner: Captioner, shard: "_Shard", files: Sequence[str]) -> dict[str, Any]:
        """Gather all that decides a caption's row, which a resumed job must keep. Each is named as its flag is."""
        options, keywords = shard.options, self.keywords and captioner.keyword_list(self.keywords)
        precision = captioner.backend.precision or self.loading.get("precision")
        settings: dict[str, Any] = {
            "model": captioner.identity(),
            **shard.tiling.settings(),
            "keywords": keywords and f"{keywords.path.name} (as it then was: {keywords.identity()})",
            "confidence": self.confidence or None,
            "show_attention": self.show_attention and absolute(self.show_attention),
            "figure_format": None if self.figure_format == "png" else self.figure_format,
            "seed": self.seed,
            "batch_size": None if self.seed is None else options.batch_size,
            **self.loading,
            "device": None,
            "precision": None if precision == "fp32" else precision,
            "endpoint": None,  # The model's identity covers it, however it is spelt.
            **options.decoding,
            "length": None if self.decoding.length == "short" else self.decoding.length,
        }
        if self.polygons:  # Another scene could take a feature that has its caption already.
            settings["polygons"] += f" over the scenes of that time ({digest(sorted(map(absolute, files)))})"
        return {name: value for name, value in settings.items() if value is not None}


def _gathered(shard: "_Shard", done: set[Entry]) -> Iterator[Batch]:
    """Give every process's batches to the first process alone."""
    batches = shard.batches(done)
    while turn := gather_shards(list(islice(batches, 1))):
        if rank() == 0:
            yield from turn
    if len(set(gather(shard.pictures_seen))) > 1 and rank() == 0:
        yield Batch(failures=["The processes saw different files. See that each can read them, and add --resume."])


class _Shard:
    """Captions one process's batches of a job. Making it checks the options, and reads no image."""

    def __init__(self, job: Job, captioner: Captioner, files: Sequence[str]) -> None:
        backend = captioner.backend
        if job.confidence and not backend.gives_confidence:
            raise ConfigError(f"{job.model} gives no confidence. Leave out --confidence.")
        if job.show_attention and not backend.gives_attention:
            raise ConfigError(f"{job.model} cannot tell where it looked. Leave out --show-attention.")
        paths = list(map(Path, files))
        self.job = job
        self.tiling = _tiling(job, backend, paths)
        self.options = _options(job, backend, self.tiling)
        self.pictures_seen = 0
        self._done: Container[Entry] = ()
        self._figure_names = _distinct_stems(files) if job.show_attention else {}
        self._with_confidence = job.confidence or job.needs_place or backend.is_ranking
        # Asked for with --n-best, runners-up are rows of their own.
        self._runners_up_are_columns = backend.is_ranking and job.decoding.n_best is None

        if self.tiling.unit != "images" or self.tiling.area or job.needs_place:
            items = self.tiling.items(paths, captioner.rendering, self._is_wanted)
        else:
            items = captioner.items(files, lambda key, _: self._is_wanted(key))
        self._results = captioner.results(items, self.options)

    def batches(self, done: Container[Entry]) -> Iterator[Batch]:
        """Give each batch as soon as it ends, leaving out what is ``done``."""
        self._done = done
        for results in self._results:
            batch = Batch()
            for result in results:
                self._add(batch, result)
            yield batch

    def _is_wanted(self, key: Key) -> bool:
        self.pictures_seen += 1
        return self.options.batch_of(key) % world_size() == rank() and _entry(key) not in self._done

    def _add(self, batch: Batch, result: Result) -> None:
        job = self.job
        key, caption, place = result
        if isinstance(caption, ModcapError):
            batch.failures.append(str(caption))
            return
        fields = key.window._asdict() if self.tiling.unit == "tiles" and key.window else {}
        if key.feature is not None and place:
            fields = feature_fields(key.feature, place.fields or {})
        if job.writer and place:
            fields |= job.writer.place_fields(place)
        fields |= caption_fields(caption, self._with_confidence)
        batch.captions.append((_entry(key), with_runners_up(fields) if self._runners_up_are_columns else fields))
        if job.show_attention:
            try:
                self._draw(job.show_attention, _entry(key), caption)
            except DataError as error:
                batch.failures.append(str(error))

    def _draw(self, folder: Path, entry: Entry, caption: Caption) -> None:
        from modcap.report.figures import draw_attention  # Importing matplotlib takes a while.

        corner = {"tiles": f"-{entry.left}-{entry.top}", "features": f"-feature-{entry.top}"}.get(self.tiling.unit, "")
        path = folder / f"{self._figure_names[entry.file]}{corner}{FIGURE_SUFFIX}"
        path = path.with_suffix(f".{self.job.figure_format}")
        with named_errors(f"{path} was not drawn"):
            if caption.attention is None or caption.preview is None:
                raise ValueError("the model cannot tell where it looked")
            if not (self.job.overwrite or is_unchanged(path)):
                raise ValueError("the figure there has been changed, or is not modcap's. Add --overwrite")
            draw_attention(path, caption.preview, " ".join(caption.words), caption.attention)


def _tiling(job: Job, backend: Backend, files: Sequence[Path]) -> Tiling:
    """Decide how to cut the files. Where each has room for one caption, the model's ground size cuts none."""
    is_one_caption_each = job.sidecar or job.xmp or job.embed
    ground_size = None if is_one_caption_each else backend.ground_size
    return Tiling.of(
        files, job.tile, job.overlap, job.area, job.polygons, ground_size=ground_size, need_footprint=job.needs_place
    )


def _options(job: Job, backend: Backend, tiling: Tiling) -> Options:
    """Gather what the job asks of its backend."""
    if job.batch_size is not None:
        batch_size = job.batch_size
    elif tiling.unit == "images" and job.seed is None:
        batch_size = backend.batch_size
    else:  # Tiles may be large, and seeded samples depend on the batch.
        batch_size = min(backend.batch_size, _USUAL_BATCH)
    decoding = {name: value for name, value in asdict(job.decoding).items() if value is not None}
    return Options(decoding, batch_size, job.seed, attention=bool(job.show_attention), keywords=job.keywords)


def _entry(key: Key) -> Entry:
    if key.feature is not None:
        return Entry(str(key.file), top=key.feature)
    return Entry(str(key.file), key.window.left, key.window.top) if key.window else Entry(str(key.file))


def _distinct_stems(files: Sequence[str]) -> dict[str, str]:
    """Name each file by its stem, with its number in the job if an earlier file has that stem."""
    names, taken = {}, set()
    for number, file in enumerate(dict.fromkeys(files)):
        name = Path(file).stem
        while name.casefold() in taken:
            name = f"{name}-{number}"
        names[file] = name
        taken.add(name.casefold())
    return names
