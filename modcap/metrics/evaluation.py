"""Scores any system's captions, as ``modcap evaluate`` does."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modcap.data.annotations.reading import read_annotations
from modcap.data.annotations.rows import name_of
from modcap.data.names import name_in
from modcap.data.records import Record, select_split, split_name
from modcap.errors import ConfigError, DataError, summarize
from modcap.metrics.intervals import ImageScores, interval_of_mean
from modcap.metrics.itemized import Itemized
from modcap.metrics.predictions import (
    Images,
    Prediction,
    PredictionTable,
    align,
    covered_split,
    image_files,
    match_ids,
    read_predictions,
    with_paths_in,
    without_predictions_for,
)
from modcap.metrics.scorers import Scorer, default_metrics
from modcap.text.tokenizer import LENGTH_LIMIT, is_too_long
from modcap.utils.console import log


class Scores(dict[str, float]):
    """A dict of scores, on the names and scale of pycocoevalcap: ``Bleu_4``, ``ROUGE_L``, ``CIDEr``.

    Attributes:
        images: How many images were scored.
        intervals: The low and high end of each score's 95 % interval, if they were asked for.
        per_image: If they were asked for, a dict for each image: its name in the predictions under ``image``, and
            its own scores under their names.
    """

    images: int
    intervals: dict[str, tuple[float, float]]
    per_image: list[dict[str, Any]]


def evaluate(
    predictions: str | Path | Mapping[Any, str],
    references: str | Path | Mapping[Any, str | Sequence[str]] | None = None,
    *,
    split: str | None = None,
    metrics: Sequence[str] | None = None,
    intervals: bool = False,
    columns: Mapping[str, str] | None = None,
    prediction_columns: Mapping[str, str] | None = None,
    images: str | Path | None = None,
    per_image: bool = False,
) -> Scores:
    """Score one caption for each image against its references, against the image itself, or both.

    Args:
        predictions: A file of captions. In Python, also a mapping from each image's name or id to its caption.
        references: An annotation file; in Python, also a mapping from each image's name or id to its captions.
            Leave it out if ``predictions`` is a table that holds both, or to score by ``images`` alone.
        split: The split of the references to score. By default the one that the predictions are for.
        metrics: The metrics to compute. By default BLEU, ROUGE-L, CIDEr and, with Java, METEOR. With ``images``, also
            SigLIP and RefSigLIP; with no references, SigLIP alone.
        intervals: Also give 95 % bootstrap intervals.
        columns: The names of the references' columns by their role, where they are not recognised.
        prediction_columns: The names of the predictions' columns by their role: ``image``, ``caption`` and ``id``.
        images: The folder of the images, for the scores that see them. Names are looked up in it.
        per_image: Also give each image's own scores.

    Raises:
        ModcapError: A file cannot be read, a caption has over 200 words, or the two do not list the same images.
    """
    scorer = Scorer(metrics) if metrics is not None else None
    columns, prediction_columns = columns or {}, prediction_columns or {}
    source = _source(predictions, "predictions")
    if table := _table_of_both(predictions, references, columns, prediction_columns):
        records, predicted = table.references(), table.predictions()
        log(f'Scoring the column "{table.column}" against {summarize(table.reference_columns())}.')
        # Rows of other splits are there for their references alone.
        records = _scored_split(records, [(key, text) for key, text in predicted if text], split, source)
        records = _located(_with_references(records, source), images, source.parent)
        scored = {str(record.id) for record in records}
        predicted = [(key, text) for key, text in predicted if key in scored]
        texts = align(predicted, records, source)
    elif references is not None:
        origin = _source(references, "references")
        listed = _located(_references(references, columns), images, _root_of_names(origin))
        predicted = _predictions(predictions, prediction_columns)
        records = _with_references(_scored_split(listed, predicted, split, origin), origin)
        kept = set(records)
        predicted = without_predictions_for([record for record in listed if record not in kept], predicted, records)
        texts = align(predicted, records, source)
    elif images is not None:
        predicted = _predictions(predictions, prediction_columns)
        records = _located(_without_references(predicted, split, source), images, Path())
        texts = [text for _, text in predicted]
    else:
        raise ConfigError(
            f"{source} has no references beside its predictions. Name a file of references after it, or name the "
            "two columns with --prediction-columns caption=NAME and --columns caption=NAME. "
            "To score without references, name the images' folder with --images."
        )
    _check_captions(texts, records, source)
    scorer = scorer or Scorer(_default_metrics(records, images is not None))
    _check_needs(scorer, records, images is not None)

    wanted = [record.captions for record in records]
    names = _predicted_names(predicted, records) if per_image or scorer.need_images else []
    files = Images(image_files(names, records, Path(images))) if images is not None and scorer.need_images else None
    itemized = scorer.itemized(texts, wanted, files, every_metric=per_image)
    scores = Scores(itemized)
    scores.images = len(records)
    scores.intervals = _intervals(itemized, texts, records) if intervals else {}
    scores.per_image = _per_image(itemized, names) if per_image else []
    return scores


def _per_image(scores: Itemized, names: Sequence[str]) -> list[dict[str, Any]]:
    rows = zip(names, *(values.tolist() for values in scores.by_image.values()), strict=True)
    return [dict(zip(["image", *scores.by_image], row, strict=True)) for row in rows]


def _without_references(predicted: Sequence[Prediction], split: str | None, source: Path) -> list[Record]:
    if split:
        raise ConfigError("--split chooses among references, and there are none. Leave it out.")
    if not predicted:
        raise DataError(f"{source} lists no images.")
    if repeated := [key for key, count in Counter(key for key, _ in predicted).items() if count > 1]:
        raise DataError(f"{source} has several captions for: {summarize(repeated)}. Give one for each image.")
    return [Record(key, Path(key), ()) for key, _ in predicted]


def _with_references(records: Sequence[Record], source: Path) -> list[Record]:
    """Leave out the images that have no reference. The references alone decide, so systems still compare."""
    kept = [record for record in records if record.captions]
    if not kept:
        raise DataError(f"{source} has no reference caption for any of the {len(records)} images to score.")
    if left_out := [record.id for record in records if not record.captions]:
        log(f"warning: left out {len(left_out)} of {len(records)} images, with no reference: {summarize(left_out)}.")
    return kept


def _default_metrics(records: Sequence[Record], with_images: bool) -> list[str]:
    if not records[0].captions:
        return ["SigLIP"]
    names = default_metrics()
    if len(records) == 1:
        log("warning: CIDEr is left out. It weighs an n-gram by how few images have it, so it needs two or more.")
        names.remove("CIDEr")
    return [*names, "SigLIP", "RefSigLIP"] if with_images else names


def _check_needs(scorer: Scorer, records: Sequence[Record], with_images: bool) -> None:
    if scorer.need_images and not with_images:
        raise ConfigError(f"{summarize(scorer.need_images)}: the images are needed. Name their folder with --images.")
    if scorer.need_references and not records[0].captions:
        names = summarize(scorer.need_references)
        raise ConfigError(f"{names}: references are needed. Name a file of them, or choose --metrics SigLIP.")


def _predicted_names(predicted: Sequence[Prediction], records: Sequence[Record]) -> list[str]:
    """Give what the predictions call each of ``records``."""
    names = {ids[0]: key for key, ids in match_ids((key for key, _ in predicted), records).items()}
    return [names[str(record.id)] for record in records]


def _located(records: list[Record], images: str | Path | None, start: Path) -> list[Record]:
    return records if images is None else with_paths_in(Path(images), records, start)


def _root_of_names(references: Path) -> Path:
    """Return the folder that the names in ``references`` start from."""
    return references if references.is_dir() else references.parent


def _intervals(scores: Itemized, texts: Sequence[str], records: Sequence[Record]) -> dict[str, tuple[float, float]]:
    references, groups = [record.captions for record in records], [record.group for record in records]
    bounds = ImageScores(texts, references).intervals(groups) if references[0] else {}
    for name in (name for name in ("SigLIP", "RefSigLIP") if name in scores):
        bounds[name] = interval_of_mean(scores.by_image[name], groups)
    return {name: ends for name, ends in bounds.items() if name in scores}


def _source(given: object, argument: str) -> Path:
    """Give the name that messages use for a file or a mapping."""
    return Path(given if isinstance(given, str | Path) else argument)


def _table_of_both(
    predictions: object, references: object, columns: Mapping[str, str], prediction_columns: Mapping[str, str]
) -> PredictionTable | None:
    """Read the predictions' table, if it has references too and no other file was named for them."""
    if not isinstance(predictions, str | Path):
        return None
    same_file = isinstance(references, str | Path) and Path(references).resolve() == Path(predictions).resolve()
    if references is not None and not same_file:
        return None
    table = PredictionTable(Path(predictions), prediction_columns, columns)
    return table if table.reference_columns() else None


