"""Single layers whose results in their own forks are in recorded/, one file for each fork.

Each fork's layer was set up with seed 7, run forward `passes` times and, with the gradient
cos(0), cos(1), ... at its first top, backward. R-FCN's CUDA kernels ran as plain loops.
"""

from dataclasses import dataclass, field

import cv2
import numpy as np

from tests.layers.forks.cases import ForkCase
from tests.nets import XAVIER, dense, dummy, given, layer

RANDOM = np.random.RandomState(3)


@dataclass(frozen=True)
class Recorded(ForkCase):
    fork: str = ""
    passes: int = 1
    backward: bool = True
    phase: str = "TRAIN"
    shapes: dict = field(default_factory=dict)

    @property
    def net(self):
        return (given(**self.shapes) if self.shapes else "") + self.layers


def case(fork, kind, settings="", tops="y", passes=1, backward=True, phase="TRAIN", **bottoms):
    """A bottom is a shape, for normal draws, or an array."""
    values = {name: v for name, v in bottoms.items() if isinstance(v, np.ndarray)}
    shapes = bottoms | {name: array.shape for name, array in values.items()}
    text = layer(kind, "y", " ".join(bottoms), tops, settings)
    return Recorded(text, shapes, values, fork, passes, backward and bool(bottoms), phase)


def write_label_maps(folder):
    """Pairs of one size and of several, with classes and with edges."""
    random = np.random.RandomState(4)
    for name, sizes in {"even": [(8, 12)] * 5, "uneven": [(8, 12), (5, 9), (11, 6)]}.items():
        for at, size in enumerate(sizes):
            pixels = {"image": (256, (*size, 3)), "classes": (4, size), "edges": (256, size)}
            for kind, (limit, shape) in pixels.items():
                image = random.randint(limit, size=shape).astype(np.uint8)
                cv2.imwrite(str(folder / f"{name}{at}_{kind}.png"), image)
        for kind in ("classes", "edges"):
            lines = [f"{name}{n}_image.png {name}{n}_{kind}.png\n" for n in range(len(sizes))]
            (folder / f"{name}_{kind}.txt").write_text("".join(lines))
    (folder / "whole.txt").write_text("uneven0_image.png 3\nuneven1_image.png 1\n")


def reading(fork, kind, source, settings, transform="", tops="y label", **more):
    block = "dense_image_data_param" if kind == "DenseImageData" else "image_data_param"
    text = f'{block} {{ source: "{source}.txt" {settings} }} transform_param {{ {transform} }}'
    return case(fork, kind, text, tops, passes=3, **more)


def deeplab(source, settings, transform, **more):
    transform = f"{MEANS} {transform}"
    return reading("deeplab", "ImageSegData", source, settings, transform, "y label size", **more)


def edges(fork, source, settings, transform=""):
    return reading(fork, "ImageLabelmapData", source, settings, f"{MEANS} {transform}")


def convolution(kind, settings):
    block = f"convolution3d_param {{ num_output: 2 {settings} {GAUSSIAN} }}"
    return case("c3d", kind, block, x=(2, 3, 4, 5, 6))


def pooling(settings, x=(2, 2, 5, 6, 7)):
    return case("c3d", "Pooling3D", f"pooling3d_param {{ {settings} }}", x=x)


def yolo(settings, kind="Yolov3DetectionOutput", **maps):
    anchors = "biases: [20, 37, 49, 94, 73, 51, 43, 65]"
    if kind == "YoloDetectionOutput":
        block = "yolo_detection_output_param { biases: [1, 2, 2.5, 1.5]"
    else:
        block = (
            f"yolov3_detection_output_param {{ {anchors} mask: [2, 3, 0, 1] anchors_scale: [32, 16]"
        )
    maps = {name: RANDOM.randn(1, 16, *size) for name, size in maps.items()}
    text = f"{block} num_classes: 3 num_box: 2 {settings} }}"
    return case("yolo", kind, text, backward=False, phase="TEST", **maps)


def margin(settings, **more):
    block = f"label_specific_add_param {{ {settings} }}"
    return case("amsoftmax", "LabelSpecificAdd", block, x=COSINES, label=np.arange(6) % 4, **more)


def lstm(settings):
    block = f"lstm_param {{ num_output: 3 {settings} {XAVIER} }}"
    return case("ctpn", "Lstm", block, x=(5, 1, 2, 2))


def smooth(settings, weights):
    bottoms = {"x": (6, 4, 1, 1), "wanted": RANDOM.randn(6, 4, 1, 1), "weights": weights}
    return case("rfcn", "SmoothL1LossOHEM", f"loss_param {{ {settings} }}", "y each", **bottoms)


