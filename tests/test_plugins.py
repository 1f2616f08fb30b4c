import os
import subprocess
import sys

import pytest

from modcap.engine.stages import resolve
from modcap.registry import ENCODER_BLOCKS

BLOCK = '''
from torch import nn
from modcap.registry import ENCODER_BLOCKS

@ENCODER_BLOCKS.register_module()
class {name}(nn.Linear):
    """A test block."""

    def __init__(self, dim):
        super().__init__(dim, dim)

    def forward(self, x, height, width):
        return super().forward(x)
'''


@pytest.fixture(autouse=True)
def _forget_new_blocks(monkeypatch):
    monkeypatch.setattr(ENCODER_BLOCKS, "_module_dict", dict(ENCODER_BLOCKS.parts()))


def install(folder, name, source):
    (folder / f"{name}.py").write_text(source)
    metadata = folder / f"{name}-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[modcap.plugins]\n{name} = {name}\n")


def run(*arguments, path=""):
    environment = os.environ | {"PYTHONPATH": str(path)}
    return subprocess.run([sys.executable, "-m", "modcap", *arguments], env=environment, capture_output=True, text=True)


def test_a_broken_package_is_named_and_the_others_load(tmp_path):
    install(tmp_path, "broken", "import nothing_of_this_name")
    install(tmp_path, "sound", BLOCK.format(name="Sound"))
    listed = run("list", "encoder_blocks", path=tmp_path)
    assert listed.returncode == 0
    assert "Sound()  [sound]\n      A test block." in listed.stdout
    assert 'plugin "broken"' in listed.stderr


def test_a_clash_of_names_is_an_error(cli, tmp_path):
    (tmp_path / "clash.py").write_text(BLOCK.format(name="PMSA"))
    assert 'clash.py and modcap both register "PMSA"' in cli("list", "--plugin", tmp_path / "clash.py", fails=True).err


@pytest.mark.parametrize("imports", ['["mine.py"]', 'dict(imports=["mine"])'])
def test_a_file_beside_the_config_is_imported_and_hashed(tiny, tmp_path, imports):
    (tmp_path / "mine.py").write_text(BLOCK.format(name="Mine"))
    config = tmp_path / "config.py"
    config.write_text(f"_base_ = [{str(tiny)!r}]\ncustom_imports = {imports}")
    options = {"model.encoder.block": {"type": "Mine"}}
    key = resolve(str(config), options).key
    assert resolve(str(config), options).key == key
    (tmp_path / "mine.py").write_text(BLOCK.format(name="Mine") + "# edited")
    assert resolve(str(config), options).key != key


def test_a_model_folder_never_imports_its_plugin_by_itself(cli, tiny, scenes, tmp_path):
    plugin = tmp_path / "mine.py"
    plugin.write_text(BLOCK.format(name="Mine"))
    options = [f"custom_imports={plugin}", "model.encoder.block={type: Mine}", "train_cfg.max_epochs=1"]
    cli("train", tiny, "--work-dir", tmp_path, "--cfg-options", *options)
    command = ["caption", tmp_path / "model", scenes.test[0].image]
    assert "Pass --plugin mine.py" in run(*command).stderr
    assert run(*command, "--plugin", plugin).stdout == cli(*command).out
