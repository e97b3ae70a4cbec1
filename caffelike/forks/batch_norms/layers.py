"""The forks' kinds of batch normalisation."""

import math
from collections.abc import Sequence

from caffelike.errors import require
from caffelike.forks.batch_norms.nn import NVCaffeNorm, RunningNorm, SegNetNorm
from caffelike.formats.blobs import Shape, Stored
from caffelike.formats.schema import FillerParameter, LayerParameter
from caffelike.layers.base import Blob, Layer, four_axes, register_variant, require_channels
from caffelike.layers.normalization import BatchNorm
from caffelike.layers.onnx_writer import Wire, Writer
from caffelike.layers.op import Op

_SEGNET_FIELDS = ("scale_filler", "shift_filler", "bn_mode")
_PSPNET_FIELDS = ("slope_filler", "bias_filler", "momentum", "eps", "frozen")


class Affine(Layer):
    """Normalises each channel, then applies a learned weight and bias."""

    runs_in_place = True
    eps: float

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require_channels(bottoms[0], max(self.declared[0].shape))
        return [bottoms[0]]

    def set_multipliers(self, multipliers: dict[int, int]) -> None:
        """These layers overrule what a net says for some of their blobs."""
        for index, multiplier in multipliers.items():
            while len(self.spec.param) <= index:
                self.spec.param.add()
            self.spec.param[index].lr_mult = self.spec.param[index].decay_mult = multiplier


class Running(Affine):
    """Keeps running means of the batches' statistics, unless it is frozen."""

    has_modes = True
    is_frozen: bool

    @property
    def pinned_mode(self) -> bool | None:
        return False if self.is_frozen else super().pinned_mode

    def onnx(self, g: Writer, x: Wire) -> Wire:
        blobs = {blob.name: t.flatten() for blob, t in zip(self.declared, g.blobs, strict=True)}
        if self.in_train_phase:
            return g.by_batch(x, x.rank, blobs["weight"], blobs["bias"], self.eps)
        weights = g.weights(
            **{name: blobs[name] for name in ("weight", "bias", "mean", "variance")}
        )
        return g.op("BatchNormalization", x, *weights, epsilon=self.eps)


def _has_scale_and_bias(spec: LayerParameter) -> bool:
    given = spec.batch_norm_param.HasField
    implied = given("scale_filler") or (given("bias_filler") and not given("filler"))
    return bool(spec.batch_norm_param.scale_bias or implied)


@register_variant("BatchNorm", _has_scale_and_bias)
class NVBatchNorm(Running):
    """NVCaffe's, as its cuDNN engine has it: the blobs are running means, not sums."""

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

    def lower(self, *bottoms: Shape) -> Op:
        decay = self.param.moving_average_fraction
        return Op(NVCaffeNorm, self.declared[0].shape, eps=self.eps, decay=decay)


@register_variant("BatchNorm", lambda spec: spec.batch_norm_param.stats_batch_size > 0)
class GroupedBatchNorm(BatchNorm):
    """Intel's: the batch is normalised, and counted, in groups."""

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        size, batch = self.param.stats_batch_size, math.prod(bottoms[0][:1])
        fits = batch % size == 0 or not self.in_train_phase
        require(fits, f"stats_batch_size {size} does not divide the batch of {batch}")
        return super().top_shapes(*bottoms)

    def lower_for_port(self, *bottoms: Shape) -> Op:
        require(
            not self.in_train_phase,
            "a port cannot take statistics in groups of stats_batch_size; "
            "--model ports the net without training",
        )
        return super().lower_for_port(*bottoms)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        require(not self.in_train_phase, "stats_batch_size has no ONNX form without stored values")
        return super().onnx(g, x)


class BN(Affine):
    """SegNet's, which keeps no statistics: for inference they are folded into the two blobs."""

    top_count = (1, 3)  # With the batch's mean and variance, for compute_bn_statistics.py.
    eps = 1e-9

    def configure(self) -> None:
        self.is_folded = self.param.bn_mode == self.param.INFERENCE
        require(len(self.spec.top) < 2 or not self.is_folded, "bn_mode: INFERENCE gives one top")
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

    def lower(self, *bottoms: Shape) -> Op:
        channels, outputs = self.declared[0].shape[1], len(self.spec.top)
        return Op(SegNetNorm, channels, is_folded=self.is_folded, eps=self.eps, outputs=outputs)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        statistics = [self.declared[0].shape] * (len(self.spec.top) - 1)
        return [four_axes(super().top_shapes(*bottoms)[0]), *statistics]

    def onnx(self, g: Writer, x: Wire) -> Wire:
        require(len(self.spec.top) == 1, "the tops with the batch's statistics have no ONNX form")
        y, (weight, bias) = g.with_four_axes(x), g.blobs
        if not self.is_folded:
            return g.by_batch(y, 4, weight, bias, self.eps)
        factors, shifts = g.weights(weight=weight[0], bias=bias[0])
        return y * factors + shifts


@register_variant("BN", lambda spec: any(map(spec.bn_param.HasField, _PSPNET_FIELDS)))
class RunningBN(Running):
    """PSPNet's, with running means of the mean and of the biased variance."""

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

    def lower(self, *bottoms: Shape) -> Op:
        return Op(RunningNorm, self.declared[0].shape, eps=self.eps, decay=self.param.momentum)
