"""The layers of Fast R-CNN and R-FCN. A region is a row of (image, left, top, right, bottom)."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from caffelike.errors import require
from caffelike.forks import onnx_boxes
from caffelike.forks.rcnn.nn import (
    UnscaledDropout,
    hardest_regions,
    multi_label_softmax_loss,
    psroi_pool,
    roi_pool,
    smooth_l1_loss,
    smooth_l1_losses,
    softmax_losses,
)
from caffelike.formats.blobs import Shape
from caffelike.layers.base import Content, Layer, four_axes, register_variant
from caffelike.layers.dropout import Dropout, SeededDropout
from caffelike.layers.indices import Indices
from caffelike.layers.losses import SoftmaxWithLoss, normalization_of
from caffelike.layers.onnx_writer import INT64, Length, Wire, Writer
from caffelike.layers.op import Op
from caffelike.randomness.generators import Randomness


class RegionPooling(Layer):
    chooses = True
    is_capturable = False
    bins: Shape = ()

    def top_shapes(self, features: Shape, regions: Shape) -> list[Shape]:
        fits = len(features) == 4 and math.prod(regions[1:]) == 5
        require(fits, "it takes images and rows of five values")
        return [(regions[0], features[1], *self.bins)]

    def indices(self, *bottoms: Shape) -> Indices:
        return Indices(1, bottoms[0][0], "image", "images of the batch", row=5)

    def draw_last_bottom(self, generator: torch.Generator, *bottoms: Shape) -> Tensor:
        features, regions = bottoms
        images = torch.randint(features[0], (regions[0], 1), generator=generator)
        shares = torch.rand(regions[0], 2, 2, generator=generator).sort(1).values
        corners = shares * torch.tensor(features[:1:-1]) / self.param.spatial_scale
        return torch.cat([images, corners.flatten(1)], 1).reshape(regions)


class ROIPooling(RegionPooling):
    def configure(self) -> None:
        self.bins = (self.param.pooled_h, self.param.pooled_w)
        require(all(self.bins), "roi_pooling_param needs pooled_h and pooled_w")

    def lower(self, *bottoms: Shape) -> Op:
        return Op(roi_pool, bins=self.bins, scale=self.param.spatial_scale)

    def onnx(self, g: Writer, features: Wire, regions: Wire) -> Wire:
        require(g.opset < 22, "onnxruntime has MaxRoiPool only up to --opset 21")
        settings = {"pooled_shape": list(self.bins), "spatial_scale": self.param.spatial_scale}
        return g.op("MaxRoiPool", features, g.flatten(regions, 1), **settings)


class PSROIPooling(RegionPooling):
    """Each bin averages channels of its own."""

    positive_fields = ("output_dim", "group_size", "spatial_scale")

    def top_shapes(self, features: Shape, regions: Shape) -> list[Shape]:
        super().top_shapes(features, regions)
        depth, bins = self.param.output_dim, self.param.group_size
        require(features[1] == depth * bins**2, "it takes output_dim x group_size**2 channels")
        return [(regions[0], depth, bins, bins)]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(psroi_pool, bins=self.param.group_size, scale=self.param.spatial_scale)

    def onnx(self, g: Writer, features: Wire, regions: Wire) -> Wire:
        """A bin's mean is a product with weights for its rows, and with weights for its columns."""
        bins, depth = self.param.group_size, self.param.output_dim
        (items, _, height, width), table = g.lengths(features), g.flatten(regions, 1)
        # Halves go away from zero, where Round would take them to the even side.
        rounded = g.op("Sign", table) * g.op("Floor", g.op("Abs", table) + 0.5)
        columns = self._shares(g, rounded[..., 1:2], rounded[..., 3:4], width)
        rows = self._shares(g, rounded[..., 2:3], rounded[..., 4:5], height)
        # The images lie one above another, so that a region's rows pick its image too.
        images = g.cast(table[..., :1], INT64)
        own = g.cast(g.op("Equal", images, g.cast(onnx_boxes.counting(g, items), INT64)))
        rows = g.op("Unsqueeze", rows, [2]) * g.op("Unsqueeze", own, [2])
        rows = g.op("Unsqueeze", g.op("Reshape", rows, [0, 0, items * height]), [1, 2])
        planes = g.reshape(features, [items, depth, bins, bins, height, width])
        planes = g.op("Transpose", planes, perm=[2, 3, 1, 0, 4, 5])
        planes = g.reshape(planes, [bins, bins, depth, items * height, width])
        terms = g.op("MatMul", rows, planes) * g.op("Unsqueeze", columns, [1])
        return g.op("Transpose", g.reduce("ReduceSum", terms, [4], keep=False), perm=[3, 2, 0, 1])

    def _shares(self, g: Writer, first: Wire, last: Wire, size: Length) -> Wire:
        """Along one axis, what each pixel counts towards each bin, as (bin, region, pixel)."""
        bins, scale = self.param.group_size, self.param.spatial_scale
        start, counts = first * scale, np.arange(bins).reshape(-1, 1, 1)
        step = g.op("Max", (last + 1) * scale - start, 0.1) / bins
        low, high = (g.floats(counts + end) * step + start for end in (0, 1))
        pixels = onnx_boxes.counting(g, size)
        after = g.op("Not", g.op("Less", pixels, g.op("Floor", low)))
        inside = g.cast(g.op("And", after, g.op("Less", pixels, g.op("Ceil", high))))
        return inside / g.op("Max", g.reduce("ReduceSum", inside, [2]), 1)


