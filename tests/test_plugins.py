import json
import os
import subprocess
import sys
from typing import ClassVar

import pytest
from torch import nn

import modcap
from modcap.registry import ENCODER_BLOCKS, ENCODERS, METRICS, TASKS, VOCABULARIES, Inner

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
def test_a_file_beside_the_config_is_imported_and_hashed(planned, tiny, tmp_path, imports):
    (tmp_path / "mine.py").write_text(BLOCK.format(name="Mine"))
    config = tmp_path / "config.py"
    config.write_text(f"_base_ = [{str(tiny)!r}]\ncustom_imports = {imports}")
    options = {"model.encoder.block": {"type": "Mine"}}
    key = planned(config, options).cache_key
    assert planned(config, options).cache_key == key
    (tmp_path / "mine.py").write_text(BLOCK.format(name="Mine") + "# edited")
    assert planned(config, options).cache_key != key


def test_a_model_folder_never_imports_its_plugin_by_itself(cli, tiny, scenes, tmp_path):
    plugin = tmp_path / "mine.py"
    plugin.write_text(BLOCK.format(name="Mine"))
    options = [f"custom_imports={plugin}", "model.encoder.block={type: Mine}", "train_cfg.max_epochs=1"]
    cli("train", tiny, "--work-dir", tmp_path, "--cfg-options", *options)
    command = ["caption", tmp_path / "model", scenes.test[0].image]
    assert "Pass --plugin mine.py" in run(*command).stderr
    assert run(*command, "--plugin", plugin).stdout == cli(*command).out


def test_editing_a_helper_module_outdates_the_cache(planned, tiny, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "inner_helper.py").write_text("SCALE = 2")
    (tmp_path / "outer_helper.py").write_text("from inner_helper import SCALE")
    (tmp_path / "mine.py").write_text(BLOCK.format(name="Mine") + "\ndef not_run_yet():\n    import outer_helper")
    options = {"custom_imports": [str(tmp_path / "mine.py")], "model.encoder.block": {"type": "Mine"}}
    before = planned(tiny, options)
    (tmp_path / "inner_helper.py").write_text("SCALE = 30")
    after = planned(tiny, options)
    assert after.folder != before.folder
    assert after.needs[0].folder == before.needs[0].folder


def test_a_part_declares_further_paths_and_inner_parts(planned, tiny, tmp_path):
    @ENCODER_BLOCKS.register_module()
    class Declaring(nn.Module):
        path_arguments = ("table",)
        part_arguments: ClassVar = {"judge": Inner(METRICS)}

        def __init__(self, table, weights, judge, style):
            super().__init__()
            self.judge, self.style = judge, style

    table, weights = tmp_path / "table", tmp_path / "weights"
    spec = dict(type="Declaring", table=str(table), weights=str(weights), judge=dict(type="BLEU"), style=dict(type="x"))
    built = ENCODER_BLOCKS.build(spec)
    assert (type(built.judge).__name__, built.style) == ("BLEU", {"type": "x"})

    def key(table_text, weights_text):
        table.write_text(table_text)
        weights.write_text(weights_text)
        return planned(tiny, {"model.encoder.block": spec}).cache_key

    assert len({key("1", "1"), key("1", "22"), key("333", "22")}) == 3


def test_a_plugin_adds_a_task_a_vocabulary_and_an_encoder(tiny, scenes, tmp_path, monkeypatch):
    for registry in (TASKS, VOCABULARIES, ENCODERS):
        monkeypatch.setattr(registry, "_module_dict", dict(registry.parts()))

    @TASKS.register_module("by_bleu")
    class ByBleu(TASKS.get("caption")):
        best_by = "Bleu_1"

    @VOCABULARIES.register_module()
    class Shouting(VOCABULARIES.get("Words")):
        def decode(self, numbers):
            return super().decode(numbers).upper()

    @ENCODERS.register_module()
    class Projection(nn.Linear):
        def __init__(self, grid_dim, dim):
            super().__init__(grid_dim, dim)

        def forward(self, visual):
            return visual._replace(grid=super().forward(visual.grid))

    options = {"task": "by_bleu", "vocabulary.type": "Shouting", "model.encoder": {"type": "Projection"}}
    run = modcap.train(tiny, options=options, work_dir=tmp_path)
    history = json.loads((tmp_path / "history.json").read_text())
    assert run.metrics["val"]["Bleu_1"] == pytest.approx(max(epoch["Bleu_1"] for epoch in history["val"]))
    captioner = modcap.Captioner.load(run.model)
    assert isinstance(captioner.backend.model.encoder, Projection)
    assert captioner.caption(scenes.test[0].image)[0].text.isupper()


def test_a_part_from_a_notebook_is_known_by_its_methods(planned, tiny):
    def key(code):
        ENCODER_BLOCKS.module_dict.pop("Mine", None)
        exec(code, {"__name__": "__main__"})
        return planned(tiny, {"model.encoder.block": {"type": "Mine"}}).cache_key

    code = BLOCK.format(name="Mine")
    assert key(code) == key(f"other = 1\n{code}") != key(code.replace("forward(x)", "forward(2 * x)"))
