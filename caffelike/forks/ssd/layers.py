"""SSD's layers for inference."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from caffelike import glog
from caffelike.devices import profile
from caffelike.errors import require
from caffelike.forks import onnx_boxes
from caffelike.forks.ssd import nn as modules
from caffelike.forks.ssd.data.results import ResultWriter, writer_for
from caffelike.formats import blobs
from caffelike.formats.blobs import Shape
from caffelike.formats.schema import FillerParameter, LayerParameter, LayerState
from caffelike.layers.base import Blob, Content, Layer, Reads, register_variant, require_images
from caffelike.layers.onnx_writer import BOOL, Length, Wire, Writer
from caffelike.layers.op import Op, is_tracing
from caffelike.randomness.generators import Randomness


def enum_name(param: Any, field: str) -> str:
    values = param.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return str(values[getattr(param, field)].name)


def require_fitting(bottoms: Sequence[Shape], classes: int, box_sets: int) -> None:
    """Offsets, scores and priors; and perhaps the scores and offsets of RefineDet's first stage."""
    offsets, scores, priors, *first_stage = bottoms
    count = math.prod(priors[2:]) // 4
    widths = zip([offsets, scores, *first_stage], [4 * box_sets, classes, 2, 4], strict=False)
    require(
        priors[1:] == (2, 4 * count)
        and all(s[:1] == offsets[:1] and math.prod(s[1:]) == count * width for s, width in widths),
        "the offsets, scores and priors do not fit num_classes",
    )


class Permute(Layer):
    def order(self, shape: Shape) -> list[int]:
        given = list(self.param.order)
        order = given + [axis for axis in range(len(shape)) if axis not in given]
        require(len(order) == len(shape), f"permute_param.order {given} does not fit")
        return order

    def top_shapes(self, shape: Shape) -> list[Shape]:
        return [tuple(shape[axis] for axis in self.order(shape))]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(Tensor.permute, *self.order(bottoms[0]))

    def onnx(self, g: Writer, x: Wire) -> Wire:
        return g.op("Transpose", x, perm=self.order(x.shape))


class Normalize(Layer):
    """To unit length along the channels, or over a whole item; then scaled."""

    reads = Reads(Content.EVERY_VALUE)

    def declare(self, *bottoms: Shape) -> list[Blob]:
        param = self.param
        self.axes = tuple(range(1, len(bottoms[0]) if param.across_spatial else 2))
        filler = param.scale_filler if param.HasField("scale_filler") else FillerParameter(value=1)
        shape = () if param.channel_shared else bottoms[0][1:2]
        return [Blob("weight", shape, filler, "scale_filler")]

    def top_shapes(self, shape: Shape) -> list[Shape]:
        fits = len(shape) >= 2 and self.declared[0].shape in ((), shape[1:2])
        require(fits, "it needs a channel axis that fits its scale")
        return [shape]

    def lower(self, *bottoms: Shape) -> Op:
        shape = self.declared[0].shape
        return Op(modules.Normalize, shape, dim=self.axes, eps=self.param.eps)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        [weight] = g.weights(weight=g.blobs[0].reshape(-1, *[1] * (x.rank - 2)))
        return x / g.op("Sqrt", g.reduce("ReduceSumSquare", x, self.axes) + self.param.eps) * weight


