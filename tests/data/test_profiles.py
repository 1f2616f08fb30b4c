"""Embedded colour profiles, against small ones whose effect is known."""

import base64
import itertools
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms

from modcap.data.images.formats import open_image
from modcap.data.images.picture import Picture
from modcap.data.images.rendering import Rendering
from modcap.data.images.windows import Window

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# sRGB with its red and blue primaries exchanged.
SWAPPED = SRGB.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
ORANGE, AZURE = (120, 70, 20), (20, 70, 120)


def profile(kind, space, connection, tag, content):
    header = SRGB[4:8] + b"\x02\x10\0\0" + kind + space + connection + SRGB[24:128]
    return struct.pack(">I", 144 + len(content)) + header + struct.pack(">I4sII", 1, tag, 144, len(content)) + content


def colour(source, rendering=None):
    return pytest.approx(Picture(source, rendering).rgb.getpixel((8, 8)), abs=3)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.jpg", "RGB"), ("a.png", "RGBA"), ("a.png", "P"), ("a.tif", "RGB"), ("a.webp", "RGB"), ("a.heic", "RGB")],
)
def test_colours_are_converted_to_srgb(tmp_path, name, mode):
    if name.endswith(".heic"):
        pytest.importorskip("pillow_heif")
    image = Image.new("RGB", (16, 16), ORANGE).convert(mode, palette=Image.Palette.ADAPTIVE)
    image.save(tmp_path / name, icc_profile=SWAPPED, quality=100)
    assert colour(tmp_path / name) == AZURE
    assert colour((tmp_path / name).read_bytes()) == AZURE
    assert colour(tmp_path / name, Rendering(bands=(1, 2, 3))) == ORANGE
    with open_image(tmp_path / name) as reader:
        tile = reader.tile_rendering(Rendering()).render(reader.read(Rendering(), Window(8, 8, 4, 4)))
    assert colour(tmp_path / name) == tile.getpixel((0, 0))


def test_a_dark_photograph_of_16_bits_has_the_profiles_whole_range(tmp_path, write_raster):
    values = np.full((16, 16, 3), ORANGE, np.uint16) * 257
    png, chunk = cv2.imencode(".png", values[..., ::-1])[1].tobytes(), b"iCCPa\0\0" + zlib.compress(SWAPPED)
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    assert colour(png[:33] + chunk + png[33:]) == AZURE
    options = {"photometric": "RGB", "source_icc_profile": base64.b64encode(SWAPPED).decode()}
    write_raster(tmp_path / "a.tif", values.transpose(2, 0, 1), **options)
    assert colour(tmp_path / "a.tif") == AZURE


def test_a_grey_profile_is_applied(tmp_path):
    linear = profile(b"mntr", b"GRAY", b"XYZ ", b"kTRC", b"curv" + bytes(8))
    Image.new("L", (16, 16), 128).save(tmp_path / "a.png", icc_profile=linear)
    assert colour(tmp_path / "a.png") == [255 * (1.055 * (128 / 255) ** (1 / 2.4) - 0.055)] * 3


def test_a_cmyk_profile_is_applied(tmp_path):
    ramp, identity = bytes(range(256)), (np.eye(3) * 65536).astype(">i4").tobytes()
    lightness = b"".join(bytes([0 if any(inks) else 255, 128, 128]) for inks in itertools.product((0, 1), repeat=4))
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + identity + ramp * 4 + lightness + ramp * 3
    black_inks = profile(b"prtr", b"CMYK", b"Lab ", b"A2B0", table)
    Image.new("CMYK", (16, 16), (255, 0, 0, 0)).save(tmp_path / "a.tif", icc_profile=black_inks)
    assert colour(tmp_path / "a.tif") == (0, 0, 0)


@pytest.mark.parametrize(("mode", "content"), [("RGB", SRGB), ("RGB", SWAPPED[:200]), ("L", SWAPPED)], ids=range(3))
def test_srgb_a_damaged_profile_and_one_for_other_colours_change_nothing(tmp_path, mode, content):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)).convert(mode)
    image.save(tmp_path / "a.png", icc_profile=content)
    assert Picture(tmp_path / "a.png").rgb.tobytes() == image.convert("RGB").tobytes()
