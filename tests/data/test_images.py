import os
import sys
import threading
from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageOps

from modcap.data.images.picture import Picture, PixelBudget, find_images, walk_images
from modcap.data.images.rendering import Rendering, fitted_stretch
from modcap.errors import DataError

PIXELS = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
BANDS = PIXELS.transpose(2, 0, 1)


def test_a_path_an_image_and_arrays_give_the_same_pixels(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    arrays = [PIXELS, PIXELS / 255, PIXELS.astype(np.float32), PIXELS.astype(int), PIXELS * np.uint16(257)]
    for source in (tmp_path / "a.png", str(tmp_path / "a.png"), Image.fromarray(PIXELS), *arrays):
        assert np.array_equal(Picture(source).rgb, PIXELS)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK"])
def test_every_colour_mode(tmp_path, mode):
    image = Image.fromarray(PIXELS).convert(mode)
    image.save(tmp_path / "a.tif")
    assert np.array_equal(Picture(tmp_path / "a.tif").rgb, image.convert("RGB"))


def test_sixteen_bit_grey_is_scaled_and_not_clipped(tmp_path):
    Image.fromarray(BANDS[0] * np.uint16(257)).save(tmp_path / "a.png")
    assert np.array_equal(np.asarray(Picture(tmp_path / "a.png").rgb)[..., 1], BANDS[0])


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(Picture(tmp_path / "a.png").rgb, PIXELS)


@pytest.mark.parametrize(("dtype", "scale"), [(np.uint16, 10), (np.float32, 0.001), (np.uint8, 1)])
def test_bands_are_chosen_and_stretched(tmp_path, write_raster, dtype, scale):
    values = (np.concatenate([BANDS[:1] * 0, BANDS[::-1], BANDS[:1]]).astype(float) * scale).astype(dtype)
    write_raster(tmp_path / "a.tif", values)
    rendering = Rendering([4, 3, 2], [0, 255 * scale])
    assert np.array_equal(Picture(tmp_path / "a.tif", rendering).rgb, PIXELS)
    assert np.array_equal(Picture(values.transpose(1, 2, 0), rendering).rgb, PIXELS)
    with pytest.raises(DataError, match=r"5 bands.*--bands"):
        _ = Picture(tmp_path / "a.tif").rgb


def test_no_data_is_black_and_stays_out_of_the_stretch(tmp_path, write_raster):
    write_raster(tmp_path / "a.tif", np.float32([[[-9999, np.nan, 1000, 2000]]]), nodata=-9999)
    assert fitted_stretch([Picture(tmp_path / "a.tif").values()]) == pytest.approx((1020, 1980))
    assert np.asarray(Picture(tmp_path / "a.tif", Rendering(stretch=[0, 2000])).rgb)[0, :, 0].tolist() == [
        0,
        0,
        128,
        255,
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [(BANDS, "expected an array"), (PIXELS * np.uint16(10), "Try --stretch="), ("none.png", "none.png: No such file")],
)
def test_what_cannot_be_shown_is_refused(source, message):
    with pytest.raises(DataError, match=message):
        _ = Picture(source).rgb


def test_an_image_past_the_limit_is_refused_unread(tmp_path):
    rasterio = pytest.importorskip("rasterio")
    shape = dict(width=23_000, height=22_000, dtype="uint8", transform=rasterio.Affine.scale(2))
    for name, count in (("a.tif", 3), ("b.tif", 7)):
        rasterio.open(tmp_path / name, "w", tiled=True, sparse_ok=True, count=count, **shape).close()
        with pytest.raises(DataError, match=r"over 500,000,000 pixels.*--tile 256"):
            _ = Picture(tmp_path / name).rgb


def test_a_photograph_of_66_megapixels_is_scaled_down(tmp_path):
    photograph, exif = Image.new("L", (10_000, 6600), 200), Image.Exif()
    photograph.paste(50, (0, 0, 5000, 6600))
    exif[0x0112] = 6
    photograph.save(tmp_path / "a.jpg", exif=exif)
    picture = Picture(tmp_path / "a.jpg")
    assert (picture.rgb.size, picture.pixels) == ((1650, 2500), 66_000_000)
    assert [picture.rgb.getpixel((800, y)) for y in (100, 2400)] == [(50, 50, 50), (200, 200, 200)]


@pytest.fixture(params=["with rasterio", "without"])
def small_limit(request, monkeypatch):
    """Images of over 1,000 pixels are scaled down, in strips of a few rows."""
    for name in ("picture.MAX_PIXELS", "formats.MAX_PIXELS", "windows._STRIP_PIXELS"):
        monkeypatch.setattr(f"modcap.data.images.{name}", 1000)
    if request.param == "without":
        monkeypatch.setitem(sys.modules, "rasterio", None)


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize(
    ("name", "mode"), [("a.png", "RGB"), ("a.png", "RGBA"), ("a.png", "1"), ("a.tif", "RGB"), ("a.webp", "RGB")]
)
def test_a_large_image_is_its_picture_at_a_quarter_of_the_size(tmp_path, small_limit, name, mode, orientation):
    noise = np.random.default_rng(0).integers(256, size=(70, 90, 4), dtype=np.uint8)
    image, exif = Image.fromarray(noise).convert(mode), Image.Exif()
    exif[0x0112] = orientation
    image.save(tmp_path / name, exif=exif, lossless=True)
    upright = ImageOps.exif_transpose(Image.open(tmp_path / name)).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB").reduce(4)
    for source in (tmp_path / name, Image.open(tmp_path / name)):
        assert np.asarray(Picture(source).rgb) == pytest.approx(np.asarray(expected, int), abs=1)
        assert Picture(source).band_count() == 3


@pytest.mark.parametrize("small_limit", ["with rasterio"], indirect=True)
def test_the_strips_of_a_large_raster_share_one_range(tmp_path, write_raster, small_limit):
    values = np.full((1, 80, 80), 200, np.uint16)
    values[:, 40:], values[:, 60:] = 65_535, 0
    write_raster(tmp_path / "a.tif", values, nodata=0)
    picture = Picture(tmp_path / "a.tif")
    assert np.asarray(picture.rgb)[:, 0, 0].tolist() == [1] * 10 + [255] * 5 + [0] * 5
    assert picture.valid_share == 0.75
    assert fitted_stretch([picture.values()]) == (200, 65_535)


@pytest.mark.parametrize(
    "name",
    [".thumbnails", "@eaDir", "__MACOSX", "$RECYCLE.BIN", "System Volume Information", "#recycle", "A Previews.lrdata"],
)
def test_a_system_folder_is_counted_and_searched_only_when_named(tmp_path, name):
    (tmp_path / name / "in").mkdir(parents=True)
    photograph, thumbnail, passed_over = tmp_path / "a.png", tmp_path / name / "in/a.png", Counter()
    photograph.touch()
    thumbnail.touch()
    assert list(walk_images(tmp_path, passed_over)) == [photograph]
    assert passed_over == {"hidden or system folders": 1}
    assert find_images(tmp_path / name) == find_images(thumbnail.parent) == [thumbnail]


def test_only_the_originals_of_a_photos_library_are_found(tmp_path):
    for name in ("originals/0/a.jpeg", "resources/derivatives/0/a_1.jpeg"):
        (file := tmp_path / "My.photoslibrary" / name).parent.mkdir(parents=True)
        file.touch()
    assert find_images(tmp_path) == [tmp_path / "My.photoslibrary/originals/0/a.jpeg"]


def test_a_folder_is_searched_in_any_letter_case(tmp_path):
    for name in ("b.JPG", "in/a.png", "notes.txt", "._b.JPG"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_images(tmp_path) == [tmp_path / "b.JPG", tmp_path / "in/a.png"]


def test_links_are_followed_once_and_other_files_are_counted(tmp_path):
    for name in ("root/a.heic", "root/in/b.jp2", "root/a.attention.png", "root/c.AAE", "root/d.aae", "far/e.avif"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    root, passed_over = tmp_path / "root", Counter()
    for link, target in {"root/far": "far", "root/again": "root/in", "far/loop": "far", "root/up": "."}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert list(walk_images(root, passed_over)) == [root / "a.heic", root / "far/e.avif", root / "in/b.jp2"]
    assert passed_over == {".aae": 2, "attention figures": 1, "links back to a searched folder": 3}


def test_a_named_pipe_is_refused_unread(tmp_path):
    os.mkfifo(tmp_path / "x.png")
    with pytest.raises(DataError, match=r"x\.png: not an image, but a folder, a pipe"):
        _ = Picture(tmp_path / "x.png").rgb


def test_a_pipe_from_the_shell_is_read(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    reading, writing = os.pipe()
    with os.fdopen(reading), os.fdopen(writing, "wb") as pipe:
        pipe.write((tmp_path / "a.png").read_bytes())
        pipe.close()
        assert np.array_equal(Picture(f"/dev/fd/{reading}").rgb, PIXELS)


def test_a_decoder_waits_until_there_is_room_for_its_pixels():
    budget, entered = PixelBudget(10), threading.Event()

    def decode():
        with budget.reserve(50):
            entered.set()

    with budget.reserve(4), budget.reserve(6):
        threading.Thread(target=decode, daemon=True).start()
        assert not entered.wait(0.1)
    assert entered.wait(20)
