import shutil
import sys
from pathlib import Path

import pytest
from pycocoevalcap.meteor import meteor
from pycocoevalcap.spice import get_stanford_models, spice

from modcap.errors import ConfigError, ModcapError
from modcap.metrics.scorers import Scorer

SPICE_STAND_IN = """
import json
print("chatter")
items = json.load(open(sys.argv[4]))
scores = [{"image_id": i["image_id"], "scores": {"All": {"f": float(i["test"] in i["refs"])}}} for i in items]
json.dump(scores, open(sys.argv[sys.argv.index("-out") + 1], "w"))
"""


@pytest.fixture
def java(tmp_path, monkeypatch):
    """Makes a program the only ``java``, with stand-ins for CoreNLP's jars, in a folder with a space."""
    folder = tmp_path / "a folder"
    (folder / "lib").mkdir(parents=True)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr(get_stanford_models, "SPICEDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", str(folder))

    def install(source):
        (folder / "java").write_text(f"#!{sys.executable}\nimport sys\nif '-version' in sys.argv: sys.exit()\n{source}")
        (folder / "java").chmod(0o755)
        for end in ("", "-models"):
            (folder / "lib" / f"{get_stanford_models.JAR}{end}.jar").touch()
        return folder

    return install


@pytest.mark.skipif(not shutil.which("java"), reason="METEOR needs Java")
def test_meteor_takes_separators_as_text_and_writes_nothing_into_the_install():
    before = sorted(Path(meteor.__file__).parent.rglob("*"))
    scores = Scorer("METEOR")(
        ["a red\nboat", "two ||| planes\r"], [["a red\N{LINE SEPARATOR}boat"], ["two ||| planes"]]
    )
    assert scores["METEOR"] == pytest.approx(1)
    assert sorted(Path(meteor.__file__).parent.rglob("*")) == before


@pytest.mark.parametrize("metric", ["METEOR", "SPICE"])
def test_a_java_that_dies_is_an_error_and_no_hang(java, metric):
    java("sys.exit('out of memory')")
    with pytest.raises(ModcapError, match="Java process died"):
        Scorer(metric)(["a boat"], [["a boat"]])


def test_spice_runs_quietly_and_writes_nothing_into_the_install(java, capfd):
    java(SPICE_STAND_IN)
    before = sorted(Path(spice.__file__).parent.iterdir())
    assert Scorer("SPICE")(["A boat.", "a car"], [["a boat", "a ship"], ["a plane"]]) == {"SPICE": 0.5}
    assert sorted(Path(spice.__file__).parent.iterdir()) == before
    assert capfd.readouterr().out == ""


def test_missing_jars_are_named_before_training(java, cli, tiny, tmp_path):
    shutil.rmtree(java("") / "lib")
    with pytest.raises(ConfigError, match="get_stanford_models"):
        Scorer("SPICE")
    assert (
        "Training" not in cli("train", tiny, "--work-dir", tmp_path, "--cfg-options", "metrics=SPICE", fails=True).err
    )
