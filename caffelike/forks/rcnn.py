"""The layers of Fast R-CNN and R-FCN. A region is a row of (image, left, top, right, bottom)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.errors import require
from caffelike.formats.blobs import Shape
from caffelike.layers.activations import Dropout
from caffelike.layers.base import Layer, Trait, listed, register, register_variant
from caffelike.layers.indices import IndexGuard
from caffelike.layers.point import Point


class RegionPooling(Layer):
    bottom_count = (2, 2)

    def configure(self) -> None:
        self.guard = IndexGuard("image", "images of the batch")

    def check_bottoms(self, features: Shape, regions: Shape) -> None:
        require(
            len(features) == 4 and math.prod(regions[1:]) == 5,
            f"it takes images and rows of five values, not {listed([features, regions])}",
        )

    def read_regions(self, features: Tensor, regions: Tensor) -> tuple[Tensor, Tensor]:
        """Each region's image, and its corners as (region, first or last, x or y)."""
        rows = regions.detach().reshape(-1, 5).float()
        return self.guard.admit(rows[:, 0].long(), len(features)), rows[:, 1:].reshape(-1, 2, 2)

    def verify(self) -> None:
        self.guard.verify()


def _rounded(values: Tensor) -> Tensor:
    """Halves go away from zero, as in C."""
    return values.sign() * (values.abs().double() + 0.5).floor().float()


def _bounds(edges: Tensor, size: int, start: Tensor | int = 0) -> tuple[Tensor, Tensor]:
    """Each bin's first pixel, and the one after its last."""
    first, after = edges[:, :-1].floor() + start, edges[:, 1:].ceil() + start
    return first.nan_to_num().clamp(0, size).long(), after.nan_to_num().clamp(0, size).long()


@register
class ROIPooling(RegionPooling):
    blocks = ("roi_pooling_param",)
    is_recordable = False

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        self.check_bottoms(*bottoms)
        self.bins: Shape = (self.param.pooled_h, self.param.pooled_w)
        require(all(self.bins), "roi_pooling_param needs pooled_h and pooled_w")
        return [(bottoms[1][0], bottoms[0][1], *self.bins)]

    def forward(self, features: Tensor, regions: Tensor) -> Tensor:
        _, channels, height, width = features.shape
        images, corners = self.read_regions(features, regions)
        # The bins are laid out on the host, since each region's size decides its work.
        first, last = _rounded(corners * self.param.spatial_scale).cpu().unbind(1)
        lengths = (last - first + 1).clamp(min=1)
        (top, bottom), (left, right) = (
            _bounds(torch.arange(bins + 1) * (lengths[:, [axis]] / bins), size, first[:, [axis]])
            for axis, bins, size in [(1, self.bins[0], height), (0, self.bins[1], width)]
        )
        pixels = features.permute(0, 2, 3, 1).reshape(-1, channels)
        winners = images.new_empty((len(images), *self.bins, channels))
        for region, image in enumerate(images.tolist()):
            rows = _members(top[region], bottom[region], height) + image * height
            columns = _members(left[region], right[region], width)
            places = (rows[:, None, :, None] * width + columns[:, None]).flatten(2).to(images)
            winners[region] = places.gather(2, pixels.detach()[places].max(2).indices)
        maxima = pixels.gather(0, winners.reshape(-1, channels)).reshape(winners.shape)
        is_empty = (bottom <= top)[:, :, None] | (right <= left)[:, None]
        return maxima.masked_fill(is_empty[..., None].to(images.device), 0).permute(0, 3, 1, 2)


def _members(first: Tensor, after: Tensor, size: int) -> Tensor:
    """Each bin's pixels, with the last repeated up to the length of the longest bin."""
    steps = torch.arange(max(1, int((after - first).max())))
    return torch.minimum(first[:, None] + steps, after[:, None] - 1).clamp(0, size - 1)


@register
class PSROIPooling(RegionPooling):
    """Each bin averages channels of its own."""

    blocks = ("psroi_pooling_param",)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        self.check_bottoms(*bottoms)
        depth, bins = self.param.output_dim, self.param.group_size
        require(
            min(depth, bins, self.param.spatial_scale) > 0 and bottoms[0][1] == depth * bins**2,
            f"psroi_pooling_param needs a spatial_scale, and output_dim x group_size x "
            f"group_size must be the bottom's {bottoms[0][1]} channels",
        )
        return [(bottoms[1][0], depth, bins, bins)]

    def forward(self, features: Tensor, regions: Tensor) -> Tensor:
        bins, scale, (height, width) = (
            self.param.group_size,
            self.param.spatial_scale,
            features.shape[2:],
        )
        images, corners = self.read_regions(features, regions)
        first, last = _rounded(corners).unbind(1)
        start = first * scale
        steps = ((last + 1) * scale - start).clamp(min=0.1) / bins
        edges = torch.arange(bins + 1, device=images.device) * steps[..., None] + start[..., None]
        top, bottom = (bound[:, :, None] for bound in _bounds(edges[:, 1], height))
        left, right = (bound[:, None] for bound in _bounds(edges[:, 0], width))
        # A box's sum comes from four entries of a table of running sums.
        table = F.pad(features.double().cumsum(2).cumsum(3), (1, 0, 1, 0))
        table = table.unflatten(1, (-1, bins, bins)).permute(0, 2, 3, 4, 5, 1)
        own = torch.arange(bins, device=images.device)
        at = images[:, None, None], own[:, None], own
        sums: Tensor = table[*at, bottom, right] - table[*at, top, right]
        sums = sums - table[*at, bottom, left] + table[*at, top, left]
        areas = ((bottom - top) * (right - left)).clamp(min=1)
        return (sums / areas[..., None]).to(features.dtype).permute(0, 3, 1, 2)


@register
class SmoothL1Loss(Layer):
    """A third bottom weighs the differences, and a fourth the terms."""

    blocks = ("smooth_l1_loss_param",)
    gradient_note = "its weights get no gradient"
    bottom_count = (2, 4)
    is_loss = True

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require(self.param.sigma > 0, "smooth_l1_loss_param.sigma must be positive")
        require(
            bottoms[0] and len(set(map(math.prod, bottoms))) == 1,
            f"the bottoms must be batches of one size, but are {listed(bottoms)}",
        )
        return [()]

    def forward(self, found: Tensor, wanted: Tensor, *weights: Tensor) -> Tensor:
        inside, outside, *_ = *(weight.detach().reshape(found.shape) for weight in weights), 1, 1
        errors = (found - wanted.reshape(found.shape)) * inside
        knee = self.param.sigma**-2
        terms = F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=knee)
        return (terms * outside).sum() / len(found)

    def surrogate(self, point: Point, bottoms: Sequence[Tensor]) -> list[Tensor]:
        return self.run([*bottoms[:2], *map(point.hold, bottoms[2:])])


@register_variant(
    "Dropout",
    lambda spec: not spec.dropout_param.scale_train or spec.dropout_param.sample_weights_test,
)
class ForkDropout(Dropout):
    @property
    def in_train_phase(self) -> bool:
        return self.param.sample_weights_test or super().in_train_phase

    def in_place_keeps(self) -> set[Trait]:
        return {Trait.SIGN}

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return y if self.param.scale_train else y * self.kept
