"""An export loses nobody's files."""

import errno
import shutil
from pathlib import Path

import pytest

import modcap
from modcap.utils.overwriting import keep_receipt

MODEL = Path(__file__).parents[1] / "formats" / "v2" / "vlm"
SMALL = MODEL.with_name("subwords")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(("model", "format"), [(SMALL, "onnx"), (MODEL, "transformers")])
def test_an_unchanged_export_is_replaced_and_other_files_stay(untraced, tmp_path, model, format):
    folder = modcap.export(model, format=format, output=tmp_path / "new" / "out")
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    modcap.export(model, format=format, output=folder)
    assert contents(folder) == before
    assert list(folder.parent.iterdir()) == [folder]


def test_an_edited_file_needs_overwrite(untraced, cli, tmp_path):
    cli("export", SMALL, "--output", tmp_path)
    (tmp_path / "caption.py").write_text("mine")
    assert "caption.py was not written by modcap" in cli("export", SMALL, "--output", tmp_path, fails=True).err
    assert (tmp_path / "caption.py").read_text() == "mine"
    (tmp_path / "choose.onnx").write_text("mine")  # Another model's export would have this file.
    cli("export", SMALL, "--output", tmp_path, "--overwrite")
    assert (tmp_path / "choose.onnx").read_text() == "mine"
    assert "def main" in (tmp_path / "caption.py").read_text()


@pytest.mark.parametrize("place", ["model", "model/onnx", "logs", "run.json"])
def test_a_models_or_a_runs_own_place_is_always_refused(untraced, trained, cli, place):
    assert "belongs to the" in cli("export", trained, "--output", trained / place, "--overwrite", fails=True).err


def test_a_published_model_is_never_replaced(published, cli, tmp_path):
    folder = shutil.copytree(published("idefics3"), tmp_path / "theirs")
    said = cli("export", MODEL, "--format", "transformers", "--output", folder, "--overwrite", fails=True).err
    assert "is a file of the model" in said


def test_no_graph_of_another_model_is_left_behind(untraced, tmp_path):
    (tmp_path / "choose.onnx").write_text("an earlier export's")
    keep_receipt(tmp_path / "choose.onnx")
    assert "choose.onnx" not in contents(modcap.export(SMALL, output=tmp_path))


def test_a_full_disk_leaves_the_earlier_export(untraced, monkeypatch, tmp_path):
    before = contents(modcap.export(SMALL, output=tmp_path))

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", fail)
    with pytest.raises(modcap.ModcapError, match="make room"):
        modcap.export(SMALL, output=tmp_path)
    assert contents(tmp_path) == before


def test_a_prompt_that_names_each_file_is_refused(tmp_path):
    with pytest.raises(modcap.ModcapError, match="the same of every file"):
        modcap.export(MODEL, prompt="Describe {name}", output=tmp_path)


def test_an_unknown_format_is_named(tmp_path):
    with pytest.raises(modcap.ModcapError, match="Did you mean transformers"):
        modcap.export(MODEL, format="transformer", output=tmp_path)
