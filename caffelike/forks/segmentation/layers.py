"""SegNet's unpooling and class weights, and DeepLab's interpolation, scores and MAT files."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from caffelike.data import lists
from caffelike.errors import error_context, require
from caffelike.files import expand_home, write_whole
from caffelike.forks.counts import Counting
from caffelike.forks.segmentation import nn as modules
from caffelike.forks.segmentation.nn import interpolate, unpool, unpooled_size, zoomed_size
from caffelike.formats.blobs import Array, Shape
from caffelike.formats.schema import LayerParameter
from caffelike.layers.base import (
    MANY,
    Content,
    Impure,
    Layer,
    Reads,
    four_axes,
    register_variant,
    require_images,
)
from caffelike.layers.indices import Indices
from caffelike.layers.losses import Accuracy, SoftmaxWithLoss
from caffelike.layers.onnx_writer import END, INT64, Wire, Writer
from caffelike.layers.op import Op
from caffelike.randomness.generators import Randomness


class Upsample(Layer):
    """Puts each value where the second bottom, a mask from MAX pooling, says that it came from."""

    reads = Reads(Content.VALUES, except_bottom=0)

    def configure(self) -> None:
        param = self.param
        size = param.upsample_h, param.upsample_w
        require(any(size) == all(size), "give both upsample_h and upsample_w, or neither")
        self.size: Shape | None = size if any(size) else None
        self.scale = param.scale_h or param.scale, param.scale_w or param.scale
        self.cut = int(param.pad_out_h), int(param.pad_out_w)

    def top_shapes(self, values: Shape, mask: Shape) -> list[Shape]:
        require(len(values) == 4 and values == mask, "it takes images and a mask of their shape")
        size = self.size or unpooled_size(values[2:], self.scale, self.cut)
        require(min(size) > 0, "upsample_param.scale must be positive")
        return [(*values[:2], *size)]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(unpool, size=self.size, scale=self.scale, cut=self.cut)

    def indices(self, *bottoms: Shape) -> Indices:
        area = math.prod(self.top_shapes(*bottoms)[0][2:])
        return Indices(1, area, "mask index", "places of a plane; set upsample_h and upsample_w")

    def onnx(self, g: Writer, values: Wire, mask: Wire) -> Wire:
        """MaxUnpool counts its indices over the whole batch, and few runtimes have it."""
        planes, sizes = g.lengths(values, 0, 2), g.lengths(values, 2)
        height, width = self.size or unpooled_size(sizes, self.scale, self.cut)
        zeros = g.op("ConstantOfShape", [*planes, height * width])
        places = g.cast(g.flatten(mask, 2), INT64)
        filled = g.op("ScatterElements", zeros, places, g.flatten(values, 2), axis=2)
        return g.reshape(filled, [*planes, height, width])


class Interp(Layer):
    """Bilinear, from corner to corner. A second bottom gives only its size."""

    def configure(self) -> None:
        param = self.param
        require(max(param.pad_beg, param.pad_end) <= 0, "pad_beg and pad_end cannot be positive")
        require(min(param.zoom_factor, param.shrink_factor) > 0, "its factors must be positive")
        factors = param.HasField("zoom_factor") + param.HasField("shrink_factor")
        goes_by_factor = factors == 1 or (factors and not param.HasField("height"))
        self.size: Shape | None = None if goes_by_factor else (param.height, param.width)
        self.factors = {"zoom": param.zoom_factor, "shrink": param.shrink_factor}
        self.cut = -param.pad_beg, -param.pad_end

    def _top_size(self, size: Sequence[Any]) -> Sequence[Any]:
        return self.size or zoomed_size([side - sum(self.cut) for side in size], **self.factors)

    def top_shapes(self, shape: Shape, pattern: Shape | None = None) -> list[Shape]:
        require_images(shape, shape if pattern is None else pattern)
        size = pattern[2:] if pattern else self._top_size(shape[2:])
        is_left = min(shape[2:]) > sum(self.cut)
        require(is_left and min(size) > 0, "interp_param needs a factor, or a size, that fits")
        return [(*shape[:2], *size)]

    def lower(self, *bottoms: Shape) -> Op:
        size = self.size if len(bottoms) == 1 else None
        return Op(interpolate, size=size, **self.factors, cut=self.cut)

    def onnx(self, g: Writer, x: Wire, pattern: Wire | None = None) -> Wire:
        size = g.lengths(pattern, 2) if pattern else self._top_size(g.lengths(x, 2))
        lengths, (start, end) = [*g.lengths(x, 0, 2), *size], self.cut
        x = g.op("Slice", x, [start] * 2, [-end or END] * 2, [2, 3]) if start or end else x
        modes = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
        return g.op("Resize", x, None, None, lengths, **modes)


@register_variant("SoftmaxWithLoss", lambda spec: spec.loss_param.weight_by_label_freqs)
class WeightedSoftmaxWithLoss(SoftmaxWithLoss):
    """The divisor still counts labels, not their weights."""

    def top_shapes(self, scores: Shape, labels: Shape) -> list[Shape]:
        given, count = len(self.spec.loss_param.class_weighting), self.class_axis(scores)[1]
        require(
            given == count, f"give a loss_param.class_weighting for each of the {count} classes"
        )
        return super().top_shapes(scores, labels)

    def constants(self, scores: Shape) -> dict[str, Tensor]:
        return {"class_weights": torch.tensor(list(self.spec.loss_param.class_weighting))}


def _counts_void(spec: LayerParameter) -> bool:
    is_segnets = spec.top[1:] == ["per_class_accuracy"]
    return is_segnets and not spec.accuracy_param.HasField("ignore_label")


@register_variant("Accuracy", _counts_void)
class SegNetAccuracy(Accuracy):
    """SegNet's nets tell only their loss to ignore the void label, which follows the classes."""

    def indices(self, *bottoms: Shape) -> Indices:
        rule = super().indices(*bottoms)
        return rule._replace(count=rule.count + 1)

    def lower(self, *bottoms: Shape) -> Op:
        axis = self.param.axis % len(bottoms[0])
        return Op(modules.accuracy_with_void, k=self.param.top_k, axis=axis)


