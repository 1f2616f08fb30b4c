import json
import shutil

import numpy as np
import pytest
from PIL import Image

from modcap.config.stages import resolve
from modcap.data.images.picture import Picture
from modcap.data.images.rendering import Rendering
from modcap.engine.plan import fitted_to_data, with_data
from modcap.errors import DataError

rasterio = pytest.importorskip("rasterio")
REFLECTANCE = np.random.default_rng(0).integers(10, 3000, size=(3, 16, 16)) * 1e-4
PLAIN, SHIFTED, FINER, UNDECLARED = (1e-4, 0), (1e-4, -0.1), (2e-5, -0.2), None


@pytest.fixture
def fitted(tiny, tmp_path, write_raster):
    """Gives the rendering for six files of equal reflectances, which take turns to declare each of ``kinds``."""

    def fit(kinds, options=None):
        for number in range(6):
            scale, offset = (kind := kinds[number % len(kinds)]) or PLAIN
            write_raster(path := tmp_path / f"{number}.tif", ((REFLECTANCE - offset) / scale).round().astype(np.uint16))
            with rasterio.open(path, "r+") as raster:
                raster.update_tags(number=number)  # No file is a copy of another.
                if kind:
                    raster.scales, raster.offsets = [scale] * 3, [offset] * 3
        stage = resolve(tiny, dataset(tmp_path) | (options or {}))
        return fitted_to_data(with_data(stage)).config["rendering"]

    return fit


def dataset(folder):
    (folder / "a.csv").write_text("image,caption\n" + "".join(f"{number}.tif,a field\n" for number in range(6)))
    return {"dataset": {"type": "Custom", "annotations": str(folder / "a.csv")}}


@pytest.mark.parametrize("kinds", [[PLAIN, SHIFTED], [PLAIN, SHIFTED, FINER]])
def test_equal_reflectances_train_as_one_picture(fitted, tmp_path, kinds):
    rendering = Rendering(**fitted(kinds))
    assert np.multiply(rendering.stretch, rendering.scale) == pytest.approx(np.percentile(REFLECTANCE, [2, 98]), 0.05)
    first, *others = (np.asarray(Picture(tmp_path / f"{number}.tif", rendering).rgb, int) for number in range(3))
    assert np.abs(others - first).max() <= 1


def test_only_files_that_declare_units_add_a_scale(fitted):
    given = {"rendering.stretch": [0, 3000]}
    assert fitted([UNDECLARED], given) == {"stretch": [0, 3000]}
    assert fitted([UNDECLARED]).keys() == {"stretch"}
    assert fitted([PLAIN, SHIFTED], given) == {"stretch": [0, 3000], "scale": 1e-4}


@pytest.mark.parametrize(
    ("kinds", "options"), [([UNDECLARED, SHIFTED], {}), ([SHIFTED, FINER], {"rendering.stretch": [0, 3000]})]
)
def test_files_that_one_stretch_cannot_serve_are_refused(fitted, kinds, options):
    with pytest.raises(DataError, match=r"one stretch cannot serve.*the offset -0\.1"):
        fitted(kinds, options)


def test_a_starting_models_stretch_in_stored_numbers_stays_so(fitted, trained, tmp_path):
    model, stored = shutil.copytree(trained / "model", tmp_path / "model"), {"stretch": [1000, 4000]}
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rendering": stored}))
    options = {"init_from": {"model": str(model)}, "rendering": stored}
    assert fitted([SHIFTED], options) == stored
    with pytest.raises(DataError, match="Give another --stretch"):
        fitted([PLAIN, SHIFTED], options)


def test_training_names_a_file_with_further_pages_or_doubtful_alpha(tiny, tmp_path, capsys):
    pages = [Image.new("RGBA", (8, 8), (number, 9, 9, 99)) for number in range(6)]
    for number, page in enumerate(pages):
        page.save(tmp_path / f"{number}.tif", save_all=True, append_images=pages if number == 3 else [])
    with_data(resolve(tiny, dataset(tmp_path)))
    said = capsys.readouterr().err
    assert "Only the first page or frame is read of 3.tif." in said
    assert said.count("give --bands 1,2,3") == 1
