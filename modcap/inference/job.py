"""A caption job: many files, in one process or in all that ``torchrun`` starts.

Whole batches are dealt out to the processes in turn, so each batch is the same in any of them. The first process finds
the files and does all the writing, so machines need share only the images' paths.
"""

import sys
from collections.abc import Container, Iterator, Sequence
from contextlib import closing
from dataclasses import KW_ONLY, asdict, dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from modcap.data.images.picture import FIGURE_SUFFIX, named_errors
from modcap.errors import ConfigError, DataError, ModcapError
from modcap.inference.captioner import Captioner
from modcap.inference.inputs import absolute
from modcap.inference.journal import Entry, Fields
from modcap.inference.recorder import Batch, Destination, Recorder
from modcap.inference.tiles import Tiling
from modcap.inference.types import Caption, Decoding, Key, Options, Result
from modcap.inference.writers.base import Writer, writer_for
from modcap.inference.writers.xmp import XmpSettings
from modcap.utils.console import ProgressBar
from modcap.utils.distributed import gather, gather_shards, join_processes, rank, world_size
from modcap.utils.overwriting import check_folder, is_unchanged

_USUAL_BATCH = 16


@dataclass(frozen=True)
class Job:
    """Captions image files with a trained or a pretrained model, and writes the captions.

    Args:
        model: A run's model/ folder; a pretrained model such as general; hf:ORG/NAME on the Hugging Face Hub; or a
            plugin's SCHEME:NAME.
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
        tile: Cut each image into square tiles of this side, and caption each tile.
        overlap: How many pixels neighbouring tiles share.
        batch_size: How many images are captioned together; by default 16, or 64 whole files with a small model.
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
    tile: int | None = None
    overlap: int = 0
    batch_size: int | None = None
    confidence: bool = False
    show_attention: Path | None = None
    figure_format: Literal["png", "pdf"] = "png"
    seed: int | None = None
    loading: dict[str, Any] = field(default_factory=dict)
    decoding: Decoding = field(default_factory=Decoding)

    def __post_init__(self) -> None:
        if self.sidecar and self.tile is not None:
            raise ConfigError("a sidecar holds one caption, and tiles have many. Use --output with --tile.")
        if (self.xmp or self.embed) and self.tile is not None:
            raise ConfigError("an image has one description, and tiles have many. Use --output with --tile.")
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
        metadata = XmpSettings(self.xmp, self.embed, self.replace_descriptions, keywords=False)
        destination = Destination(self.output, self.writer, self.sidecar, metadata, self.resume, self.overwrite)
        with closing(Recorder(destination, unit="tiles" if self.tile else "images")) as recorder:
            if self.show_attention:
                check_folder(self.show_attention, f"--show-attention {self.show_attention}")
            files = recorder.find_files(self.images, self.files_from)
            loading: dict[str, Any] = self.loading | {"device": device}
            captioner = Captioner.load(self.model, **loading)
            shard = _Shard(self, captioner, files)
            done = recorder.begin(self._settings(captioner, shard.options)) if destination.is_files else set()
            try:
                # On one terminal, the bar would be drawn over the captions.
                with ProgressBar(hidden=not destination.is_files and sys.stdout.isatty()) as bar:
                    task = bar.add_task("Captioning", total=None if self.tile else len(files), completed=len(done))
                    recorder.start_clock()
                    for batch in _gathered(shard, done):
                        recorder.add(batch)
                        bar.advance(task, len(batch.captions) + len(batch.failures))
            except BaseException:
                recorder.write_so_far()
                raise
            if rank() == 0:
                recorder.finish()

    def _settings(self, captioner: Captioner, options: Options) -> dict[str, Any]:
        """Gather all that decides a caption's row, which a resumed job must keep. Each is named as its flag is."""
        settings = {
            "model": captioner.identity(),
            "tile": self.tile,
            "overlap": self.overlap or None,
            "confidence": self.confidence or None,
            "show_attention": self.show_attention and absolute(self.show_attention),
            "figure_format": None if self.figure_format == "png" else self.figure_format,
            "seed": self.seed,
            "batch_size": None if self.seed is None else options.batch_size,
            **self.loading,
            "device": None,
            **options.decoding,
        }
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
        self.job, self.pictures_seen = job, 0
        self._done: Container[Entry] = ()
        self._figure_names = _distinct_stems(files) if job.show_attention else {}

        batch_size = backend.batch_size if job.batch_size is None else job.batch_size
        if job.batch_size is None and (job.tile is not None or job.seed is not None):
            batch_size = min(batch_size, _USUAL_BATCH)  # Tiles may be large, and seeded samples depend on the batch.
        decoding = {name: value for name, value in asdict(job.decoding).items() if value is not None}
        self.options = Options(decoding, batch_size, job.seed, attention=bool(job.show_attention))
        if job.tile is not None or job.overlap or job.needs_place:
            tiling = Tiling(job.tile, job.overlap, job.needs_place)
            items = tiling.items(map(Path, files), captioner.rendering, self._is_wanted)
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
        job, (key, caption, place) = self.job, result
        if isinstance(caption, ModcapError):
            batch.failures.append(str(caption))
            return
        fields = key.window._asdict() if job.tile and key.window else {}
        if job.writer and place:
            fields |= job.writer.place_fields(place)
        batch.captions.append((_entry(key), fields | _caption_fields(caption, job.confidence or job.needs_place)))
        if job.show_attention:
            try:
                self._draw(job.show_attention, _entry(key), caption)
            except DataError as error:
                batch.failures.append(str(error))

    def _draw(self, folder: Path, entry: Entry, caption: Caption) -> None:
        from modcap.report.figures import draw_attention  # Importing matplotlib takes a while.

        corner = f"-{entry.left}-{entry.top}" if self.job.tile else ""
        path = folder / f"{self._figure_names[entry.file]}{corner}{FIGURE_SUFFIX}"
        path = path.with_suffix(f".{self.job.figure_format}")
        with named_errors(f"{path} was not drawn"):
            if caption.attention is None or caption.preview is None:
                raise ValueError("the model cannot tell where it looked")
            if not (self.job.overwrite or is_unchanged(path)):
                raise ValueError("the figure there has been changed, or is not modcap's. Add --overwrite")
            draw_attention(path, caption.preview, " ".join(caption.words), caption.attention)


def _entry(key: Key) -> Entry:
    return Entry(str(key.file), key.window.left, key.window.top) if key.window else Entry(str(key.file))


def _caption_fields(caption: Caption, with_confidence: bool) -> Fields:
    fields: Fields = {"caption": caption.text}
    if with_confidence and caption.confidence is not None:
        fields["confidence"] = round(caption.confidence, 4)
    if with_confidence and caption.unfamiliar is not None:
        fields["unfamiliar"] = caption.unfamiliar
    if caption.alternatives:
        fields["alternatives"] = [_caption_fields(other, with_confidence) for other in caption.alternatives]
    return fields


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
