"""RAW files are read by their previews, and are one photograph with their JPEGs."""

import sys
from collections import Counter

import numpy as np
import pytest
from PIL import ExifTags, Image

from modcap.data.images.picture import PAIRED_RAW, Picture, walk_images
from modcap.errors import DataError
from modcap.inference.inputs import find_inputs

CORNERS = np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (255, 255, 0)]], np.uint8)
PREVIEW = Image.fromarray(CORNERS).resize((96, 64), Image.Resampling.NEAREST)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_raw_file_is_its_preview_upright(tmp_path, write_raw, orientation):
    write_raw(tmp_path / "照片.DNG", PREVIEW, orientation)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    PREVIEW.save(tmp_path / "a.jpg", quality=95, exif=exif)
    assert Picture(tmp_path / "照片.DNG").rgb.tobytes() == Picture(tmp_path / "a.jpg").rgb.tobytes()


@pytest.mark.parametrize("preview", [None, PREVIEW.resize((24, 16))], ids=["none", "thumbnail"])
def test_a_raw_file_with_no_usable_preview_is_developed(tmp_path, write_raw, preview):
    write_raw(tmp_path / "a.dng", preview, orientation=6)
    assert Picture(tmp_path / "a.dng").rgb.size == (32, 48)


def test_a_damaged_raw_file_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    pytest.importorskip("rawpy")
    (tmp_path / "a.nef").write_text("no picture")
    with pytest.raises(DataError, match=r"a\.nef: it is damaged"):
        Picture(tmp_path / "a.nef").band_count()
    monkeypatch.setitem(sys.modules, "rawpy", None)
    with pytest.raises(DataError, match=r"pip install \"\.\[raw\]"):
        Picture(tmp_path / "a.nef").band_count()


def test_a_raw_file_and_its_jpeg_are_one_input(tmp_path):
    (tmp_path / "other").mkdir()
    names = ["a.CR2", "A.jpg", "b.nef", "c.arw", "c.tif", "d.dng", "d.heic", "other/b.jpg"]
    for name in names:
        (tmp_path / name).touch()
    expected = {tmp_path / name for name in names if name not in ("a.CR2", "d.dng")}
    passed_over = Counter()
    assert set(walk_images(tmp_path, passed_over)) == expected
    assert passed_over == {PAIRED_RAW: 2}
    assert set(find_inputs([str(tmp_path / name) for name in names], None).files) == set(map(str, expected))
    assert find_inputs([str(tmp_path / "a.CR2")], None).files == [str(tmp_path / "a.CR2")]
