"""AMSoftmax's layers, from happynear/caffe-windows."""

import math
from collections.abc import Sequence

from torch import Tensor

from caffelike.errors import require, require_choice
from caffelike.forks.counts import Counting
from caffelike.forks.faces.nn import (
    UNIT_EPS,
    Margin,
    UnitLinear,
    scale_vectors,
    to_unit,
    unit_features,
)
from caffelike.forks.sequences.layers import Reverse
from caffelike.formats.blobs import Shape
from caffelike.layers.base import Content, Layer, Point, Reads, four_axes, register_variant
from caffelike.layers.dense import InnerProduct
from caffelike.layers.indices import Indices
from caffelike.layers.onnx_writer import Wire, Writer
from caffelike.layers.op import Op


class Flip(Reverse):
    blocks = ("flip_param",)

    def axes(self, shape: Shape) -> list[int]:
        four_axes(shape)
        flips = {2: self.param.flip_height, 3: self.param.flip_width}
        return [axis for axis in range(2, len(shape)) if flips[axis]]


@register_variant("Normalize", lambda spec: spec.HasField("normalize_param"))
@register_variant("Normalize", lambda spec: not spec.HasField("norm_param"), dialect="amsoftmax")
class UnitNormalize(Layer):
    """To unit length along the channels. Unlike SSD's, it learns no scale. A second top has the
    lengths."""

    blocks = ("normalize_param",)
    gradient_note = "without bp_norm, its second top passes no gradient"
    top_count = (1, 2)
    reads = Reads(top=Content.EVERY_VALUE)

    def configure(self) -> None:
        require_choice("normalize_param.normalize_type", self.param.normalize_type, ("L1", "L2"))
        self.order = int(self.param.normalize_type[1])

    def top_shapes(self, features: Shape) -> list[Shape]:
        require(len(features) > 1, "it needs a channel axis")
        items, _, *sizes = shape = four_axes(features)
        return [shape, (items, 1, *sizes)][: len(self.spec.top)]

    def lower(self, *bottoms: Shape) -> Op:
        has_two, detaches = len(self.spec.top) == 2, not self.param.bp_norm
        return Op(unit_features, order=self.order, with_lengths=has_two, detach_lengths=detaches)

    def onnx(self, g: Writer, x: Wire) -> list[Wire]:
        y = g.with_four_axes(x)
        sums = g.reduce("ReduceL1" if self.order == 1 else "ReduceSumSquare", y, [1]) + UNIT_EPS
        lengths = sums if self.order == 1 else g.op("Sqrt", sums)
        return [y / lengths, lengths][: len(self.spec.top)]


class ChannelScale(Layer):
    """Multiplies each vector along the channels by its own factor, such as its earlier length."""

    reads = Reads(Content.EVERY_VALUE)

    def top_shapes(self, shape: Shape, factors: Shape) -> list[Shape]:
        fits = len(shape) > 1 and math.prod(factors) * shape[1] == math.prod(shape)
        require(fits, "it takes vectors along the channels, and a factor for each")
        return [shape]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(scale_vectors)

    def onnx(self, g: Writer, x: Wire, factors: Wire) -> Wire:
        return x * g.reshape(factors, [g.length(x, 0), 1, *g.lengths(x, 2)])


@register_variant("InnerProduct", lambda spec: spec.inner_product_param.normalize)
class UnitInnerProduct(InnerProduct):
    gradient_note = "its weights are scaled to length 1, which their gradient does not see"
    replayable = suits_bfloat16 = False

    def configure(self) -> None:
        super().configure()
        require(not self.param.transpose, "inner_product_param.normalize cannot go with transpose")

    def _linear(self, kind: type) -> Op:
        return super()._linear(UnitLinear)

    def surrogate(self, point: Point, bottoms: Sequence[Tensor]) -> list[Tensor]:
        return super().surrogate(point, [bottoms[0].flatten(self.param.axis)])

    def onnx(self, g: Writer, x: Wire) -> Wire:
        g.blobs[0] = to_unit(g.blobs[0])
        return super().onnx(g, x)


class LabelSpecificAdd(Counting):
    """In TRAIN, it adds the margin to each label's score. A second top shows the margin."""

    top_count = (1, 2)
    runs_in_place = has_modes = chooses = True
    replayable = False

    def ignored_fields(self) -> list[str]:
        unread = ["label_specific_add_param.transform_test"] if self.param.transform_test else []
        return super().ignored_fields() + unread

    def top_shapes(self, scores: Shape, labels: Shape) -> list[Shape]:
        fits = len(scores) > 1 and math.prod(labels) == scores[0]
        require(fits, "it takes scores and a label for each item")
        return [scores, (1,)][: len(self.spec.top)]

    def indices(self, *bottoms: Shape) -> Indices | None:
        of = f"classes of {self.spec.bottom[0]!r}; check num_output"
        return Indices(1, math.prod(bottoms[0][1:]), "label", of) if self.in_train_phase else None

    def lower(self, *bottoms: Shape) -> Op:
        param, with_bias = self.param, len(self.spec.top) == 2
        if not param.HasField("bias_base"):
            return Op(Margin, param.bias, with_bias=with_bias)
        annealing = param.bias_gamma, param.bias_power, param.bias_min, param.bias_max
        return Op(Margin, param.bias_base, annealing, param.iteration, with_bias=with_bias)

    def onnx(self, g: Writer, scores: Wire, labels: Wire) -> list[Wire]:
        require(not self.in_train_phase, "with phase: TRAIN it has no ONNX form")
        return [scores, *(g.op("Identity", g.floats([0])) for _ in self.spec.top[1:])]
