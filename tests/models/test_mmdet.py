import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from mmengine import Config
from mmengine.logging import HistoryBuffer
from torch.testing import assert_close

from modcap import Captioner, ModcapError
from modcap.config.load import CONFIGS
from modcap.data.images.picture import Picture
from modcap.models.backbones.mmdet import MMDetRegions
from modcap.registry import BACKBONES
from modcap.testing import check_backbone

pytest.importorskip("mmdet")
SMALL = {"model": Config.fromfile(CONFIGS / "_base_" / "small_detector.py").to_dict()["detector"]}
PHOTO = Picture(np.random.default_rng(0).integers(256, size=(32, 64, 3), dtype=np.uint8))


@pytest.mark.parametrize("short_side", [None, 48])
def test_contract(short_side):
    check_backbone(dict(type="MMDetRegions", config=SMALL, image_size=64, max_regions=3, short_side=short_side))


@pytest.mark.parametrize(
    ("short_side", "passes"), [(None, [(3, 96, 96)]), (40, [(1, 40, 80), (1, 80, 40), (1, 1, 96)])]
)
@torch.no_grad()
def test_only_a_config_with_no_short_side_pads_to_squares(short_side, passes):
    backbone, seen = MMDetRegions(SMALL, image_size=96, short_side=short_side).eval(), []
    backbone.detector.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][:, 0].shape))
    pictures = [PHOTO, Picture(PHOTO.source.transpose(1, 0, 2)), Picture(np.zeros((1, 900, 3), np.uint8))]
    backbone(torch.stack([backbone.read(picture) for picture in pictures]))
    assert seen == passes


@pytest.mark.parametrize("training", [False, True])
def test_the_maps_are_in_the_runs_precision_and_the_boxes_in_fp32(training):
    backbone, seen = MMDetRegions(SMALL, image_size=64, short_side=48).train(training), {}
    layers = {"maps": backbone.detector.backbone.conv1, "boxes": backbone.detector.roi_head.bbox_head.fc_reg}
    for name, layer in layers.items():
        layer.register_forward_hook(lambda _, __, output, name=name: seen.update({name: output.dtype}))
    pixels = backbone.read(PHOTO)[None]
    with torch.autocast("cpu", torch.bfloat16), torch.set_grad_enabled(training):
        if training:
            backbone.loss(pixels, [torch.tensor([[0.1, 0.1, 0.6, 0.9]])], [torch.tensor([0])])
        else:
            backbone(pixels)
    assert seen == {"maps": torch.bfloat16, "boxes": torch.float32}


@torch.no_grad()
def test_an_images_regions_are_exactly_the_same_in_any_batch():
    backbone = MMDetRegions(SMALL, image_size=64, short_side=48).eval()
    pixels = torch.stack([backbone.read(Picture(PHOTO.source[:, :width])) for width in (64, 20, 32)])
    together, alone = backbone(pixels), backbone(pixels[1:2])
    assert alone.mask.any()
    for field in ("regions", "boxes", "labels", "scores", "mask"):
        assert torch.equal(getattr(together, field)[1:2], getattr(alone, field))


@pytest.mark.parametrize("prefix", ["", "model.backbone."])
def test_the_backbone_starts_from_the_resnet_in_another_models_weights(tmp_path, prefix):
    resnet = MMDetRegions(SMALL).detector.backbone.state_dict()
    weights = {prefix + name: value for name, value in resnet.items() if "num_batches" not in name}
    safetensors.torch.save_file(weights | {"fc.weight": torch.zeros(1)}, file := tmp_path / "resnet.safetensors")
    backbone = BACKBONES.build(dict(type="MMDetRegions", config=SMALL, weights=None, backbone_weights=str(file)))
    backbone.load_pretrained()
    assert_close(backbone.detector.backbone.state_dict(), resnet)
    assert "backbone_weights" not in backbone.portable_spec()

    safetensors.torch.save_file({"fc.weight": torch.zeros(1)}, file)
    with pytest.raises(ModcapError, match="does not fit the detector's backbone: it lacks conv1"):
        backbone.load_pretrained()


