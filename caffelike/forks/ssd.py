"""SSD's layers for inference."""

import math

import numpy as np
import torch
from torch import Tensor

from caffelike import glog
from caffelike.errors import require
from caffelike.forks.boxes import best_first, moved, suppress
from caffelike.formats.blobs import Array, Shape, describe
from caffelike.formats.schema import FillerParameter
from caffelike.layers.base import Blob, Layer, Trait, listed, register

_UNWRITTEN = ("save_output_param", "visualize", "save_file")


@register
class Permute(Layer):
    blocks = ("permute_param",)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        [shape], given = bottoms, list(self.param.order)
        self.order = given + [axis for axis in range(len(shape)) if axis not in given]
        require(
            len(self.order) == len(shape),
            f"permute_param.order {given} does not fit a bottom that is {describe(shape)}",
        )
        return [tuple(shape[axis] for axis in self.order)]

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.order)


@register
class Normalize(Layer):
    """To unit length along the channels, or over a whole item; then scaled."""

    blocks = ("norm_param",)

    def declare(self, *bottoms: Shape) -> list[Blob]:
        param = self.param
        filler = param.scale_filler if param.HasField("scale_filler") else FillerParameter(value=1)
        shape = () if param.channel_shared else bottoms[0][1:2]
        return [Blob("weight", shape, filler, "scale_filler")]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        [shape] = bottoms
        require(
            len(shape) >= 2 and self.declared[0].shape in ((), shape[1:2]),
            f"the bottom is {describe(shape)}, which does not have the layer's channels",
        )
        self.axes = list(range(1, len(shape) if self.param.across_spatial else 2))
        return [shape]

    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.EVERY_VALUE

    def forward(self, x: Tensor) -> Tensor:
        lengths: Tensor = (x.square().sum(self.axes, keepdim=True) + self.param.eps).sqrt()
        return x / lengths * self.blobs()[0].reshape(-1, *[1] * (x.ndim - 2))


@register
class PriorBox(Layer):
    """Boxes around each cell of the first bottom, as shares of the second; and their variances."""

    blocks = ("prior_box_param",)
    bottom_count = (2, 2)
    is_recordable = False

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
        self.cells, self.image = bottoms[0][2:], bottoms[1][2:]
        return [(1, 2, 4 * math.prod(self.cells) * len(self.sizes))]

    def stated(self, both: str, stem: str) -> tuple[float, ...] | None:
        """A width and a height, given as one number or as two."""
        param = self.param
        pair = tuple(getattr(param, f"{stem}_{side}") or getattr(param, both) for side in "wh")
        return pair if all(pair) else None

    def priors(self) -> Array:
        image = np.array(self.stated("img_size", "img") or self.image[::-1])
        step = np.array(self.stated("step", "step") or image / self.cells[::-1])
        rows, columns = np.indices(self.cells).reshape(2, -1, 1)
        centres = (np.stack([columns, rows], -1) + self.param.offset) * step
        halves = np.array(self.sizes) / 2
        boxes = np.concatenate([(centres - halves) / image, (centres + halves) / image], -1).ravel()
        variances = np.resize(list(self.param.variance) or [0.1], boxes.size)
        return np.array([[boxes.clip(0, 1) if self.param.clip else boxes, variances]], np.float32)

    def forward(self, cells: Tensor, image: Tensor) -> Tensor:
        return torch.from_numpy(self.priors()).to(cells)


@register
class DetectionOutput(Layer):
    """Rows of (image, class, score, box), by image, then class, then falling score."""

    blocks = ("detection_output_param",)
    gradient_note = "it passes no gradient back"
    bottom_count = (3, 3)
    is_recordable = False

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

    def _boxes(self, offsets: Tensor, priors: Tensor) -> Tensor:
        """As (image, prior, class or 1, 4)."""
        param = self.param
        corners, variances = priors[0].reshape(2, -1, 1, 4).unbind()
        deltas = offsets.reshape(len(offsets), -1, self.box_sets, 4)
        deltas = deltas if param.variance_encoded_in_target else deltas * variances
        if param.code_type == param.CENTER_SIZE:
            return moved(corners, deltas)
        if param.code_type == param.CORNER_SIZE:
            deltas = deltas * (corners[..., 2:] - corners[..., :2]).repeat(1, 1, 2)
        return corners + deltas

    def forward(self, offsets: Tensor, scores: Tensor, priors: Tensor) -> Tensor:
        boxes = self._boxes(offsets.detach(), priors.detach()).float().cpu().numpy()
        table = scores.detach().reshape(*boxes.shape[:2], -1).float().cpu().numpy()
        rows = np.concatenate(
            [self._detect(n, *pair) for n, pair in enumerate(zip(boxes, table, strict=True))]
        )
        if not len(rows):
            rows = np.array([[image] + [-1] * 6 for image in range(len(boxes))], np.float32)
        return torch.from_numpy(rows).to(offsets)[None, None]

    def _detect(self, image: int, boxes: Array, table: Array) -> Array:
        nms, found = self.param.nms_param, [np.zeros((0, 7))]
        for label, scores in enumerate(table.T):
            if label != self.param.background_label_id:
                own = boxes[:, label % self.box_sets]
                order = best_first(scores, nms.top_k)
                order = order[scores[order] > self.threshold]
                kept = order[suppress(own[order], nms.nms_threshold, nms.eta)]
                found.append(
                    np.c_[np.tile([image, label], (len(kept), 1)), scores[kept], own[kept]]
                )
        rows = np.concatenate(found, dtype=np.float32)
        return rows[np.sort(best_first(rows[:, 2], self.param.keep_top_k))]
