"""Divides a dataset into splits or cross-validation folds, so that no held-out image is trained on."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from functools import cache
from itertools import chain
from pathlib import Path

from modcap.data.images.digest import picture_digest
from modcap.data.records import Record, Splits
from modcap.errors import DataError
from modcap.utils.files import content_digest, digest

Group = list[Record]
_MIN_IMAGES = 2  # CIDEr needs two images.


def file_digest(record: Record) -> str | None:
    """Hash the image's bytes. A file that cannot be read has no hash, and the audit names it."""
    try:
        return content_digest(record.image)
    except OSError:
        return None


def image_digest(record: Record) -> str | None:
    """Hash the image less its metadata, so that a copy with another description or rating is still a copy."""
    content = file_digest(record)
    return _picture_digest(record.image, content) if content and record.image.is_file() else content


@cache
def _picture_digest(path: Path, content: str) -> str:
    """Hash a file's picture once for each ``content``."""
    return picture_digest(path)[:16]


def is_among(record: Record, digests: Container[str | None]) -> bool:
    """Tell whether a model's hashes include this image. Some stored models have those of whole files."""
    return image_digest(record) in digests or file_digest(record) in digests


def related_images(
    records: Iterable[Record], identify: Callable[[Record], str | None] | None = image_digest
) -> list[Group]:
    """Group the records that belong together: copies, which ``identify`` tells, and records with the same ``group``.

    A file that has copies in two groups joins them. Each group is in the order of its ids.
    """
    ordered = sorted(records, key=lambda record: str(record.id))
    leaders = list(range(len(ordered)))

    def leader(place: int) -> int:
        while leaders[place] != place:
            leaders[place] = leaders[leaders[place]]
            place = leaders[place]
        return place

    first_with: dict[tuple[str, str], int] = {}
    for place, record in enumerate(ordered):
        traits = {"group": record.group, "image": identify(record) if identify else None}
        for trait, value in traits.items():
            if value:
                leaders[leader(place)] = leader(first_with.setdefault((trait, value), place))
    groups = defaultdict(list)
    for place, record in enumerate(ordered):
        groups[leader(place)].append(record)
    return list(groups.values())


