import sys

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from modcap.data.images.formats import open_image
from modcap.data.images.picture import FURTHER_PAGES, Picture
from modcap.data.images.rendering import Rendering
from modcap.data.images.windows import Window
from modcap.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore:Dataset has no geotransform")

PIXELS = np.random.default_rng(0).integers(1, 255, size=(32, 48, 3), dtype=np.uint8)
BANDS = PIXELS.transpose(2, 0, 1)
HOLE = np.zeros((32, 48), bool)
HOLE[4:9, 10:30] = True
WITH_HOLE = np.where(HOLE[..., None], 0, PIXELS)
ON_WHITE = np.where(HOLE[..., None], 255, PIXELS)
ALPHA = np.where(HOLE, 0, 255).astype(np.uint8)
NEAR_INFRARED = np.where(HOLE, 0, BANDS[1])  # The hole is a lake.


def notes(path, **options):
    picture = Picture(path, Rendering(**options))
    _ = picture.rgb
    return picture.notes


def assert_shows(path, expected, **options):
    """Whole, from its bytes and in a window."""
    rendering = Rendering(**options)
    assert np.array_equal(Picture(path, rendering).rgb, expected)
    assert np.array_equal(Picture(path.read_bytes(), rendering).rgb, expected)
    with open_image(path) as reader:
        assert np.array_equal(rendering.render(reader.read(rendering, Window(5, 2, 20, 16))), expected[2:18, 5:25])


@pytest.mark.parametrize("suffix", [".jp2", ".avif", ".heic", ".webp", ".jpg", ".tga"])
def test_a_photograph_is_what_its_decoder_gives(tmp_path, suffix):
    if suffix == ".heic":
        pytest.importorskip("pillow_heif")
    Image.fromarray(PIXELS).save(tmp_path / f"a{suffix}")
    assert_shows(tmp_path / f"a{suffix}", np.asarray(Image.open(tmp_path / f"a{suffix}")))


@pytest.mark.parametrize(("driver", "name"), [("PNG", "a.png"), ("JP2OpenJPEG", "a.jp2"), ("GTiff", "a.tif")])
def test_twelve_bit_colour_needs_a_stretch(tmp_path, driver, name):
    rasterio = pytest.importorskip("rasterio")
    lossless = dict(quality=100, reversible=True) if name == "a.jp2" else {}
    with rasterio.open(tmp_path / name, "w", driver, 48, 32, 3, dtype="uint16", **lossless) as file:
        file.write(BANDS * np.uint16(16))
    assert_shows(tmp_path / name, PIXELS, stretch=(0, 4080))
    with pytest.raises(DataError, match="Try --stretch="):
        _ = Picture(tmp_path / name).rgb


def test_a_sixteen_bit_png_with_alpha(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.dstack([PIXELS[..., ::-1], ALPHA]) * np.uint16(257))
    assert_shows(tmp_path / "a.png", ON_WHITE)


def test_signed_bytes_do_not_wrap(tmp_path, write_raster):
    write_raster(tmp_path / "a.tif", (BANDS[:1].astype(int) - 128).astype(np.int8))
    assert_shows(tmp_path / "a.tif", PIXELS[..., [0, 0, 0]], stretch=(-128, 127))
    with pytest.raises(DataError, match="Try --stretch=-12"):
        _ = Picture(tmp_path / "a.tif").rgb


@pytest.mark.parametrize(
    "options", [dict(compress="webp", webp_lossless=True), dict(compress="lerc"), dict(bigtiff="yes", compress="zstd")]
)
def test_a_geotiff_in_any_compression(tmp_path, write_raster, options):
    write_raster(tmp_path / "a.tif", BANDS, **options)
    assert_shows(tmp_path / "a.tif", PIXELS)


def test_blocks_left_unwritten_are_black(tmp_path, write_raster):
    pixels = np.vstack([0 * PIXELS[:16], PIXELS[16:]])
    write_raster(tmp_path / "a.tif", pixels.transpose(2, 0, 1), sparse_ok=True, blockysize=16)
    assert_shows(tmp_path / "a.tif", pixels)


