"""Losses between two blobs of values, and how a loss is normalised."""

import math
from typing import Any

from caffelike.errors import require
from caffelike.formats.blobs import Shape
from caffelike.layers.base import Content, Layer, Reads
from caffelike.layers.indices import Indices
from caffelike.layers.op import Op
from caffelike.nn.losses import contrastive_loss, euclidean_loss, sigmoid_loss


def normalization_of(block: Any, default: str) -> str:
    """What a loss_param divides the sum of a loss's terms by."""
    if block.HasField("normalization"):
        require(block.normalization != block.PRE_FIXED, "only SmoothL1LossOHEM has PRE_FIXED")
        return str(block.NormalizationMode.Name(block.normalization))
    if block.HasField("normalize"):
        return "VALID" if block.normalize else "BATCH_SIZE"
    return default


def ignore_label_of(block: Any) -> int | None:
    return block.ignore_label if block.HasField("ignore_label") else None


class Comparing(Layer):
    bottom_count = (2, 2)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        first, second = bottoms[:2]
        fits = first and first[:1] == second[:1] and math.prod(first) == math.prod(second)
        require(fits, "it takes equal batches of equal items")
        return [()]


class EuclideanLoss(Comparing):
    def lower(self, *bottoms: Shape) -> Op:
        return Op(euclidean_loss)


class SigmoidCrossEntropyLoss(Comparing):
    blocks = ("loss_param",)
    reads = Reads(Content.VALUES, except_bottom=0)
    gradient_count = 1

    def lower(self, *bottoms: Shape) -> Op:
        normalization = normalization_of(self.param, "BATCH_SIZE")
        return Op(
            sigmoid_loss, ignore_label=ignore_label_of(self.param), normalization=normalization
        )


class ContrastiveLoss(Comparing):
    """The third bottom tells which pairs are alike. It gets no gradient, but may be asked for."""

    bottom_count = (3, 3)
    gradient_note = "Caffe divides by the distance plus 0.0001"

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        first, _, alike = bottoms
        fits = (math.prod(alike),) == first[:1] and math.prod(first[2:]) == 1
        require(fits, "it takes two batches of vectors and a label for each pair")
        return super().top_shapes(*bottoms)

    def indices(self, *bottoms: Shape) -> Indices:
        return Indices(2, 2)

    def lower(self, *bottoms: Shape) -> Op:
        return Op(contrastive_loss, margin=self.param.margin, legacy=self.param.legacy_version)
