"""Whole runs on a GPU. The fake one also refuses a tensor that was left on the CPU."""

import json
import os
import weakref
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import modcap
from modcap.config.stages import resolve
from modcap.engine.runner import loaders
from modcap.engine.runner.config import check_runner, train_loader_config
from modcap.engine.tasks.caption import CaptionTask
from modcap.errors import ConfigError, DataError
from modcap.inference.backends.loading import load_model
from modcap.utils.devices import Compute

CONFIGS = Path(__file__).parents[1] / "configs"
SCENES = {"type": "GeneratedScenes", "num_images": 20, "size": 32}
GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    """Leave no stage or features to reuse, which would skip their work on the device."""
    monkeypatch.setenv("MODCAP_CACHE", str(tmp_path / "cache"))


def assert_captions_as_scored(run, planned_stage, **loading):
    images = [record.image for record in planned_stage.splits["test"]]
    captions = modcap.Captioner.load(run.model, device="cuda", **loading).caption(images, attention=True)
    predictions = json.loads((run.folder / "predictions.json").read_text())
    assert [caption.text for caption in captions] == [entry["caption"] for entry in predictions]


def test_the_fake_refuses_what_a_gpu_would(fake_gpu):
    x = torch.arange(4, device="cuda")
    assert (x[1:] + 1).device == GPU
    for mistake in (lambda: x + torch.ones(4), lambda: torch.ones(4)[x], x.numpy):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mistake()


def test_pcsftr_runs_every_stage(fake_gpu, planned, tiny, tmp_path):
    options = {"dataset": SCENES, "train_cfg.max_epochs": 1, "prerequisites.scene.train_cfg.max_epochs": 1}
    options |= {
        "model.train_backbone": True,
        "custom_hooks": [{"type": "EMAHook"}],
    }
    options |= {"search": {"type": "Consensus", "candidates": 3, "max_length": 6}}
    run = modcap.train(tiny, options=options, work_dir=tmp_path / "run", device="cuda")
    assert [action for _, action in run.stages] == ["train"] * 2
    assert_captions_as_scored(run, planned(tiny, options))


def test_the_a2c_captioner_runs_every_stage_on_mmdets_regions(fake_gpu, planned, tmp_path):
    pytest.importorskip("mmdet")
    stages = ["", "prerequisites.reward.", "prerequisites.policy.", "prerequisites.policy.prerequisites.detector."]
    options = {f"{stage}train_cfg.max_epochs": 1 for stage in stages}
    options |= {"dataset": SCENES | {"size": 64}, "prerequisites.policy.config": "a2c_xe.py"}
    run = modcap.train(CONFIGS / "reinforce.py", options=options, work_dir=tmp_path / "run", device="cuda")
    assert [action for _, action in run.stages] == ["train"] * 5
    assert_captions_as_scored(run, planned(CONFIGS / "reinforce.py", options))


@pytest.mark.parametrize(("kind", "precision"), [("idefics3", "bf16"), ("llava", "fp16")])
def test_lora_trains_on_16_bit_weights_and_saves_the_same_model(
    gpu, published, planned, monkeypatch, tmp_path, kind, precision
):
    pytest.importorskip("peft")
    options = {"dataset": SCENES, "metrics": ["CIDEr"], "search.max_length": 2, "weights": str(published(kind))}
    options |= {
        "train_cfg.max_epochs": 1,
        "train_dataloader.batch_size": 4,
        "precision": precision,
        "search.prefix": "A",
    }
    seen, loss = [], CaptionTask.loss

    def noting_dtypes(task, batch):
        linear = [layer.weight for layer in task.modules() if isinstance(layer, torch.nn.Linear)]
        seen.append({(weight.requires_grad, weight.dtype) for weight in linear})
        return loss(task, batch)

    monkeypatch.setattr(CaptionTask, "loss", noting_dtypes)
    rounded = modcap.train("vlm/custom", options=options, work_dir=tmp_path / "rounded", device="cuda")
    assert seen[-1] == {(True, torch.float32), (False, Compute(GPU, precision).dtype)}
    assert_captions_as_scored(rounded, planned("vlm/custom", options), precision=precision)

    monkeypatch.setattr("modcap.models.pretrained._round_frozen_layers", lambda *arguments: None)
    plain = modcap.train("vlm/custom", options=options, work_dir=tmp_path / "plain", device="cuda")
    assert {dtype for _, dtype in seen[-1]} == {torch.float32}
    first, second = (load_file(run.model / "model.safetensors") for run in (rounded, plain))
    assert {value.dtype for value in first.values()} == {torch.float32}
    # Rounding to fp16 would move a layer's weights by 4e-5 on average.
    assert max((first[name] - second[name]).abs().mean() for name in second) < 1e-5
    assert len(list((tmp_path / "cache" / "features").glob("VisionTower-*/"))) == 1


def test_only_a_gpu_holds_a_loaded_model_in_16_bits(gpu, published, tmp_path):
    options = {"dataset": SCENES, "metrics": ["CIDEr"], "search.max_length": 6, "weights": published("llava")}
    run = modcap.train("vlm/published", options=options, work_dir=tmp_path / "run", device="cuda")
    exact = load_model(run.model, "cpu", "fp32").model.state_dict()
    cases = [("cuda", "bf16", torch.bfloat16), ("cuda", "fp32", torch.float32), ("cpu", "bf16", torch.float32)]
    for device, precision, dtype in cases:
        model = load_model(run.model, device, precision).model
        assert {layer.weight.dtype for layer in model.modules() if isinstance(layer, torch.nn.Linear)} == {dtype}
        assert all(torch.equal(value.cpu(), exact[name]) for name, value in model.state_dict().items())


