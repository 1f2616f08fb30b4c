import json
import shutil

import pytest
import torch
from mmengine.optim import build_optim_wrapper

import modcap
from modcap import Captioner
from modcap.config.stages import resolve
from modcap.data.records import Box, Record
from modcap.engine.tasks.critics import RewardTask, ValueTask
from modcap.engine.tasks.detector import DetectorTask
from modcap.models.folder import ModelFolder
from modcap.utils.devices import Compute


def test_the_coco_config_has_every_stage_and_hands_model_options_to_the_policy():
    stage = resolve("a2c/coco", {"model.backbone.name": "resnet50", "dataset.root": "elsewhere"})
    *stages, _ = stage.in_order()
    assert [s.config["task"] for s in stages] == ["caption", "reward", "value"]
    assert stages[0].config["model"] == stage.config["model"]
    assert stage.config["model"]["backbone"]["name"] == "resnet50"
    assert all(s.config["dataset"]["root"] == "elsewhere" for s in stages)


def test_the_flickr8k_recipe_on_mmdet_differs_from_the_one_on_detr_in_its_regions_alone():
    detr, mmdet = (resolve(name, {}).config_with(lambda _: "") for name in ("a2c/flickr8k", "a2c/flickr8k_mmdet"))
    assert (detr["model"].pop("regions")["type"], mmdet["model"].pop("regions")["type"]) == (
        "DetrRegions",
        "MMDetRegions",
    )
    assert detr == mmdet


def test_self_critical_training_needs_no_critic():
    *names, _ = [stage.name for stage in resolve("pcsftr/rl/self_critical", {}).in_order()]
    assert names == ["scene/tune", "pcsftr/ablations/fast/ff"]


