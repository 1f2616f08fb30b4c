import json
import os
import signal
import subprocess
import sys

import pytest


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