def with_splits(records: list[Record], seed: int) -> list[Record]:
    """Hold out a tenth of the images for each missing split. Related images stay together.

    Records with no splits get ``val`` and ``test``; those with a ``train`` split and no ``val`` get that. The rows'
    order does not matter.
    """
    given = {record.split for record in records}
    if given != {None} and ("val" in given or "train" not in given):
        return records
    source, wanted = (None, ["val", "test"]) if given == {None} else ("train", ["val"])
    groups = _shuffled(related_images(record for record in records if record.split == source), seed)
    images, count = _size(groups), len(groups)

    held_out: dict[int | str, str] = {}
    for number, split in enumerate(wanted):
        size = 0
        # A group must stay for training, and one for each split still to come.
        while size < max(_MIN_IMAGES, images // 10) and len(groups) > len(wanted) - number:
            group = groups.pop()
            held_out |= {record.id: split for record in group}
            size += len(group)
        if size < _MIN_IMAGES:
            raise DataError(f"{_images_in_groups(images, count)} are too few to hold out a {split} split.")

    def assigned(record: Record) -> Record:
        return record._replace(split=held_out.get(record.id, "train"), is_split_made=True)

    return [assigned(record) if record.split == source else record for record in records]


def keep_in_training(splits: Splits, seed: int, trained_on: Container[str | None]) -> Splits:
    """Move into ``train`` what an earlier model has ``trained_on``, out of the splits that modcap made.

    Images that it has not seen take their place, though half of those stay to be trained on. If there are too few
    for that, the splits are left as they are.
    """
    records = list(chain(*splits.values()))
    groups = _shuffled(related_images(record for record in records if record.is_split_made), seed)
    seen, unseen = _seen_and_unseen(groups, trained_on)
    moved = {record.id: "train" for record in chain(*seen) if record.split != "train"}
    if not moved:
        return splits

    made = [split for split in ("val", "test") if any(record.is_split_made for record in splits.get(split, []))]
    spare = [group for group in unseen if group[0].split == "train"]
    most_taken = _size(spare) // (2 * len(made))
    for split in made:
        size = _size(group for group in unseen if group[0].split == split)
        wanted = max(_MIN_IMAGES, min(len(splits[split]), size + most_taken))
        while size < wanted and spare:
            group = spare.pop()
            moved |= {record.id: split for record in group}
            size += len(group)
        if size < _MIN_IMAGES:
            return splits
    records = [record._replace(split=moved.get(record.id, record.split)) for record in records]
    return {split: [record for record in records if record.split == split] for split in splits}


def divided_groups(records: Iterable[Record]) -> list[str]:
    """Name each ``group`` that lies in several splits, with those splits."""
    splits_of = defaultdict[str, dict[str, None]](dict)
    for record in records:
        if record.group and record.split:
            splits_of[record.group][record.split] = None
    return [f"{group} ({', '.join(splits)})" for group, splits in splits_of.items() if len(splits) > 1]


def make_folds(groups: Sequence[Group], count: int, seed: int, trained_on: Container[str | None] = ()) -> list[Splits]:
    """Make the splits of ``count`` folds, whose test splits have each of the images in ``groups`` once.

    A fold validates on about a tenth of the images, which it takes from the next fold's test split, so no image is
    validated twice either. Groups stay whole, and scenes are spread evenly. Neither the records' order nor their own
    splits matter. What an earlier model has ``trained_on`` is never held out, unless the rest is too little for folds.
    """
    # The largest come first, which lets the small ones even out the folds. Those of one size are in order of scene.
    groups = sorted(groups, key=lambda own: (-len(own), str(own[0].scene), digest([seed, str(own[0].id)])))
    records = list(chain(*groups))
    _, unseen = _seen_and_unseen(groups, trained_on)
    if folds := _folds(records, unseen, count) or _folds(records, groups, count):
        return folds
    raise DataError(
        f"{_images_in_groups(len(records), len(groups))} cannot make {count} folds. Each fold needs {_MIN_IMAGES} "
        f"images to test, {_MIN_IMAGES} to validate and one to train on, with no group in two of these. "
        "Pass another number to --folds."
    )


def as_split(name: str, records: Iterable[Record]) -> list[Record]:
    """Put ``records`` into the split ``name``, in an order that depends on their ids alone."""
    return sorted((record._replace(split=name) for record in records), key=lambda record: str(record.id))


def _shuffled(groups: Iterable[Group], seed: int) -> list[Group]:
    """Order groups by the seed and their names alone, so that new rows move few of the others."""

    def rank(group: Group) -> str:
        return digest([seed, min(record.group or str(record.id) for record in group)])

    return sorted(groups, key=rank, reverse=True)


def _seen_and_unseen(groups: Sequence[Group], trained_on: Container[str | None]) -> tuple[list[Group], list[Group]]:
    seen, unseen = list[Group](), list[Group]()
    for group in groups:
        is_seen = any(is_among(record, trained_on) for record in group)
        (seen if is_seen else unseen).append(group)
    return seen, unseen


def _folds(records: Sequence[Record], tested: Sequence[Group], count: int) -> list[Splits]:
    """Make the folds of ``records`` that test the groups in ``tested``, or none if those are too few."""
    if len(tested) < count:
        return []
    tests = _deal(tested, count)
    if min(map(_size, tests)) < _MIN_IMAGES:
        return []
    folds = []
    for test, following in zip(tests, [*tests[1:], tests[0]], strict=True):
        val = _part_of(following, max(_MIN_IMAGES, len(records) // 10))
        held_out = {record.id for record in chain(*test, *val)}
        train = [record for record in records if record.id not in held_out]
        if not train:
            return []
        parts = {"train": train, "val": chain(*val), "test": chain(*test)}
        folds.append({split: as_split(split, part) for split, part in parts.items()})
    return folds


def _deal(groups: Sequence[Group], count: int) -> list[list[Group]]:
    """Deal the groups into ``count`` parts. Each in turn goes to the part with the fewest images."""
    parts: list[list[Group]] = [[] for _ in range(count)]
    sizes = [0] * count
    for group in groups:
        smallest = sizes.index(min(sizes))
        parts[smallest].append(group)
        sizes[smallest] += len(group)
    return parts


def _part_of(groups: Sequence[Group], images: int) -> list[Group]:
    """Choose some of the ``groups``, which together have about this many ``images``."""
    parts = _deal(groups, max(1, round(_size(groups) / images)))
    return min((part for part in parts if _size(part) >= _MIN_IMAGES), key=lambda part: abs(_size(part) - images))


def _size(groups: Iterable[Group]) -> int:
    return sum(map(len, groups))


def _images_in_groups(images: int, groups: int) -> str:
    if groups == images:
        return f"{images} images"
    return f"{images} images in {groups} groups (of copies, or by --group-by)"
