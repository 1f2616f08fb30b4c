"""A project folder as the first release left it: its runs open, caption alike, score alike and resume."""

import json
import shutil
from pathlib import Path

import pytest

from modcap import Captioner
from modcap.registry import ENCODER_BLOCKS

STORED = Path(__file__).parents[1] / "formats" / "v1"
EXPECTED = json.loads((STORED / "project.json").read_text())
FINISHED = list(EXPECTED["captions"])


def read(path):
    return json.loads(Path(path).read_bytes())


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.chdir(shutil.copytree(STORED / "project", tmp_path / "project"))
    monkeypatch.setenv("MODCAP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(ENCODER_BLOCKS, "_module_dict", dict(ENCODER_BLOCKS.parts()))


@pytest.mark.parametrize("name", FINISHED)
def test_a_model_keeps_its_captions(name):
    captioner = Captioner.load(f"runs/{name}", device="cpu", plugins=["block.py"])
    captions = captioner.caption(f"images/{number}.png" for number in range(20, 28))
    texts, confidences = zip(*EXPECTED["captions"][name], strict=True)
    assert tuple(caption.text for caption in captions) == texts
    if name != "neighbours":  # It gave 1 for every image, which was a fault.
        assert [caption.confidence for caption in captions] == pytest.approx(confidences, abs=2e-3)


@pytest.mark.parametrize("name", FINISHED)
def test_a_run_scores_as_it_did(cli, name):
    printed = cli("test", f"runs/{name}", "--json", "--output", "again.json", "--plugin", "block.py", "--device", "cpu")
    assert json.loads(printed.out) == pytest.approx(read(f"runs/{name}/metrics.json")["test"])
    assert read("again.json") == read(f"runs/{name}/predictions.json")


@pytest.mark.parametrize("name", FINISHED)
def test_resuming_leaves_a_finished_run_as_it_is(cli, name):
    before = {path: path.read_bytes() for path in Path("runs", name).rglob("*") if path.is_file()}
    assert "Training" not in cli("train", f"{name}.py", "--work-dir", f"runs/{name}", "--resume").err
    assert {path: path.read_bytes() for path in before} == before


def test_fine_tuning_keeps_a_format_1_models_words_and_leaves_its_folder_untouched(cli):
    before = {path: path.read_bytes() for path in Path("runs/finished/model").iterdir()}
    options = ["--cfg-options", "train_cfg.max_epochs=1", "metrics=CIDEr"]
    cli(
        "train",
        "pcsftr/custom",
        "--data",
        "captions.csv",
        "--init-from",
        "runs/finished",
        "--work-dir",
        "new",
        *options,
    )
    assert {path: path.read_bytes() for path in Path("runs/finished/model").iterdir()} == before
    assert read("new/model/vocabulary.json") == read("runs/finished/model/vocabulary.json")


def test_runs_are_compared(cli):
    table = cli("compare", *(f"runs/{name}" for name in FINISHED), "--format", "markdown").out
    for name, row in zip(FINISHED, table.strip().splitlines()[-len(FINISHED) :], strict=True):
        assert f"| {100 * read(f'runs/{name}/metrics.json')['test']['CIDEr']:.1f} |" in row


def test_an_unfinished_run_ends_as_an_unbroken_one_did(cli):
    log = cli("train", "unfinished.py", "--work-dir", "runs/unfinished", "--resume", "--device", "cpu").err
    assert "Resuming after epoch 1" in log
    history = read("runs/unfinished/history.json")
    for split, name in (("train", "loss"), ("val", "ROUGE_L")):
        expected = [point[name] for point in EXPECTED["unbroken"][split]]
        assert [point[name] for point in history[split]] == pytest.approx(expected, abs=2e-3)
