"""A small net for each of the forks' layers, with inputs that exercise it."""

from dataclasses import dataclass, field

import numpy as np
import torch

from tests.nets import XAVIER, conv, given, layer, pool

IMAGES = (2, 8, 6, 10)
ONE_IMAGE = (1, 8, 6, 10)  # For the layers of which OpenCV takes no more.
RANDOM = '{ type: "uniform" min: 0.5 max: 1.5 }'
# Inside, over the edge, one pixel, a half to round, and wholly outside.
REGIONS = [
    [0, 1, 2, 15, 9],
    [1, -4, 3, 30, 30],
    [1, 7, 7, 7, 7],
    [0, 3, 1, 17, 5],
    [0, 40, 40, 50, 50],
]
PROPOSAL = 'python_param { module: "rpn.proposal_layer" layer: "ProposalLayer" param_str: "%s" }'


@dataclass(frozen=True)
class ForkCase:
    layers: str
    shapes: dict = field(default_factory=lambda: {"x": IMAGES})
    # Inputs that are not normal draws.
    values: dict = field(default_factory=dict)

    @property
    def net(self):
        return given(**self.shapes) + self.layers

    def inputs(self):
        random = np.random.RandomState(0)
        drawn = {name: 3 * random.standard_normal(shape) for name, shape in self.shapes.items()}
        return {
            name: torch.tensor(v, dtype=torch.float32) for name, v in (drawn | self.values).items()
        }


def one(kind, settings="", bottoms="x", **case):
    return ForkCase(layer(kind, "y", bottoms, rest=settings), **case)


def priors(settings, name="y"):
    return layer("PriorBox", name, "x image", rest=f"prior_box_param {{ {settings} }}")


def detection(settings, box_sets=1):
    count = 3 * 4 * 4
    boxes = priors(
        "clip: false min_size: 12 max_size: 20 aspect_ratio: 2 variance: [0.1, 0.1, 0.2, 0.2]",
        "boxes",
    )
    block = f"detection_output_param {{ num_classes: 3 {settings} }}"
    random = np.random.RandomState(1)
    values = {
        "offsets": random.randn(2, count * 4 * box_sets) / 3,
        "scores": random.rand(2, count * 3),
    }
    shapes = {"x": (2, 1, 3, 4), "image": (2, 3, 30, 40)} | {n: v.shape for n, v in values.items()}
    return ForkCase(
        boxes + layer("DetectionOutput", "y", "offsets scores boxes", rest=block), shapes, values
    )


def regions(kind, settings):
    return one(
        kind, settings, "x rois", shapes={"x": IMAGES, "rois": (5, 5)}, values={"rois": REGIONS}
    )


def proposal():
    random = np.random.RandomState(2)
    values = {"scores": random.rand(1, 18, 9, 12), "deltas": random.randn(1, 36, 9, 12) / 12}
    values["info"] = np.array([[140, 190, 1.0]])
    shapes = {name: array.shape for name, array in values.items()}
    return one(
        "Python", PROPOSAL % "'feat_stride': 16", "scores deltas info", shapes=shapes, values=values
    )


WITH_IMAGE = {"x": IMAGES, "image": (2, 3, 48, 90)}
DEPTHWISE = (
    f"convolution_param {{ num_output: 8 group: 8 kernel_size: 3 pad: 1 stride: 2 {XAVIER} }}"
)
AFFINE = f"scale_filler {RANDOM} bias_filler {RANDOM}"
NMS = "nms_param { nms_threshold: 0.4 top_k: 20 } keep_top_k: 12 confidence_threshold: 0.3"