def _scored_split(
    records: list[Record], predicted: Sequence[Prediction], split: str | None, source: Path
) -> list[Record]:
    return select_split(records, split_name(split), source) if split else covered_split(predicted, records)


def _check_captions(texts: Sequence[str], records: Sequence[Record], source: Path) -> None:
    pairs = list(zip(texts, records, strict=True))
    too_long = [f"the prediction for {record.id}" for text, record in pairs if is_too_long(text)]
    too_long += [f"a reference for {record.id}" for record in records if any(map(is_too_long, record.captions))]
    if too_long:
        raise DataError(f"a caption may have at most {LENGTH_LIMIT}. Shorten {summarize(too_long)}.")
    if empty := [record.id for text, record in pairs if not any(map(str.isalnum, text))]:
        log(f"warning: {source} has empty captions, which score 0, for: {summarize(empty)}.")
    elif all(text in record.captions for text, record in pairs):
        log(
            f"warning: every caption in {source} is letter for letter one of its references. "
            "If the predictions are in another column, name it with --prediction-columns caption=NAME."
        )


def _predictions(given: str | Path | Mapping[Any, str], columns: Mapping[str, str]) -> list[Prediction]:
    if not isinstance(given, Mapping):
        return read_predictions(Path(given), columns)
    return [(name_of(image), text) for image, caption in given.items() for text in _texts(caption, image)]


def _references(given: str | Path | Mapping[Any, Any], columns: Mapping[str, str]) -> list[Record]:
    if not isinstance(given, Mapping):
        # The images need not lie beside the file, so its own folder is no part of their names.
        records, start = read_annotations(Path(given), columns=columns, with_images=False), _root_of_names(Path(given))
        return [record._replace(image=name_in(start, record.image)) for record in records]
    if not given:
        raise DataError("references lists no images.")
    return [Record(name_of(image), Path(name_of(image)), _texts(texts, image)) for image, texts in given.items()]


def _texts(captions: object, image: object) -> tuple[str, ...]:
    texts = tuple(captions) if isinstance(captions, list | tuple) else (captions,)
    if not all(isinstance(text, str) for text in texts):
        raise DataError(f"{image}: expected a caption as text, or a list of them, not {captions!r}.")
    return texts