@pytest.mark.parametrize(("dtype", "scale"), [(np.uint8, 1), (np.uint16, 257)])
def test_a_pixel_is_empty_only_when_all_its_bands_are(tmp_path, write_raster, dtype, scale):
    pixels = np.where(HOLE[..., None], 255, PIXELS)
    pixels[12:, :, 0] = 255
    write_raster(tmp_path / "a.tif", pixels.transpose(2, 0, 1).astype(dtype) * scale, nodata=255 * scale)
    expected = np.where(HOLE[..., None], 0, pixels)
    assert_shows(tmp_path / "a.tif", expected)
    assert_shows(tmp_path / "a.tif", expected[..., [0, 0, 0]], bands=[1])


@pytest.mark.parametrize("inside", [True, False])
def test_a_mask_hides_its_pixels(tmp_path, write_raster, inside):
    rasterio = pytest.importorskip("rasterio")
    write_raster(tmp_path / "a.tif", BANDS)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=inside), rasterio.open(tmp_path / "a.tif", "r+") as raster:
        raster.build_overviews([2])
        raster.write_mask(ALPHA)
    assert np.array_equal(Picture(tmp_path / "a.tif").rgb, WITH_HOLE)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "deep.tif"])
def test_alpha_hides_its_pixels_unless_it_is_chosen(tmp_path, write_raster, name):
    pixels = np.dstack([PIXELS, ALPHA])
    if name == "deep.tif":
        write_raster(tmp_path / name, pixels.transpose(2, 0, 1) * np.uint16(257), photometric="rgb", alpha="yes")
    else:
        Image.fromarray(pixels).save(tmp_path / name)
    assert_shows(tmp_path / name, WITH_HOLE if name == "deep.tif" else ON_WHITE)  # Only that is georeferenced.
    assert_shows(tmp_path / name, pixels[..., [3, 0, 1]], bands=[4, 1, 2])


def test_a_transparent_colour_of_a_palette_is_white(tmp_path):
    image = Image.fromarray(HOLE.astype(np.uint8)).convert("P")
    image.putpalette([10, 20, 30, 200, 200, 200])
    image.save(tmp_path / "a.gif", transparency=1)
    assert_shows(tmp_path / "a.gif", np.where(HOLE[..., None], 255, [10, 20, 30]))


@pytest.mark.parametrize(
    ("name", "mode"), [("a.png", "RGBA"), ("a.png", "LA"), ("a.png", "P"), ("a.webp", "RGBA"), ("a.tif", "RGBA")]
)
def test_partial_alpha_is_blended_over_white(tmp_path, name, mode):
    image = Image.fromarray(np.dstack([PIXELS, PIXELS[::-1, :, 0]])).convert(mode)
    image.save(tmp_path / name, lossless=True)
    pixels = np.asarray(image.convert("RGBA"), float)
    opacity = pixels[..., 3:] / 255
    expected = (pixels[..., :3] * opacity + 255 * (1 - opacity)).round()
    assert_shows(tmp_path / name, expected)
    assert np.array_equal(Picture(image).rgb, expected)


@pytest.mark.parametrize(("dtype", "scale"), [(np.uint8, 1), (np.uint16, 257)])
def test_faint_red_is_pale_pink(tmp_path, dtype, scale):
    cv2.imwrite(str(tmp_path / "a.png"), np.full((32, 48, 4), [0, 0, 255, 20], dtype) * dtype(scale))
    assert_shows(tmp_path / "a.png", np.full((32, 48, 3), [255, 235, 235]))


def test_a_transparent_grey_of_sixteen_bits_is_white_and_stays_out_of_the_range(tmp_path):
    Image.fromarray(np.where(HOLE, 9999, BANDS[0].astype(np.uint16))).save(tmp_path / "a.png", transparency=9999)
    assert_shows(tmp_path / "a.png", ON_WHITE[..., [0, 0, 0]])
    assert Picture(tmp_path / "a.png").values().max() < 255


@pytest.mark.parametrize(
    ("outline", "inside", "ground"),
    [("black", "black", 255), ("white", "white", 40), ("black", "white", 255), ("white", "black", 255)],
)
def test_the_ground_is_dark_only_where_white_would_hide_the_picture(tmp_path, outline, inside, ground):
    logo = Image.new("RGBA", (48, 32))
    logo.paste(outline, (28, 4, 46, 30))  # The window that assert_shows reads holds none of it.
    logo.paste(inside, (29, 5, 45, 29))
    logo.save(tmp_path / "a.png")
    expected = np.asarray(Image.alpha_composite(Image.new("RGBA", logo.size, (ground,) * 3), logo).convert("RGB"))
    assert_shows(tmp_path / "a.png", expected)
    for array in (np.asarray(logo), np.asarray(logo) / 255):
        assert np.array_equal(Picture(array).rgb, expected)


