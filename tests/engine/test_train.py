import json
import pickle
from functools import partial

import pytest
import safetensors.torch
import torch

import modcap
from modcap.config.stages import resolve
from modcap.data.features import stored_features
from modcap.data.images.picture import Picture
from modcap.data.images.rendering import Rendering
from modcap.models.folder import build_model
from modcap.text.words import Words
from modcap.utils.devices import Compute


def weights(run):
    return (run / "model" / "model.safetensors").read_bytes()


def read(path):
    return json.loads(path.read_bytes())


def test_a_run_keeps_its_best_epoch_and_its_files(trained, scenes):
    history, metrics = read(trained / "history.json"), read(trained / "metrics.json")
    assert metrics["val"]["CIDEr"] == pytest.approx(max(epoch["CIDEr"] for epoch in history["val"]))
    assert history["train"][-1]["loss"] < history["train"][0]["loss"] / 2
    assert [entry["image_id"] for entry in read(trained / "predictions.json")] == [r.id for r in scenes.test]
    assert not (trained / "checkpoint.pt").exists()


def test_the_captioner_has_the_scene_stages_backbone_unchanged(planned, trained, tiny):
    scene = safetensors.torch.load(weights(planned(tiny).needs[0].folder))
    captioner = safetensors.torch.load(weights(trained))
    names = [name for name in scene if name.startswith("backbone.")]
    assert names
    assert all(torch.equal(scene[name], captioner[name]) for name in names)