MEANS = "mean_value: [104.5, 116, 122] scale: 0.5"
PIXELS = "label_type: PIXEL batch_size: 2"
GAUSSIAN = 'weight_filler { type: "gaussian" } bias_filler { type: "gaussian" }'
COSINES = RANDOM.uniform(-0.2, 1, (6, 4))
CLASSES = RANDOM.choice([0, 1, 2, 255], (2, 1, 5, 6))
TIED = RANDOM.randint(3, size=(2, 5, 5, 6))
# With a repeat, a blank in the middle, nothing at all, and too much for six steps.
WORDS = np.array([[1, 1, 2, 4], [3, 4, 0, 4], [4, 4, 4, 4], [2, 2, 2, 2]])
PATHS = [[1, 4, 1, 2, 2, 4], [3, 3, 4, 4, 0, 0], [4, 4, 4, 4, 4, 4], [2, 2, 4, 2, 4, 2]]
CTC = "ctc_loss_param { alphabet_size: 5 blank_label: 4 time_step: %d }"
ROIS = np.pad(np.array([0, 1, 1, 0, 1, 2, 1, 0])[:, None], [(0, 0), (0, 4)])

RECORDED_CASES = {
    "seg-data": deeplab("uneven_classes", f"{PIXELS} shuffle: true", "crop_size: 7 mirror: true"),
    "seg-data-scales": deeplab(
        "uneven_classes",
        f"{PIXELS} ignore_label: 9 rand_skip: 2",
        "crop_height: 6 crop_width: 8 mirror: true scale_factors: [0.6, 1, 1.3]",
    ),
    "seg-data-test": deeplab("uneven_classes", "label_type: NONE", "crop_size: 9", phase="TEST"),
    "seg-data-whole": deeplab("whole", "new_height: 4 new_width: 5", ""),
    "seg-data-resized": deeplab("uneven_classes", f"{PIXELS} new_height: 4 new_width: 5", ""),
    "seg-accuracy": case(
        "deeplab",
        "SegAccuracy",
        "seg_accuracy_param { ignore_label: [255, 1] }",
        passes=2,
        backward=False,
        x=TIED,
        label=CLASSES,
    ),
    "dense-data": reading(
        "segnet", "DenseImageData", "even_classes", "batch_size: 2 shuffle: true"
    ),
    "dense-data-uneven": reading("segnet", "DenseImageData", "uneven_classes", "batch_size: 1"),
    "dense-data-divided": reading(
        "enet",
        "DenseImageData",
        "uneven_classes",
        "batch_size: 2 shuffle: true new_height: 6 new_width: 9 label_divide_factor: 2",
        "scale: 0.5 mean_value: 100",
    ),
    "hed-data": edges("hed", "uneven_edges", "shuffle: true"),
    "hed-data-cropped": edges("hed", "even_edges", "batch_size: 2", "crop_size: 5 mirror: true"),
    "rcf-data": edges("rcf", "uneven_edges", "shuffle: true", "mirror: true"),
    "rcf-data-resized": edges("rcf", "uneven_edges", "batch_size: 2 new_height: 4 new_width: 7"),
    "indicator": case(
        "crnn",
        "ContinuationIndicator",
        "continuation_indicator_param { time_step: 3 batch_size: 2 }",
    ),
    "ctc": case("crnn", "CtcLoss", CTC % 6, x=(6, 4, 5), label=WORDS),
    "ctc-early-end": case("crnn", "CtcLoss", CTC % 7, x=(9, 4, 5), label=WORDS),
    "sequence-accuracy": case(
        "crnn",
        "LabelsequenceAccuracy",
        "labelsequence_accuracy_param { blank_label: 4 }",
        backward=False,
        x=np.eye(5)[PATHS],
        label=WORDS,
    ),
    "lstm": lstm(""),
    "lstm-clipped": lstm("clipping_threshold: 0.02"),
    "transpose": case("ctpn", "Transpose", "transpose_param { dim: [3, 2, 0, 1] }", x=(2, 3, 4, 5)),
    "reverse": case("ctpn", "Reverse", "reverse_param { axis: 1 }", x=(2, 3, 4)),
    "convolution-3d": convolution(
        "Convolution3D", "kernel_size: 3 kernel_depth: 2 pad: 1 stride: 2 filter_group: 2"
    ),
    "convolution-3d-bare": convolution(
        "Convolution3D",
        "kernel_size: 1 kernel_depth: 3 temporal_pad: 1 temporal_stride: 2 bias_term: false",
    ),
    "deconvolution-3d": convolution(
        "Deconvolution3D", "kernel_size: 3 kernel_depth: 2 pad: 1 stride: 2"
    ),
    "pooling-3d": pooling("kernel_size: 3 kernel_depth: 2 stride: 2 temporal_stride: 2"),
    "pooling-3d-ties": pooling(
        "kernel_size: 2 kernel_depth: 2 stride: 2", RANDOM.randint(3, size=(1, 2, 3, 4, 5))
    ),
    "pooling-3d-average": pooling(
        "pool: AVE kernel_size: 3 kernel_depth: 2 stride: 2 temporal_stride: 2 pad: 1"
    ),
    "flip": case("amsoftmax", "Flip", x=(2, 2, 3, 4)),
    "flip-both": case("amsoftmax", "Flip", "flip_param { flip_height: true }", x=(2, 2, 3, 4)),
    "unit-l2": case("amsoftmax", "Normalize", "normalize_param {}", x=(3, 5)),
    "unit-l1": case(
        "amsoftmax", "Normalize", 'normalize_param { normalize_type: "L1" }', x=(2, 3, 2, 2)
    ),
    "unit-lengths": case(
        "amsoftmax", "Normalize", "normalize_param { bp_norm: true }", "y lengths", x=(3, 5)
    ),
    "channel-scale": case("amsoftmax", "ChannelScale", x=(3, 5), lengths=(3, 1, 1, 1)),
    "unit-weights": case(
        "amsoftmax",
        "InnerProduct",
        f"inner_product_param {{ num_output: 4 normalize: true {XAVIER} }}",
        x=(3, 5, 1, 1),
    ),
    "margin": margin("bias: -0.35"),
    "margin-test": margin("bias: -0.35", phase="TEST"),
    "margin-annealed": margin(
        "bias_base: -0.1 bias_gamma: 0.1 bias_power: -1 bias_min: -0.3 iteration: 1",
        tops="y bias",
        passes=4,
    ),
    "ohem-softmax": case(
        "rfcn",
        "SoftmaxWithLossOHEM",
        "loss_param { ignore_label: -1 }",
        "y prob each",
        x=(6, 4, 1, 1),
        label=np.array([0, 3, -1, 2, 2, 1]).reshape(6, 1, 1, 1),
    ),
    "ohem-boxes": smooth(
        "normalization: PRE_FIXED pre_fixed_normalizer: 128", RANDOM.randint(2, size=(6, 4, 1, 1))
    ),
    "ohem-boxes-weighted": smooth("", RANDOM.rand(6, 4, 1, 1)),
    "ohem-choice": case(
        "rfcn",
        "BoxAnnotatorOHEM",
        "box_annotator_ohem_param { roi_per_img: 2 }",
        "y kept",
        backward=False,
        rois=ROIS,
        losses=(8, 1, 1, 1),
        label=np.arange(8),
        weights=(8, 3),
    ),
    "nearest": case("yolo", "Upsample", "upsample_param { scale: 3 }", x=(2, 2, 3, 4)),
    "yolo3": yolo("confidence_threshold: 0.2", coarse=(3, 4), fine=(6, 8)),
    "yolo3-nothing": yolo("confidence_threshold: 1", coarse=(3, 4), fine=(6, 8)),
    "yolo2": yolo("confidence_threshold: 0.2", "YoloDetectionOutput", coarse=(4, 4)),
}

