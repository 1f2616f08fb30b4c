import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, repeat
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from modcap import Captioner, ModcapError
from modcap.data.images.picture import Picture
from modcap.data.images.rendering import Rendering
from modcap.registry import SEARCHES
from modcap.search.base import Hypotheses
from modcap.search.sampling import Sampling
from modcap.text.vocabulary import END

STORED = Path(__file__).parents[1] / "formats" / "v1"


@pytest.fixture(scope="module")
def captioner(trained):
    return Captioner.load(trained)


def test_bytes_and_tensors_are_captioned_like_their_file(captioner, scenes):
    path = scenes.test[0].image
    tensor = torch.from_numpy(np.array(Image.open(path))).permute(2, 0, 1)
    for image in (path.read_bytes(), tensor, (tensor / 255).requires_grad_(), tensor[None]):
        assert captioner.caption(image) == captioner.caption(path)


def test_a_stream_is_lazy_and_gives_errors_in_their_places(captioner, scenes):
    path = scenes.test[0].image
    assert len(list(islice(captioner.stream(repeat(path), batch_size=2), 3))) == 3
    first, broken, last = captioner.stream([path, b"no picture", path])
    assert first.text == last.text
    assert isinstance(broken, ModcapError)
    assert "not an image" in str(broken)
    with pytest.raises(ModcapError, match="beam_size"):
        captioner.stream([path], beam_sise=2)


def test_tiles_have_their_windows_and_footprints(captioner, scenes, tmp_path, write_raster):
    pictures = [np.asarray(Image.open(record.image)) for record in scenes.test[:2]]
    write_raster(tmp_path / "a.tif", np.hstack(pictures).transpose(2, 0, 1), step=(0.25, -0.25), crs="EPSG:4326")
    tiles = list(captioner.tiles(tmp_path / "a.tif", size=64))
    assert [tile.caption for tile in tiles] == captioner.caption(pictures)
    assert [tile.window for tile in tiles] == [(0, 0, 64, 64), (64, 0, 64, 64)]
    assert set(map(tuple, tiles[1].footprint["coordinates"][0])) == {(16, 0), (16, -16), (32, -16), (32, 0)}
    assert [tile.footprint for tile in captioner.tiles(scenes.test[0].image, size=64)] == [None]


@pytest.mark.parametrize("system", ["pcsftr", "a2c"])
def test_threads_share_a_captioner(system):
    if system == "a2c":
        pytest.importorskip("mmdet")
    captioner, images = Captioner.load(STORED / system), sorted((STORED / "images").iterdir())

    def call(seed):
        captions = captioner.caption(images[seed % 3 :], attention=True, temperature=1.0, seed=seed)
        return [(caption.text, caption.attention.grid.round(3).tolist()) for caption in captions]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(24))) == list(map(call, range(24)))


def test_a_seed_leaves_the_global_generator_to_the_caller(captioner, scenes):
    expected = torch.rand(2, generator=torch.Generator().manual_seed(7))
    torch.manual_seed(7)
    stream = captioner.stream([scenes.test[0].image] * 2, batch_size=1, temperature=1.0, seed=1)
    assert torch.equal(torch.cat([torch.rand(1) for _ in stream]), expected)


def test_pictures_decode_side_by_side():
    both = threading.Barrier(2, timeout=20)

    class Meeting(Rendering):
        def render(self, values):
            both.wait()
            return super().render(values)

    pictures = [Picture(np.zeros((2, 2, 3), np.uint8), Meeting()) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda picture: picture.rgb.size, pictures)) == [(2, 2)] * 2


def test_skipped_batches_leave_the_others_their_samples(captioner, scenes):
    paths, options = [record.image for record in scenes.test[:6]], dict(batch_size=2, temperature=2.0, seed=3)
    whole = captioner.caption(paths, **options)
    assert list(captioner.stream(paths, skip=paths[:4].__contains__, **options)) == whole[4:]
    first, second = captioner.caption([paths[0]] * 2, **options | {"batch_size": 1})
    assert first != second


def test_an_empty_caption_is_an_error(captioner, scenes, monkeypatch):
    class Silent(Sampling):
        def __call__(self, decoder, visual):
            return Hypotheses(torch.full((visual.images, 1, 1), END), torch.zeros(visual.images, 1))

    monkeypatch.setitem(SEARCHES.parts(), "Silent", Silent)
    (result,) = captioner.stream(scenes.test[0].image, search="Silent")
    assert str(result).startswith(f"{scenes.test[0].image}: the model gave an empty caption")


@pytest.mark.parametrize(
    ("options", "message"), [({"seed": 2**64}, "fit in 64 bits"), ({"batch_size": 10**30}, "at most 1,000,000")]
)
def test_a_huge_number_is_refused(captioner, options, message):
    with pytest.raises(ModcapError, match=message):
        captioner.stream([], **options)


def test_a_wholly_transparent_image_is_an_error(captioner):
    with pytest.raises(ModcapError, match="every pixel is transparent"):
        captioner.caption(Image.new("RGBA", (8, 8), (9, 9, 9, 0)))


def test_a_very_large_image_gets_one_hint(trained, tmp_path, capsys):
    Image.new("1", (4000, 4000)).save(tmp_path / "a.png")
    Captioner.load(trained).caption([tmp_path / "a.png"] * 2)
    assert capsys.readouterr().err.count("try --tile 256") == 1


@pytest.mark.parametrize("system", ["pcsftr", "a2c"])
def test_a_thin_strip_gets_its_caption_and_attention(system):
    if system == "a2c":
        pytest.importorskip("mmdet")
    (caption,) = Captioner.load(STORED / system).caption(Image.new("RGB", (2000, 1), "green"), attention=True)
    assert caption.preview.size == (320, 1)