@pytest.mark.parametrize("policy", ["pcsftr.py", "a2c_xe.py"])
@pytest.mark.parametrize("loss", [None, "{type: SelfCritical, baseline: greedy, reward: {type: CiderReward}}"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_each_objective_trains_each_decoder_by_config(cli, tiny, scenes, tmp_path, monkeypatch, policy, loss, device):
    pytest.importorskip("mmdet")
    # With no other term, a weight moves only if the policy gradient reaches it.
    options = [f"loss={loss}"] if loss else ["loss.xe_weight=0.0", "loss.entropy_weight=0.0"]
    options += ["train_cfg.max_epochs=1", "train_cfg.val_begin=1", f"prerequisites.policy.config={policy}"]
    cli("train", tiny.with_name("reinforce.py"), "--work-dir", tmp_path, "--device", device, "--cfg-options", *options)
    start = json.loads((tmp_path / "run.json").read_text())["config"]["init_from"]["model"]
    before, after = (ModelFolder(folder).model().decoder.classifier.weight for folder in (start, tmp_path))
    assert 0 < (after - before).abs().max() < 0.01, "it must go on from the policy, by a few small steps"
    points = json.loads((tmp_path / "history.json").read_text())["train"]
    assert all(point["reward"] and point["entropy"] > 0 and point["length"] >= 1 for point in points)
    assert ("explained_variance" in points[0]) == (loss is None)

    monkeypatch.setenv("MODCAP_CACHE", str(tmp_path / "nothing"))
    captions = Captioner.load(shutil.move(tmp_path / "model", tmp_path / "moved")).caption(r.image for r in scenes.test)
    assert [c.text for c in captions] == [p["caption"] for p in json.loads((tmp_path / "predictions.json").read_text())]


def test_a2c_trains_a_backbone_in_bf16(tiny, tmp_path):
    options = {"precision": "bf16", "model.train_backbone": True, "train_cfg.max_epochs": 1, "train_cfg.val_begin": 1}
    options |= {"prerequisites.policy.init_from.backbone": None, "prerequisites.policy.train_cfg.max_epochs": 1}
    run = modcap.train(tiny.with_name("reinforce.py"), options=options, work_dir=tmp_path)
    before, after = (ModelFolder(folder).model().backbone for folder in (run.config["init_from"]["model"], run.model))
    assert not torch.equal(next(before.parameters()), next(after.parameters()))


@pytest.mark.parametrize("hooks", [[], [{"type": "EMAHook", "momentum": 0.5}]])
def test_a_run_that_only_gets_worse_exports_the_model_that_it_was_given(tiny, tmp_path, capsys, hooks):
    punished = {"type": "WeightedSum", "rewards": [{"type": "CiderReward"}], "weights": [-1]}
    options = {"loss": {"type": "SelfCritical", "reward": punished}, "optim_wrapper.optimizer.lr": 0.3}
    options |= {"param_scheduler": [], "custom_hooks": hooks, "train_cfg.max_epochs": 1}
    run = modcap.train(tiny.with_name("reinforce.py"), options=options, work_dir=tmp_path)
    start, trained = json.loads((tmp_path / "history.json").read_text())["val"]
    assert (start["epoch"], trained["epoch"]) == (0, 1)
    assert trained["CIDEr"] < start["CIDEr"] == pytest.approx(run.metrics["val"]["CIDEr"])
    given, exported = (ModelFolder(folder).model() for folder in (run.config["init_from"]["model"], run.model))
    torch.testing.assert_close(exported.state_dict(), given.state_dict(), atol=0, rtol=0)
    assert "the model is unchanged" in capsys.readouterr().err
    assert "Epoch 0, which was kept" in (tmp_path / "report.html").read_text()


def test_the_critic_is_not_fitted_to_captions_that_score_against_themselves(trained, scenes):
    reward = {"type": "WeightedSum", "rewards": [{"type": "CiderReward", "score_end": False}], "weights": [2]}
    config = resolve("_stages_/value", {"dataset": {}, "policy": str(trained), "reward": reward}).config
    said = [("red", "green"), ("boat", "boat", "plane"), ("two",)]
    records = [record._replace(captions=own) for record, own in zip(scenes.train, said, strict=False)]
    task = ValueTask(config, {"train": records}, Compute(torch.device("cpu"))).train()
    _, returns, _ = task._values_and_returns(task.batches("train").__getitems__([0, 1, 2]))
    # Only "boat" has a match, in one of its two others. One word fills one of four orders, which is 2.5 of 10.
    assert returns[:, 0].tolist() == pytest.approx([0, 0, 2 * 2.5 / 2, 0, 0, 0])


def test_a_prerequisite_can_be_tested(cli, planned, tiny, tmp_path):
    cli("train", tiny.with_name("reinforce.py"), "--work-dir", tmp_path)
    for stage in planned(tiny.with_name("reinforce.py")).in_order():
        if stage.config["task"] != "caption":
            best = max(e[stage.task.best_by] for e in json.loads((stage.folder / "history.json").read_text())["val"])
            scores = json.loads(cli("test", stage.folder, "--split", "val", "--json").out)
            assert scores[stage.task.best_by] == pytest.approx(best, abs=1e-5)


def test_policy_and_critic_are_clipped_apart():
    task = torch.nn.ModuleDict({"model": torch.nn.Linear(1, 1, bias=False)})
    task["objective"] = torch.nn.ModuleDict({"critic": torch.nn.Linear(1, 1, bias=False)})
    wrapper = build_optim_wrapper(task, {"type": "Updater", **resolve("a2c/coco", {}).config["optim_wrapper"]})
    wrapper.backward((0.5 * task.model.weight + 100 * task.objective.critic.weight).sum())
    wrapper.step()
    assert [parameter.grad.item() for parameter in task.parameters()] == pytest.approx([0.5, 1])


def test_recall_counts_an_images_best_caption_and_no_ties():
    x, y = torch.eye(2)
    results = [(x, torch.stack([y, x])), (y, torch.stack([y]))]
    scores = RewardTask.score(RewardTask, results, [])
    assert (scores["image_to_text_R@1"], scores["text_to_image_R@1"]) == pytest.approx((1 / 2, 2 / 3))


def test_an_object_is_found_once_and_by_its_own_class():
    boat, plane = Box("boat", 0, 0, 0.4, 0.4), Box("plane", 0.5, 0.5, 1, 1)
    found = [boat._replace(right=0.3), boat, plane._replace(label="boat"), plane._replace(left=0.8)]
    scores = DetectorTask.score(None, [found], [Record(0, None, (), boxes=(boat, plane))])
    assert (scores["recall"], scores["precision"]) == (1 / 2, 1 / 4)
