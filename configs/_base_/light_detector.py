"""mmdet's Faster R-CNN, light enough to train on a CPU: a frozen ResNet-50, a narrow FPN, and few RoIs."""

_width = 128
_strides = [8, 16, 32, 64]  # A map at a stride of 4 would cost three times as much as all of these.
_nms = dict(type="nms", iou_threshold=0.7)


def _stage(positive, negative, **sampler):
    assigner = dict(pos_iou_thr=positive, neg_iou_thr=negative, min_pos_iou=negative)
    return dict(
        assigner=dict(type="MaxIoUAssigner", **assigner), sampler=dict(type="RandomSampler", **sampler), pos_weight=-1
    )


_detector = dict(
    type="FasterRCNN",
    data_preprocessor=dict(
        type="DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        pad_size_divisor=32,
    ),
    backbone=dict(type="ResNet", depth=50, out_indices=(1, 2, 3), frozen_stages=4),
    # Norms and activations let the neck make up for a backbone that does not learn.
    neck=dict(
        type="FPN",
        in_channels=[512, 1024, 2048],
        out_channels=_width,
        num_outs=len(_strides),
        norm_cfg=dict(type="BN"),
        act_cfg=dict(type="ReLU", inplace=False),
    ),
    rpn_head=dict(
        type="RPNHead",
        in_channels=_width,
        feat_channels=_width,
        # From 22 to 256 pixels, and mostly upright, as people are.
        anchor_generator=dict(type="AnchorGenerator", scales=[2.8, 4], ratios=[0.6, 1.3, 2.6], strides=_strides),
        loss_bbox=dict(type="L1Loss"),
    ),
    roi_head=dict(
        type="StandardRoIHead",
        bbox_roi_extractor=dict(
            type="SingleRoIExtractor",
            roi_layer=dict(type="RoIAlign", output_size=7, sampling_ratio=1),
            out_channels=_width,
            featmap_strides=_strides[:3],
            finest_scale=40,
        ),
        bbox_head=dict(
            type="Shared2FCBBoxHead",
            in_channels=_width,
            fc_out_channels=512,
            roi_feat_size=7,
            num_classes=80,
            reg_class_agnostic=True,  # Most classes have too few boxes for a regressor of their own.
            loss_bbox=dict(type="L1Loss"),
        ),
    ),
    train_cfg=dict(
        rpn=dict(**_stage(0.6, 0.3, num=128, pos_fraction=0.5, add_gt_as_proposals=False), allowed_border=-1),
        rpn_proposal=dict(nms_pre=200, max_per_img=200, nms=_nms, min_bbox_size=0),
        rcnn=_stage(0.5, 0.5, num=64, pos_fraction=0.25),
    ),
    test_cfg=dict(
        rpn=dict(nms_pre=300, max_per_img=300, nms=_nms, min_bbox_size=0),
        rcnn=dict(score_thr=0.01, nms=dict(type="nms", iou_threshold=0.5), max_per_img=100),
    ),
)

light_regions = dict(
    type="MMDetRegions",
    config=dict(model=_detector),
    classes="CocoDataset",
    weights=None,
    backbone_weights="facebook/detr-resnet-50",  # Its ResNet-50 has learned from COCO's boxes.
    image_size=256,
    short_side=256,
    max_regions=16,
)