class SmoothL1Loss(Layer):
    """A third bottom weighs the differences, and a fourth the terms."""

    gradient_note = "its weights get no gradient"
    bottom_count = (2, 4)
    positive_fields = ("sigma",)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        fits = bottoms[0] and len(set(map(math.prod, bottoms))) == 1
        require(fits, "it takes batches of one size")
        return [()]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(smooth_l1_loss, sigma=self.param.sigma)


@register_variant(
    "Dropout",
    lambda spec: not spec.dropout_param.scale_train or spec.dropout_param.sample_weights_test,
)
class ForkDropout(Dropout):
    def configure(self) -> None:
        super().configure()
        self.in_place_keeps = {Content.SIGN}

    @property
    def pinned_mode(self) -> bool | None:
        return True if self.param.sample_weights_test else super().pinned_mode

    def lower(self, *bottoms: Shape) -> Op:
        op = super().lower(*bottoms)
        return op if self.param.scale_train else Op(UnscaledDropout, *op.args)

    def build(self, op: Op, randomness: Randomness) -> nn.Module:
        return (SeededDropout if self.param.scale_train else _SeededUnscaled)(
            self.ratio, randomness
        )

    def onnx(self, g: Writer, x: Wire) -> Wire:
        require(
            not self.param.sample_weights_test,
            "with sample_weights_test this Dropout is random, which an export cannot be",
        )
        return super().onnx(g, x) * (1 - self.ratio)


class _SeededUnscaled(UnscaledDropout, SeededDropout):
    pass


@register_variant("SoftmaxWithLoss", dialect="bottom-up-attention")
class MultiLabelSoftmaxWithLoss(SoftmaxWithLoss):
    """The labels of one position share its weight. With one label each, it is Caffe's loss."""

    def top_shapes(self, scores: Shape, labels: Shape) -> list[Shape]:
        outer, _, inner = self.class_axis(scores)
        fits = math.prod(labels) and outer * inner and math.prod(labels) % (outer * inner) == 0
        require(fits, f"the scores need a multiple of {outer * inner} labels")
        return super().top_shapes(scores, (outer, inner))

    def lower(self, *bottoms: Shape) -> Op:
        return Op(multi_label_softmax_loss, **super().lower(*bottoms).kwargs)


class SoftmaxWithLossOHEM(SoftmaxWithLoss):
    """For R-FCN's online hard example mining, a third top has each label's own loss."""

    top_count = (1, 3)

    def top_shapes(self, scores: Shape, labels: Shape) -> list[Shape]:
        return super().top_shapes(scores, labels) + ([labels] if len(self.spec.top) == 3 else [])

    def lower(self, *bottoms: Shape) -> Op:
        op = super().lower(*bottoms)
        if len(self.spec.top) < 3:
            return op
        del op.kwargs["with_probabilities"]
        return Op(softmax_losses, **op.kwargs)


class SmoothL1LossOHEM(Layer):
    """A third bottom weighs the differences. A second top has each region's own loss."""

    blocks = ("loss_param",)
    gradient_note = "its gradient leaves out the weights' factor, and only the loss passes one"
    bottom_count, top_count = (2, 3), (1, 2)

    def configure(self) -> None:
        param = self.param
        require(not param.weight_by_label_freqs, "it does not support weight_by_label_freqs")
        is_fixed = param.normalization == param.PRE_FIXED
        self.divisor = param.pre_fixed_normalizer if is_fixed else normalization_of(param, "VALID")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require(len(set(map(four_axes, bottoms))) == 1, "the bottoms' shapes differ")
        items, _, *sizes = four_axes(bottoms[0])
        return [(), (items, 1, *sizes)][: max(1, len(self.spec.top))]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(smooth_l1_losses, normalization=self.divisor, with_terms=len(self.spec.top) == 2)


class BoxAnnotatorOHEM(Layer):
    """Of regions, losses, labels and box weights, it keeps the last two where the loss is high."""

    bottom_count, top_count = (4, 4), (2, 2)
    chooses = True
    positive_fields = ("roi_per_img",)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        regions, losses, labels, weights = map(four_axes, bottoms)
        each = (weights[0], 1, *weights[2:])
        fits = losses == labels == each and regions == (each[0], 5, *each[2:])
        require(fits, "it takes regions of five values, each with a loss, a label and box weights")
        return [each, weights]

    def lower(self, *bottoms: Shape) -> Op:
        param = self.param
        return Op(hardest_regions, most=param.roi_per_img, ignore_label=param.ignore_label)