FORK_CASES = {
    "permute": one("Permute", "permute_param { order: [0, 2, 3, 1] }"),
    "permute-partial": one("Permute", "permute_param { order: [0, 3] }"),
    "normalize": one(
        "Normalize",
        f"norm_param {{ across_spatial: false channel_shared: false scale_filler {RANDOM} }}",
    ),
    "normalize-whole": one(
        "Normalize", f"norm_param {{ across_spatial: true eps: 2 scale_filler {RANDOM} }}"
    ),
    "prior-box": ForkCase(
        priors(
            "min_size: 9 max_size: 20 aspect_ratio: [2, 3] flip: true clip: false "
            "variance: [0.1, 0.1, 0.2, 0.2]"
        ),
        WITH_IMAGE,
    ),
    "prior-box-steps": ForkCase(
        priors(
            "min_size: 30 aspect_ratio: 2 flip: false clip: true step_h: 7 step_w: 8 "
            "offset: 0.25 variance: 0.3"
        ),
        WITH_IMAGE,
    ),
    "detection": detection(
        f"share_location: true background_label_id: 0 code_type: CENTER_SIZE {NMS}"
    ),
    "detection-corner": detection(
        f"share_location: false background_label_id: 1 code_type: CORNER {NMS}", box_sets=3
    ),
    "detection-encoded": detection(
        f"code_type: CENTER_SIZE variance_encoded_in_target: true {NMS}"
    ),
    "detection-sized": detection("code_type: CORNER_SIZE nms_param { nms_threshold: 1 }"),
    "roi-pooling": regions(
        "ROIPooling", "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }"
    ),
    "psroi-pooling": regions(
        "PSROIPooling", "psroi_pooling_param { output_dim: 2 group_size: 2 spatial_scale: 0.5 }"
    ),
    "proposal": proposal(),
    "dropout": one("Dropout", "dropout_param { dropout_ratio: 0.3 scale_train: false }"),
    "upsample": ForkCase(
        pool("p", "x", "kernel_size: 2 stride: 2", "p mask")
        + conv("c", "p", 8, "kernel_size: 1")
        + layer("Upsample", "y", "c mask", rest="upsample_param { scale: 2 }"),
        {"x": ONE_IMAGE},
    ),
    "upsample-odd": ForkCase(
        pool("p", "x", "kernel_size: 2 stride: 2", "p mask")
        + layer("Upsample", "y", "p mask", rest="upsample_param { upsample_h: 5 upsample_w: 7 }"),
        {"x": (2, 3, 5, 7)},
    ),
    "bn-segnet": one(
        "BN", f"bn_param {{ bn_mode: INFERENCE scale_filler {RANDOM} shift_filler {RANDOM} }}"
    ),
    "bn-segnet-learning": one("BN", f"bn_param {{ scale_filler {RANDOM} shift_filler {RANDOM} }}"),
    "bn-pspnet": one(
        "BN", f"bn_param {{ frozen: true eps: 0.5 slope_filler {RANDOM} bias_filler {RANDOM} }}"
    ),
    "batch-norm": one(
        "BatchNorm",
        f"batch_norm_param {{ scale_bias: true eps: 0.5 {AFFINE} }}",
    ),
    "interp": one("Interp", "interp_param { height: 9 width: 7 }"),
    "interp-zoom": one("Interp", "interp_param { zoom_factor: 3 }"),
    "interp-shrink": one("Interp", "interp_param { shrink_factor: 2 pad_beg: -1 pad_end: -2 }"),
    "convolution-depthwise": one("ConvolutionDepthwise", DEPTHWISE),
    "depthwise-convolution": one("DepthwiseConvolution", DEPTHWISE),
    "shuffle-channel": one("ShuffleChannel", "shuffle_channel_param { group: 2 }"),
    "relu6": one("ReLU6"),
    "relu6-leaky": one("ReLU6", "relu6_param { negative_slope: 0.1 }"),
    "axpy": one("Axpy", "", "a x b", shapes={"a": (1, 8, 1, 1), "x": ONE_IMAGE, "b": ONE_IMAGE}),
    "reorg": one("Reorg", "reorg_param { stride: 2 }"),
    "reorg-reverse": one("Reorg", "reorg_param { stride: 2 reverse: true }"),
    "floor-pooling": ForkCase(
        pool("y", "x", "pool: MAX kernel_size: 3 stride: 2 ceil_mode: false")
    ),
}
BY_FORMULA = {
    *("upsample-odd", "bn-segnet", "bn-segnet-learning", "bn-pspnet", "interp-shrink"),
    *("relu6-leaky", "reorg-reverse", "permute-partial", "detection-encoded", "detection-sized"),
}