class PriorBox(Layer):
    """Boxes around each cell of the first bottom, as shares of the second; and their variances."""

    bottom_count = (2, 2)
    reads_values = False
    doubled = False

    def configure(self) -> None:
        param, ratios = self.param, [1.0]
        self.clips = param.clip if param.HasField("clip") else self.doubled  # As in TextBoxes.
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
        self.boxes = list(map(int, param.min_size)), list(map(int, param.max_size)), ratios[1:]
        self.sizes = modules.PriorBox(*self.boxes).sizes

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require_images(*bottoms)
        each = len(self.sizes) * (2 if self.doubled else 1)
        return [(1, 2, 4 * math.prod(bottoms[0][2:]) * each)]

    def stated(self, both: str, stem: str) -> tuple[float, ...] | None:
        """A width and a height, given as one number or as two."""
        param = self.param
        pair = tuple(getattr(param, f"{stem}_{side}") or getattr(param, both) for side in "wh")
        return pair if all(pair) else None

    def lower(self, *bottoms: Shape) -> Op:
        self.planes = [shape[2:] for shape in bottoms]
        return Op(
            modules.PriorBox,
            *self.boxes,
            variances=tuple(self.param.variance) or (0.1,),
            offset=self.param.offset,
            clip=self.clips,
            image_size=self.stated("img_size", "img"),
            step=self.stated("step", "step"),
            doubled=self.doubled,
        )

    def build(self, op: Op, randomness: Randomness) -> nn.Module:
        return _StoredPriors(self.planes, *op.args, **op.kwargs)

    def onnx(self, g: Writer, cells: Wire, image: Wire) -> Wire:
        if all(isinstance(dim, int) for dim in (*cells.dims[2:], *image.dims[2:])):
            empties = (torch.empty(0, 0, *wire.shape[2:]) for wire in (cells, image))
            return g.op("Identity", self.lower(cells.shape, image.shape).build()(*empties))
        param = self.param
        size, step = self.stated("img_size", "img"), self.stated("step", "step")
        extent = g.floats(size) if size else g.cast(g.tensor(g.lengths(image, 2)[::-1]))
        counts = g.cast(g.tensor(g.lengths(cells, 2)[::-1]))
        steps = g.floats(step) if step else extent / counts
        lower = [0, 0.5] if self.doubled else [0]
        shifts = np.array([(0, down) for _ in self.sizes for down in lower]) + param.offset
        centres = (onnx_boxes.cells(g, cells) + g.floats(shifts)) * steps
        halves = g.floats(np.repeat(self.sizes, len(lower), axis=0) / 2)
        boxes = g.op("Concat", (centres - halves) / extent, (centres + halves) / extent, axis=2)
        variances = g.op("Expand", g.floats(list(param.variance) or [0.1]), g.op("Shape", boxes))
        both = g.op("Concat", g.op("Clip", boxes, 0, 1) if self.clips else boxes, variances, axis=0)
        return g.reshape(both, [1, 2, -1])


class _StoredPriors(modules.PriorBox):
    """Works out the priors of the declared planes once, and copies nothing from the host."""

    bits: Tensor

    def __init__(self, planes: list[Shape], *boxes: Any, **settings: Any) -> None:
        super().__init__(*boxes, **settings)
        self.planes = planes
        empties = (torch.empty(0, 0, *plane, dtype=torch.float32) for plane in planes)
        # As integers, so that `half()` does not round them.
        self.register_buffer("bits", super().forward(*empties).view(torch.int32), persistent=False)

    def forward(self, cells: Tensor, image: Tensor) -> Tensor:
        is_plain = cells.dtype == torch.float32 and not is_tracing()
        if is_plain and [cells.shape[2:], image.shape[2:]] == self.planes:
            return self.bits.view(torch.float32).clone()
        return super().forward(cells, image)

    def floats(self, values: Any, device: torch.device) -> Tensor:
        if is_tracing() or profile(device).free_read_back:
            return super().floats(values, device)
        if isinstance(values, Sequence):
            return torch.stack([self.floats(value, device) for value in values])
        return torch.full((), values, dtype=torch.float32, device=device)


@register_variant("PriorBox", dialect="textboxes")
class TextBoxesPriorBox(PriorBox):
    doubled = True


