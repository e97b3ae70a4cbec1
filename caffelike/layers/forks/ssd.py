"""SSD's layers for inference."""

import math

import numpy as np
import torch
from torch import Tensor

from caffelike import glog
from caffelike.errors import require
from caffelike.formats.blobs import Shape, describe
from caffelike.formats.schema import FillerParameter
from caffelike.layers.base import Blob, Content, Layer, listed, register
from caffelike.layers.forks import onnx_boxes
from caffelike.layers.onnx_writer import BOOL, Length, Wire, Writer
from caffelike.layers.op import Op
from caffelike.nn import detection, normalization

_UNWRITTEN = ("save_output_param", "visualize", "save_file")


@register
class Permute(Layer):
    blocks = ("permute_param",)

    def _order(self, shape: Shape) -> list[int]:
        given = list(self.param.order)
        order = given + [axis for axis in range(len(shape)) if axis not in given]
        require(
            len(order) == len(shape),
            f"permute_param.order {given} does not fit a bottom that is {describe(shape)}",
        )
        return order

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [tuple(bottoms[0][axis] for axis in self._order(bottoms[0]))]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(Tensor.permute, *self._order(bottoms[0]))

    def onnx(self, g: Writer, x: Wire) -> str:
        return g.op("Transpose", x, perm=self._order(x.shape))


@register
class Normalize(Layer):
    """To unit length along the channels, or over a whole item; then scaled."""

    blocks = ("norm_param",)

    def declare(self, *bottoms: Shape) -> list[Blob]:
        param = self.param
        self.axes = tuple(range(1, len(bottoms[0]) if param.across_spatial else 2))
        filler = param.scale_filler if param.HasField("scale_filler") else FillerParameter(value=1)
        shape = () if param.channel_shared else bottoms[0][1:2]
        return [Blob("weight", shape, filler, "scale_filler")]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        [shape] = bottoms
        require(
            len(shape) >= 2 and self.declared[0].shape in ((), shape[1:2]),
            f"the bottom is {describe(shape)}, which does not have the layer's channels",
        )
        return [shape]

    def reads_bottom(self, index: int) -> Content | None:
        return Content.EVERY_VALUE

    def lower(self, *bottoms: Shape) -> Op:
        shape = self.declared[0].shape
        return Op(normalization.Normalize, shape, dim=self.axes, eps=self.param.eps)

    def onnx(self, g: Writer, x: Wire) -> str:
        squares = g.op("Add", g.reduce("ReduceSumSquare", x, self.axes), self.param.eps)
        weight = g.blobs[0].reshape(-1, *[1] * (x.rank - 2))
        return g.op("Mul", g.op("Div", x, g.op("Sqrt", squares)), *g.weights(weight=weight))


