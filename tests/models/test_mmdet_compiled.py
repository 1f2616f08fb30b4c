"""The bridge gives what mmdet gives on compiled mmcv. docs/papers/a2c.md says how to make MODCAP_MMCV_PYTHON."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine import Config
from PIL import Image
from torch.testing import assert_close

from modcap.data.images.picture import Picture
from modcap.models.backbones.mmdet import MMDetRegions
from modcap.models.backbones.mmdet_bridge import mmdet_configs
from modcap.models.cpu import PackedWeights

pytest.importorskip("mmdet")
PYTHON = os.environ.get("MODCAP_MMCV_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="set MODCAP_MMCV_PYTHON to a Python with mmdet and compiled mmcv")

LONG, SHORT, REGIONS = 250, 150, 36
SIZES = [(200, 200), (320, 240), (75, 110), (400, 130)]  # Square, wide, tall and enlarged, and bound by its long side.


def unsaturate(backbone, picture):
    """Scale the random output layers, so that scores spread over (0, 1) and boxes move by a part of their size."""
    rpn, head = backbone.detector.rpn_head, backbone.detector.roi_head.bbox_head
    for norm in (module for module in backbone.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        for values in (norm.weight, norm.running_var, norm.bias, norm.running_mean):
            values += 0.2 * torch.randn_like(values).clamp(-2, 2)
    for layer, spread in ((rpn.rpn_cls, 1), (rpn.rpn_reg, 0.2), (head.fc_cls, 1.5), (head.fc_reg, 1)):
        layer.bias.zero_()
        outputs = []
        with layer.register_forward_hook(lambda *call, outputs=outputs: outputs.append(call[2])):
            backbone(backbone.read(picture)[None])
        layer.weight *= spread / outputs[0].std()


@torch.no_grad()
def test_square_and_oblong_images_get_the_boxes_of_inference_detector(tmp_path):
    config = Config.fromfile(mmdet_configs() / "faster_rcnn" / "faster-rcnn_r50_fpn_1x_coco.py")
    config.test_dataloader.dataset.pipeline[1].scale = (LONG, SHORT)
    config.model.test_cfg.rpn.max_per_img = 100
    config.dump(tmp_path / "config.py")
    noise, files = np.random.default_rng(0), [tmp_path / f"{width}x{height}.png" for width, height in SIZES]
    for file, size in zip(files, SIZES, strict=True):
        Image.fromarray(noise.integers(256, size=(12, 12, 3), dtype=np.uint8)).resize(size).save(file)
    backbone = MMDetRegions(str(tmp_path / "config.py"), None, LONG, REGIONS, short_side=SHORT).eval()
    unsaturate(backbone, Picture(files[0]))
    torch.save({"state_dict": backbone.detector.state_dict()}, tmp_path / "weights.pth")

    script = Path(__file__).with_name("mmdet_reference.py")
    subprocess.run([PYTHON, "-I", script, "config.py", "weights.pth", "found.json", *files], cwd=tmp_path, check=True)
    with PackedWeights(backbone.parameters()).in_use():  # As it runs for stored features and for captions.
        found = backbone(torch.stack([backbone.read(Picture(file)) for file in files]))

    assert found.mask.all()
    assert 0.05 < found.scores.min() < found.scores.max() < 0.95
    for image, expected in enumerate(json.loads((tmp_path / "found.json").read_text())):
        boxes, labels, scores = (torch.tensor(expected[key][:REGIONS]) for key in ("bboxes", "labels", "scores"))
        assert_close(found.scores[image], scores, atol=1e-4, rtol=0)
        assert_close(found.labels[image], labels)
        assert_close(found.boxes[image] * torch.tensor(SIZES[image] * 2), boxes, atol=0.01, rtol=0)
