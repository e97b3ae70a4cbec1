"""The layers of darknet's conversions and of MobileNet-YOLO, for inference."""

import numpy as np
from torch import nn

from caffelike.errors import require
from caffelike.forks import onnx_boxes
from caffelike.forks.yolo.nn import YoloOutput
from caffelike.formats.blobs import Shape
from caffelike.layers.base import MANY, Layer, register_variant, require_images
from caffelike.layers.onnx_writer import Wire, Writer
from caffelike.layers.op import Op


@register_variant("Upsample", lambda spec: len(spec.bottom) == 1)
class NearestUpsample(Layer):
    """Without SegNet's mask, it repeats each pixel."""

    suits_bfloat16 = True

    def configure(self) -> None:
        given = [field.name for field, _ in self.param.ListFields()]
        require(
            given == ["scale"] and self.param.scale,
            "with one bottom it repeats pixels, and takes only a positive upsample_param.scale",
        )

    def top_shapes(self, shape: Shape) -> list[Shape]:
        require_images(shape)
        return [(*shape[:2], *(size * self.param.scale for size in shape[2:]))]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(nn.Upsample, scale_factor=self.param.scale)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        scales = g.floats([1, 1, self.param.scale, self.param.scale])
        modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return g.op("Resize", x, None, scales, mode="nearest", **modes)


class YoloDetections(Layer):
    """Rows of (image, class from 1, score, box). Each bottom has one scale's boxes."""

    gradient_note = "it passes no gradient back"
    bottom_count = (1, MANY)
    chooses, varying_axis = True, 2
    softmax = False
    # The widths and heights, in cells, for each bottom.
    anchors: list[list[list[float]]]

    @property
    def labels(self) -> range:
        return range(1, self.param.num_classes + 1)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        param = self.param
        require(param.nms_threshold < 1, f"{self.blocks[0]}.nms_threshold must be below 1")
        require_images(*bottoms)
        channels = param.num_box * (5 + param.num_classes)
        fits = param.num_classes and {shape[:2] for shape in bottoms} == {(bottoms[0][0], channels)}
        require(fits, f"num_box x (5 + num_classes) is {channels} channels")
        return [(1, 1, 1, 7)]  # The number of rows is known only after a pass.

    def anchor(self, index: int, stride: int = 1) -> list[float]:
        pair = self.param.biases[2 * index : 2 * index + 2]
        require(len(pair) == 2, f"{self.blocks[0]}.biases has no width and height {index}")
        return [side / stride for side in pair]

    def lower(self, *bottoms: Shape) -> Op:
        limits = self.param.confidence_threshold, self.param.nms_threshold
        return Op(YoloOutput, self.anchors, *limits, softmax=self.softmax)

    def onnx(self, g: Writer, *maps: Wire) -> Wire:
        param, items = self.param, g.length(maps[0], 0)
        table = g.op("Concat", *map(self._decoded, [g] * len(maps), maps, self.anchors), axis=1)
        labels, scores, boxes = table[..., :1], table[..., 1:2], table[..., 2:]
        count = sum(g.count(x, 2) * param.num_box for x in maps)
        tables = {"boxes": (boxes, 4), "scores": (scores, 1), "labels": (labels, 1)}
        onnx_boxes.offer(g, maps[0], count, **tables)
        limits = g.floats([param.nms_threshold]), g.floats([param.confidence_threshold])
        by_class = g.op("Transpose", scores, perm=[0, 2, 1])
        selected = g.op("NonMaxSuppression", boxes, by_class, [2**31 - 1], *limits)
        found = g.op("GatherND", table, g.op("Gather", selected, [0, 2], axis=1))
        rows = g.op("Concat", g.cast(selected[..., :1]), found, axis=1)
        is_empty = g.op("Expand", g.op("Equal", g.op("Size", selected), [0]), [items])
        blanks = g.op("Compress", onnx_boxes.blank_rows(g, items), is_empty, axis=0)
        return g.op("Unsqueeze", g.op("Concat", rows, blanks, axis=0), [0, 1])

    def _decoded(self, g: Writer, x: Wire, anchors: list[list[float]]) -> Wire:
        cells = g.op("Reshape", x, [0, len(anchors), 5 + self.param.num_classes, -1])
        cells = g.op("Transpose", cells, perm=[0, 3, 1, 2])
        grid, classes = g.cast(g.tensor(g.lengths(x, 2)[::-1])), cells[..., 5:]
        centres = (onnx_boxes.cells(g, x) + g.op("Sigmoid", cells[..., :2])) / grid
        halves = g.op("Exp", cells[..., 2:4]) * g.floats(np.divide(anchors, 2)) / grid
        shares = g.op("Softmax", classes, axis=3) if self.softmax else g.op("Sigmoid", classes)
        labels = g.cast(g.op("ArgMax", classes, axis=3)) + 1
        scores = g.reduce("ReduceMax", shares, [3]) * g.op("Sigmoid", cells[..., 4:5])
        table = g.op("Concat", labels, scores, centres - halves, centres + halves, axis=3)
        return g.op("Reshape", table, [0, -1, 6])


class YoloDetectionOutput(YoloDetections):
    """YOLOv2's, whose classes exclude each other."""

    bottom_count = (1, 2)
    softmax = True

    def configure(self) -> None:
        self.anchors = [list(map(self.anchor, range(self.param.num_box)))] * len(self.spec.bottom)


class Yolov3DetectionOutput(YoloDetections):
    def configure(self) -> None:
        param, count = self.param, len(self.spec.bottom)
        strides, each = param.anchors_scale[:count], len(param.mask) // count
        require(
            param.mask_group_num == count == len(strides)
            and all(strides)
            and each >= param.num_box,
            f"mask_group_num must be its {count} bottoms, "
            f"each with an anchors_scale and {param.num_box} values of mask",
        )
        self.anchors = [
            [self.anchor(index, stride) for index in param.mask[at * each :][: param.num_box]]
            for at, stride in enumerate(strides)
        ]
