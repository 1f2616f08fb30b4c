"""Long jobs: finding the files, resuming, sidecars and several processes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from modcap import Captioner
from modcap.inference.backends.model import ModelBackend
from modcap.inference.journal import Journal
from modcap.registry import SEARCHES
from modcap.search.sampling import Sampling

MODEL = Path(__file__).parents[1] / "formats" / "v1" / "pcsftr"
SAMPLING = ["--temperature", 1.5, "--seed", 4, "--batch-size", 2, "--confidence", "--device", "cpu"]
KILLER = """
import os, signal
from modcap.registry import SEARCHES
from modcap.search.sampling import Sampling

@SEARCHES.register_module()
class Mortal(Sampling):
    batches = 0

    def __call__(self, decoder, visual):
        self.batches += 1
        if self.batches == int(os.environ.get("DIE_AT", 0)):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__call__(decoder, visual)
"""


def draw(path, seed=0, size=(16, 16)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(2, 2, 3), dtype=np.uint8)).resize(size).save(path)


def rows(path):
    return json.loads(Path(path).read_text())


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [f"photos/{number}.png" for number in range(9)]
    for number, path in enumerate(paths):
        draw(path, number)
    return paths


@pytest.fixture
def watched(monkeypatch):
    """A search that counts the images it is given, and presses Ctrl-C once it has had ``limit``."""

    class Watched(Sampling):
        images, limit = 0, None

        def __call__(self, decoder, visual):
            if Watched.images == Watched.limit:
                Watched.limit = None
                raise KeyboardInterrupt
            Watched.images += visual.images
            return super().__call__(decoder, visual)

    monkeypatch.setitem(SEARCHES.parts(), "Watched", Watched)
    return Watched


def test_a_killed_job_resumes_to_the_unbroken_output(cli, monkeypatch):
    monkeypatch.setattr(SEARCHES, "_module_dict", dict(SEARCHES.parts()))
    Path("killer.py").write_text(KILLER)
    command = ["caption", MODEL, "photos", *SAMPLING, "--plugin", "killer.py", "--search", "Mortal", "--output"]
    cli(*command, "whole.json")
    arguments = [sys.executable, "-m", "modcap", *map(str, command), "out.json"]
    assert subprocess.run(arguments, env=os.environ | {"DIE_AT": "3"}).returncode == -signal.SIGKILL
    assert rows("out.json")[:2] == rows("whole.json")[:2]
    assert "4 images are captioned already" in cli(*command, "out.json", "--resume").err
    assert Path("out.json").read_bytes() == Path("whole.json").read_bytes()


def test_two_processes_give_the_output_of_one(cli, write_raster):
    values = np.random.default_rng(0).integers(1, 256, size=(3, 48, 64), dtype=np.uint8)
    values[:, 16:32, 16:] = 0
    write_raster("photos/4.tif", values, nodata=0)
    Path("photos/2.png").write_text("no picture")
    command = ["caption", MODEL, "photos", *SAMPLING, "--tile", 16, "--output"]
    cli(*command, "one.json", fails=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    arguments = [*launcher, "--master-addr=127.0.0.1", "-m", "modcap", *map(str, command), "two.json"]
    shared = subprocess.run(arguments, capture_output=True, text=True, timeout=300)
    assert (shared.stderr.count("2.png: not an image"), shared.stderr.count("Wrote the captions of 17 tiles")) == (1, 1)
    assert rows("two.json") == [
        row | {"confidence": pytest.approx(row["confidence"], abs=2e-4)} for row in rows("one.json")
    ]


@pytest.mark.parametrize(("tiles", "count"), [([], 9), (["--tile", 16], 11)])
def test_ctrl_c_keeps_what_was_done(cli, watched, tiles, count):
    draw("photos/1.png", size=(48, 16))
    command = ["caption", MODEL, "photos", *SAMPLING, *tiles, "--search", "Watched", "--output"]
    watched.limit = 6
    assert "Add --resume" in cli(*command, "out.json", fails=True).err
    so_far = rows("out.json")
    assert "did not finish" in cli(*command, "out.json", fails=True).err
    cli(*command, "out.json", "--resume")
    assert watched.images == count
    cli(*command, "whole.json")
    assert (so_far, rows("out.json")) == (rows("whole.json")[:6], rows("whole.json"))


def test_an_earlier_output_stays_until_the_new_one_is_whole(cli, watched):
    Path("out.json").write_text("earlier")
    command = ["caption", MODEL, "photos", "--batch-size", 2, "--search", "Watched", "--output", "out.json"]
    watched.limit = 4
    cli(*command, "--overwrite", fails=True)
    assert Path("out.json").read_text() == "earlier"
    cli(*command, "--resume")
    assert (len(rows("out.json")), watched.images) == (9, 9)


def test_resuming_redoes_only_new_changed_and_failed_files(cli, watched):
    command = ["caption", MODEL, "photos", "--search", "Watched", "--top-k", 1, "--confidence", "--output"]
    Path("photos/3.png").write_text("no picture")
    cli(*command, "out.json", fails=True)
    for name in ("3", "5", "new"):
        draw(f"photos/{name}.png", 77, (20, 20))
    Path("photos/7.png").unlink()
    watched.images = 0
    cli(*command, "out.json", "--resume")
    assert watched.images == 3
    cli(*command, "whole.json")
    assert rows("out.json") == [
        r | {"confidence": pytest.approx(r["confidence"], abs=2e-4)} for r in rows("whole.json")
    ]


def test_resuming_refuses_another_model_other_options_and_an_edited_output(cli):
    model = shutil.copytree(MODEL, "model")
    job = ["photos", "--output", "out.csv", "--resume"]
    cli("caption", MODEL, *job, "--beam-size", 2)
    cli("caption", model, *job, "--beam-size", 2)
    assert "started with --beam-size 2" in cli("caption", model, *job, fails=True).err
    Path("model/vocabulary.json").write_text(Path("model/vocabulary.json").read_text().replace("meadow", "lawn"))
    assert "another model" in cli("caption", model, *job, "--beam-size", 2, fails=True).err
    Path("out.csv").write_text("corrected")
    assert "has been changed" in cli("caption", MODEL, *job, "--beam-size", 2, fails=True).err
    assert Path("out.csv").read_text() == "corrected"


def test_a_job_resumes_in_its_precision_whether_that_is_named_or_the_default(cli):
    model = Path(shutil.copytree(MODEL, "model"))
    config = json.loads((model / "config.json").read_text()) | {"precision": "auto"}
    (model / "config.json").write_text(json.dumps(config))
    for folder, default, other in [(MODEL, "fp32", "bf16"), (model, "int8", "fp32")]:
        job = ["caption", folder, "photos", "--device", "cpu", "--output", f"{default}.csv", "--resume"]
        cli(*job)
        assert "captioned already" in cli(*job, "--precision", default).err
        assert f"started with --precision {default}. " in cli(*job, "--precision", other, fails=True).err


def test_two_jobs_do_not_share_an_output(cli):
    other = Journal(Path(".out.json.journal"), [])
    assert "another job is writing" in cli("caption", MODEL, "photos", "--output", "out.json", fails=True).err
    other.close()


def test_sidecars_keep_what_exists_and_name_a_clash(cli, photos):
    Path("photos/0.txt").write_text("mine")
    draw("photos/1.jpg")
    result = cli("caption", MODEL, "photos", "--sidecar", fails=True)
    assert "photos/1.jpg and photos/1.png clash" in result.err
    assert "Wrote 7 sidecars, and kept 1" in result.err
    assert (Path("photos/0.txt").read_text(), Path("photos/1.txt").exists()) == ("mine", False)
    Path("photos/1.jpg").unlink()
    cli("caption", MODEL, "photos", "--sidecar", "--overwrite")
    expected = [f"{caption.text}\n" for caption in Captioner.load(MODEL).caption(photos)]
    assert [Path(path).with_suffix(".txt").read_text() for path in photos] == expected


def test_sidecars_under_a_folder_keep_the_layout(cli):
    draw("more/deep/0.png")
    cli("caption", MODEL, "photos/0.png", "more", "--sidecar", "texts")
    assert sorted(map(str, Path("texts").rglob("*.txt"))) == ["texts/more/deep/0.txt", "texts/photos/0.txt"]


def test_resuming_renews_a_changed_images_sidecar_unless_it_was_edited(cli, watched):
    command = ["caption", MODEL, "photos", "--search", "Watched", "--temperature", 3, "--sidecar", "--resume"]
    cli(*command)
    before = [Path(f"photos/{number}.txt").read_text() for number in range(3)]
    for number in (0, 1):
        draw(f"photos/{number}.png", 77, (20, 20))
    Path("photos/1.txt").write_text("mine")
    Path("photos/2.txt").unlink()
    cli(*command)
    assert watched.images == 10
    assert Path("photos/0.txt").read_text() != before[0]
    assert [Path(f"photos/{number}.txt").read_text() for number in (1, 2)] == ["mine", before[2]]


def test_a_list_of_files_as_windows_saves_it(cli):
    draw("photos/é 1.png")
    Path("list.txt").write_bytes("photos/é 1.png\r\n\r\nphotos/0.png\r\n".encode("utf-8-sig"))
    printed = cli("caption", MODEL, "--files-from", "list.txt").out
    assert [line.split("\t")[0] for line in printed.splitlines()] == ["photos/é 1.png", "photos/0.png"]
    Path("list.txt").write_text("photos/0.png", encoding="utf-16")
    assert "Save it as UTF-8" in cli("caption", MODEL, "--files-from", "list.txt", fails=True).err


def test_images_may_follow_a_flag(cli):
    assert cli("caption", MODEL, "--confidence", "photos/0.png").out.startswith("photos/0.png\t")


def test_what_is_passed_over_is_counted(cli):
    for name in ("a.aae", "b.AAE", "c.mov"):
        Path("photos", name).touch()
    assert "2 .aae, 1 .mov" in cli("caption", MODEL, "photos").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the images"),
        (["empty"], "empty holds no images"),
        (["photos", "--resume"], "needs --output, --sidecar"),
        (["photos", "--sidecar", "--tile", 16], "a sidecar holds one caption"),
        (["photos", "--output", "photos/0.png/out.json"], "cannot be written"),
        (["photos", "--sidecar", "photos/0.png"], "cannot be written"),
        (["--files-from", "list.csv", "--output", "list.csv"], "is also an input"),
    ],
)
def test_a_mistake_is_refused_before_the_model_is_loaded(cli, arguments, message):
    Path("empty").mkdir()
    Path("list.csv").write_text("photos/0.png")
    assert message in cli("caption", "no-model", *arguments, fails=True).err


def test_a_figure_that_fails_costs_no_caption(cli):
    long_name = f"{'n' * 250}.png"  # Its figure's name would be too long.
    draw(long_name)
    result = cli("caption", MODEL, long_name, "photos/0.png", "--show-attention", "figures", fails=True)
    assert "was not drawn: File name too long" in result.err
    assert len(result.out.splitlines()) == 2
    assert [path.name for path in Path("figures").iterdir()] == ["0.attention.png"]


@pytest.mark.parametrize(
    ("flags", "largest"),
    [([], 64), (["--seed", 0], 16), (["--tile", 16], 16), (["--batch-size", 5], 5)],
)
def test_a_small_model_takes_larger_batches(cli, monkeypatch, flags, largest):
    for number in range(70):
        draw(f"many/{number}.png", number)
    sizes, describe = [], ModelBackend._caption
    monkeypatch.setattr(ModelBackend, "_caption", lambda *given: sizes.append(len(given[1])) or describe(*given))
    cli("caption", MODEL, "many", *flags)
    assert max(sizes) == largest
