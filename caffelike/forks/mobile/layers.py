"""Single layers from the mobile nets and other projects."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from caffelike.data import Image
from caffelike.errors import require
from caffelike.forks.mobile import nn as modules
from caffelike.forks.mobile.nn import (
    axpy,
    leaky_relu6,
    reorg,
    shuffle_channels,
    weighted_euclidean_loss,
)
from caffelike.formats.blobs import Shape
from caffelike.layers.activations import Activation
from caffelike.layers.base import (
    Blob,
    Content,
    Layer,
    Point,
    Reads,
    canonical_axis,
    register_variant,
    require_images,
)
from caffelike.layers.convolution import Convolution
from caffelike.layers.indices import Indices
from caffelike.layers.losses import Comparing
from caffelike.layers.onnx_writer import Wire, Writer
from caffelike.layers.op import Op
from caffelike.layers.readers import ImageData
from caffelike.layers.sources import Source


class ConvolutionDepthwise(Convolution):
    """A filter for each channel, whatever num_output and group say."""

    def configure(self) -> None:
        require(len(self.spec.top) == len(self.spec.bottom), "give one top for each bottom")

    def declare(self, *bottoms: Shape) -> list[Blob]:
        require_images(bottoms[0])
        self.param.num_output = self.param.group = bottoms[0][1]
        return super().declare(*bottoms)


class DepthwiseConvolution(Convolution):
    """A grouped convolution under another name."""


class ReLU6(Activation):
    reads = Reads(Content.VALUES)

    def configure(self) -> None:
        if not self.param.negative_slope:
            self.in_place_keeps = set(Content) - {Content.EVERY_VALUE}

    def lower(self, *bottoms: Shape) -> Op:
        slope = self.param.negative_slope
        return Op(leaky_relu6, slope) if slope else Op(nn.ReLU6)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        clipped, slope = g.op("Clip", x, 0, 6), self.param.negative_slope
        return clipped + g.op("Min", x, 0) * slope if slope else clipped


class ShuffleChannel(Layer):
    def top_shapes(self, shape: Shape) -> list[Shape]:
        groups = self.param.group
        fits = len(shape) > 1 and groups and shape[1] % groups == 0
        require(fits, f"shuffle_channel_param.group {groups} must divide the channels")
        return [shape]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(shuffle_channels, groups=self.param.group)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        groups = self.param.group
        grouped = g.reshape(x, [g.length(x, 0), groups, g.length(x, 1) // groups, *g.lengths(x, 2)])
        shuffled = g.op("Transpose", grouped, perm=[0, 2, 1, *range(3, x.rank + 1)])
        return g.reshape(shuffled, g.lengths(x))


class Axpy(Layer):
    """a * x + y, with one a for each channel of each item."""

    reads = Reads(Content.VALUES, except_bottom=2)

    def top_shapes(self, a: Shape, x: Shape, y: Shape) -> list[Shape]:
        fits = len(x) == 4 and x == y and a[:2] == x[:2] and math.prod(a[2:]) == 1
        require(fits, "it takes N x C factors and two blobs of N x C x H x W")
        return [x]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(axpy)

    def onnx(self, g: Writer, a: Wire, x: Wire, y: Wire) -> Wire:
        return (a if a.rank == 4 else g.reshape(a, [*g.lengths(x, 0, 2), 1, 1])) * x + y


class Reorg(Layer):
    """YOLO's. Forwards, it has the shapes of space-to-depth, but an order of its own."""

    def top_shapes(self, shape: Shape) -> list[Shape]:
        step = self.param.stride
        require(len(shape) == 4 and step, "it needs images, and a reorg_param.stride")
        fits = self.param.reverse or shape[2] % step == shape[3] % step == 0
        require(fits and shape[1] % step**2 == 0, f"reorg_param.stride {step} does not fit")
        return [self._top(*shape)]

    def _top(self, items: Any, channels: Any, height: Any, width: Any) -> Shape:
        step = self.param.stride
        if self.param.reverse:
            return items, channels // step**2, height * step, width * step
        return items, channels * step**2, height // step, width // step

    def lower(self, *bottoms: Shape) -> Op:
        return Op(reorg, stride=self.param.stride, reverse=self.param.reverse)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        (items, channels, height, width), step = g.lengths(x), self.param.stride
        if self.param.reverse:
            blocks, order = [step, step, channels // step**2, height, width], [3, 4, 1, 5, 2]
        else:
            blocks, order = [channels // step**2, height, step, width, step], [3, 5, 1, 2, 4]
        moved = g.op("Transpose", g.reshape(x, [items, *blocks]), perm=[0, *order])
        return g.reshape(moved, self._top(items, channels, height, width))


class CenterLoss(Layer):
    """Half the mean squared distance of each item from a learned centre of its class."""

    gradient_note = "the centres follow a rule of their own"
    gradient_count = 1
    positive_fields = ("num_output",)

    def declare(self, *bottoms: Shape) -> list[Blob]:
        axis = canonical_axis(self.param.axis, bottoms[0], "center_loss_param.axis")
        shape = (self.param.num_output, math.prod(bottoms[0][axis:]))
        return [Blob("centres", shape, self.param.center_filler, "center_filler")]

    def top_shapes(self, features: Shape, labels: Shape) -> list[Shape]:
        width = self.declared[0].shape[1]
        fits = math.prod(features) == width * math.prod(labels)
        require(fits, f"it takes {width} values for each label")
        return [()]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(modules.CenterLoss, *self.declared[0].shape)

    def surrogate(self, point: Point, bottoms: Sequence[Tensor]) -> list[Tensor]:
        centres, labels = point.module.centres, bottoms[1].flatten().long()
        x = bottoms[0].reshape(len(labels), -1)
        loss = (x - point.hold(centres)[labels]).square().sum() / (2 * len(x))
        pull = (point.hold(x) - centres[labels]).square().sum(1) / (1 + labels.bincount()[labels])
        return [loss + pull.sum() / (2 * point.gradients[0])]

    def indices(self, *bottoms: Shape) -> Indices:
        of = "classes; check center_loss_param.num_output"
        return Indices(1, self.param.num_output, "label", of)


@register_variant("ImageData", lambda spec: spec.image_data_param.HasField("bicubic"))
@register_variant("ImageData", lambda spec: spec.image_data_param.new_dim > 0)
class ShorterSideImageData(ImageData):
    """With the `new_dim` and `bicubic` of yihui-he/caffe-pro."""

    ported: Any = Source.ported

    def ignored_fields(self) -> list[str]:
        unread = [] if self.param.new_dim else ["image_data_param.bicubic, without new_dim,"]
        return super().ignored_fields() + unread

    def loader(self) -> Any:
        load, param = super().loader(), self.param
        return partial(_resized, load, param.new_dim, param.bicubic) if param.new_dim else load


def _resized(load: Any, side: int, bicubic: bool, file: str, content: bytes | None = None) -> Image:
    import cv2  # It takes a while to import.

    from caffelike.data import images

    image = load(file, content=content)
    factor = np.float32(side) / np.float32(min(image.shape[1:]))
    # C rounds a half up, where Python rounds it to an even number.
    height, width = (int(float(factor * np.float32(n)) + 0.5) for n in image.shape[1:])
    return images.resize(image, height, width, cv2.INTER_CUBIC if bicubic else cv2.INTER_LINEAR)


class WeightedEuclideanLoss(Comparing):
    """As BVLC's pull request 5894 has it."""

    bottom_count = (3, 3)
    gradient_count = 2

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        # Other forks give this name to losses with a weight for each item, or with a matrix.
        require(math.prod(bottoms[2]) == math.prod(bottoms[0]), "it takes a weight for each value")
        return super().top_shapes(*bottoms)

    def lower(self, *bottoms: Shape) -> Op:
        return Op(weighted_euclidean_loss)
