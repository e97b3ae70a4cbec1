"""The forks' kinds of batch normalisation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from caffelike.errors import require
from caffelike.formats.blobs import Shape, Stored, describe
from caffelike.formats.schema import FillerParameter, LayerParameter
from caffelike.layers.base import Blob, Layer, four_axes, register, register_variant
from caffelike.layers.normalization import BatchNorm

_SEGNET_FIELDS = ("scale_filler", "shift_filler", "bn_mode")
_PSPNET_FIELDS = ("slope_filler", "bias_filler", "momentum", "eps", "frozen")


class Affine(Layer):
    """Normalises each channel, then applies a learned weight and bias."""

    runs_in_place = True
    eps: float

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        channels = max(self.declared[0].shape)
        require(
            bottoms[0][1:2] == (channels,),
            f"the bottom is {describe(bottoms[0])}, but must have {channels} channels",
        )
        return [bottoms[0]]

    def set_multipliers(self, multipliers: dict[int, int]) -> None:
        """These layers overrule what a net says for some of their blobs."""
        for index, multiplier in multipliers.items():
            while len(self.spec.param) <= index:
                self.spec.param.add()
            self.spec.param[index].lr_mult = self.spec.param[index].decay_mult = multiplier

    def by_batch(self, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The result, and the batch's mean and unbiased variance."""
        mean, variance = x.new_zeros((2, x.shape[1]), dtype=weight.dtype)
        if x.numel() == x.shape[1]:  # One value per channel, which torch refuses.
            return x - x + bias.reshape(x.shape), x.detach().flatten(), variance
        y = torch.batch_norm(x, weight, bias, mean, variance, True, 1.0, self.eps, True)
        return y, mean, variance

    def by_stored(self, x: Tensor, *blobs: Tensor) -> Tensor:
        """The blobs are the weight, bias, mean and variance."""
        weight, bias, mean, variance = blobs
        return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, self.eps, True)


def _has_scale_and_bias(spec: LayerParameter) -> bool:
    given = spec.batch_norm_param.HasField
    implied = given("scale_filler") or (given("bias_filler") and not given("filler"))
    return bool(spec.batch_norm_param.scale_bias or implied)


@register_variant("BatchNorm", _has_scale_and_bias)
class NVBatchNorm(Affine):
    """NVCaffe's, as its cuDNN engine has it: the blobs are running means, not sums."""

    blocks = ("batch_norm_param",)

    def configure(self) -> None:
        self.is_frozen = self.param.use_global_stats
        require(not self.param.stats_batch_size, "scale_bias cannot go with stats_batch_size")
        self.eps = max(self.param.eps, 1e-5)
        self.set_multipliers({0: 0, 1: 0, 2: 0, 3: 1, 4: 1})

    def declare(self, *bottoms: Shape) -> list[Blob]:
        param, shape, ones = self.param, four_axes(bottoms[0][:2])[1:2], FillerParameter(value=1)
        scale_filler = param.scale_filler if param.HasField("scale_filler") else ones
        return [
            Blob("mean", shape, statistic=True),
            Blob("variance", shape, statistic=True),
            Blob("count", (1,), ones, statistic=True),
            Blob("weight", shape, scale_filler, "scale_filler"),
            Blob("bias", shape, param.bias_filler, "bias_filler"),
        ]

    def arrange_stored(self, stored: Sequence[Stored | None]) -> Sequence[Stored | None]:
        """Until version 0.15, the weight and bias came first, and all had four axes."""
        flat = [blob and Stored((blob.values.size,), blob.values) for blob in stored]
        sizes = [blob and blob.values.size for blob in stored]
        return [*flat[2:], *flat[:2]] if sizes[4:] == [1] != sizes[2:3] else flat

    def forward(self, x: Tensor) -> Tensor:
        mean, variance, _, weight, bias = self.blobs()
        if self.is_frozen or not self.in_train_phase:
            return self.by_stored(x, weight, bias, mean, variance)
        y, batch_mean, batch_variance = self.by_batch(x, weight, bias)
        # The first batch sets the means outright.
        share = torch.where(variance.any(), 1 - self.param.moving_average_fraction, 1).to(mean)
        mean.lerp_(batch_mean, share)
        variance.lerp_(batch_variance, share)
        return y


@register_variant("BatchNorm", lambda spec: spec.batch_norm_param.stats_batch_size > 0)
class GroupedBatchNorm(BatchNorm):
    """Intel's: the batch is normalised, and counted, in groups."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        size = self.param.stats_batch_size
        if self.uses_stored or len(x) == size:
            return super().forward(x)
        require(
            len(x) % size == 0, f"stats_batch_size {size} does not divide the batch of {len(x)}"
        )
        return torch.cat([BatchNorm.forward(self, group) for group in x.split(size)])


@register
class BN(Affine):
    """SegNet's, which keeps no statistics: for inference they are folded into the two blobs."""

    blocks = ("bn_param",)
    eps = 1e-9

    def configure(self) -> None:
        require(
            any(map(self.param.HasField, _SEGNET_FIELDS)),
            "two forks have a BN layer; say which by bn_param: "
            "scale_filler or bn_mode for SegNet's, slope_filler or frozen for PSPNet's",
        )

    def declare(self, *bottoms: Shape) -> list[Blob]:
        shape = (1, four_axes(bottoms[0])[1], 1, 1)
        return [
            Blob("weight", shape, self.param.scale_filler, "scale_filler"),
            Blob("bias", shape, self.param.shift_filler, "shift_filler"),
        ]

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.blobs()
        x = x.reshape(four_axes(x.shape))
        if self.param.bn_mode == self.param.INFERENCE:
            return torch.addcmul(bias, x, weight)
        return self.by_batch(x, weight.flatten(), bias.flatten())[0]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [four_axes(shape) for shape in super().top_shapes(*bottoms)]


@register_variant("BN", lambda spec: any(map(spec.bn_param.HasField, _PSPNET_FIELDS)))
class RunningBN(Affine):
    """PSPNet's, with running means of the mean and of the biased variance."""

    blocks = ("bn_param",)

    def configure(self) -> None:
        require(
            not any(map(self.param.HasField, _SEGNET_FIELDS)),
            "bn_param mixes the fields of SegNet's BN and PSPNet's",
        )
        self.eps, self.is_frozen = self.param.eps, self.param.frozen
        self.set_multipliers(dict.fromkeys(range(0 if self.param.frozen else 2, 4), 0))

    def declare(self, *bottoms: Shape) -> list[Blob]:
        param, shape = self.param, (1, four_axes(bottoms[0])[1], 1, 1)
        return [
            Blob("weight", shape, param.slope_filler, "slope_filler"),
            Blob("bias", shape, param.bias_filler, "bias_filler"),
            Blob("mean", shape, statistic=True),
            Blob("variance", shape, FillerParameter(value=param.frozen), statistic=True),
        ]

    def forward(self, x: Tensor) -> Tensor:
        weight, bias, mean, variance = (blob.view(-1) for blob in self.blobs())
        if self.is_frozen or not self.in_train_phase:
            return self.by_stored(x, weight, bias, mean, variance)
        y, batch_mean, unbiased = self.by_batch(x, weight, bias)
        mean.lerp_(batch_mean, 1 - self.param.momentum)
        variance.lerp_(unbiased * (1 - x.shape[1] / x.numel()), 1 - self.param.momentum)
        return y
