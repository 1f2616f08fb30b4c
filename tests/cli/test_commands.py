import json
import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / "tools"


def test_help_imports_no_torch():
    ran = subprocess.run([sys.executable, "-X", "importtime", "-m", "modcap", "--help"], capture_output=True, text=True)
    assert "evaluate" in ran.stdout
    assert "torch" not in ran.stderr


@pytest.mark.parametrize("name", ["train", "test", "caption"])
def test_a_tool_runs_or_says_how_to_install(name):
    command = [TOOLS / f"{name}.py", "--help"]
    assert "--device" in subprocess.run([sys.executable, *command], capture_output=True, text=True).stdout
    bare = subprocess.run([sys.executable, "-S", *command], capture_output=True, text=True)
    assert bare.returncode == 1
    assert "pip install -e" in bare.stderr


def test_test_and_evaluate_repeat_the_runs_scores(cli, trained, scenes):
    metrics = json.loads((trained / "metrics.json").read_text())
    assert json.loads(cli("test", trained, "--split", "val", "--json").out) == pytest.approx(metrics["val"])
    result = cli("evaluate", trained / "predictions.json", scenes.root / "dataset.json", "--metrics", "cider", "--json")
    assert json.loads(result.out)["CIDEr"] == pytest.approx(metrics["test"]["CIDEr"])


def test_evaluate_names_missing_extra_and_doubled_ids(cli, trained, scenes, tmp_path):
    entries = json.loads((trained / "predictions.json").read_text())
    (tmp_path / "p.json").write_text(json.dumps([*entries[1:], entries[1], {"image_id": "x", "caption": "a"}]))
    message = cli("evaluate", tmp_path / "p.json", scenes.root / "dataset.json", fails=True).err
    for line in ("no prediction for: 9", "not among the references: x", "predicted more than once: 19"):
        assert line in message


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".csv"])
def test_evaluate_takes_what_caption_writes(cli, trained, scenes, tmp_path, suffix):
    cli("caption", trained, scenes.root / "test", "--output", tmp_path / f"out{suffix}")
    options = ["--metrics", "CIDEr", "--intervals", "--json"]
    scores = json.loads(cli("evaluate", tmp_path / f"out{suffix}", scenes.root / "dataset.json", *options).out)
    assert scores["CIDEr"] == pytest.approx(json.loads((trained / "metrics.json").read_text())["test"]["CIDEr"])
    assert scores["intervals"]["CIDEr"][0] < scores["CIDEr"] < scores["intervals"]["CIDEr"][1]


def test_list_shows_parts_with_their_arguments(cli):
    assert "PMSA(num_heads=8)  [modcap]" in cli("list").out
    assert "Did you mean decoders" in cli("list", "decoder", fails=True).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "pcsftr/umc"], "pcsftr/ucm"),
        (["train", "demo/pcsftr", "--device", "abacus"], "--device cpu"),
        (["train", "pcsftr/custom"], "--data FILE"),
        (["train", "demo/pcsftr", "--bands", "4,3"], "three numbers"),
        (["test", "nowhere"], "no run folder"),
        (["caption", "nowhere", "a.png"], "no model folder"),
        (["caption", "nowhere", "a.png", "--output", "a.doc"], ".jsonl"),
        (["evaluate", "a.json", "b.json"], "b.json: No such file"),
        (["download", "umc"], "ucm"),
    ],
)
def test_a_mistake_gets_a_message(cli, arguments, message):
    assert message in cli(*arguments, fails=True).err