class DetectionOutput(Layer):
    """Rows of (image, class, score, box), by image, then class, then falling score."""

    gradient_note = "it passes no gradient back"
    bottom_count = (3, 4)  # The fourth is the image, which the fork draws on.
    chooses, varying_axis = True, 2
    is_refined = clips = False

    @staticmethod
    def edit_for_deploy(spec: LayerParameter) -> None:
        if spec.detection_output_param.HasField("save_output_param"):  # It names the test set.
            spec.detection_output_param.ClearField("save_output_param")

    def configure(self) -> None:
        param = self.param
        require(param.num_classes > 0, "detection_output_param.num_classes must be positive")
        require(0 < param.nms_param.eta <= 1, "nms_param.eta must be above 0 and at most 1")
        self.box_sets: int = 1 if param.share_location else param.num_classes
        self.threshold = (
            param.confidence_threshold if param.HasField("confidence_threshold") else -math.inf
        )
        self.labels = [c for c in range(param.num_classes) if c != param.background_label_id]
        if param.visualize:
            glog.warn(f"{self.spec.name}: visualize shows and writes nothing here")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        read = bottoms if self.is_refined else bottoms[:3]
        require_fitting(read, self.param.num_classes, self.box_sets)
        return [(1, 1, 1, 7)]  # The number of rows is known only after a pass.

    def lower(self, *bottoms: Shape) -> Op:
        param, nms = self.param, self.param.nms_param
        return Op(
            modules.DetectionOutput,
            classes=param.num_classes,
            coding=enum_name(param, "code_type"),
            overlap=nms.nms_threshold,
            eta=nms.eta,
            background=param.background_label_id,
            threshold=self.threshold,
            top_k=None if nms.top_k < 0 else nms.top_k,
            keep_top_k=None if param.keep_top_k < 0 else param.keep_top_k,
            use_variances=not param.variance_encoded_in_target,
            clip=self.clips,
            objectness=param.objectness_score if self.is_refined and bottoms[3:] else None,
        )

    def build(self, op: Op, randomness: Randomness) -> nn.Module:
        saving = self.param.save_output_param
        saves = self.param.HasField("save_output_param")
        writer = saves and writer_for(saving, self.labels, self.paths, self.spec.name)
        return _SavingDetectionOutput(writer, **op.kwargs) if writer else op.build()

    def state_in(self, module: nn.Module) -> LayerState | None:
        if not isinstance(module, _SavingDetectionOutput):
            return None
        source = self.param.save_output_param.name_size_file
        return LayerState(source=source, carried=map(blobs.packed, module.writer.waiting))

    def restore_in(self, module: Any, state: LayerState) -> None:
        require(len(state.carried) < len(module.writer.images), "there were more test images")
        module.writer.waiting = [blobs.to_array(blob).reshape(-1, 6) for blob in state.carried]

    def onnx(self, g: Writer, offsets: Wire, scores: Wire, priors: Wire, *others: Wire) -> Wire:
        """Each class of each image has a row for each of its best boxes. A mask picks some."""
        param, nms = self.param, self.param.nms_param
        require(
            nms.eta == 1 or nms.nms_threshold <= 0.5,
            "nms_param.eta lowers the threshold box by box, which ONNX's suppression cannot",
        )
        labels, first_stage = self.labels, others if self.is_refined else ()
        require(labels, "its only class is the background, so it detects nothing")
        items, count = g.length(offsets, 0), g.length(priors, 2) // 4
        table = g.reshape(scores, [items, count, param.num_classes])
        if first_stage:
            objectness = g.reshape(first_stage[0], [items, count, 2])[..., 1:]
            is_background = g.op("Less", objectness, g.floats([param.objectness_score]))
            table = g.op("Where", is_background, g.floats(np.arange(param.num_classes) == 0), table)
        by_class = g.op("Gather", g.op("Transpose", table, perm=[0, 2, 1]), labels, axis=1)
        best, order, depth = onnx_boxes.best(g, by_class, count, nms.top_k)
        if self.box_sets > 1:
            order = order * g.tensor([self.box_sets]) + g.tensor(np.array(labels)[:, None])
        first = g.op("Reshape", g.op("Slice", priors, [0], [1], [0]), [2, -1, 1, 4])
        moved, variances = (g.op("Gather", first, [index]) for index in (0, 1))
        for stage, sets in [*((stage, 1) for stage in first_stage[1:]), (offsets, self.box_sets)]:
            moved = self._moved(g, moved, g.reshape(stage, [items, count, sets, 4]), variances)
        width, classes = 4 * self.box_sets, param.num_classes
        decoded = g.op("Reshape", moved, [0, -1, width])
        decoded = g.op("Clip", decoded, 0, 1) if self.clips else decoded
        onnx_boxes.offer(g, offsets, count, boxes=(decoded, width), scores=(table, classes))
        places = g.op("Tile", g.op("Reshape", order, [0, -1, 1]), [1, 1, 4])
        boxes = g.op("GatherElements", g.op("Reshape", moved, [0, -1, 4]), places, axis=1)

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
        boxes = g.op("Clip", boxes, 0, 1) if self.clips else boxes
        heads = g.reshape(g.op("Concat", *columns, column, axis=3), [-1, 3])
        rows = g.op("Concat", heads, g.reshape(boxes, [-1, 4]), axis=1)
        blanks = g.floats(np.full((1, 7), -1)) if self.clips else onnx_boxes.blank_rows(g, items)
        kept = g.reshape(kept, [-1])
        is_empty = g.op("Not", g.cast(g.reduce("ReduceMax", g.cast(kept), [0]), BOOL))
        mask = g.op("Concat", kept, g.op("Expand", is_empty, [1 if self.clips else items]), axis=0)
        found = g.op("Compress", g.op("Concat", rows, blanks, axis=0), mask, axis=0)
        return g.op("Unsqueeze", found, [0, 1])

    def _moved(self, g: Writer, corners: Wire, deltas: Wire, variances: Wire) -> Wire:
        """As (image, prior, class or 1, 4)."""
        param = self.param
        deltas = deltas if param.variance_encoded_in_target else deltas * variances
        if param.code_type == param.CENTER_SIZE:
            return onnx_boxes.moved(g, corners, deltas)
        if param.code_type == param.CORNER_SIZE:
            deltas *= g.op("Concat", *[onnx_boxes.sides(corners)] * 2, axis=-1)
        return corners + deltas

    def _surviving(self, g: Writer, boxes: Wire, scores: Wire, depth: Length) -> Wire:
        """A mask of (image, class and rank). Classes go in as a batch, each with its boxes."""
        lists, values = g.reshape(boxes, [-1, depth, 4]), g.reshape(scores, [-1, 1, depth])
        likely = g.cast(g.op("Greater", values, self.threshold))
        # In Caffe, a box that is flat or inside out overlaps nothing. Runtimes differ on that.
        has_area = g.cast(g.op("Greater", g.reduce("ReduceMin", onnx_boxes.sides(lists), [2]), 0))
        taken = likely * g.reshape(has_area, [-1, 1, depth])
        overlap = min(self.param.nms_param.nms_threshold, 1)
        selected = onnx_boxes.suppress(g, lists, taken, depth, overlap, depth)
        marks = g.op("Expand", g.floats([1]), g.op("Gather", g.op("Shape", selected), [0]))
        mask = g.op("ScatterND", likely - taken, selected, marks)
        return g.cast(g.op("Reshape", mask, g.op("Shape", g.op("Flatten", scores))), BOOL)


class _SavingDetectionOutput(modules.DetectionOutput):
    def __init__(self, writer: ResultWriter, **settings: Any) -> None:
        super().__init__(**settings)
        self.writer = writer

    def forward(self, offsets: Tensor, scores: Tensor, priors: Tensor, *others: Tensor) -> Tensor:
        top = super().forward(offsets, scores, priors, *others)
        rows = top[0, 0].float().cpu().numpy()
        for image in range(len(offsets)):
            self.writer.add(rows[(rows[:, 0] == image) & (rows[:, 1] != -1), 1:])
        return top


@register_variant(
    "DetectionOutput",
    lambda spec: len(spec.bottom) > 4 or spec.detection_output_param.HasField("objectness_score"),
)
@register_variant("DetectionOutput", dialect="refinedet")
class RefineDetDetectionOutput(DetectionOutput):
    bottom_count, is_refined = (3, 5), True


@register_variant("DetectionOutput", dialect="textboxes")
class TextBoxesDetectionOutput(DetectionOutput):
    clips = True
