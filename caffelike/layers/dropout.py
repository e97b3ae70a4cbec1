"""Dropout, with the masks of the run's own random sources."""

from typing import Any

import torch
from torch import Tensor, nn

from caffelike.errors import require
from caffelike.formats.blobs import Shape
from caffelike.layers.activations import Activation
from caffelike.layers.base import Content
from caffelike.layers.onnx_writer import Wire, Writer
from caffelike.layers.op import Op, is_tracing
from caffelike.randomness.generators import Randomness


class SeededDropout(nn.Dropout):
    # A captured pass draws the mask beforehand.
    next_mask: Tensor | None = None

    def __init__(self, p: float, randomness: Randomness) -> None:
        super().__init__()
        self.p, self.randomness = p, randomness

    def draw(self, shape: Shape, device: torch.device) -> Tensor:
        with self.randomness.drawing():
            return self.randomness.keep_mask(shape, device, self.p)

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return input
        _check_ratio(self.p)  # train() may have changed the phase.
        if is_tracing() or self.randomness.follows_torch:
            return super().forward(input)
        mask, self.next_mask = self.next_mask, None
        mask = self.draw(input.shape, input.device) if mask is None else mask
        return (input * mask).mul_(1 / (1 - self.p))


def _check_ratio(ratio: float) -> None:
    require(0 <= ratio < 1, "dropout_param.dropout_ratio must be at least 0 and below 1")


class Dropout(Activation):
    modules_read = (nn.Dropout,)
    has_modes = True
    suits_bfloat16 = True

    def configure(self) -> None:
        self.ratio: float = self.param.dropout_ratio
        self.draws = self.ratio != 0
        if self.in_train_phase:
            _check_ratio(self.ratio)
        # Whatever the net's phase, since train() can change that.
        may_drop = self.draws and self.pinned_mode is not False
        self.in_place_keeps = {Content.SIGN} if may_drop else set(Content)

    def lower(self, *bottoms: Shape) -> Op:
        return Op(nn.Dropout, min(max(self.ratio, 0), 1))  # In TEST, Caffe takes any ratio.

    @classmethod
    def fields_of(cls, module: Any, bottom: Shape) -> dict[str, Any]:
        _check_ratio(module.p)
        return {"dropout_ratio": module.p}

    def build(self, op: Op, randomness: Randomness) -> nn.Module:
        return SeededDropout(self.ratio, randomness)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        require(
            not (self.draws and self.in_train_phase),
            "with phase: TRAIN this Dropout is random, which an export cannot be",
        )
        return x if self.in_place else g.op("Identity", x)
