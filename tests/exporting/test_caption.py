"""The standalone script reads pictures and searches as modcap does."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageDraw

import modcap
from modcap.data.images.picture import Picture
from modcap.data.images.rendering import Rendering
from modcap.models.vlm.image_processor import Resizing
from modcap.search.beam import BeamSearch
from modcap.text.subwords import Subwords
from modcap.text.tokenizer import ABBREVIATIONS

script = pytest.importorskip("modcap.exporting.caption", reason="needs the onnx extra")

NOISE = np.random.default_rng(0).integers(256, size=(24, 40, 4), dtype=np.uint8)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SWAPPED = SRGB.replace(b"rXYZ", b"????").replace(b"gXYZ", b"rXYZ").replace(b"????", b"gXYZ")  # Its red is green.


@pytest.mark.parametrize(
    ("decoder", "vocabulary", "search"),
    [
        ("SemanticTransformer", "Words", {"length_penalty": 1.0, "min_length": 3}),
        ("Transformer", "Words", {"beam_size": 1, "no_repeat_ngram": 1, "length_penalty": 2.0}),
        ("AttentionLSTM", "Words", {"beam_size": 40, "no_repeat_ngram": 2, "prefix": "Two  Red", "min_length": 5}),
        ("UpDown", "Subwords", {"max_length": 2, "one_sentence": True}),
        ("SemanticTransformer", "Subwords", {"type": "Consensus", "max_length": 2, "prefix": "Two"}),
    ],
)
def test_its_captions_are_those_of_modcaps_beam_search(
    untraced, random_model, photos, tmp_path, decoder, vocabulary, search
):
    model = random_model({"decoder": {"type": decoder}}, search, vocabulary)
    expected = [each.text for each in modcap.Captioner.load(model, device="cpu").caption(photos, search="BeamSearch")]
    assert len(set(expected)) > 1
    assert script.Captioner(modcap.export(model, output=tmp_path / "out")).caption(photos) == expected


def test_it_takes_one_image_or_any_collection_of_them(untraced, random_model, photos, tmp_path):
    captioner = script.Captioner(modcap.export(random_model(), output=tmp_path / "out"))
    expected, array = captioner.caption(photos[:1]), np.asarray(Image.open(photos[0]))
    for given_as in (photos[0], str(photos[0]), Image.fromarray(array), array, array[None], iter(photos[:1])):
        assert captioner.caption(given_as) == expected
    assert captioner.caption([]) == []


WORDS = [
    "a",
    "A",
    "boat",
    "boats",
    "Boat,",
    "St.",
    "U.S.",
    "b.",
    "boat's.",
    "x-b.",
    "sea.",
    'sea!"',
    "2.",
    "-",
    "飞机。",
]
PIECES = Subwords()
PIECES.fit([" ".join(WORDS[:8]) + " ."])


@given(st.lists(st.sampled_from(WORDS), max_size=6), st.integers(0, 2), st.integers(0, 3), st.integers(1, 4))
def test_it_allows_the_tokens_that_modcap_allows(words, cut, no_repeat_ngram, min_length):
    tokens = PIECES.encode(" ".join(words))[: -cut or None]
    limits = {"min_length": min_length, "max_length": 6, "no_repeat_ngram": no_repeat_ngram, "one_sentence": True}
    log_probs = (2 * torch.randn(len(PIECES), generator=torch.Generator().manual_seed(sum(tokens)))).log_softmax(0)
    expected = BeamSearch(vocabulary=PIECES, **limits).allowed(log_probs[None], torch.tensor([tokens]).long())[0]
    texts = [piece.decode("latin-1") for piece in PIECES.pieces]
    rules = script.Rules(texts, True, 3, 0, **limits, abbreviations=ABBREVIATIONS, prefix="", prefix_tokens=[])
    np.testing.assert_allclose(rules.allowed(log_probs.numpy(), tokens), expected, rtol=1e-4)


def logo(fill, outline=None):
    image = Image.new("RGBA", (40, 24))
    ImageDraw.Draw(image).ellipse((5, 3, 30, 20), fill, outline)
    return image


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


@pytest.mark.parametrize(
    ("name", "image", "options"),
    [
        *(("a.jpg", Image.fromarray(NOISE[..., :3]), turned(orientation)) for orientation in range(1, 9)),
        *((f"a.{end}", Image.fromarray(NOISE[..., :3]), turned(6)) for end in ("png", "tif", "webp")),
        *((f"a.{end}", Image.fromarray(NOISE), {}) for end in ("png", "tif", "webp", "gif")),
        *(("a.png", Image.fromarray(NOISE).convert(mode), {}) for mode in ("1", "L", "LA", "P")),
        *((f"a.{end}", Image.fromarray(NOISE).convert("CMYK"), {}) for end in ("jpg", "tif")),
        *((f"a.{end}", Image.fromarray(NOISE[..., :3]), {"icc_profile": SWAPPED}) for end in ("jpg", "png")),
        *(("a.png", Image.fromarray(NOISE).convert(mode), {"icc_profile": SWAPPED}) for mode in ("RGBA", "P", "L")),
        *(("a.jpg", Image.fromarray(NOISE[..., :3]), {"icc_profile": profile}) for profile in (SRGB, b"damaged")),
        ("a.png", logo("white"), {}),
        ("a.png", logo("black"), {}),
        ("a.png", logo("white", "black"), {}),
        ("a.png", logo("black", "white"), {}),
        ("a.png", logo("red").convert("RGB"), {"transparency": (0, 0, 0)}),
    ],
)
def test_an_ordinary_file_is_the_picture_that_modcap_sees(tmp_path, name, image, options):
    image.save(tmp_path / name, **options)
    assert np.array_equal(script.to_rgb(tmp_path / name, None, None), Picture(tmp_path / name).rgb)


@pytest.mark.parametrize("bands", [[4, 1, 2], [2]])
def test_an_array_gets_the_models_bands_and_stretch(bands):
    values = np.ma.array(NOISE * np.uint16(20), mask=(NOISE[..., :1] < 30).repeat(4, axis=2))
    expected = Picture(values, Rendering(bands, (200, 3000))).rgb
    assert np.array_equal(script.to_rgb(values, bands, [200, 3000]), expected)


@pytest.mark.parametrize(
    ("bands", "dtype", "options"),
    [(3, "uint16", {"photometric": "RGB"}), (1, "float32", {}), (4, "uint8", {}), (3, "uint8", {"nodata": 255})],
)
def test_a_raster_that_pillow_would_misread_is_refused(write_raster, tmp_path, bands, dtype, options):
    write_raster(tmp_path / "a.tif", NOISE.transpose(2, 0, 1)[:bands].astype(dtype), crs="EPSG:32611", **options)
    with pytest.raises(ValueError, match="would misread"):
        script.to_rgb(tmp_path / "a.tif", None, None)


@pytest.mark.parametrize("settings", [(3, None, None), (1, 20, None), (2, 16, [10, 20, 30])])
def test_it_resizes_as_modcap_does(settings):
    image = Image.fromarray(NOISE[..., :3])
    assert np.array_equal(script.resize(image, 16, *settings), Resizing(*settings).apply(image, 16))
