"""The vlm configs on tiny random models, from a config to an exported folder."""

import json
import shutil

import pytest
import torch

import modcap
from modcap.models.folder import ModelFolder

pytest.importorskip("peft")

SCENES = {"type": "GeneratedScenes", "num_images": 20, "size": 32}
QUICK = {"dataset": SCENES, "metrics": ["CIDEr"], "train_cfg.max_epochs": 1, "search.max_length": 4}


def read(path):
    return json.loads(path.read_bytes())


@pytest.fixture(scope="module")
def tuned(published, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    weights = shutil.copytree(published("idefics3"), folder / "weights")
    options = QUICK | {"weights": weights, "train_cfg.max_epochs": 3, "optim_wrapper.optimizer.lr": 0.02}
    run = modcap.train("vlm/custom", options=options, work_dir=folder / "run", device="cpu")
    shutil.rmtree(weights)
    return run


def test_lora_learns_and_the_folder_is_whole(tuned, planned, published):
    losses = [point["loss"] for point in read(tuned.folder / "history.json")["train"]]
    assert losses[-1] < 0.75 * losses[0]
    records = planned("vlm/custom", QUICK | {"weights": str(published("idefics3"))}).splits["test"]
    captions = modcap.Captioner.load(tuned.model, device="cpu").caption([r.image for r in records], attention=True)
    assert [c.text for c in captions] == [entry["caption"] for entry in read(tuned.folder / "predictions.json")]
    assert captions[0].attention.grid.shape == (len(captions[0].words), 2, 2)
    assert read(tuned.model / "config.json")["format_version"] == 2
    card = (tuned.model / "README.md").read_text()
    assert "16 train, 2 val, 2 test images" in card
    assert f"| val | {100 * tuned.metrics['val']['CIDEr']:.1f} |" in card
    assert str(tuned.folder.parent) not in card + (tuned.model / "config.json").read_text()


@pytest.mark.parametrize("search", ["BeamSearch", "Sampling", "Consensus"])
def test_every_search_decodes_it(tuned, scenes, search):
    captions = modcap.Captioner.load(tuned.model).caption(scenes.test[0].image, search=search, n_best=2, min_length=2)
    assert [2 <= len(caption.words) <= 4 for caption in (captions[0], *captions[0].alternatives)] == [True, True]


@pytest.mark.parametrize("loss", [{}, {"loss": {"type": "SelfCritical", "reward": {"type": "CiderReward"}}}])
def test_both_rl_objectives_go_on_from_it(tuned, tmp_path, loss):
    (tmp_path / "rl.py").write_text(
        '_base_ = "modcap::_base_/reinforce.py"\n'
        f"init_from = dict(model={str(tuned.model)!r})\nlora = dict(rank=2)\n"
        f"critic = dict(policy={str(tuned.model)!r}, model=dict(dim=16), train_cfg=dict(max_epochs=1))\n"
        "prerequisites = dict(reward=critic, value=critic)\ntrain_cfg = dict()"
    )
    options = QUICK | loss | {"loss.max_length": 4, "loss.samples": 2, "train_cfg.val_begin": 1}
    run = modcap.train(tmp_path / "rl.py", options=options, work_dir=tmp_path / "run")
    before, after = (ModelFolder(folder).model().decoder for folder in (tuned.model, run.model))
    assert torch.equal(before.classifier.weight, after.classifier.weight)
    assert not torch.equal(before.network.layers[0].mlp.up_proj.weight, after.network.layers[0].mlp.up_proj.weight)


def test_new_adapters_learn_from_siglip_and_leave_the_starting_policy_behind(tuned, siglip, tmp_path):
    options = QUICK | {"init_from.model": str(tuned.model), "train_cfg.val_begin": 1}
    options |= {"loss.max_length": 4, "loss.samples": 2, "optim_wrapper.optimizer.lr": 0.1}
    options |= {"loss.reward": {"type": "SigLIPReward"}, "loss.kl_weight": 0.02}
    run = modcap.train("vlm/flickr8k_rl", options=options, work_dir=tmp_path)
    assert read(run.folder / "history.json")["train"][-1]["kl"] > 0


def test_pcsftrs_encoder_feeds_a_text_only_model(published, tmp_path):
    backbone = {"type": "Timm", "name": "test_resnet", "weights": None, "image_size": 64}
    options = QUICK | {"weights": published("llama"), "model.backbone": backbone, "model.dim": 16}
    run = modcap.train("vlm/pcsftr_smollm", options=options | {"train_cfg.max_epochs": 2}, work_dir=tmp_path)
    model = ModelFolder(run.model).model()
    assert model.decoder.project.weight.shape == (32, 16)
    assert model.encoder.norm.bias.any(), "it starts at zero, so the loss must have reached the encoder"


def test_the_published_config_scores_a_published_model_as_it_is(published, tmp_path):
    options = {"dataset": SCENES, "metrics": ["CIDEr"], "search.max_length": 8, "weights": published("llava")}
    run = modcap.train("vlm/published", options=options, work_dir=tmp_path)
    assert len(read(run.folder / "predictions.json")) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vocabulary": {}}, "needs its own tokens"),
        ({"lora.rnak": 2}, "Did you mean rank"),
        ({"model.decoder": {"type": "Transformer"}, "model.dim": 32}, "adapts a LanguageModel"),
        ({"model.backbone": {"type": "Timm", "name": "test_resnet"}}, "Set model.dim"),
    ],
)
def test_a_mistake_is_named_before_training(published, tmp_path, options, message):
    with pytest.raises(modcap.ModcapError, match=message):
        modcap.train("vlm/custom", options=QUICK | {"weights": published("idefics3")} | options, work_dir=tmp_path)
