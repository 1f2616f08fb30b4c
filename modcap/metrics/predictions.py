"""Prediction files, and their pairing with references."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath

from modcap.data.records import Record
from modcap.errors import DataError, some
from modcap.files import read_json, write_json


def write_predictions(path: Path, records: Sequence[Record], captions: Sequence[str]) -> None:
    """Write COCO's results form."""
    write_json(path, [{"image_id": r.id, "caption": text} for r, text in zip(records, captions, strict=True)])


def read_predictions(path: Path, records: Sequence[Record]) -> list[tuple[str, str]]:
    """Each prediction's image id and caption, from COCO's results form or that of ``modcap caption``."""
    entries = read_json(path)
    if not isinstance(entries, list) or not entries:
        raise DataError(f'{path}: expected a list of {{"image_id": ..., "caption": ...}}.')
    by_name = {record.image.name: record.id for record in records}
    pairs = []
    for number, entry in enumerate(entries, 1):
        match entry:
            case {"image_id": int(key) | str(key), "caption": str(caption)}:
                pairs.append((str(key), caption))
            case {"image": str(image), "caption": str(caption)}:
                pairs.append((str(by_name.get(PurePath(image).name, image)), caption))
            case _:
                raise DataError(f'{path}, entry {number}: expected an "image_id" or "image", and a text "caption".')
    return pairs


def covered_split(pairs: Sequence[tuple[str, str]], records: list[Record]) -> list[Record]:
    """The one split that the predictions are for; all ``records`` if they reach into several."""
    predicted = {key for key, _ in pairs}
    splits = {record.split for record in records if str(record.id) in predicted}
    return [record for record in records if len(splits) != 1 or record.split in splits]


def align(pairs: Sequence[tuple[str, str]], records: Sequence[Record], path: Path) -> list[str]:
    """The captions in the order of ``records``. Scoring any other set of images would not be comparable."""
    counts, wanted = Counter(key for key, _ in pairs), {str(record.id): record for record in records}
    problems = {
        "no prediction for": [key for key in wanted if key not in counts],
        "not among the references": [key for key in counts if key not in wanted],
        "predicted more than once": [key for key, count in counts.items() if count > 1],
        "no reference caption for": [key for key, record in wanted.items() if not record.captions],
    }
    if lines := [f"- {problem}: {some(keys)}" for problem, keys in problems.items() if keys]:
        cure = "Give one prediction for each image, or choose the images with --split."
        raise DataError("\n".join([f"{path} does not match the references' image ids:", *lines, cure]))
    captions = dict(pairs)
    return [captions[str(record.id)] for record in records]
