"""A narrow mmdet Faster R-CNN for the generated scenes: one feature map, at a stride of 8."""

_nms = dict(type="nms", iou_threshold=0.7)


def _stage(positive, negative, num, **sampler):
    return dict(
        assigner=dict(type="MaxIoUAssigner", pos_iou_thr=positive, neg_iou_thr=negative, min_pos_iou=negative),
        sampler=dict(type="RandomSampler", num=num, pos_fraction=0.5, **sampler),
        pos_weight=-1,
    )


detector = dict(
    type="FasterRCNN",
    data_preprocessor=dict(type="DetDataPreprocessor", mean=[128] * 3, std=[64] * 3, bgr_to_rgb=True),
    backbone=dict(
        type="ResNet",
        depth=18,
        stem_channels=16,
        base_channels=16,
        num_stages=2,
        strides=(1, 2),
        dilations=(1, 1),
        out_indices=(1,),
        norm_eval=False,
    ),
    rpn_head=dict(
        type="RPNHead",
        in_channels=32,
        feat_channels=32,
        anchor_generator=dict(type="AnchorGenerator", scales=[3.5], ratios=[0.6, 1.0, 1.7], strides=[8]),
        loss_bbox=dict(type="L1Loss"),
    ),
    roi_head=dict(
        type="StandardRoIHead",
        bbox_roi_extractor=dict(
            type="SingleRoIExtractor",
            roi_layer=dict(type="RoIAlign", output_size=4, sampling_ratio=2),
            out_channels=32,
            featmap_strides=[8],
        ),
        bbox_head=dict(
            type="Shared2FCBBoxHead",
            in_channels=32,
            fc_out_channels=128,
            roi_feat_size=4,
            num_classes=4,
            reg_class_agnostic=True,
        ),
    ),
    train_cfg=dict(
        rpn=dict(**_stage(0.6, 0.3, 64, add_gt_as_proposals=False), allowed_border=-1),
        rpn_proposal=dict(nms_pre=128, max_per_img=32, nms=_nms, min_bbox_size=0),
        rcnn=_stage(0.5, 0.5, 32),
    ),
    test_cfg=dict(
        rpn=dict(nms_pre=128, max_per_img=32, nms=_nms, min_bbox_size=0),
        rcnn=dict(score_thr=0.05, nms=dict(type="nms", iou_threshold=0.3), max_per_img=10),
    ),
)
