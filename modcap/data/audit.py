"""Audits a dataset: finds the problems that would spoil a run, and gives the statistics of ``modcap inspect``."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from statistics import fmean, median
from typing import Any

from modcap.data.datasets.custom import Custom
from modcap.data.images.picture import DATA_REVISION, Picture, read_ahead
from modcap.data.records import SPLITS, CaptionDataset, Record, Splits, select_split
from modcap.data.splits import divided_groups, image_digest, with_splits
from modcap.errors import DataError, summarize
from modcap.text.tokenizer import LENGTH_LIMIT, is_too_long, tokenize
from modcap.utils.console import log, track
from modcap.utils.files import cache_dir, content_digest, digest

Problems = dict[str, list[str]]


def read_splits(dataset: CaptionDataset, decode: bool = False) -> Splits:
    """Read the dataset's splits, with every problem that would spoil a run reported in one error.

    ``decode`` also opens every image, unless these very files have passed before.
    """
    name, records = type(dataset).__name__, with_splits(_without_known_gaps(dataset), seed=0)
    if problems := caption_problems(records, dataset.extra_splits) | _image_problems(records, decode):
        lines = [f"- {problem}: {summarize(cases, 5, '; ')}" for problem, cases in problems.items()]
        if "images not found" in problems and isinstance(dataset, Custom):
            lines.append("Pass --images to name the images' folder, or --skip-missing to go on without the missing.")
        lines.append("`modcap inspect ANNOTATIONS --images DIR --json` lists them all.")
        raise DataError("\n".join([f"the {name} dataset cannot be used until these are mended:", *lines]))
    names = ["train", "val", *dataset.extra_splits]
    if any(record.split == "test" for record in records):
        names.append("test")
    return {split: select_split(records, split, name) for split in names}


def inspect(annotations: str, *, images: str | None = None, columns: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Audit a dataset, as ``modcap inspect`` does.

    Args:
        annotations: An annotation file, or a folder of images with their captions.
        images: The folder of the images. By default they are checked only if they lie beside the annotations.
        columns: The names of a table's columns by role, as in: image=photo caption=text. Also id, split and scene.
    """
    dataset = Custom(annotations, images, columns)
    records = dataset.located()
    is_image_folder = dataset.annotations.is_dir() or dataset.annotations.stem == "metadata"
    with_images = bool(images) or is_image_folder or any(record.image.is_file() for record in records)
    words, lengths = Counter[str](), []
    uses = defaultdict[str | None, Counter[str]](Counter)  # How often each split has each caption.
    for record in records:
        for tokens in map(tokenize, record.captions):
            words.update(tokens)
            lengths.append(len(tokens))
            uses[record.split][" ".join(tokens)] += 1
    captions, training = sum(uses.values(), Counter[str]()), uses.get("train", Counter())
    copies = defaultdict(list)
    for record in records:
        if with_images and record.image.is_file():
            copies[image_digest(record) or record.id].append(record)
    problems = caption_problems(records) | (_image_problems(records, decode=True) if with_images else {})
    if divided := divided_groups(records):
        problems["groups in two splits"] = divided
    return {
        "images": len({record.image for record in records}),
        "captions": len(lengths),
        "splits": dict(Counter(record.split for record in records if record.split)),
        "scenes": dict(Counter(str(record.scene) for record in records if record.scene)),
        "vocabulary": len(words),
        "words_used_once": sum(count == 1 for count in words.values()),
        "captions_per_image": _spread([len(record.captions) for record in records]),
        "words_per_caption": _spread(lengths or [0]),
        "repeated_captions": len(lengths) - len(captions),
        "commonest_captions": {text: count for text, count in captions.most_common(5) if count > 1},
        "share_found_in_training": {
            split: sum(count for text, count in own.items() if text in training) / own.total()
            for split, own in uses.items()
            if training and split != "train"
        },
        "duplicate_images": [[str(record.image) for record in same] for same in copies.values() if len(same) > 1],
        "duplicate_images_across_splits": [
            [str(record.image) for record in same] for same in copies.values() if len({r.split for r in same}) > 1
        ],
        "images_checked": with_images,
        "problems": problems,
    }


def caption_problems(records: Sequence[Record], extra_splits: Sequence[str] = ()) -> Problems:
    """Find what is wrong with the captions, ids and splits. Each kind of problem maps to its cases."""
    splits, known = defaultdict(list), (*SPLITS, *extra_splits)
    for record in records:
        splits[record.image].append(record.split)
    ids = Counter(key for key, _ in {(str(record.id), record.image) for record in records})
    named = [(record.image.name, caption) for record in records for caption in record.captions]
    wordless = [f'{name} ("{text[:30]}")' for name, text in named if not any(map(str.isalnum, text))]
    too_long = [name for name, text in named if is_too_long(text)]
    has_splits = any(record.split for record in records)
    problems = {
        "images with no caption": [record.image.name for record in records if not record.captions],
        "captions with no word": wordless,
        f"captions of over {LENGTH_LIMIT}": too_long,
        "images in two splits": [f"{i.name} ({', '.join(map(str, s))})" for i, s in splits.items() if len(set(s)) > 1],
        "images listed twice": [image.name for image, own in splits.items() if len(set(own)) < len(own)],
        "ids used twice": [key for key, count in ids.items() if count > 1],
        "splits other than train, val and test": [
            f"{r.image.name} ({r.split or 'none'})" for r in records if has_splits and r.split not in known
        ],
    }
    return {problem: cases for problem, cases in problems.items() if cases}


def _without_known_gaps(dataset: CaptionDataset) -> list[Record]:
    records = dataset.read()
    gaps = {r.image for r in records if r.image.name in dataset.known_missing and not r.image.is_file()}
    if gaps:
        log(f"Left out what the published dataset lacks: {summarize(sorted(image.name for image in gaps))}.")
    return [record for record in records if record.image not in gaps]


def _image_problems(records: Sequence[Record], decode: bool) -> Problems:
    """Find the missing images and, with ``decode``, those that are unreadable or differ in their number of bands."""
    exists = {record.image: record.image.is_file() for record in records}
    missing = [str(file) for file, is_there in exists.items() if not is_there]
    problems = {"images not found": missing} if missing else {}
    if decode:
        problems |= _decoding_problems([file for file, is_there in exists.items() if is_there])
    return problems


def _decoding_problems(files: Sequence[Path]) -> Problems:
    """Decode every file, unless the cache has a mark that these very files have passed."""
    passed = cache_dir() / "audits" / digest([DATA_REVISION, *map(content_digest, files)])
    if os.path.exists(passed):  # noqa: PTH110 - Path.exists raises in a cache that cannot be read.
        return {}
    results = track(chain.from_iterable(read_ahead(_band_count, files, 64)), "Checking images", len(files))
    problems: Problems = {}
    bands = defaultdict(list)
    for result, file in zip(results, files, strict=True):
        if isinstance(result, DataError):
            problems.setdefault("unreadable images", []).append(str(result).rstrip("."))
        else:
            bands[result].append(file.name)
    if len(bands) > 1:
        problems["mixed band counts"] = [f"{count} bands in {summarize(names, 2)}" for count, names in bands.items()]
    if not problems:
        with suppress(OSError):  # The mark only saves time.
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()
    return problems


def _band_count(file: Path) -> int | DataError:
    try:
        return Picture(file).band_count()
    except DataError as error:
        return error


def _spread(values: Sequence[int]) -> dict[str, float]:
    return {"min": min(values), "median": median(values), "mean": round(fmean(values), 2), "max": max(values)}
