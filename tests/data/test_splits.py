from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from modcap.data import splits
from modcap.data.records import Record
from modcap.data.splits import file_digest, image_digest, keep_in_training, related_images, with_splits
from modcap.errors import DataError


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for n in range(200):
        (folder / f"{n}.png").write_text(str(n))
    return [Record(n, folder / f"{n}.png", ("a boat",), "train", f"scene{n // 50}") for n in range(200)]


def make_folds(records, count, seed, trained_on=()):
    return splits.make_folds(related_images(records), count, seed, trained_on)


def by_split(records):
    return {split: [record for record in records if record.split == split] for split in ("train", "val", "test")}


def ids(records):
    return [record.id for record in records]


@given(sizes=st.lists(st.integers(1, 6), min_size=1, max_size=30), count=st.integers(2, 12))
def test_every_image_is_tested_once_and_groups_stay_whole(records, sizes, count):
    sites = [f"site{site}" for site, size in enumerate(sizes) for _ in range(size)]
    grouped = [record._replace(group=site) for record, site in zip(records, sites, strict=False)]
    try:
        folds = make_folds(grouped, count, seed=0)
    except DataError:
        assert len(sizes) < 2 * count or (count == 2 and len(sizes) < 8)
        return
    assert len(folds) == count
    assert sorted(key for fold in folds for key in ids(fold["test"])) == ids(grouped)
    assert max(Counter(key for fold in folds for key in ids(fold["val"])).values()) == 1
    for fold in folds:
        assert sorted(key for own in fold.values() for key in ids(own)) == ids(grouped)
        assert len({(record.group, split) for split, own in fold.items() for record in own}) == len(sizes)
        assert min(len(fold["val"]), len(fold["test"]), len(fold["train"]) + 1) >= 2


def test_five_folds_are_seven_one_two_in_every_scene(records):
    for fold in make_folds(records, 5, seed=0):
        sizes = {split: set(Counter(record.scene for record in own).values()) for split, own in fold.items()}
        assert sizes == {"train": {35}, "val": {5}, "test": {10}}


def test_folds_follow_the_seed_and_not_the_rows_order_or_splits(records):
    folds = make_folds(records, 3, seed=0)
    assert make_folds([record._replace(split="test") for record in reversed(records)], 3, seed=0) == folds
    assert make_folds(records, 3, seed=1) != folds


def test_copies_of_a_file_stay_together(records):
    twins = [*records[:20], *(record._replace(id=f"copy{record.id}") for record in records[:20])]
    for fold in make_folds(twins, 4, seed=0):
        assert sum(len({record.image for record in own}) for own in fold.values()) == 20


def test_too_many_folds_are_refused(records):
    with pytest.raises(DataError, match="9 images cannot make 5 folds"):
        make_folds(records[:9], 5, seed=0)
    with pytest.raises(DataError, match=r"200 images in 4 groups .* cannot make 5 folds"):
        make_folds([record._replace(group=record.scene) for record in records], 5, seed=0)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_file_and_its_copy_are_never_parted_even_where_their_groups_differ(records, grouped):
    twins = [*records[:60], *(record._replace(id=record.id + 1000) for record in records[:60])]
    twins = [record._replace(split=None, group=f"site{record.id // 2}" if grouped else None) for record in twins]
    for division in (by_split(with_splits(twins, seed=0)), *make_folds(twins, 4, seed=0)):
        assert sum(len({record.image for record in own}) for own in division.values()) == 60
        assert sum(len({record.group for record in own}) for own in division.values()) == (60 if grouped else 3)


def test_a_copy_joins_the_groups_that_have_it(records):
    a, b, c, d = (record._replace(group=site) for record, site in zip(records, "xxyz", strict=False))
    groups = related_images([a, b, c, d, b._replace(id=9, group="y")])
    assert sorted(map(ids, groups)) == [[0, 1, 2, 9], [3]]


@given(earlier=st.integers(20, 150), added=st.integers(8, 50), refitted=st.booleans())
def test_what_a_starting_model_has_learned_stays_in_training(records, earlier, added, refitted):
    table = [record._replace(split=None) for record in records[: earlier + added]]
    learned = table[:earlier] if refitted else by_split(with_splits(table[:earlier], 0))["train"]
    trained_on = set(map(image_digest, learned))
    kept = keep_in_training(by_split(with_splits(table, 0)), 0, trained_on)
    assert sorted(key for own in kept.values() for key in ids(own)) == ids(table)
    assert set(ids(learned)) <= set(ids(kept["train"]))
    assert min(len(kept["val"]), len(kept["test"])) >= 2

    folds = make_folds(table, 2, 0, trained_on)
    assert sorted(key for fold in folds for key in ids(fold["test"])) == sorted(set(ids(table)) - set(ids(learned)))
    assert all(set(ids(learned)) <= set(ids(fold["train"])) for fold in folds)


def test_a_picture_is_known_again_after_its_metadata_has_changed(tmp_path):
    table = [Record(n, tmp_path / f"{n}.jpg", ("a boat",)) for n in range(40)]

    def save(records, description):
        for record in records:
            Image.new("L", (8 + record.id % 100, 8)).save(record.image, comment=description)

    save(table, "before")
    learned = table[:30]
    whole_files, pictures = set(map(file_digest, learned)), set(map(image_digest, learned))
    made = by_split(with_splits(table, 0))
    kept = keep_in_training(made, 0, whole_files)  # As some stored models have them.
    assert set(ids(made["test"])) & set(ids(learned))
    assert set(ids(learned)) <= set(ids(kept["train"]))

    save(table, "after")
    assert keep_in_training(made, 0, pictures) == kept
    copy = Record(100, tmp_path / "copy.jpg", ("a boat",))
    save([copy], "another")
    assert [0, 100] in map(ids, related_images([*table, copy]))


def test_a_files_own_splits_are_never_changed(records):
    own = by_split([record._replace(split=("train", "val", "test")[record.id % 3]) for record in records])
    assert keep_in_training(own, 0, set(map(image_digest, records[:50]))) == own