def test_white_axes_show_beside_a_longer_coloured_line():
    chart = Image.new("RGBA", (48, 32))
    chart.paste("white", (0, 30, 30, 31))
    chart.paste("teal", (0, 10, 48, 11))
    assert Picture(chart).rgb.getpixel((0, 0)) == (40, 40, 40)


def test_near_infrared_in_an_array_hides_nothing():
    assert np.array_equal(Picture(np.dstack([PIXELS, NEAR_INFRARED])).rgb, PIXELS)


@pytest.mark.parametrize("reader", ["pillow", "rasterio"])
def test_near_infrared_that_is_marked_as_alpha_needs_bands(tmp_path, write_raster, monkeypatch, reader):
    bands = np.vstack([BANDS, NEAR_INFRARED[None]])
    bands[:, 28:] = 0  # The scene's margin.
    options = dict(nodata=255) if reader == "rasterio" else {}
    write_raster(tmp_path / "a.tif", bands, **options)
    write_raster(tmp_path / "lake.tif", bands[:, 4:9, 10:30], **options)
    write_raster(tmp_path / "land.tif", bands[:, 10:], **options)
    if reader == "pillow":
        monkeypatch.setitem(sys.modules, "rasterio", None)
    for name in ("a.tif", "lake.tif"):
        with pytest.raises(DataError, match=r"band 4 is marked as alpha.*--bands 1,2,3"):
            _ = Picture(tmp_path / name).rgb
    expected = bands[:3].transpose(1, 2, 0)
    assert_shows(tmp_path / "a.tif", expected, bands=[1, 2, 3])
    assert Picture(tmp_path / "a.tif", Rendering([1, 2, 3])).values().mask[28:].all()
    assert np.array_equal(Picture(tmp_path / "lake.tif", Rendering([1, 2, 3])).rgb, expected[4:9, 10:30])
    assert np.array_equal(Picture(tmp_path / "land.tif").rgb, expected[10:])  # Both readings agree.


def test_near_infrared_in_a_tiff_with_no_place_is_noted_and_goes_with_bands(tmp_path):
    Image.fromarray(np.dstack([PIXELS, NEAR_INFRARED])).save(tmp_path / "a.tif")
    assert "--bands 1,2,3" in notes(tmp_path / "a.tif")[0]
    assert_shows(tmp_path / "a.tif", PIXELS, bands=[1, 2, 3])


@pytest.mark.parametrize("options", [{}, dict(nodata=255)])
def test_an_orthomosaics_alpha_is_a_mask_even_with_a_soft_edge(tmp_path, write_raster, options):
    alpha = ALPHA.copy()
    alpha[9:12, 10:30] = [[60], [120], [180]]
    write_raster(tmp_path / "a.tif", np.vstack([BANDS, alpha[None]]), **options)
    assert_shows(tmp_path / "a.tif", WITH_HOLE)
    assert_shows(tmp_path / "a.tif", WITH_HOLE, bands=[1, 2, 3])


def test_a_world_file_makes_alpha_a_mask(tmp_path):
    Image.fromarray(np.dstack([PIXELS, ALPHA])).save(tmp_path / "a.png")
    (tmp_path / "a.pgw").write_text("1\n0\n0\n-1\n500000\n0\n")
    assert np.array_equal(Picture(tmp_path / "a.png").rgb, WITH_HOLE)


@pytest.fixture
def reflectances(tmp_path, write_raster):
    """Files of equal reflectances, by the scale and the offset that each declares."""
    import rasterio

    paths = {}
    for scale, offset in ((1e-4, 0), (1e-4, -0.1), (2e-5, -0.2)):
        path = paths[scale, offset] = tmp_path / f"{len(paths)}.tif"
        stored = ((BANDS * 1e-3 - offset) / scale).round().astype(np.uint16)
        write_raster(path, np.where(HOLE, 0, stored), nodata=0)
        with rasterio.open(path, "r+") as raster:
            raster.scales, raster.offsets = [scale] * 3, [offset] * 3
    return paths


