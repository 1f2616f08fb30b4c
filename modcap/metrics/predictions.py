"""Prediction files, and their pairing with references."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from modcap.data.names import name_parts
from modcap.data.records import Record
from modcap.errors import DataError, some
from modcap.metrics.ids import match_ids
from modcap.metrics.prediction_table import Prediction, PredictionTable
from modcap.utils.files import write_json


def write_predictions(path: Path, records: Sequence[Record], captions: Sequence[str]) -> None:
    """Write COCO's results form."""
    write_json(path, [{"image_id": r.id, "caption": text} for r, text in zip(records, captions, strict=True)])


def read_predictions(path: Path, columns: Mapping[str, str] | None = None) -> list[Prediction]:
    """Read COCO's results form, what ``modcap caption`` writes, or any table of images and captions."""
    return PredictionTable(path, columns or {}, {}).predictions()


def covered_split(predictions: Sequence[Prediction], records: list[Record]) -> list[Record]:
    """The one split that the predictions are for; all ``records`` if they reach into several."""
    predicted = {ids[0] for ids in match_ids((key for key, _ in predictions), records).values() if len(ids) == 1}
    splits = {record.split for record in records if str(record.id) in predicted}
    return [record for record in records if len(splits) != 1 or record.split in splits]


def without_predictions_for(
    others: Sequence[Record], predictions: Sequence[Prediction], scored: Sequence[Record]
) -> list[Prediction]:
    """Drop the predictions for the ``others`` among the references, which are not scored."""
    keys = [key for key, _ in predictions]
    if not others or (len(keys) == len(scored) and all(match_ids(keys, scored).values())):
        return list(predictions)
    unwanted = {str(record.id) for record in others} - {str(record.id) for record in scored}
    meant = match_ids(keys, [*scored, *others])
    return [(key, text) for key, text in predictions if len(meant[key]) != 1 or meant[key][0] not in unwanted]


def align(predictions: Sequence[Prediction], records: Sequence[Record], path: Path) -> list[str]:
    """The captions in the order of ``records``. Scoring any other set of images would not be comparable."""
    meant = match_ids((key for key, _ in predictions), records)
    pairs = [(meant[key][0], caption) for key, caption in predictions if len(meant[key]) == 1]
    counts, wanted = Counter(key for key, _ in pairs), Counter(str(record.id) for record in records)
    unknown = [key for key, ids in meant.items() if not ids]
    problems = {
        "no prediction for": [key for key in wanted if key not in counts],
        "not among the references": unknown,
        "rounded by a spreadsheet, so save them as text": [k for k in unknown if re.fullmatch(r"[\d.,]+[Ee]\+\d+", k)],
        "could mean several images": [f"{key} ({some(ids, 3, ' or ')})" for key, ids in meant.items() if len(ids) > 1],
        "predicted more than once": [key for key, count in counts.items() if count > 1],
        "among the references more than once": [key for key, count in wanted.items() if count > 1],
    }
    if lines := [f"- {problem}: {some(keys)}" for problem, keys in problems.items() if keys]:
        cure = "Give one prediction for each image, under its id or file name, or choose the images with --split."
        file_names = {record.image.name for record in records}
        if any(file_names.intersection(name_parts(key)[-1:]) for key in unknown):
            cure += " A name in another folder is another image. If the images were moved, pass --images."
        raise DataError("\n".join([f"{path} does not match the references' image ids:", *lines, cure]))
    captions = dict(pairs)
    return [captions[str(record.id)] for record in records]