@register
class PriorBox(Layer):
    """Boxes around each cell of the first bottom, as shares of the second; and their variances."""

    blocks = ("prior_box_param",)
    bottom_count = (2, 2)

    def configure(self) -> None:
        param, ratios = self.param, [1.0]
        numbers = [*param.min_size, *param.max_size, *param.aspect_ratio, *param.variance]
        require(
            param.min_size and all(0 < number < math.inf for number in numbers),
            "prior_box_param needs a min_size, and positive sizes, ratios and variances",
        )
        require(
            len(param.max_size) in (0, len(param.min_size)) and len(param.variance) in (0, 1, 4),
            "give prior_box_param a max_size for each min_size or none, and 1 or 4 variances",
        )
        for ratio in param.aspect_ratio:
            if all(abs(ratio - earlier) >= 1e-6 for earlier in ratios):
                ratios += [ratio, 1 / ratio] if param.flip else [ratio]
        # Each box's width and height.
        self.sizes: list[tuple[float, float]] = []
        for index, small in enumerate(map(int, param.min_size)):
            squares = [small, *(math.sqrt(small * int(big)) for big in param.max_size[index:][:1])]
            self.sizes += [(side, side) for side in squares]
            self.sizes += [(small * root, small / root) for root in map(math.sqrt, ratios[1:])]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require(
            all(len(shape) == 4 for shape in bottoms), f"it needs images, not {listed(bottoms)}"
        )
        return [(1, 2, 4 * math.prod(bottoms[0][2:]) * len(self.sizes))]

    def stated(self, both: str, stem: str) -> tuple[float, ...] | None:
        """A width and a height, given as one number or as two."""
        param = self.param
        pair = tuple(getattr(param, f"{stem}_{side}") or getattr(param, both) for side in "wh")
        return pair if all(pair) else None

    def lower(self, *bottoms: Shape) -> Op:
        return Op(
            detection.PriorBox,
            sizes=self.sizes,
            variances=list(self.param.variance) or [0.1],
            offset=self.param.offset,
            clip=self.param.clip,
            image_size=self.stated("img_size", "img"),
            step=self.stated("step", "step"),
        )

    def onnx(self, g: Writer, cells: Wire, image: Wire) -> str:
        if all(isinstance(dim, int) for dim in (*cells.dims[2:], *image.dims[2:])):
            empties = (torch.empty(0, 0, *wire.shape[2:]) for wire in (cells, image))
            return g.op("Identity", self.lower().build()(*empties))
        param = self.param
        size, step = self.stated("img_size", "img"), self.stated("step", "step")
        extent = g.floats(size) if size else g.cast(g.tensor(g.lengths(image, 2)[::-1]))
        counts = g.cast(g.tensor(g.lengths(cells, 2)[::-1]))
        steps = g.floats(step) if step else g.op("Div", extent, counts)
        centres = g.op("Mul", g.affine(onnx_boxes.cells(g, cells), 1, param.offset), steps)
        halves = g.floats(np.array(self.sizes) / 2)
        corners = [g.op("Div", g.op(kind, centres, halves), extent) for kind in ("Sub", "Add")]
        boxes = g.op("Concat", *corners, axis=2)
        variances = g.op("Expand", g.floats(list(param.variance) or [0.1]), g.op("Shape", boxes))
        both = g.op("Concat", g.op("Clip", boxes, 0, 1) if param.clip else boxes, variances, axis=0)
        return g.reshape(both, [1, 2, -1])


