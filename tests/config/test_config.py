import shutil

import pytest

from modcap.config.load import shipped_configs
from modcap.config.options import parse_options
from modcap.config.stages import resolve
from modcap.engine.plan import check
from modcap.engine.runner.config import RUNNER_DEFAULTS
from modcap.models.folder import build_model
from modcap.testing import check_decoder
from modcap.text.words import Words


@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_config_is_sound(name, capsys, published, siglip):
    pytest.importorskip("mmdet")
    pytest.importorskip("modcap_detr_regions")
    options = {"dataset.annotations": "a.csv"} if "custom" in name or name == "vlm/prompt" else {}
    if name.startswith("vlm/"):
        options["weights"] = str(published("llama" if "smollm" in name else "idefics3"))
    final = resolve(name, options)
    check(final)
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("ablations/baseline", set()),
        ("ablations/p", {"PMSA"}),
        ("ablations/c", {"CMSA"}),
        ("ablations/p_plus_c", {"PMSA", "CMSA"}),
        ("ucm", {"PMSA", "CMSA", "FeatureFusion"}),
    ],
)
def test_an_ablation_has_its_blocks_on_any_dataset(name, parts):
    stage = resolve(f"pcsftr/{name}", {"dataset.type": "GeneratedScenes"})
    found = {type(module).__name__ for module in build_model(stage.config["model"], Words(list("abcde"))).modules()}
    assert found & {"PMSA", "CMSA", "FeatureFusion", "SemanticTransformer"} == parts | {"SemanticTransformer"}
    assert [scene.config["dataset"] for scene in stage.needs] == [{"type": "GeneratedScenes"}]


@pytest.mark.parametrize(
    ("name", "lacks"), [("no_semantic", "decoder.semantic.attentions"), ("no_regions", "decoder.attentions.bottom_up")]
)
def test_an_a2c_ablation_lacks_its_part_and_keeps_the_decoders_contract(name, lacks):
    grid = {"type": "Timm", "name": "test_resnet", "weights": None}
    options = {"model.backbone": grid, "model.dim": 32}
    if name == "no_semantic":
        options["model.regions"] = {"type": "PrecomputedRegions", "path": "", "dim": 8}
    config = resolve(f"a2c/ablations/{name}", options).config["model"]
    assert not [key for key in build_model(config, Words(list("abcde"))).state_dict() if key.startswith(lacks)]
    check_decoder(config["decoder"], regions=name == "no_semantic")


def test_options_have_types():
    options = ["a=1e-3", "b=None", "c=x,y", "d={type: PMSA, rates: [1e-3, 2]}", "e=@scene", "f=false"]
    expected = dict(a=0.001, b=None, c=["x", "y"], d=dict(type="PMSA", rates=[0.001, 2]), e="@scene", f=False)
    assert parse_options(options) == expected


