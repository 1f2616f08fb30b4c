import json

import pytest
import torch
from torch.amp import GradScaler

from modcap import Captioner
from modcap.engine.runner.optimizer import Updater
from modcap.structures import map_tensors
from modcap.utils.devices import Compute

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("device", DEVICES)
def test_16_bits_learn_and_caption_as_they_scored(cli, tiny, scenes, tmp_path, device, precision):
    flags = ["--device", device, "--precision", precision]
    cli("train", tiny, "--work-dir", tmp_path, *flags, "--cfg-options", "init_from.backbone=None")
    losses = [point["loss"] for point in json.loads((tmp_path / "history.json").read_text())["train"]]
    assert losses[-1] < losses[0] / 2
    printed = cli("caption", tmp_path, *(record.image for record in scenes.test), *flags).out
    predictions = json.loads((tmp_path / "predictions.json").read_text())
    assert [line.split("\t")[1] for line in printed.splitlines()] == [entry["caption"] for entry in predictions]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("device", DEVICES)
def test_16_bits_change_confidences_a_little(trained, scenes, device, precision):
    images = [record.image for record in scenes.test]
    exact, rounded = (
        Captioner.load(trained, device=device, precision=each).caption(images, n_best=8) for each in ("fp32", precision)
    )
    # Where two captions are nearly tied, rounding may put the other first.
    found = [{each.text: each.confidence for each in (best, *best.alternatives)} for best in rounded]
    assert 0 < max(abs(best.confidence - own[best.text]) for best, own in zip(exact, found, strict=True)) < 0.05


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("device", DEVICES)
def test_16_bit_reinforcement_learning_gives_every_weight_a_gradient(planned, tiny, device, precision):
    """The captions are sampled with no gradient, by the same weights and under the same autocast as the loss."""
    loss = {"type": "SelfCritical", "reward": {"type": "CiderReward"}, "samples": 2, "max_length": 6}
    step = planned(tiny, {"loss": loss, "init_from.backbone": None})
    compute = Compute(torch.device(device), precision)
    task = step.task(step.settings, step.splits, compute).to(device)
    batch = map_tensors(compute.put, task.batches("train").__getitems__([0, 1, 2]))
    task(*batch, mode="loss")["loss_policy"].backward()
    trained = {name: weights for name, weights in task.named_parameters() if weights.requires_grad}
    assert any(name.startswith("model.decoder.") for name in trained)
    assert [name for name, weights in trained.items() if weights.grad is None] == []


@pytest.mark.cuda
def test_a_gpu_is_picked(cli, tiny, tmp_path):
    assert "on cuda" in cli("train", tiny, "--work-dir", tmp_path).err


def test_scaling_saves_a_small_gradient_and_skips_an_overflow():
    weight = torch.nn.Parameter(torch.zeros(()))
    updater = Updater(torch.optim.SGD([weight], lr=1e9), clip_grad={"max_norm": 1e-5})
    updater.scaler = GradScaler("cpu")
    updater.update_params(weight.half().float() * 1e-9)
    assert weight.item() == pytest.approx(-1, rel=0.02)
    updater.update_params(weight.half().float() * 1e9)
    assert weight.item() == pytest.approx(-1, rel=0.02)
