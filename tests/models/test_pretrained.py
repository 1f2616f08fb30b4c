import json
import shutil

import pytest
import torch

import modcap

transformers = pytest.importorskip("transformers")

SHAPE = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=8, image_size=32)


def test_a_revision_picks_the_weights_and_the_folder_records_their_commit(tiny, tmp_path, monkeypatch):
    """The Hub's cache holds two commits of a model, so nothing is downloaded."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, published = tmp_path / "hub" / "models--someone--tiny", {}
    (repository / "refs").mkdir(parents=True)
    for branch, commit in (("main", "a" * 40), ("older", "b" * 40)):
        published[branch] = transformers.AutoModel.from_config(transformers.AutoConfig.for_model("dinov2", **SHAPE))
        published[branch].save_pretrained(repository / "snapshots" / commit)
        (repository / "snapshots" / commit / "preprocessor_config.json").write_text("{}")
        (repository / "refs" / branch).write_text(commit)

    backbone = dict(type="HuggingFace", weights="someone/tiny", revision="older", image_size=32)
    options = {
        "model.backbone": backbone,
        "train_cfg.max_epochs": 1,
        "prerequisites.scene.optim_wrapper.optimizer.lr": 0,
    }
    run = modcap.train(tiny, options=options, work_dir=tmp_path / "run")
    shutil.rmtree(tmp_path / "hub")
    stored = json.loads((run.model / "config.json").read_text())
    assert stored["commits"] == {"someone/tiny": "b" * 40}
    assert "revision" not in stored["model"]["backbone"], "the first release must open the folder"
    network = modcap.Captioner.load(run.model, device="cpu").backend.model.backbone.network
    torch.testing.assert_close(network.state_dict(), published["older"].state_dict())
