"""No command replaces a user's file, an input, or a file of a model or a run."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import modcap
from modcap.inference.backends.model import ModelBackend
from modcap.utils.overwriting import owner_of

QUICK = ["--cfg-options", "train_cfg.max_epochs=1"]


@pytest.fixture(autouse=True)
def _project(trained, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained, "run")
    shutil.copytree(scenes.root / "test", "photos")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name[0] != "."}


COMMANDS = {
    "caption": ["caption", "run", "photos", "--output"],
    "test": ["test", "run", "--output"],
    "evaluate": ["evaluate", "run/predictions.json", "run/references.json", "--metrics", "BLEU", "--per-image"],
}


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_only_an_unedited_output_is_replaced_unasked(cli, command):
    output = Path("out.json")
    output.write_text("my annotations")
    assert "--overwrite" in cli(*command, output, fails=True).err
    assert output.read_text() == "my annotations"
    cli(*command, output, "--overwrite")
    written = output.read_text()
    cli(*command, output)
    assert output.read_text() == written

    for text in (written + " ", "my annotations"):
        output.write_text(text)
        assert "has been changed" in cli(*command, output, fails=True).err
        assert output.read_text() == text


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
@pytest.mark.parametrize("name", ["run/model/config.json", "run/model/tokenizer.json", "run/metrics.json", "link.json"])
def test_a_file_of_a_model_or_a_run_is_never_an_output(cli, command, name):
    Path("link.json").symlink_to("run/model/vocabulary.json")
    before = contents(".")
    assert "is a file of the" in cli(*command, name, "--overwrite", fails=True).err
    assert contents(".") == before


def test_every_file_that_training_writes_is_known_as_the_runs(trained, folded):
    files = [path for run in (trained, folded) for path in contents(run) if "logs" not in path.parts]
    assert len(files) > 30
    assert [file for file in files if not owner_of(file)] == []
    assert owner_of(trained / "captions.csv") is owner_of(trained / "model" / "captions.csv") is None


def test_an_input_is_never_an_output(cli, scenes):
    image = scenes.test[0].image
    before = image.read_bytes()
    assert "is also an input" in cli("test", "run", "--output", image, "--overwrite", fails=True).err
    assert image.read_bytes() == before

    table = "file_name,text\n" + "".join(f"{path.name},a boat\n" for path in Path("photos").iterdir())
    Path("photos/metadata.csv").write_text(table)
    cli("caption", "run", "photos", "--output", "said.csv")
    command = ["evaluate", "said.csv", "photos", "--metrics", "BLEU", "--overwrite", "--per-image"]
    assert "is also an input" in cli(*command, "photos/metadata.csv", fails=True).err
    assert Path("photos/metadata.csv").read_text() == table
    for _ in range(2):
        cli(*command, "photos/scores.csv")


def test_a_list_of_images_is_not_replaced_by_a_sidecar(cli):
    Image.new("RGB", (8, 8)).save("list.png")
    Path("list.txt").write_text("list.png")
    log = cli("caption", "run", "--files-from", "list.txt", "--sidecar", "--overwrite", fails=True).err
    assert "is also an input" in log
    assert Path("list.txt").read_text() == "list.png"


def test_an_edited_figure_is_kept(cli):
    command = ["caption", "run", "photos/00009.png", "--show-attention", "figures"]
    cli(*command)
    cli(*command)
    Path("figures/00009.attention.png").write_text("annotated")
    assert "--overwrite" in cli(*command, fails=True).err
    assert Path("figures/00009.attention.png").read_text() == "annotated"


def test_corrections_that_are_saved_while_a_job_runs_are_kept(cli, monkeypatch):
    describe = ModelBackend._caption

    def correcting(*arguments):
        if Path("out.csv").exists():
            Path("out.csv").write_text("corrected")
        return describe(*arguments)

    command = ["caption", "run", "photos", "--batch-size", 2, "--output", "out.csv"]
    with monkeypatch.context() as patch:
        patch.setattr(ModelBackend, "_caption", correcting)
        assert "was changed while the job ran" in cli(*command, fails=True).err
    assert Path("out.csv").rename("mine.csv").read_text() == "corrected"
    assert "6 images are captioned already" in cli(*command, "--resume").err
    assert len(Path("out.csv").read_text().splitlines()) == 7


@pytest.mark.parametrize("folder", ["run/model", "run/model/again", "run/folds/1", "run/logs", "copy"])
def test_a_run_is_not_put_into_a_model_or_another_runs_own_folders(cli, tiny, folder):
    shutil.copytree("run/model", "copy")
    before = contents(".")
    assert "Name a new folder" in cli("train", tiny, "--work-dir", folder, "--overwrite", fails=True).err
    assert contents(".") == before


def test_a_model_wins_over_one_that_lies_inside_it():
    shutil.copytree(Path(__file__).parents[1] / "formats/v1/pcsftr", "run/model/model")
    assert modcap.Captioner.load("run/model").backend.source == Path("run/model")


def test_overwriting_a_run_keeps_the_users_files_in_it(cli, tiny, folded):
    shutil.copytree(folded, "folded")
    mine = [Path(name) for name in ("run/model/NOTES.md", "folded/folds/1/model/NOTES.md", "folded/folds/2/plot.pdf")]
    for file in mine:
        file.write_text("mine")
    for folder in ("run", "folded"):
        cli("train", tiny, "--work-dir", folder, "--overwrite", *QUICK)
        assert len(json.loads(Path(folder, "history.json").read_text())["val"]) == 1
        assert modcap.Captioner.load(folder).caption("photos/00009.png")[0].text
    assert [file.read_text() for file in mine] == ["mine"] * 3
    assert set(contents("folded/folds")) == set(mine[1:])


def test_overwriting_a_run_whose_model_is_a_link_leaves_what_it_led_to(cli, tiny):
    Path("run/model").symlink_to(Path("run/model").rename("deployed").absolute())
    before = contents("deployed")
    assert "was a link" in cli("train", tiny, "--work-dir", "run", "--overwrite", *QUICK).err
    assert contents("deployed") == before
    assert Path("run/model/model.safetensors").read_bytes() != before[Path("deployed/model.safetensors")]