def test_cudnns_attention_is_off_only_while_modcap_computes(fake_gpu):
    with Compute(GPU, "bf16").autocast():
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_trained_model_leaves_the_gpu_before_it_is_scored(fake_gpu, tiny, monkeypatch, tmp_path):
    tasks, alive = [], []
    monkeypatch.setattr(CaptionTask, "after_training", lambda task: tasks.append(weakref.ref(task.model)))
    monkeypatch.setattr("modcap.engine.evaluate.load_model", lambda *own: alive.append(tasks[0]()) or load_model(*own))
    options = {"dataset": SCENES, "train_cfg.max_epochs": 1, "init_from.backbone": None}
    modcap.train(tiny, options=options, work_dir=tmp_path / "run", device="cuda")
    assert set(alive) == {None}


def test_too_little_memory_names_the_batch_size(tiny, monkeypatch, tmp_path):
    def fail(task, batch):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(CaptionTask, "loss", fail)
    with pytest.raises(ConfigError, match=r"Lower train_dataloader.batch_size \(8\)"):
        modcap.train(tiny, options={"dataset": SCENES, "init_from.backbone": None}, work_dir=tmp_path / "run")


@pytest.mark.parametrize(
    ("options", "device", "images", "expected"),
    [
        ({}, "cpu", 5000, 2),
        ({}, "cuda", 239, 2),
        ({}, "cuda", 640, 8),
        ({}, "cuda", 5000, 16),
        ({"optim_wrapper.accumulative_counts": 2}, "cuda", 640, 4),
        ({"train_dataloader.batch_size": 1}, "cuda", 5000, 1),
    ],
)
def test_a_gpus_batch_grows_with_the_data(options, device, images, expected):
    assert train_loader_config(resolve("vlm/custom", options).config, device, images) == {"batch_size": expected}


@pytest.mark.parametrize(("sizes", "message"), [({"cpu": 2}, "gpu: expected"), ({"cpu": 2, "gpus": 4}, "mean gpu")])
def test_a_wrong_pair_of_batch_sizes_is_named(sizes, message):
    with pytest.raises(ConfigError, match=message):
        check_runner(resolve("vlm/custom", {}).config | {"train_dataloader": {"batch_size": sizes}})


def test_a_run_keeps_the_batch_size_of_the_device_that_it_began_on(fake_gpu, published, monkeypatch, tmp_path):
    pytest.importorskip("peft")
    options = {"dataset": SCENES, "weights": str(published("idefics3")), "train_cfg.min_updates": 2}
    options |= {"search.max_length": 1}
    train = partial(modcap.train, "vlm/custom", options=options, work_dir=tmp_path / "run")
    assert train(device="cpu", dry_run=True).config["train_dataloader"] == {"batch_size": 2}
    monkeypatch.setattr(CaptionTask, "after_training", lambda task: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(device="cuda")
    assert train(device="cpu", resume=True, dry_run=True).config["train_dataloader"] == {"batch_size": 8}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A Linux machine with 16 cores and 8 GB of shared memory, whose attributes a test may change."""
    own = SimpleNamespace(cores=16, total=2**33, start=None)
    monkeypatch.setattr(loaders, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(loaders, "shutil", SimpleNamespace(disk_usage=lambda path: own))
    monkeypatch.setattr(loaders, "_SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(loaders.multiprocessing, "get_start_method", lambda allow_none=False: own.start)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(own.cores), raising=False)
    return own


@pytest.mark.parametrize(
    ("change", "batches", "expected"),
    [
        ({}, 100, 4),
        ({}, 17, 2),
        ({}, 7, 0),
        ({"cores": 2}, 100, 1),
        ({"total": 2**26}, 100, 0),
        ({"start": "spawn"}, 100, 0),
    ],
)
def test_a_gpu_gets_as_many_loader_processes_as_are_safe(machine, change, batches, expected):
    vars(machine).update(change)
    assert loaders.default_processes(GPU, batches) == expected
    assert loaders.default_processes(torch.device("cpu"), batches) == 0


def test_torchruns_processes_share_the_cores(machine, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert loaders.default_processes(GPU, 100) == 1


def test_loader_processes_give_the_same_batches_and_plain_errors(gpu, machine, planned, tiny):
    stage = planned(tiny, {"dataset": SCENES, "init_from.backbone": None})
    task = stage.task(stage.settings, stage.splits, Compute(GPU))
    ahead, plain = loaders.build_loader(task, "train", 1), loaders.build_loader(task, "train", 1, num_workers=0)
    assert (ahead.num_workers, plain.num_workers) == (2, 0)
    for first, second in zip(ahead, plain, strict=True):
        assert torch.equal(first.visual.grid, second.visual.grid)
        assert torch.equal(first.tokens, second.tokens)
    plain.dataset.stores[0].files[3].write_bytes(b"cut")
    with pytest.raises(DataError, match=r"^the stored features in .* are damaged"):
        list(ahead)
