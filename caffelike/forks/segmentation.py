"""SegNet's unpooling and class weights, and DeepLab's interpolation."""

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.errors import require
from caffelike.formats.blobs import Shape, describe
from caffelike.layers.base import Layer, Trait, listed, register, register_variant
from caffelike.layers.classifying import SoftmaxWithLoss
from caffelike.layers.indices import IndexGuard
from caffelike.randomness.generators import Randomness


@register
class Upsample(Layer):
    """Puts each value where the second bottom, a mask from MAX pooling, says that it came from."""

    blocks = ("upsample_param",)
    bottom_count = (2, 2)

    def configure(self) -> None:
        self.guard = IndexGuard("mask index", "places of a plane; set upsample_h and upsample_w")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        (values, mask), param = bottoms, self.param
        require(
            len(values) == 4 and values == mask,
            f"it takes images and a mask of their shape, not {listed(bottoms)}",
        )
        self.sizes: Shape = (param.upsample_h, param.upsample_w)
        require(
            any(self.sizes) == all(self.sizes), "give both upsample_h and upsample_w, or neither"
        )
        if not any(self.sizes):
            self.sizes = (
                values[2] * (param.scale_h or param.scale) - param.pad_out_h,
                values[3] * (param.scale_w or param.scale) - param.pad_out_w,
            )
        require(min(self.sizes) > 0, "upsample_param.scale must be positive")
        return [values[:2] + self.sizes]

    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.VALUES if index else None

    def forward(self, values: Tensor, mask: Tensor) -> Tensor:
        area = self.sizes[0] * self.sizes[1]
        places = self.guard.admit(mask.flatten(2).long(), area)
        planes = values.new_zeros((*values.shape[:2], area)).scatter(2, places, values.flatten(2))
        return planes.reshape(*values.shape[:2], *self.sizes)

    def verify(self) -> None:
        self.guard.verify()


@register
class Interp(Layer):
    """Bilinear, from corner to corner. A second bottom gives only its size."""

    blocks = ("interp_param",)
    bottom_count = (1, 2)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        param, shape = self.param, bottoms[0]
        require(all(len(each) == 4 for each in bottoms), f"it needs images, not {listed(bottoms)}")
        require(max(param.pad_beg, param.pad_end) <= 0, "pad_beg and pad_end cannot be positive")
        require(min(param.zoom_factor, param.shrink_factor) > 0, "its factors must be positive")
        lengths = [size + param.pad_beg + param.pad_end for size in shape[2:]]
        self.window = [slice(-param.pad_beg, length - param.pad_beg) for length in lengths]
        factors = param.HasField("zoom_factor") + param.HasField("shrink_factor")
        self.goes_by_factor = factors == 1 or (factors and not param.HasField("height"))
        if bottoms[1:]:
            self.sizes = bottoms[1][2:]
        elif self.goes_by_factor:
            self.sizes = tuple(
                (n - 1) // param.shrink_factor * param.zoom_factor + 1 for n in lengths
            )
        else:
            self.sizes = (param.height, param.width)
        require(
            min(*lengths, *self.sizes) > 0,
            f"interp_param needs a factor, or a height and width, that suit {describe(shape)}",
        )
        return [shape[:2] + self.sizes]

    def forward(self, x: Tensor, *pattern: Tensor) -> Tensor:
        rows, columns = self.window
        return F.interpolate(
            x[:, :, rows, columns], self.sizes, mode="bilinear", align_corners=True
        )


@register_variant("SoftmaxWithLoss", lambda spec: spec.loss_param.weight_by_label_freqs)
class WeightedSoftmaxWithLoss(SoftmaxWithLoss):
    """The divisor still counts labels, not their weights."""

    weights: Tensor

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        shapes = super().top_shapes(*bottoms)
        require(
            len(self.spec.loss_param.class_weighting) == self.classes,
            f"give a loss_param.class_weighting for each of the {self.classes} classes",
        )
        return shapes

    def start(self, randomness: Randomness, device: torch.device) -> None:
        weights = torch.tensor(list(self.spec.loss_param.class_weighting), device=device)
        self.register_buffer("weights", weights, persistent=False)

    def terms(self, log_probabilities: Tensor, indices: Tensor, *others: Tensor) -> Tensor:
        return super().terms(log_probabilities, indices) * self.weights[indices]

    def targets(self, indices: Tensor, *others: Tensor) -> Tensor:
        return super().targets(indices) * self.weights[indices]
