"""BatchNorm and MVN."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from caffelike.errors import require
from caffelike.formats.blobs import Shape
from caffelike.formats.schema import LayerParameter
from caffelike.layers.base import Blob, Content, Layer, Point, Reads, SavedTensors, four_axes
from caffelike.layers.onnx_writer import Wire, Writer
from caffelike.layers.op import Op
from caffelike.nn.normalization import (
    BatchNormNd,
    CaffeBatchNorm,
    centred_and_spread,
    standardize,
    stored_statistics,
)

TORCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class BatchNorm(Layer):
    """Its blobs are decaying sums of the batch means, of the variances, and of ones."""

    modules_read = (CaffeBatchNorm, *TORCH_NORMS)
    runs_in_place = has_modes = has_statistics = True
    has_spare_top = suits_bfloat16 = True

    @staticmethod
    def edit_for_deploy(spec: LayerParameter) -> None:
        if spec.include and spec.batch_norm_param.use_global_stats:
            # It is the TEST half of a pair, and says what that phase does anyway.
            spec.batch_norm_param.ClearField("use_global_stats")

    def configure(self) -> None:
        require(self.param.eps >= 0, "batch_norm_param.eps must not be negative")
        require(
            all(param.lr_mult == 0 for param in self.spec.param),
            "BatchNorm's statistics cannot be learned: each param needs lr_mult: 0",
        )
        for _ in range(len(self.spec.param), 3):
            self.spec.param.add(lr_mult=0)

    def declare(self, *bottoms: Shape) -> list[Blob]:
        self.channels = _channels(bottoms[0])
        return [
            Blob("mean_sum", (self.channels,), statistic=True),
            Blob("variance_sum", (self.channels,), statistic=True),
            Blob("count", (1,), statistic=True),
        ]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require(_channels(bottoms[0]) == self.channels, f"it takes {self.channels} channels")
        return [bottoms[0]]

    @property
    def pinned_mode(self) -> bool | None:
        if self.param.HasField("use_global_stats"):
            return not self.param.use_global_stats
        return super().pinned_mode

    def lower(self, *bottoms: Shape) -> Op:
        param = self.param
        decay, group_size = param.moving_average_fraction, param.stats_batch_size
        return Op(CaffeBatchNorm, self.channels, param.eps, decay, group_size)

    def lower_for_port(self, *bottoms: Shape) -> Op:
        """The port sets `affine` if a Scale follows."""
        kinds = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
        decay = float(str(np.float32(self.param.moving_average_fraction)))
        return Op(
            kinds.get(len(bottoms[0]), BatchNormNd),
            self.channels,
            momentum=1 - decay if decay < 1 else None,
            eps=self.param.eps,
            affine=False,
        )

    @classmethod
    def fields_of(cls, module: Any, bottom: Shape) -> dict[str, Any]:
        if isinstance(module, CaffeBatchNorm):
            decay, group_size = module.decay, module.group_size or None
        else:
            require(module.track_running_stats, "Caffe's BatchNorm always keeps statistics")
            decay, group_size = 1 - (module.momentum or 0), None
        return {"eps": module.eps, "moving_average_fraction": decay, "stats_batch_size": group_size}

    def channel_map(self, blobs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        mean, variance = stored_statistics(*blobs)
        factor = (variance.double() + self.param.eps).rsqrt()
        return factor, -mean * factor

    def onnx(self, g: Writer, x: Wire) -> Wire:
        if x.rank < 2:
            column = Wire(g, g.reshape(x, [-1, 1]).name, (*(x.dims or (1,)), 1))
            return g.reshape(self.onnx(g, column), g.lengths(x))
        unchanged = torch.ones(self.channels), torch.zeros(self.channels)
        scale, bias = (part.float() for part in g.absorbed or unchanged)
        if self.in_train_phase:
            return g.by_batch(x, x.rank, scale, bias, self.param.eps)
        mean, variance = stored_statistics(*g.blobs)
        weights = g.weights(scale=scale, bias=bias, mean=mean, variance=variance)
        return g.op("BatchNormalization", x, *weights, epsilon=self.param.eps)


def _channels(shape: Shape) -> int:
    return shape[1] if len(shape) > 1 else 1


class MVN(Layer):
    gradient_note = "Caffe differentiates the deviation as though eps were part of it"
    runs_in_place = True

    def configure(self) -> None:
        self.axes = (1, 2, 3) if self.param.across_channels else (2, 3)
        if self.param.normalize_variance:
            bottom = Content.EVERY_VALUE if self.in_place else None
            self.reads = Reads(bottom, top=Content.EVERY_VALUE)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [four_axes(bottoms[0])]

    def _mean(self, x: Tensor) -> Tensor:
        return x.mean(self.axes, keepdim=True)

    def lower(self, *bottoms: Shape) -> Op:
        param = self.param
        return Op(standardize, dim=self.axes, eps=param.eps, variance=param.normalize_variance)

    def surrogate(self, point: Point, bottoms: Sequence[Tensor]) -> list[Tensor]:
        centred, divisor = centred_and_spread(bottoms[0], self.axes, self.param.eps)
        if not self.param.normalize_variance:
            return [centred]
        return [centred / point.scale_gradient(divisor, 1 - self.param.eps / divisor)]

    def backward(self, saved: SavedTensors) -> list[Tensor]:
        [gradient], y = saved.gradients, saved.top
        along_y = y * self._mean(gradient * y)
        if self.in_place:  # Caffe has by now written over the gradient that it means to read.
            means = self._mean(along_y)
            result = -2 * (along_y + means * (y.numel() // means.numel()))
        else:
            result = gradient - self._mean(gradient) - along_y
        _, spread = centred_and_spread(saved.original, self.axes, self.param.eps)
        return [(result / spread).reshape(saved.original.shape)]

    def onnx(self, g: Writer, x: Wire) -> Wire:
        centred, variance = g.moments(g.with_four_axes(x), self.axes)
        if not self.param.normalize_variance:
            return centred
        return g.op("Div", centred, g.op("Add", g.op("Sqrt", variance), self.param.eps))