def test_a_declared_scale_and_offset_are_applied(reflectances):
    for path in reflectances.values():
        assert_shows(path, WITH_HOLE, stretch=(0, 2550), scale=1e-4)
    assert_shows(reflectances[1e-4, -0.1], WITH_HOLE, stretch=(0, 2550), scale=1)
    assert_shows(reflectances[2e-5, -0.2], WITH_HOLE, stretch=(0, 12_750), scale=1)


def test_a_stretch_in_stored_numbers_keeps_its_meaning_and_the_offset_is_named(reflectances):
    assert_shows(reflectances[1e-4, -0.1], WITH_HOLE, stretch=(1000, 3550))
    assert "the offset -0.1" in notes(reflectances[1e-4, -0.1], stretch=(1000, 3550))[0]
    assert notes(reflectances[1e-4, 0], stretch=(0, 2550)) == []


def test_a_missing_or_mistaken_stretch_gets_one_that_works(reflectances):
    with pytest.raises(DataError, match=r"Try --stretch=\d\d,2\d\d\d\."):
        _ = Picture(reflectances[1e-4, -0.1]).rgb
    with pytest.raises(DataError, match=r"the scale 0\.0001.*Try --stretch=0,3000"):
        _ = Picture(reflectances[1e-4, -0.1], Rendering(stretch=(0, 0.3), scale=1)).rgb


@pytest.mark.parametrize("name", ["a.tif", "deep.tif", "a.gif", "a.webp", "a.png", "a.mpo"])
def test_further_pages_are_noted_but_not_a_preview(tmp_path, name):
    if name == "deep.tif":
        pytest.importorskip("rasterio")
    first, second = (Image.fromarray(band.astype(np.uint16 if name == "deep.tif" else np.uint8)) for band in BANDS[:2])
    first.save(tmp_path / name, save_all=True, append_images=[second])
    first.save(tmp_path / f"one-{name}")
    assert notes(tmp_path / name) == ([] if name == "a.mpo" else [FURTHER_PAGES])
    assert notes(tmp_path / f"one-{name}") == []
    if name != "a.webp":  # Its two encoders differ.
        assert np.array_equal(Picture(tmp_path / name).rgb, Picture(tmp_path / f"one-{name}").rgb)


@pytest.mark.parametrize("masked", [False, True])
def test_overviews_and_masks_are_no_pages(tmp_path, write_raster, masked):
    rasterio = pytest.importorskip("rasterio")
    write_raster(tmp_path / "a.tif", BANDS)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.open(tmp_path / "a.tif", "r+") as raster:
        if masked:
            raster.write_mask(ALPHA)
        raster.build_overviews([2, 4])
    assert notes(tmp_path / "a.tif") == []


def test_near_infrared_is_no_alpha(tmp_path, write_raster):
    write_raster(tmp_path / "a.tif", np.vstack([BANDS, ALPHA[None]]), photometric="rgb", alpha="unspecified")
    assert_shows(tmp_path / "a.tif", PIXELS)
    assert Picture(tmp_path / "a.tif").band_count() == 4


@pytest.mark.parametrize("orientation", range(1, 9))
def test_both_readers_turn_an_image_upright(tmp_path, orientation):
    pytest.importorskip("rasterio")
    image = Image.fromarray(PIXELS)
    image.getexif()[0x0112] = orientation
    for name, no_data in (("pillow.tif", {}), ("rasterio.tif", {42113: "0"})):
        image.save(tmp_path / name, tiffinfo={0x0112: orientation} | no_data)
        assert_shows(tmp_path / name, np.asarray(ImageOps.exif_transpose(image)))


def test_a_format_that_only_rasterio_knows(tmp_path):
    rasterio = pytest.importorskip("rasterio")
    with rasterio.open(tmp_path / "a.img", "w", "HFA", 48, 32, 3, dtype="uint8") as file:
        file.write(BANDS)
    assert np.array_equal(Picture(tmp_path / "a.img").rgb, PIXELS)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".jp2", ".avif", ".webp", ".gif", ".qoi", ".tif"])
def test_a_truncated_file_is_named(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    Image.fromarray(PIXELS).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(DataError, match=f"a{suffix}: "):
        _ = Picture(path).rgb
