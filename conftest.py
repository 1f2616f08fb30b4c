import io
import json
import os
import runpy
import shutil
import struct
import subprocess
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from modcap.cli import main
from modcap.config.stages import resolve
from modcap.data.audit import read_splits
from modcap.data.datasets.generated import GeneratedScenes
from modcap.engine.plan import fitted_to_data, keyed, with_data
from modcap.models.siglip import image_text

REAL_DATA = Path(os.environ.get("MODCAP_DATA") or Path(__file__).parents[1] / "shared" / "data").absolute()
CONFIGS = Path(__file__).parent / "tests" / "configs"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("hub") and not os.environ.get("MODCAP_HUB_TESTS"):
        pytest.skip("downloads real weights: set MODCAP_HUB_TESTS=1")


@pytest.fixture(scope="session", autouse=True)
def _own_folders(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MODCAP_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("MODCAP_DATA", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def real_data(monkeypatch):
    if not (REAL_DATA / "metrics").is_dir():
        pytest.skip("needs the real datasets: point MODCAP_DATA at them")
    monkeypatch.setenv("MODCAP_DATA", str(REAL_DATA))
    return REAL_DATA


@pytest.fixture
def cli(capsys):
    """Run a command, and expect it to succeed or, with ``fails=True``, to end in a message."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        status = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        assert bool(status) == fails, err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture(scope="session")
def planned():
    """Gives the stage of a config, with its data and its keys."""
    return lambda config, options=None: keyed(fitted_to_data(with_data(resolve(config, options or {}))))


@pytest.fixture(scope="session")
def tiny():
    """A PCSFTr config that trains in a second."""
    return CONFIGS / "pcsftr.py"


@pytest.fixture(scope="session")
def scenes():
    """The tiny configs' dataset."""
    dataset = GeneratedScenes(num_images=61, size=64)
    return SimpleNamespace(root=dataset.root, **read_splits(dataset))


@pytest.fixture(scope="session")
def trained(tiny, tmp_path_factory):
    """A finished run of the tiny config. Do not change it."""
    folder = tmp_path_factory.mktemp("trained")
    main(["train", str(tiny), "--work-dir", str(folder), "--device", "cpu"])
    return folder


@pytest.fixture(scope="session")
def folded(tiny, tmp_path_factory):
    """A finished run of the tiny config, in two folds. Do not change it."""
    folder = tmp_path_factory.mktemp("folded")
    main(["train", str(tiny), "--folds", "2", "--work-dir", str(folder), "--device", "cpu"])
    return folder


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Gives the folder of a tiny model with random weights, by its ``model_type``, as transformers saves one."""
    pytest.importorskip("transformers")
    save = runpy.run_path(str(Path(__file__).parent / "tests" / "tiny_models.py"))["save"]
    return cache(lambda kind: save(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def siglip(published, monkeypatch):
    """Puts a tiny SigLIP with random weights in place of the published one, and gives it."""
    monkeypatch.setattr("modcap.models.siglip.SIGLIP", str(published("siglip")))
    return image_text()


@pytest.fixture
def write_raster():
    """Writes ``(bands, height, width)`` as a GeoTIFF whose first pixel is at ``corner``."""
    rasterio = pytest.importorskip("rasterio")

    def write(path, values, corner=(0, 0), step=(2, -2), **options):
        transform = rasterio.Affine(step[0], 0, corner[0], 0, step[1], corner[1])
        count, height, width = values.shape
        with rasterio.open(
            path, "w", "GTiff", width, height, count, dtype=values.dtype, transform=transform, **options
        ) as file:
            file.write(values)

    return write


@pytest.fixture
def exiftool():
    """Runs ExifTool as a user would. With no arguments but the file, it gives all the file's tags."""
    if not shutil.which("exiftool"):
        pytest.skip("needs ExifTool on the PATH")

    def run(file, *changes):
        options = ["-overwrite_original", *changes] if changes else ["-json", "-G1", "-a", "-n", "-b", "--System:all"]
        printed = subprocess.run(["exiftool", *options, Path(file).absolute()], capture_output=True, check=True).stdout
        return None if changes else json.loads(printed)[0]

    return run


@pytest.fixture
def write_raw():
    """Writes a DNG whose sensor saw grey, with ``preview``, if any, as its JPEG preview."""
    pytest.importorskip("rawpy")

    def directory(tags):
        entries = (struct.pack("<HHII", tag, *value) for tag, value in sorted(tags.items()))
        return struct.pack("<H", len(tags)) + b"".join(entries) + bytes(4)

    def numbers(tags):
        return {tag: (4, 1, value) for tag, value in tags.items()}

    def write(path, preview=None, orientation=1):
        sensor, jpeg = struct.pack("<H", 20_000) * 96 * 64, io.BytesIO()
        camera = {271: (2, 4, int.from_bytes(b"Cam\0", "little")), 274: (3, 1, orientation), 50706: (1, 4, 0x0401)}
        first = numbers({254: 0, 256: 96, 257: 64, 258: 16, 259: 1, 262: 32803, 273: 1024, 277: 1, 279: len(sensor)})
        first |= {33421: (3, 2, 0x00020002), 33422: (1, 4, 0x02010100)}  # The colour filter's size and pattern.
        second = {}
        if preview:
            preview.save(jpeg, "JPEG", quality=95)
            shape = {254: 1, 256: preview.width, 257: preview.height, 258: 8, 259: 7, 262: 6, 277: 3}
            first, second = numbers(shape | {273: 1024 + len(sensor), 279: jpeg.tell(), 330: 512}), first
        head = (b"II*\0\x08\0\0\0" + directory(first | camera)).ljust(512, b"\0") + directory(second)
        Path(path).write_bytes(head.ljust(1024, b"\0") + sensor + jpeg.getvalue())

    return write


@pytest.fixture(scope="session")
def stand_in():
    """Gives the context manager of a server on loopback that speaks OpenAI's chat completions."""
    pytest.importorskip("openai")
    return runpy.run_path(str(Path(__file__).parent / "tests" / "stand_in.py"))["serving"]