@register
class DetectionOutput(Layer):
    """Rows of (image, class, score, box), by image, then class, then falling score."""

    blocks = ("detection_output_param",)
    gradient_note = "it passes no gradient back"
    bottom_count = (3, 3)
    chooses, varying_axis = True, 2

    def configure(self) -> None:
        param = self.param
        require(param.num_classes > 0, "detection_output_param.num_classes must be positive")
        require(0 < param.nms_param.eta <= 1, "nms_param.eta must be above 0 and at most 1")
        self.box_sets: int = 1 if param.share_location else param.num_classes
        self.threshold = (
            param.confidence_threshold if param.HasField("confidence_threshold") else -math.inf
        )
        for name in filter(param.HasField, _UNWRITTEN):
            glog.warn(f"{self.spec.name}: {name} writes nothing here; the detections are the top")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        offsets, scores, priors = bottoms
        count = math.prod(priors[2:]) // 4
        require(
            priors[1:] == (2, 4 * count)
            and offsets[:1] == scores[:1]
            and math.prod(offsets[1:]) == 4 * count * self.box_sets
            and math.prod(scores[1:]) == count * self.param.num_classes,
            f"offsets, scores and priors of {listed(bottoms)} do not fit num_classes",
        )
        return [(1, 1, 1, 7)]  # The number of rows is known only after a pass.

    def lower(self, *bottoms: Shape) -> Op:
        param, nms = self.param, self.param.nms_param
        codings = param.DESCRIPTOR.fields_by_name["code_type"].enum_type.values_by_number
        return Op(
            detection.DetectionOutput,
            classes=param.num_classes,
            coding=codings[param.code_type].name,
            overlap=nms.nms_threshold,
            eta=nms.eta,
            background=param.background_label_id,
            threshold=self.threshold,
            top_k=None if nms.top_k < 0 else nms.top_k,
            keep_top_k=None if param.keep_top_k < 0 else param.keep_top_k,
            use_variances=not param.variance_encoded_in_target,
        )

    def onnx(self, g: Writer, offsets: Wire, scores: Wire, priors: Wire) -> str:
        """Each class of each image has a row for each of its best boxes. A mask picks some."""
        param, nms = self.param, self.param.nms_param
        require(
            nms.eta == 1 or nms.nms_threshold <= 0.5,
            "nms_param.eta lowers the threshold box by box, which ONNX's suppression cannot",
        )
        labels = [label for label in range(param.num_classes) if label != param.background_label_id]
        require(labels, "its only class is the background, so it detects nothing")
        items, count = g.length(offsets, 0), g.length(priors, 2) // 4
        table = g.op(
            "Transpose", g.reshape(scores, [items, count, param.num_classes]), perm=[0, 2, 1]
        )
        best, order, depth = onnx_boxes.best(
            g, g.op("Gather", table, labels, axis=1), count, nms.top_k
        )
        if self.box_sets > 1:
            own = np.array(labels, np.int64)[:, None]
            order = g.op("Add", g.op("Mul", order, [self.box_sets]), own)
        decoded = g.op("Reshape", self._decoded(g, offsets, priors, count), [0, -1, 4])
        boxes = g.op("GatherND", decoded, g.op("Unsqueeze", order, [3]), batch_dims=1)

        kept = self._surviving(g, boxes, best, depth)
        if param.keep_top_k >= 0:
            ranked = g.op("Where", kept, g.op("Flatten", best), -math.inf)
            _, places, _ = onnx_boxes.best(g, ranked, depth * len(labels), param.keep_top_k)
            nothing = g.op("Expand", np.array(False), g.op("Shape", kept))
            chosen = g.op("GatherElements", kept, places, axis=1)
            kept = g.op("ScatterElements", nothing, places, chosen, axis=1)

        images, column = onnx_boxes.counting(g, items), g.op("Unsqueeze", best, [3])
        indices = g.reshape(images, [-1, 1, 1, 1]), g.floats(np.reshape(labels, (-1, 1, 1)))
        columns = [g.op("Expand", index, g.op("Shape", column)) for index in indices]
        rows = g.reshape(g.op("Concat", *columns, column, boxes, axis=3), [-1, 7])
        # If nothing is found at all, each image gets a row that says so.
        blanks = g.op("Pad", g.reshape(images, [-1, 1]), [0, 0, 0, 6], -1)
        kept = g.reshape(kept, [-1])
        is_empty = g.op("Not", g.cast(g.reduce("ReduceMax", g.cast(kept), [0]), BOOL))
        mask = g.op("Concat", kept, g.op("Expand", is_empty, [items]), axis=0)
        found = g.op("Compress", g.op("Concat", rows, blanks, axis=0), mask, axis=0)
        return g.op("Unsqueeze", found, [0, 1])

    def _decoded(self, g: Writer, offsets: Wire, priors: Wire, count: Length) -> str:
        """As (image, prior, class or 1, 4)."""
        param = self.param
        first = g.op("Reshape", g.op("Slice", priors, [0], [1], [0]), [2, -1, 1, 4])
        corners, variances = (g.op("Gather", first, [index]) for index in (0, 1))
        deltas = g.reshape(offsets, [g.length(offsets, 0), count, self.box_sets, 4])
        deltas = deltas if param.variance_encoded_in_target else g.op("Mul", deltas, variances)
        if param.code_type == param.CENTER_SIZE:
            return onnx_boxes.moved(g, corners, deltas)
        if param.code_type == param.CORNER_SIZE:
            sizes = g.op(
                "Sub", onnx_boxes.part(g, corners, 2, 4), onnx_boxes.part(g, corners, 0, 2)
            )
            deltas = g.op("Mul", deltas, g.op("Concat", sizes, sizes, axis=-1))
        return g.op("Add", corners, deltas)

    def _surviving(self, g: Writer, boxes: str, scores: str, depth: Length) -> str:
        """A mask of (image, class and rank). Classes go in as a batch, each with its boxes."""
        # ONNX would turn a box that is inside out round, where Caffe gives it no area.
        first = onnx_boxes.part(g, boxes, 0, 2)
        upright = g.op(
            "Concat", first, g.op("Max", first, onnx_boxes.part(g, boxes, 2, 4)), axis=-1
        )
        lists = g.reshape(scores, [-1, 1, depth])
        selected = g.op(
            "NonMaxSuppression",
            g.reshape(upright, [-1, depth, 4]),
            lists,
            [depth],
            g.floats([min(self.param.nms_param.nms_threshold, 1)]),
            g.floats([self.threshold]),
        )
        marks = g.op("Expand", 1, g.op("Gather", g.op("Shape", selected), [0]))
        mask = g.op("ScatterND", g.op("ConstantOfShape", g.op("Shape", lists)), selected, marks)
        return g.cast(g.op("Reshape", mask, g.op("Shape", g.op("Flatten", scores))), BOOL)