@pytest.mark.parametrize(
    ("config", "dim"),
    [
        ("faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", 1024),
        ("mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py", 1024),
        ("cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py", 1024),
        ("faster_rcnn/faster-rcnn_r50-caffe_c4-1x_coco.py", 2048),
    ],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@torch.no_grad()
def test_mmdets_own_two_stage_configs_give_regions(config, dim, device):
    backbone = MMDetRegions(config, image_size=64, max_regions=3, min_score=0).eval().to(device)
    backbone.detector.roi_head.test_cfg.score_thr, backbone.detector.rpn_head.test_cfg.max_per_img = 0, 5
    found = backbone(backbone.read(PHOTO)[None].to(device))
    assert found.regions.shape == (1, 3, dim)
    assert found.mask.all()
    assert 0 <= found.boxes.min() <= found.boxes.max() <= 1


@torch.no_grad()
def test_detections_are_those_of_mmdets_own_test_step():
    from mmdet.structures import DetDataSample

    backbone = MMDetRegions(SMALL, image_size=64, max_regions=5).eval()
    picture = Picture(np.concatenate([PHOTO.source, PHOTO.source[::-1]]))
    bgr = torch.from_numpy(picture.source[..., ::-1].copy()).permute(2, 0, 1)
    sample = DetDataSample(metainfo=dict(img_shape=(64, 64), scale_factor=(1, 1)))
    expected = backbone.detector.test_step(dict(inputs=[bgr], data_samples=[sample]))[0].pred_instances[:5]
    found = backbone(backbone.read(picture)[None])
    assert_close(
        (found.boxes[0] * 64, found.labels[0], found.scores[0]), (expected.bboxes, expected.labels, expected.scores)
    )


def test_an_image_with_no_detection_has_an_empty_mask():
    backbone = MMDetRegions(SMALL, image_size=64, min_score=1).eval()
    found = backbone(backbone.read(PHOTO)[None])
    assert found.regions.shape == (1, 36, 128)
    assert not found.mask.any()


def test_the_default_names_the_published_checkpoint_and_its_classes():
    backbone = BACKBONES.build(dict(type="MMDetRegions"))
    assert backbone.portable_spec()["classes"][::16] == ["person", "dog", "sports ball", "sandwich", "mouse"]
    (download,) = backbone.downloads()
    assert download.address.endswith("/faster_rcnn_r50_fpn_1x_coco_20200130-047c8118.pth")


@pytest.mark.parametrize("old_format", [False, True])
def test_a_checkpoint_loads_without_running_what_it_pickles(tmp_path, old_format):
    class Trap:
        def __reduce__(self):
            return exec, (f"open({str(tmp_path / 'ran')!r}, 'w')",)

    weights = MMDetRegions(SMALL).detector.state_dict()
    extra = {"meta": {"CLASSES": ("a",)}, "message_hub": [HistoryBuffer([1.0], [1]), Trap()]}
    torch.save({"state_dict": weights, **extra}, tmp_path / "a.pth", _use_new_zipfile_serialization=not old_format)
    backbone = MMDetRegions(SMALL, weights=str(tmp_path / "a.pth"))
    backbone.load_pretrained()
    assert_close(backbone.detector.state_dict(), weights)
    assert not (tmp_path / "ran").exists()

    (tmp_path / "a.pth").write_bytes((tmp_path / "a.pth").read_bytes()[:-100])
    with pytest.raises(ModcapError, match="is damaged"):
        backbone.load_pretrained()


@pytest.mark.parametrize("through", ["nms", "config file"])
def test_a_model_folder_cannot_run_code_through_its_detector(tmp_path, through):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    (tmp_path / "detector.py").write_text(code)
    inline = json.loads(json.dumps(SMALL).replace('"type": "nms"', f'"type": {json.dumps(code)}'))
    regions = dict(type="MMDetRegions", config=inline if through == "nms" else str(tmp_path / "detector.py"))
    (tmp_path / "config.json").write_text(
        json.dumps(dict(format_version=1, search={}, model=dict(type="CaptionModel", regions=regions)))
    )
    (tmp_path / "vocabulary.json").write_text("[]")
    (tmp_path / "model.safetensors").write_bytes(safetensors.torch.save({}))
    with pytest.raises(ModcapError, match=r"not one of mmdet's own|written out in full"):
        Captioner.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_detectors_config_builds_on_one_of_mmdets(tmp_path):
    (tmp_path / "mine.py").write_text(
        '_base_ = ["mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"]\n'
        "model = dict(roi_head=dict(bbox_head=dict(num_classes=3, fc_out_channels=8)))"
    )
    backbone = MMDetRegions(str(tmp_path / "mine.py"), weights=None)
    assert (backbone.num_classes, backbone.class_names) == (3, ())  # COCO's 80 names would be wrong.


def test_an_mmcv_that_mmdet_refuses_is_named():
    script = "import mmcv, sys; mmcv.__version__ = '2.2.0'; from modcap.cli import main; main(sys.argv[1:])"
    ended = subprocess.run([sys.executable, "-c", script, "train", "demo/a2c_xe"], capture_output=True, text=True)
    assert "MMCV==2.2.0" in ended.stderr
    assert "Traceback" not in ended.stderr