@register_variant("SoftmaxWithLoss", lambda spec: spec.HasField("softmaxloss_param"))
class DeepLabSoftmaxWithLoss(SoftmaxWithLoss):
    """The first DeepLab has a block of its own for ignore_label."""

    blocks = (*SoftmaxWithLoss.blocks, "softmaxloss_param")

    def configure(self) -> None:
        super().configure()
        labels = set(self.spec.softmaxloss_param.ignore_label)
        require(not self.spec.HasField("loss_param"), "give loss_param or softmaxloss_param")
        require(len(labels) < 2, "softmaxloss_param.ignore_label may name only one label")
        self.ignored = min(labels, default=None)


class SegAccuracy(Counting):
    """Its top has the pixel accuracy, the classes' mean recall and their mean IoU."""

    chooses = True
    gradient_count = 0

    def ignored_fields(self) -> list[str]:
        unread = ["seg_accuracy_param.metric"] if self.param.HasField("metric") else []
        return super().ignored_fields() + unread

    def top_shapes(self, scores: Shape, labels: Shape) -> list[Shape]:
        fits = len(scores) > 1 and four_axes(labels) == four_axes((scores[0], 1, *scores[2:]))
        require(fits, "it takes scores and a label for each pixel")
        return [(1, 1, 1, 3)]

    def carried_size(self, module: Any) -> int:
        return int(module.classes**2)

    def indices(self, *bottoms: Shape) -> Indices | None:
        classes = bottoms[0][1]
        beyond = {label for label in self.param.ignore_label if not 0 <= label < classes}
        of = f"classes of {self.spec.bottom[0]!r}; check num_output, or set ignore_label"
        rule = Indices(1, classes, "label", of, min(beyond, default=None))
        return rule if len(beyond) < 2 else None

    def lower(self, *bottoms: Shape) -> Op:
        ignored, resets = tuple(self.param.ignore_label), self.param.reset
        return Op(modules.SegAccuracy, bottoms[0][1], ignored=ignored, resets=resets)


_HEADER = b"MATLAB 5.0 MAT-file".ljust(124) + b"\0\1IM"
_INT8, _INT32, _UINT32, _SINGLE, _MATRIX = 1, 5, 6, 7, 14


class MatWrite(Impure):
    """Writes each bottom to PREFIX + NAME_blob_N.mat. `source` has a NAME for each pass."""

    bottom_count, top_count = (1, MANY), (0, 0)
    positive_fields = ("period",)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        for shape in bottoms:
            four_axes(shape)
        return []

    def start(self, randomness: Randomness, device: torch.device) -> None:
        require(
            randomness.ranks == 1 or not self.training, "MatWrite cannot train on several ranks"
        )
        self.passes, self.names = 0, list[str]()
        if self.param.HasField("source"):
            with error_context("mat_write_param.source"):
                lines = lists.numbered_lines(self.paths.find(self.param.source))
                self.names = [line.split()[0][: -self.param.strip or None] for _, line in lines]
            require(all(self.names), "mat_write_param.strip leaves nothing of a name")

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        number, self.passes = self.passes, self.passes + 1
        if number % self.param.period:
            return []
        require(
            number < len(self.names) or not self.names,
            f"mat_write_param.source has names for only {len(self.names)} passes",
        )
        stem = expand_home(self.param.prefix) + (
            self.names[number] if self.names else f"iter_{number}"
        )
        for index, bottom in enumerate(bottoms):
            values = bottom.detach().reshape(four_axes(tuple(bottom.shape))).float().cpu().numpy()
            write_whole({f"{stem}_blob_{index}.mat": _mat_file("data", values.T)})
        return []


def _mat_file(name: str, values: Array) -> list[bytes]:
    """A MAT file of level 5 with one variable, in single precision."""
    matrix = (
        _element(_UINT32, struct.pack("<II", _SINGLE, 0))
        + _element(_INT32, struct.pack(f"<{values.ndim}i", *values.shape))
        + _element(_INT8, name.encode())
        + _element(_SINGLE, values.astype("<f4", copy=False).tobytes("F"))
    )
    return [_HEADER, _element(_MATRIX, matrix)]


def _element(kind: int, content: bytes) -> bytes:
    return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8)
