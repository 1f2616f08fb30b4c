import numpy as np
import pytest
from PIL import Image

from modcap.data.images import Picture, find_images
from modcap.errors import DataError

PIXELS = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)


def test_a_path_an_image_and_arrays_give_the_same_pixels(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    for source in (tmp_path / "a.png", str(tmp_path / "a.png"), Image.fromarray(PIXELS), PIXELS, PIXELS / 255):
        assert np.array_equal(Picture(source).rgb, PIXELS)


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(Picture(tmp_path / "a.png").rgb, PIXELS)


@pytest.mark.parametrize(
    ("source", "message"),
    [(PIXELS.transpose(2, 0, 1), "expected an array"), (PIXELS * np.nan, "must lie between"), ("none.png", "none.png")],
)
def test_what_is_no_picture_is_refused(source, message):
    with pytest.raises(DataError, match=message):
        _ = Picture(source).rgb


def test_a_folder_is_searched_in_any_letter_case(tmp_path):
    for name in ("b.JPG", "in/a.png", "notes.txt", "._b.JPG"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_images(tmp_path) == [tmp_path / "b.JPG", tmp_path / "in/a.png"]
