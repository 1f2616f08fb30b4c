import resource
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest


def weights(run):
    return (run / "model" / "model.safetensors").read_bytes()


@contextmanager
def disk_that_takes(size):
    """Writing past ``size`` in any file fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_is_named_and_spoils_nothing(cli, tiny, trained, scenes, tmp_path):
    command = ["train", tiny, "--work-dir", tmp_path, "--device", "cpu"]
    with disk_that_takes(100_000):
        assert "checkpoint.pt was not written" in cli(*command, fails=True).err
    cli(*command, "--resume")
    assert weights(tmp_path) == weights(trained)

    (tmp_path / "out.json").write_text("earlier")
    with disk_that_takes(100):
        cli("caption", trained, scenes.root / "test", "--output", tmp_path / "out.json", "--overwrite", fails=True)
    assert (tmp_path / "out.json").read_text() == "earlier"
    assert not list(tmp_path.glob(".partial*"))


@pytest.mark.parametrize(
    ("config", "target"),
    [("pcsftr.py", "features/Timm-"), ("pcsftr.py", "/metrics.json"), ("reinforce.py", "value-[0-9a-f]+/model")],
    ids=["features", "scoring", "value"],
)
def test_a_kill_just_before_a_result_is_whole(cli, tiny, tmp_path, monkeypatch, config, target):
    command = ["train", tiny.with_name(config), "--device", "cpu", "--work-dir"]
    cli(*command, tmp_path / "unbroken")
    monkeypatch.setenv("MODCAP_CACHE", str(tmp_path / "cache"))
    script = (
        "import os, re, sys; from modcap.cli import main;"
        f"sys.addaudithook(lambda event, a: event == 'os.rename' and re.search({target!r}, str(a[1]))"
        " and os.kill(os.getpid(), 9)); main(sys.argv[1:])"
    )
    command.append(tmp_path / "run")
    assert subprocess.run([sys.executable, "-c", script, *command]).returncode == -signal.SIGKILL
    assert list(tmp_path.rglob(".partial*"))
    cli(*command, "--resume")
    assert weights(tmp_path / "run") == weights(tmp_path / "unbroken")
    assert not list(tmp_path.rglob(".partial*"))


def test_two_runs_share_one_cache(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("MODCAP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = [sys.executable, "-m", "modcap", "train", tiny, "--device", "cpu", "--work-dir"]
    runs = [subprocess.Popen([*command, tmp_path / name], stderr=subprocess.PIPE, text=True) for name in "ab"]
    logs = "".join(run.communicate()[1] for run in runs)
    assert [run.returncode for run in runs] == [0, 0]
    assert (logs.count("Training scene/tune"), logs.count("Extracting")) == (1, 3)
    assert weights(tmp_path / "a") == weights(tmp_path / "b")