# By class, a net in which the fork's gradient is not the true one.
SCORES = given(x=(4, 5)) + dummy("label", (4,), "value: 2")
SCORES += dense("scores", "x", fillers='weight_filler { type: "gaussian" std: 100 }')
GRADIENT_NETS = {
    "CtcLoss": given(x=(6, 4, 5))
    + dummy("label", (4, 2), "value: 1")
    + RECORDED_CASES["ctc"].layers,
    "Lstm": RECORDED_CASES["lstm-clipped"].net,
    "UnitNormalize": RECORDED_CASES["unit-lengths"].net.replace("true", "false")
    + dense("z", "lengths"),
    "UnitInnerProduct": RECORDED_CASES["unit-weights"].net,
    "SmoothL1LossOHEM": RECORDED_CASES["ohem-boxes-weighted"].net,
    "SoftmaxWithLossOHEM": SCORES + layer("SoftmaxWithLossOHEM", "y", "scores label"),
    "DeepLabSoftmaxWithLoss": SCORES
    + layer("SoftmaxWithLoss", "y", "scores label", rest="softmaxloss_param { ignore_label: 255 }"),
    "YoloDetectionOutput": RECORDED_CASES["yolo2"].net,
    "Yolov3DetectionOutput": RECORDED_CASES["yolo3"].net,
}
