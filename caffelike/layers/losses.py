"""Losses between two blobs of values, and how a loss is normalised."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.errors import require
from caffelike.formats.blobs import Shape, describe
from caffelike.layers.base import Layer, Trait, listed, register, with_gradient_of
from caffelike.layers.point import Point


class Normalizer:
    """What a loss_param divides the sum of a loss's terms by."""

    def __init__(self, block: Any, default: str) -> None:
        self.mode = default
        if block.HasField("normalization"):
            self.mode = block.NormalizationMode.Name(block.normalization)
        elif block.HasField("normalize"):
            self.mode = "VALID" if block.normalize else "BATCH_SIZE"

    def total(self, terms: Tensor, counted: Tensor | None, batch_size: int) -> Tensor:
        if counted is not None:
            terms = torch.where(counted, terms, 0)
            if self.mode == "VALID":
                return terms.sum() / counted.sum().clamp(min=1)
        divisor = {"BATCH_SIZE": batch_size, "NONE": 1}.get(self.mode, terms.numel())
        return terms.sum() / max(1, divisor)


class Comparing(Layer):
    bottom_count = (2, 2)
    is_loss = True

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        first, second = bottoms[:2]
        require(
            first and first[:1] == second[:1] and math.prod(first) == math.prod(second),
            f"the bottoms need equal batches of equal items, "
            f"but are {describe(first)} and {describe(second)}",
        )
        return [()]


@register
class EuclideanLoss(Comparing):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return F.mse_loss(first, second.reshape(first.shape), reduction="sum") / (2 * len(first))


@register
class SigmoidCrossEntropyLoss(Comparing):
    blocks = ("loss_param",)

    def configure(self) -> None:
        self.normalizer = Normalizer(self.param, "BATCH_SIZE")

    def has_gradient(self, bottom: int) -> bool:
        return bottom == 0

    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.VALUES if index else None

    def forward(self, scores: Tensor, targets: Tensor) -> Tensor:
        targets = targets.detach().reshape(scores.shape)
        terms = F.binary_cross_entropy_with_logits(scores, targets, reduction="none")
        ignores = self.param.HasField("ignore_label")
        counted = targets.long() != self.param.ignore_label if ignores else None
        return self.normalizer.total(terms, counted, len(scores))


@register
class ContrastiveLoss(Comparing):
    """The third bottom tells which pairs are alike. It gets no gradient, but may be asked for."""

    blocks = ("contrastive_loss_param",)
    bottom_count = (3, 3)
    gradient_note = "Caffe divides by the distance plus 0.0001"

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        first, _, alike = bottoms
        require(
            (math.prod(alike),) == first[:1] and math.prod(first[2:]) == 1,
            f"it takes two batches of vectors and a label for each pair, not {listed(bottoms)}",
        )
        return super().top_shapes(*bottoms)

    def forward(self, first: Tensor, second: Tensor, alike: Tensor) -> Tensor:
        squares = (first - second.reshape(first.shape)).unsqueeze(-1).flatten(1).square().sum(1)
        if self.param.legacy_version:
            apart = F.relu(self.param.margin - squares)
        else:
            distances = squares.detach().sqrt()
            gaps = F.relu(self.param.margin - distances)
            apart = with_gradient_of(gaps.square(), -gaps / (distances + 1e-4) * squares)
        return torch.where(alike.flatten().long() != 0, squares, apart).sum() / (2 * len(first))

    def surrogate(self, point: Point, bottoms: Sequence[Tensor]) -> list[Tensor]:
        first, second, alike = (bottom.reshape(len(bottoms[0]), -1) for bottom in bottoms)
        distances = (first - second).norm(dim=1, keepdim=True)
        is_exact = (alike.long() != 0) | self.param.legacy_version
        factor = torch.where(is_exact, 1, distances / (distances + 1e-4))
        return self.run([*(point.scale_gradient(x, factor) for x in (first, second)), alike])
