import json
import re
from html import unescape

import pytest
import torch

import modcap
from modcap import Captioner, ModcapError
from modcap.config.stages import resolve
from modcap.data.images.picture import Picture
from modcap.data.records import Box
from modcap.engine.results import _read_captions, _write_captions
from modcap.engine.tasks.detector import DetectorTask
from modcap.models.backbones.base import Backbone, Detections, pad_detections
from modcap.models.folder import ModelFolder
from modcap.registry import BACKBONES
from modcap.utils.devices import Compute

pytest.importorskip("mmdet")
SHAPES = ["boat", "house", "plane", "tank"]


class Teacher(Backbone):
    """In every image it finds a tank twice, a boat in the same place, and a house with no width."""

    dim, image_size, class_names = 1, 8, ("tank", "house", "boat")

    def forward(self, pixels):
        boxes = torch.tensor([[0, 0, 0.5, 0.5], [0, 0, 0.5, 0.45], [0, 0, 0.5, 0.5], [0.7, 0, 0.7, 1]])
        found = Detections(torch.zeros(4, 1), boxes, torch.tensor([0, 0, 2, 1]), torch.tensor([0.9, 0.8, 0.7, 0.6]))
        return pad_detections([found] * len(pixels), 6)


@pytest.fixture
def a2c(tiny):
    return tiny.with_name("a2c_xe.py")


@pytest.fixture
def task(a2c, scenes, monkeypatch):
    """Builds the tiny detector's task, with some keys of its config replaced."""
    monkeypatch.setattr(BACKBONES, "_module_dict", BACKBONES.parts() | {"Teacher": Teacher})
    monkeypatch.setattr("modcap.data.features.plugin_parts", lambda spec: [])

    def build(regions=None, **keys):
        config = resolve(a2c, {}).needs[0].config | keys
        config["model"]["regions"] |= regions or {}
        DetectorTask.check(config)
        return DetectorTask(config, {"train": scenes.train[:16], "val": scenes.val}, Compute(torch.device("cpu")))

    return build


def test_a_teachers_boxes_replace_the_datasets_once_for_each_object(task):
    taught = task(teacher={"type": "Teacher"})
    expected = (Box("tank", 0, 0, 0.5, 0.5), Box("boat", 0, 0, 0.5, 0.5))
    assert {record.boxes for records in taught.splits.values() for record in records} == {expected}
    assert taught.model.classes == SHAPES
    assert task({"classes": []}, teacher={"type": "Teacher"}).model.classes == ["boat", "tank"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"teacher": {"type": "Timm", "name": "test_resnet"}}, "Timm names no classes"),
        ({"train_sizes": [50]}, "multiples of 32"),
        ({"regions": {"classes": ["boat", "house", "plane", "ship"]}}, "that the detector lacks: tank"),
    ],
)
def test_a_mistake_in_the_detectors_config_is_named(task, keys, message):
    with pytest.raises(ModcapError, match=message):
        task(**keys)


def test_boxes_stay_on_their_objects_when_images_are_mirrored_and_resized(task):
    augmented = task({"short_side": 64}, flip=True, train_sizes=[32, 128])
    augmented.splits["train"] = [
        r._replace(boxes=(Box("boat", 0, 0.25, 0.25, 0.5),)) for r in augmented.splits["train"]
    ]
    pixels = torch.zeros(16, 4, 64, 64, dtype=torch.uint8)
    pixels[:, 3, :, :32] = pixels[:, :3, 16:32, :8] = 255  # A tall image, with a white object at its left edge.
    seen = set()

    def check(inputs, samples):
        for image, sample in zip(inputs, samples, strict=True):
            rows, columns = (image[0] > 0).nonzero().T
            white = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
            assert (sample.gt_instances.bboxes[0] - white).abs().max() <= 1
            seen.add((inputs.shape[2], bool(columns.min())))
        return {}

    augmented.model.regions.detector.loss = check
    for _ in range(8):
        augmented.loss(augmented.batches("train").__getitems__(list(range(16)))._replace(pixels=pixels))
    assert seen == {(32, False), (32, True), (128, False), (128, True)}


def test_attention_and_the_report_give_the_detectors_labels_and_scores(a2c, scenes, tmp_path):
    run = modcap.train(a2c, work_dir=tmp_path / "run", device="cpu")
    captioner = Captioner.load(run.model, device="cpu")
    (caption,) = captioner.caption(scenes.test[0].image, attention=True)
    regions = ModelFolder(run.model).model().regions
    with torch.no_grad():
        found = regions(regions.read(Picture(scenes.test[0].image))[None])
    assert caption.attention.labels == tuple(SHAPES[n] for n in found.labels[found.mask]) != ()
    assert caption.attention.scores == pytest.approx(found.scores[found.mask].tolist(), abs=1e-3)

    looks = re.findall(r'data-look="([^"]+)"', (run.folder / "report.html").read_text(encoding="utf-8"))
    tags = {box[-1] for look in looks for box in json.loads(unescape(look))["boxes"]}
    assert tags and all(re.fullmatch(rf"({'|'.join(SHAPES)}) [01]\.\d\d", tag) for tag in tags)

    _write_captions(tmp_path / "fold.gz", [caption])  # As a fold keeps it for the pooled report.
    (kept,) = _read_captions(tmp_path / "fold.gz")
    assert kept.attention.labels == caption.attention.labels
    assert kept.attention.scores == pytest.approx(caption.attention.scores, abs=1e-5)


def test_a_detector_that_finds_nothing_stops_the_run_before_training(cli, a2c, tmp_path):
    options = ["model.regions.min_score=1.0", "init_from.regions=None"]
    said = cli("train", a2c, "--work-dir", tmp_path, "--cfg-options", *options, fails=True).err
    assert re.search(r"MMDetRegions finds no region in any of the \d+ training images", said)
    assert "No box has a score of 1. Lower its min_score" in said
    assert "epoch" not in said


def test_a_dry_run_lists_the_weights_that_are_not_there_yet(cli, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("MODCAP_CACHE", str(tmp_path / "cache"))
    (tmp_path / "a.csv").write_text("image,caption\n" + "".join(f"{r.image},{r.id} boats\n" for r in scenes.train[:8]))
    command = ["train", "a2c/custom_regions", "--data", tmp_path / "a.csv", "--work-dir", tmp_path / "run", "--dry-run"]
    resnet, detector = re.findall(r"^would download (.+)$", cli(*command).out, re.MULTILINE)
    assert resnet.endswith("/timm/resnet50.a1_in1k/resolve/main/model.safetensors")
    assert detector.endswith("/faster_rcnn_r50_fpn_1x_coco_20200130-047c8118.pth")

    model = tmp_path / "hub" / "models--timm--resnet50.a1_in1k"
    for file in (model / "refs" / "main", model / "snapshots" / ("a" * 40) / "model.safetensors"):
        file.parent.mkdir(parents=True)
        file.write_text("a" * 40)
    printed = cli(*command, "--cfg-options", f"model.regions.weights={tmp_path / 'mine.pth'}")
    assert "would download" not in printed.out
    assert "mine.pth is missing" in printed.err
