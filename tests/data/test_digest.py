"""A picture's digest follows the picture, and not its metadata."""

import hashlib
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

import modcap.data.images.formats  # noqa: F401 - It registers HEIC with Pillow.
from modcap.data.images.digest import is_same_picture, picture_digest

SUFFIXES = [".jpg", ".png", ".tif", ".webp", ".heic", ".avif"]


def noise(seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(32, 32, 3), dtype=np.uint8))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_only_pixels_orientation_and_profile_count(tmp_path, exiftool, suffix):
    if suffix not in Image.registered_extensions():
        pytest.skip(f"needs a library for {suffix}")
    plain, tagged, other, turned, profiled = (tmp_path / f"{number}{suffix}" for number in range(5))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    noise().save(plain)
    noise().save(tagged)
    noise(1).save(other)
    noise().save(turned, exif=exif.tobytes())
    noise().save(profiled, icc_profile=b"a profile")
    exiftool(tagged, "-XMP:Rating=4", "-XMP:Description=A cat.", "-EXIF:Artist=Me", "-GPSLatitude=1")
    assert tagged.read_bytes() != plain.read_bytes()
    assert picture_digest(tagged) == picture_digest(plain)
    assert len({picture_digest(path) for path in (plain, other, turned, profiled)}) == 4
    assert [is_same_picture(plain, path) for path in (tagged, other)] == [True, False]


def test_a_raster_that_is_moved_is_another_picture(tmp_path, write_raster):
    for name, corner in (("a.tif", (0, 0)), ("b.tif", (5, 0))):
        write_raster(tmp_path / name, np.ones((1, 4, 4), np.uint16), corner)
    assert picture_digest(tmp_path / "a.tif") != picture_digest(tmp_path / "b.tif")


def test_another_format_is_hashed_whole(tmp_path):
    noise().save(tmp_path / "a.bmp")
    assert picture_digest(tmp_path / "a.bmp") == hashlib.sha256((tmp_path / "a.bmp").read_bytes()).hexdigest()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_a_damaged_file_has_a_digest(tmp_path, kind):
    whole, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    noise().save(whole, kind, exif=exif.tobytes())

    @given(st.dictionaries(st.integers(12, 299), st.integers(0, 255), max_size=6), st.integers(0, 4000))
    def check(changes, length):
        content = bytearray(whole.getvalue())
        for place, value in changes.items():
            content[place] = value
        (tmp_path / "damaged").write_bytes(content[:length])
        assert len(picture_digest(tmp_path / "damaged")) == 64

    check()
