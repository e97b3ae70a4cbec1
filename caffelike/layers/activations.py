"""Non-linearities, and Dropout."""

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.errors import require
from caffelike.formats.blobs import Shape, describe
from caffelike.formats.schema import FillerParameter
from caffelike.layers.base import Blob, Found, Layer, Trait, canonical_axis, register
from caffelike.randomness.generators import Randomness


class Activation(Layer):
    """Maps a blob to another of the same shape."""

    runs_in_place = True


@register
class ReLU(Activation):
    blocks = ("relu_param",)

    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.SIGN

    def in_place_keeps(self) -> set[Trait]:
        slope = self.param.negative_slope
        if slope == 0:
            return set(Trait) - {Trait.EVERY_VALUE}
        return {Trait.POSITIVE_VALUES, Trait.SIGN} if slope > 0 else {Trait.POSITIVE_VALUES}

    def forward(self, x: Tensor) -> Tensor:
        slope = self.param.negative_slope
        return F.leaky_relu(x, slope) if slope else F.relu(x)


@register
class PReLU(Activation):
    blocks = ("prelu_param",)

    def declare(self, *bottoms: Shape) -> list[Blob]:
        param = self.param
        filler = param.filler if param.HasField("filler") else FillerParameter(value=0.25)
        return [Blob("weight", () if param.channel_shared else bottoms[0][1:2], filler)]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        [shape], slopes = bottoms, self.declared[0].shape
        require(len(shape) >= 2, f"the bottom is {describe(shape)}, but needs a channel axis")
        require(
            slopes in ((), shape[1:2]),
            f"the bottom is {describe(shape)}, but must have {describe(slopes)} channels",
        )
        return [shape]

    def reads_bottom(self, index: int) -> Trait | None:
        return None if self.in_place else Trait.VALUES  # In place, Caffe keeps a copy.

    def in_place_keeps(self) -> set[Trait]:
        return {Trait.POSITIVE_VALUES}

    def forward(self, x: Tensor) -> Tensor:
        return F.prelu(x, self.blobs()[0].reshape(-1))


@register
class ELU(Activation):
    blocks = ("elu_param",)

    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.SIGN

    def reads_top(self) -> Trait | None:
        return Trait.VALUES

    def in_place_keeps(self) -> set[Trait]:
        return {Trait.POSITIVE_VALUES, Trait.SIGN} if self.param.alpha >= 0 else set()

    def forward(self, x: Tensor) -> Tensor:
        return F.elu(x, self.param.alpha)

    def backward(self, found: Found) -> list[Tensor]:
        slope = torch.where(found.bottoms[0] > 0, 1, self.param.alpha + found.top)
        return [found.gradients[0] * slope]


@register
class Sigmoid(Activation):
    blocks = ("sigmoid_param",)

    def reads_top(self) -> Trait | None:
        return Trait.POSITIVE_VALUES

    def forward(self, x: Tensor) -> Tensor:
        return torch.sigmoid(x)

    def backward(self, found: Found) -> list[Tensor]:
        return [found.gradients[0] * found.top * (1 - found.top)]


@register
class TanH(Activation):
    blocks = ("tanh_param",)

    def reads_top(self) -> Trait | None:
        return Trait.VALUES

    def in_place_keeps(self) -> set[Trait]:
        return {Trait.SIGN}

    def forward(self, x: Tensor) -> Tensor:
        return torch.tanh(x)

    def backward(self, found: Found) -> list[Tensor]:
        return [found.gradients[0] * (1 - found.top * found.top)]


@register
class Swish(Activation):
    blocks = ("swish_param",)

    def reads_top(self) -> Trait | None:
        return Trait.VALUES

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(x) if self.param.beta == 1 else x * torch.sigmoid(self.param.beta * x)

    def backward(self, found: Found) -> list[Tensor]:
        scaled, gate = self.param.beta * found.top, torch.sigmoid(self.param.beta * found.original)
        return [found.gradients[0] * (scaled + gate * (1 - scaled))]


@register
class BNLL(Activation):
    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.VALUES

    def forward(self, x: Tensor) -> Tensor:
        return F.softplus(x)


@register
class Softmax(Activation):
    blocks = ("softmax_param",)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        canonical_axis(self.param.axis, bottoms[0], "softmax_param.axis")
        return [bottoms[0]]

    def reads_top(self) -> Trait | None:
        return Trait.POSITIVE_VALUES

    def forward(self, x: Tensor) -> Tensor:
        return F.softmax(x, self.param.axis)

    def backward(self, found: Found) -> list[Tensor]:
        [gradient], y = found.gradients, found.top
        return [y * (gradient - (gradient * y).sum(self.param.axis, keepdim=True))]


@register
class Dropout(Activation):
    blocks = ("dropout_param",)
    # A recorded pass draws the mask beforehand.
    next_mask: Tensor | None = None

    def configure(self) -> None:
        self.kept: float = 1 - self.param.dropout_ratio
        if self.in_train_phase:
            self._check_ratio()

    def _check_ratio(self) -> None:
        require(0 < self.kept <= 1, "dropout_param.dropout_ratio must be at least 0 and below 1")

    def in_place_keeps(self) -> set[Trait]:
        # Whatever the net's phase, since train() can change that.
        never_drops = self.kept == 1 or (self.spec.HasField("phase") and not self.in_train_phase)
        return set(Trait) if never_drops else {Trait.SIGN}

    def start(self, randomness: Randomness, device: torch.device) -> None:
        self.randomness = randomness

    def forward(self, x: Tensor) -> Tensor:
        if not self.in_train_phase:
            return x
        self._check_ratio()  # train() may have changed the phase.
        mask = self.next_mask
        if mask is None:
            mask = self.randomness.keep_mask(x.shape, x.device, self.kept)
        else:
            self.next_mask = None
        return (x * mask).mul_(1 / self.kept)