def test_overriding_a_variable_reaches_every_reference(tmp_path):
    (tmp_path / "a.py").write_text(
        '_base_ = ["modcap::pcsftr/ucm.py"]\nside = 224\nmodel = dict(backbone=dict(image_size="${side}"))'
    )
    stage = resolve(str(tmp_path / "a.py"), {"side": 384})
    assert [s.config["model"]["backbone"]["image_size"] for s in (stage, *stage.needs)] == [384, 384]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("model.encoder.block.type=Paralel", "Did you mean Parallel"),
        ("model.encoder.block.branches.0.num_head=2", "Did you mean num_heads"),
        ("model.encoder.block.fusion=ff", "Did you mean FF"),
        ("model.encoder.layers=2", "Did you mean num_layers"),
        ("model.decoder.num_heads=5", "must divide the width 32"),
        ("model.decoder.num_layers=two", "expected int"),
        ("model.decoder.type=os.system", "is not among the decoders"),
        ("model.backbone.name=resnet19", "resnet18"),
        ("model.dims=8", "Did you mean dim"),
        ("model.dim.x=8", "cannot be set"),
        ("trian_cfg.max_epochs=1", "Did you mean train_cfg"),
        ("train_cfg.max_epoch=1", "Did you mean max_epochs"),
        ("train_dataloader.batch_size=0", "whole number from 1"),
        ("optim_wrapper.optimizer.rl=1", 'no argument "rl"'),
        ("optim_wrapper.optimizer.type=Adamw", "AdamW"),
        ("param_scheduler.0.eta_mn=1", "Did you mean eta_min"),
        ("param_scheduler={type: StepLR}", "StepLR needs step_size"),
        ("optim_wrapper.type=AmpOptimWrapper", "--precision"),
        ("optim_wrapper.paramwise_cfg.custom_key={}", "Did you mean custom_keys"),
        ("custom_hooks=[{type: EMAHook, momentun: 0.1}]", "Did you mean momentum"),
        ("prerequisites.scene.train_cfg.epochs=1", "max_epochs"),
        ("prerequisites.sceen.precision=bf16", "Did you mean scene"),
        ("dataset.num_image=30", "num_images"),
        ("search.beam=2", "beam_size"),
        ("loss.smoothing=0.1", "label_smoothing"),
        ("vocabulary.mincount=2", "min_count"),
        ("metrics=cidre", "CIDEr"),
        ("model.dim=${model.dim}", "circle"),
        ("search.length_penalty=1000", "length_penalty <= 10"),
        ("model.dim", "KEY=VALUE"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(cli, tiny, tmp_path, option, message):
    assert message in cli("train", tiny, "--work-dir", tmp_path / "run", "--cfg-options", option, fails=True).err
    assert not (tmp_path / "run").exists()


def test_a_misspelt_key_in_a_file_is_named(cli, tmp_path):
    (tmp_path / "a.py").write_text('_base_ = ["modcap::demo/pcsftr.py"]\noptim_wraper = dict()')
    assert "Did you mean optim_wrapper" in cli("train", tmp_path / "a.py", fails=True).err


def test_a_stage_is_known_by_its_data_and_settings_but_not_its_paths(planned, tiny, scenes, tmp_path, monkeypatch):
    def scene_key(**options):
        return planned(tiny, options).needs[0].cache_key

    key = scene_key()
    assert scene_key(**{"model.dim": 16, "randomness.seed": 3}) == key
    assert scene_key(**{"model.backbone.image_size": 32}) != key
    copy = shutil.copytree(scenes.root, tmp_path / "scenes" / scenes.root.name)
    monkeypatch.setenv("MODCAP_CACHE", str(tmp_path))
    shutil.copy(copy / "train/00000.png", copy / "test/00009.png")
    assert scene_key() == key
    shutil.copy(copy / "train/00000.png", copy / "train/00001.png")
    assert scene_key() != key


@pytest.mark.parametrize(
    ("code", "warning"),
    [
        ('load_from = "a.pth"', 'nothing reads "load_from". Use --init-from'),
        ("max_epochs = 3", "Set `train_cfg.max_epochs`"),
        ("serach = dict()", "Did you mean search?"),
        ("width = 8", 'nothing reads "width"'),
        ("max_epochs = 3\ntrain_cfg = dict(max_epochs=max_epochs)", None),
        ("train_cfg = dict(max_epochs={{_base_.spare}})", None),
        ('_note = "mine"\nmodel = dict(encoder=dict(num_layers=0))', None),
    ],
)
def test_a_key_that_nothing_reads_gets_a_warning(tmp_path, capsys, code, warning):
    base = '_base_ = "modcap::demo/pcsftr.py"\nwidth = 32\nspare = 2\nmodel = dict(dim=width * spare)'
    (tmp_path / "base.py").write_text(base)
    (tmp_path / "a.py").write_text(f'_base_ = ["base.py"]\n{code}')
    resolve(tmp_path / "a.py", {})
    said = capsys.readouterr().err
    assert warning in said if warning else said == ""


def test_relative_paths_start_from_the_base_that_names_them(tiny, tmp_path):
    (tmp_path / "bases").mkdir()
    for folder, epochs in ((tmp_path / "bases", 7), (tmp_path, 8)):
        (folder / "scene.py").write_text(f'_base_ = "modcap::scene/tune.py"\ntrain_cfg = dict(max_epochs={epochs})')
    (tmp_path / "bases/plugin.py").touch()
    naming = 'prerequisites = dict(scene=dict(config="scene.py"))'
    (tmp_path / "bases/base.py").write_text(
        f'_base_ = "modcap::pcsftr/ucm.py"\ncustom_imports = ["plugin.py"]\n{naming}'
    )
    for code, epochs in (("", 7), (naming, 8)):
        (tmp_path / "child.py").write_text(f'_base_ = "bases/base.py"\n{code}')
        stage = resolve(tmp_path / "child.py", {})
        assert stage.needs[0].config["train_cfg"]["max_epochs"] == epochs
        assert stage.config["custom_imports"] == [str(tmp_path / "bases/plugin.py")]


def test_a_yaml_config_has_shipped_bases_and_knows_its_folder(tmp_path):
    (tmp_path / "a.yaml").write_text('_base_: modcap::pcsftr/ucm.py\ndataset: {root: "{{fileDirname}}/ucm"}')
    assert resolve(tmp_path / "a.yaml", {}).config["dataset"] == {"type": "UCM", "root": f"{tmp_path}/ucm"}


def test_a_new_config_key_changes_no_hash_while_it_has_its_default(planned, tiny, monkeypatch):
    before = planned(tiny).cache_key
    monkeypatch.setitem(RUNNER_DEFAULTS, "later", 3)
    assert planned(tiny).cache_key == before
    assert planned(tiny, {"later": 4}).cache_key != before


@pytest.mark.parametrize(
    ("name", "rates"),
    [("baseline/up_down", None), ("baseline/transformer", {"custom_keys": {"encoder.layers": {"lr_mult": 0.1}}})],
)
def test_a_baseline_changes_only_the_encoder_with_its_rate_and_the_decoder(name, rates):
    pytest.importorskip("modcap_detr_regions")
    config, base = resolve(name, {}).config, resolve("a2c/flickr8k_xe", {}).config
    parts = {part: config["model"][part] for part in ("encoder", "decoder")}
    assert config["optim_wrapper"].pop("paramwise_cfg", None) == rates
    assert config == base | {"model": base["model"] | parts}
