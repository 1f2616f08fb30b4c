import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

import modcap
from modcap.config.load import CONFIGS


def outcome(run):
    return (run / "model" / "model.safetensors").read_bytes(), json.loads((run / "history.json").read_bytes())


@pytest.mark.parametrize(
    ("config", "stage", "update"),
    [
        ("pcsftr.py", "prerequisites.scene.", 5),
        ("pcsftr.py", "", 9),
        ("reinforce.py", "prerequisites.reward.", 3),
        ("reinforce.py", "", 9),
        ("a2c_xe.py", "prerequisites.detector.", 9),
    ],
)
def test_a_killed_and_resumed_run_equals_an_unbroken_one(cli, tiny, tmp_path, monkeypatch, config, stage, update):
    if config == "a2c_xe.py":
        pytest.importorskip("mmdet")
    command, average = ["train", tiny.with_name(config), "--device", "cpu"], "{type: EMAHook, momentum: 0.2}"
    schedule = "{type: OneCycleLR, eta_max: 0.02, total_steps: 22, by_epoch: false}"  # Its state has a function.
    options = ["--cfg-options", f"{stage}param_scheduler={schedule}"]
    cli(*command, "--work-dir", tmp_path / "unbroken", *options, f"{stage}custom_hooks=[{average}]")

    monkeypatch.setenv("MODCAP_CACHE", str(tmp_path / "cache"))
    command += ["--work-dir", tmp_path / "run", "--plugin", tiny.with_name("killer.py")]
    command += [*options, f"{stage}custom_hooks=[{average}, {{type: Killer}}]"]
    killed = subprocess.run([sys.executable, "-m", "modcap", *command], env=os.environ | {"KILL_AT": str(update)})
    assert killed.returncode == -signal.SIGKILL
    if not stage:
        assert "--resume" in cli(*command, fails=True).err
        assert "cannot be resumed" in cli(*command, "--resume", "--seed", 5, fails=True).err
    assert "Resuming after epoch 1" in cli(*command, "--resume").err
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")


class Interrupt(Hook):
    """Stops the second epoch while it is armed."""

    armed = False

    def before_train_epoch(self, runner):
        if Interrupt.armed and runner.epoch == 1:
            Interrupt.armed = False
            raise KeyboardInterrupt


@pytest.fixture
def interrupted(tmp_path, monkeypatch):
    """Gives a function that trains in a folder, after it has been stopped there once."""
    monkeypatch.setitem(HOOKS.module_dict, "Interrupt", Interrupt)

    def begin(config, options):
        options = options | {"custom_hooks": [{"type": "Interrupt"}, {"type": "EMAHook", "momentum": 0.2}]}
        train = partial(modcap.train, config, options=options, work_dir=tmp_path / "run", device="cpu")
        Interrupt.armed = True
        with pytest.raises(KeyboardInterrupt):
            train()
        return train

    return begin


def test_pending_gradients_of_a_convolution_are_resumed(interrupted, tiny, tmp_path):
    train = interrupted(tiny, {"model.train_backbone": True, "optim_wrapper.accumulative_counts": 3})
    assert outcome(train(resume=True).folder) == outcome(train(work_dir=tmp_path / "unbroken").folder)


def test_a_checkpoint_has_no_frozen_weights(interrupted, tiny, tmp_path):
    interrupted(tiny, {})
    saved = torch.load(tmp_path / "run" / "checkpoint.pt")
    assert set(saved["averages"][0]) == {"steps", *(f"module.{name}" for name in saved["weights"])}
    assert not any("backbone" in name for name in saved["weights"])


@pytest.mark.parametrize("share", [0, 0.1, 0.9])
def test_a_checkpoint_that_is_cut_short_is_named(interrupted, tiny, tmp_path, share):
    train, file = interrupted(tiny, {}), tmp_path / "run" / "checkpoint.pt"
    os.truncate(file, int(share * file.stat().st_size))
    with pytest.raises(modcap.ModcapError, match=r"checkpoint\.pt is cut short"):
        train(resume=True)


@pytest.mark.parametrize("fixed", ["engine.tasks.scene.SceneTask.revision", "engine.plan.DATA_REVISION"])
def test_a_fix_outdates_the_cache_while_a_run_resumes(interrupted, tiny, tmp_path, monkeypatch, fixed):
    train = interrupted(tiny, {})
    monkeypatch.setattr(f"modcap.{fixed}", 99)
    assert train(resume=True).stages == [("scene/tune", "reuse"), ("pcsftr", "resume")]
    fresh = train(work_dir=tmp_path / "new", dry_run=True)
    assert fresh.stages == [("scene/tune", "train"), ("pcsftr", "train")]


def test_a_run_keeps_the_form_of_a_shipped_config_that_it_began_with(interrupted, tiny, tmp_path, monkeypatch):
    shipped = shutil.copytree(CONFIGS, tmp_path / "configs")
    monkeypatch.setattr("modcap.config.load.CONFIGS", shipped)
    shutil.copy(tiny, shipped / "tiny.py")
    train = interrupted("tiny", {"train_cfg.max_epochs": 2})
    unbroken = train(work_dir=tmp_path / "unbroken")
    (shipped / "tiny.py").write_text(tiny.read_text().replace("dim=32", "dim=16").replace("epochs=2", "epochs=1"))
    for key in ("train_cfg.max_epochs", "prerequisites.scene.train_cfg.max_epochs"):
        with pytest.raises(modcap.ModcapError, match="cannot be resumed"):
            train(resume=True, options=train.keywords["options"] | {key: 3})
    assert outcome(train(resume=True).folder) == outcome(unbroken.folder)


def test_an_overwrite_that_is_given_up_at_once_leaves_the_checkpoint_to_resume(interrupted, tiny, monkeypatch):
    train = interrupted(tiny, {})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("modcap.engine.run_stage.fit", lambda *_: 1 / 0)
        train(overwrite=True)
    assert train(resume=True, dry_run=True).stages[-1] == train(resume=True).stages[-1] == ("pcsftr", "resume")