def test_the_same_seed_gives_the_same_model_and_reuses_the_prerequisite(cli, tiny, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    again = cli("train", tiny, "--device", "cpu")
    assert "Reusing scene/tune" in again.err
    assert "Extracting" not in again.err
    assert "CIDEr" in again.out
    assert "epoch" not in again.out
    assert weights(tmp_path / "runs" / "pcsftr-seed0") == weights(trained)
    cli("train", tiny, "--seed", 1, "--device", "cpu")
    assert weights(tmp_path / "runs" / "pcsftr-seed1") != weights(trained)


def test_a_backbone_can_be_trained_with_augmentation(tiny, tmp_path):
    def first_layer(name, **changes):
        options = {"model.train_backbone": True, "init_from.backbone": None, "train_cfg.max_epochs": 1} | changes
        run = modcap.train(tiny, options=options, work_dir=tmp_path / name, device="cpu")
        return safetensors.torch.load(weights(run.folder))["backbone.network.conv1.0.weight"]

    # Both draw the same random numbers, so only the flips themselves can tell them apart.
    never, always = (first_layer(str(p), augmentation=[{"type": "RandomHorizontalFlip", "p": p}]) for p in (0.0, 1.0))
    assert not torch.equal(never, first_layer("still", **{"optim_wrapper.optimizer.lr": 0.0}))
    assert not torch.equal(never, always)


@pytest.mark.parametrize("options", [{}, {"model.train_backbone": True, "init_from.backbone": None}])
def test_a_last_batch_of_one_on_a_grid_of_one(tiny, tmp_path, options):
    options = options | {"model.backbone.image_size": 32, "train_cfg.max_epochs": 1}
    run = modcap.train(tiny, options=options, work_dir=tmp_path)
    stored = safetensors.torch.load(weights(tmp_path))
    counts = {value.item() for name, value in stored.items() if name.startswith("backbone") and "tracked" in name}
    assert max(counts) - min(counts) == (1 if "model.train_backbone" in options else 2), "only 1 x 1 maps are spared"
    assert run.metrics["val"]["Bleu_1"] > 0


def test_what_loader_processes_get_can_be_pickled(planned, tiny):
    step = planned(tiny, {"model.train_backbone": True, "init_from.backbone": None})
    batches = step.task(step.settings, step.splits, Compute(torch.device("cpu"))).batches("train")
    copy = pickle.loads(pickle.dumps(batches))
    assert torch.equal(copy.__getitems__([0, 1]).pixels, batches.__getitems__([0, 1]).pixels)


def test_a_frozen_backbone_is_stored_in_every_orientation(planned, tiny, scenes):
    options = {"augmentation": [{"type": "RandomOrientation"}], "init_from.backbone": None}
    stage = planned(tiny, options)
    task = stage.task(stage.settings, stage.splits, Compute(torch.device("cpu")))
    pixels = task.model.backbone.read(Picture(scenes.train[3].image))
    views = torch.stack([side.rot90(turns, (1, 2)) for side in (pixels, pixels.flip(1)) for turns in range(4)])
    live = task.model.backbone(views).grid.flatten(1)
    distances = torch.cdist(task.batches("train").__getitems__([3] * 80).visual.grid.flatten(1), live)
    assert set(distances.argmin(dim=1).tolist()) == set(range(8))
    assert distances.amin(dim=1).max() < 2e-3 * live[0].norm()
    assert len(task.batches("val").__getitems__([3] * 8).visual.grid.unique(dim=0)) == 1


def test_a_frozen_backbone_takes_no_other_augmentation(cli, tiny, tmp_path):
    option = "augmentation=[{type: ColorJitter}]"
    assert "train_backbone" in cli("train", tiny, "--work-dir", tmp_path, "--cfg-options", option, fails=True).err


def test_the_model_kept_has_the_averaged_weights_that_were_validated(cli, tiny, tmp_path):
    cli("train", tiny, "--work-dir", tmp_path, "--cfg-options", "custom_hooks=[{type: EMAHook, momentum: 0.1}]")
    best = max(epoch["CIDEr"] for epoch in read(tmp_path / "history.json")["val"])
    assert read(tmp_path / "metrics.json")["val"]["CIDEr"] == pytest.approx(best)


def test_a_diverging_run_stops(cli, tiny, tmp_path):
    option = "optim_wrapper.optimizer.lr=1e30"
    assert "the loss became" in cli("train", tiny, "--work-dir", tmp_path, "--cfg-options", option, fails=True).err


def test_stored_features_are_the_live_ones_and_follow_the_weights(tiny, scenes):
    backbone = build_model(resolve(str(tiny), {}).config["model"], Words(list("abcde"))).backbone
    compute = Compute(torch.device("cpu"))
    store = stored_features(backbone, scenes.val, compute, Rendering())
    live = backbone(torch.stack([backbone.read(Picture(scenes.val[index].image)) for index in (4, 1)]))
    torch.testing.assert_close(store[[4, 1]], live, rtol=2e-3, atol=1e-4)
    assert stored_features(backbone, scenes.val, compute, Rendering()).files == store.files
    next(backbone.parameters()).add_(1e-3)
    assert stored_features(backbone, scenes.val, compute, Rendering()).files != store.files


def test_a_run_whose_captions_are_all_empty_fails(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Words, "decode", lambda self, numbers: "")
    with pytest.raises(modcap.ModcapError, match=r"every caption of .* is empty"):
        modcap.train(tiny, options={"train_cfg.max_epochs": 1, "randomness.seed": 9}, work_dir=tmp_path)
    assert not (tmp_path / "metrics.json").exists()


def test_runs_on_other_subsets_share_features_and_a_broken_extraction_goes_on(
    tiny, scenes, capsys, tmp_path, monkeypatch
):
    monkeypatch.setenv("MODCAP_CACHE", str(tmp_path))
    backbone = build_model(resolve(str(tiny), {}).config["model"], Words(["a"])).backbone
    store = partial(stored_features, backbone, compute=Compute(torch.device("cpu")), rendering=Rendering())
    first = store(scenes.train[:10])
    first.files[9].unlink()
    second = store(scenes.train[5:12])
    assert "features of 3 images" in capsys.readouterr().err
    assert second.files[:5] == first.files[5:]


@pytest.mark.parametrize(
    ("options", "epochs"),
    [({}, [3, 6, 9, 11]), ({"train_cfg.min_epochs": 12}, [3, 6, 9, 12]), ({"train_cfg.max_epochs": 2}, [1, 2])],
)
def test_min_updates_sets_the_epochs_unless_they_are_given(tiny, tmp_path, options, epochs):
    options = {"train_cfg": {"min_updates": 21}, "train_dataloader.batch_size": 32} | options  # Two batches an epoch.
    modcap.train(tiny, options=options, work_dir=tmp_path)
    assert [point["epoch"] for point in read(tmp_path / "history.json")["val"]] == epochs
