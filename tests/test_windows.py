"""What Windows does otherwise, with stand-ins for it."""

import io
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from modcap.cli import main
from modcap.data.batches import Batches
from modcap.inference.writers.tables import CSV
from modcap.registry import BACKBONES

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def _photos(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(scenes.root / "test", "photos [1]")


@pytest.fixture
def excel(monkeypatch):
    """Refuses so many tries to replace out.csv, as Windows does while Excel has a file open."""
    replace, state = Path.replace, {"refusals": 0}

    def guarded(source, target):
        if target.name == "out.csv" and state["refusals"]:
            state["refusals"] -= 1
            raise PermissionError(13, "Access is denied", str(source))
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", guarded)
    return state


def test_an_output_that_is_open_for_a_while_does_not_end_the_job(cli, trained, excel):
    excel["refusals"] = 1
    assert "is in use" in cli("caption", trained, "photos [1]", "--batch-size", 2, "--output", "out.csv").err
    assert len(Path("out.csv").read_text().splitlines()) == 7


def test_an_output_that_stays_open_costs_no_caption(cli, trained, excel):
    command = ["caption", trained, "photos [1]", "--batch-size", 2, "--output", "out.csv"]
    excel["refusals"] = 100
    assert "close it, then add --resume" in cli(*command, fails=True).err
    excel["refusals"] = 0
    assert "6 images are captioned already" in cli(*command, "--resume").err
    assert len(Path("out.csv").read_text().splitlines()) == 7


def test_a_csv_has_the_mark_that_excel_needs(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    CSV().write(Path("out.csv"), iter([{"image": "é.png", "caption": "猫"}]))
    assert Path("out.csv").read_bytes() == "image,caption\r\né.png,猫\r\n".encode("utf-8-sig")


def test_wildcards_and_quoted_paths_are_understood(cli, trained):
    def captioned(*arguments):
        return [Path(line.split("\t")[0]).name for line in cli("caption", trained, *arguments).out.splitlines()]

    Path("photos [1]/notes.txt").touch()
    assert len(captioned("photos [1]/*")) == 6
    Path("list.txt").write_text('"photos [1]/00019.png"\r\nphotos [1]/0000?.png\r\n')
    assert captioned("--files-from", "list.txt") == ["00019.png", "00009.png"]
    assert "*.jpg: No such file" in cli("caption", trained, "*.jpg", fails=True).err
    shutil.copytree(trained, "runs/one")
    assert "pcsftr" in cli("compare", "runs/*").out


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_report_is_printed_on_a_console_that_lacks_its_letters(monkeypatch, flags):
    Path("a.csv").write_text("image,caption,scene\na.png,猫 é 🐈,猫🐈\nb.png,猫 é 🐈,é\n", encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    main(["inspect", "a.csv", *flags])
    printed = sys.stdout.buffer.getvalue()
    if flags:
        assert json.loads(printed)["scenes"] == {"猫🐈": 1, "é": 1}
    else:
        assert b"captions: 2" in printed


def test_a_spawned_loader_gets_no_weights(scenes):
    backbone = BACKBONES.build(dict(type="Timm", name="resnet18", weights=None, image_size=32))
    batches = Batches(scenes.val, read=backbone.read)
    pickled = pickle.dumps(batches)
    assert len(pickled) < sum(weights.nbytes for weights in backbone.parameters()) / 100
    assert torch.equal(pickle.loads(pickled).__getitems__([0, 1]).pixels, batches.__getitems__([0, 1]).pixels)


def test_spawned_loaders_read_with_a_one_file_plugin_from_the_training_script(tiny):
    Path("sitecustomize.py").write_text("import multiprocessing\nmultiprocessing.set_start_method('spawn', force=True)")
    Path("mine.py").write_text(
        "from modcap.models import Timm\nfrom modcap.registry import BACKBONES\n"
        "@BACKBONES.register_module()\nclass Mine(Timm):\n"
        "    def read(self, picture):\n"
        "        import multiprocessing, pathlib\n"
        "        if multiprocessing.parent_process():\n"
        "            pathlib.Path(multiprocessing.get_start_method()).touch()\n"
        "        return super().read(picture)\n"
    )
    options = ["model.backbone.type=Mine", "model.train_backbone=True", "init_from.backbone=None"]
    options += ["train_cfg.max_epochs=1", "train_dataloader.num_workers=1"]
    command = [sys.executable, ROOT / "tools" / "train.py", tiny, "--plugin", "mine.py", "--cfg-options", *options]
    path = os.pathsep.join([str(Path.cwd()), os.environ.get("PYTHONPATH", "")])
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True, timeout=300)
    assert Path("spawn").exists()
