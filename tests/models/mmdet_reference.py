"""Runs mmdet's own ``inference_detector``, in a Python that has compiled mmcv and needs no modcap.

python mmdet_reference.py CONFIG CHECKPOINT OUTPUT.json IMAGE...
"""

import json
import sys
from pathlib import Path

import mmcv._ext  # noqa: F401
from mmdet.apis import inference_detector, init_detector

config, checkpoint, output, *images = sys.argv[1:]
detector = init_detector(config, checkpoint, palette="coco", device="cpu")
found = [inference_detector(detector, image).pred_instances for image in images]
Path(output).write_text(json.dumps([{key: value.tolist() for key, value in each.items()} for each in found]))
