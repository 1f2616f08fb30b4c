"""One process's share of a job. Whole batches are dealt out in turn, so each is the same in any process."""

from collections import deque
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine import dist

from modcap.data.images import FIGURE_SUFFIX, named_errors
from modcap.data.windows import Window
from modcap.errors import DataError, ModcapError, ModelFolderError
from modcap.inference.captioner import Captioner
from modcap.inference.job import Job
from modcap.inference.journal import Fields, Piece
from modcap.inference.results import Caption
from modcap.inference.tiles import Tile
from modcap.utils.overwriting import is_unchanged


@dataclass
class Results:
    """What came of one batch."""

    captions: list[tuple[Piece, Fields]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


class Share:
    """Captions this process's batches. Making one checks the options, and reads no image.

    Attributes:
        pieces: How many files or tiles of the whole job have been seen.
    """

    def __init__(self, captioner: Captioner, job: Job, files: Sequence[str], batch_size: int) -> None:
        self.pieces, self._job, self._batch_size = 0, job, batch_size
        self._done: Container[Piece] = ()
        self._taken: deque[tuple[Piece, int]] = deque()  # Each piece that is being read, and its batch's number.
        self._rank, self._processes = dist.get_dist_info()
        self._figure_names = _distinct_stems(files) if job.figures else {}
        options = {"batch_size": batch_size, "attention": bool(job.figures), "seed": job.seed, **job.decoding}
        self._in_tiles = job.tile is not None or bool(job.overlap or job.map_format)
        self._results: Iterator[Caption | Tile | ModcapError]
        if self._in_tiles:
            options |= {"overlap": job.overlap, "need_footprint": bool(job.map_format)}
            self._results = captioner.tiles(files, job.tile, skip=self._skip, **options)
        else:
            self._results = captioner.stream(files, skip=self._skip, **options)

    def batches(self, done: Container[Piece]) -> Iterator[Results]:
        """The results of each batch as soon as it ends, leaving out the pieces that are ``done``."""
        self._done = done
        results, current = Results(), None
        for result in self._results:
            if isinstance(result, ModcapError) and self._in_tiles:  # It may be a whole scene's, in no batch.
                results.failures.append(str(result))
                continue
            piece, number = self._take(result)
            if number != current and results.captions:  # The batch before ended in empty or failed tiles.
                yield results
                results = Results()
            current = number
            self._add(results, piece, result)
            if not self._taken or self._taken[0][1] != number:
                yield results
                results = Results()
        if results.captions or results.failures:
            yield results

    def _skip(self, file: str | Path, window: Window | None = None) -> bool:
        piece, number = _piece(file, window), self.pieces // self._batch_size
        self.pieces += 1
        if number % self._processes != self._rank or piece in self._done:
            return True
        self._taken.append((piece, number))
        return False

    def _take(self, result: Caption | Tile | ModcapError) -> tuple[Piece, int]:
        """The piece that ``result`` is for. Tiles before it were empty, or failed."""
        while isinstance(result, Tile) and self._taken[0][0] != _piece(result.scene, result.window):
            self._taken.popleft()
        return self._taken.popleft()

    def _add(self, results: Results, piece: Piece, result: Caption | Tile | ModcapError) -> None:
        if isinstance(result, ModcapError):
            results.failures.append(str(result))
            return
        caption, place = (result.caption, self._place(result)) if isinstance(result, Tile) else (result, {})
        results.captions.append((piece, place | _fields(caption, self._job.confidence or bool(self._job.map_format))))
        if self._job.figures:
            corner = f"-{piece.left}-{piece.top}" if self._job.tile else ""
            path = self._job.figures / f"{self._figure_names[piece.file]}{corner}{FIGURE_SUFFIX}"
            path = path.with_suffix(f".{self._job.figure_format}")
            try:
                with named_errors(f"{path} was not drawn"):
                    if not (self._job.overwrite or is_unchanged(path)):
                        raise ValueError("the figure there has been changed, or is not modcap's. Add --overwrite")
                    _draw(path, caption)
            except DataError as error:
                results.failures.append(str(error))

    def _place(self, tile: Tile) -> dict[str, Any]:
        place = tile.window._asdict() if self._job.tile else {}
        if self._job.map_format == ".geojson":
            return place | {"geometry": tile.footprint}
        if self._job.map_format == ".gpkg":
            return place | {"geometry": tile.outline, "crs": tile.crs}
        return place


def _piece(file: str | Path, window: Window | None) -> Piece:
    return Piece(str(file), window.left, window.top) if window else Piece(str(file))


def _fields(caption: Caption, confidence: bool) -> Fields:
    fields: Fields = {"caption": caption.text}
    if confidence:
        fields["confidence"] = round(caption.confidence, 4)
    if confidence and caption.unfamiliar is not None:
        fields["unfamiliar"] = caption.unfamiliar
    if caption.alternatives:
        fields["alternatives"] = [_fields(other, confidence) for other in caption.alternatives]
    return fields


def _distinct_stems(files: Sequence[str]) -> dict[str, str]:
    """Each file's stem, with its number in the job if an earlier file has that stem."""
    names, taken = {}, set()
    for number, file in enumerate(dict.fromkeys(files)):
        name = Path(file).stem
        while name.casefold() in taken:
            name = f"{name}-{number}"
        names[file] = name
        taken.add(name.casefold())
    return names


def _draw(path: Path, caption: Caption) -> None:
    from modcap.report.figures import draw_attention  # Importing matplotlib takes a while.

    if caption.attention is None or caption.preview is None:
        raise ModelFolderError("this model's decoder has no `attention` method, so there is nothing to show.")
    draw_attention(path, caption.preview, " ".join(caption.words), caption.attention)
