"""Losses, and Accuracy."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.errors import InputError, require
from caffelike.formats.blobs import Shape, describe
from caffelike.layers.base import Layer, canonical_axis, register

# Caffe takes the logarithm of no less than the smallest normal float.
_LARGEST_NEGATIVE_LOG = -math.log(torch.finfo(torch.float32).tiny)


class Classifying(Layer):
    """Takes scores with a class axis, and one label for each position along the other axes."""

    bottom_count = (2, 2)
    top_count = (1, 2)

    def read_label_settings(self, block: Any) -> None:
        self.ignored: int | None = block.ignore_label if block.HasField("ignore_label") else None
        self._extremes: Tensor | None = None

    def check_shapes(self, scores: Shape, labels: Shape) -> None:
        axis = canonical_axis(self.param.axis, scores, f"{self.blocks[0]}.axis")
        self.outer, self.classes = math.prod(scores[:axis]), scores[axis]
        self.inner = math.prod(scores[axis + 1 :])
        require(
            math.prod(labels) == self.outer * self.inner,
            f"scores of {describe(scores)} need {self.outer * self.inner} labels, "
            f"but the second bottom is {describe(labels)}",
        )

    def has_gradient(self, bottom: int) -> bool:
        return bottom == 0

    def arrange(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Scores as (outer, classes, inner); class indices, and which of them count, to match."""
        labels = labels.detach().reshape(self.outer, 1, self.inner).long()
        counted = None if self.ignored is None else labels != self.ignored
        if counted is not None:
            labels = labels * counted
        seen = labels.flatten()
        if self._extremes is not None:
            seen = torch.cat([seen, self._extremes])
        self._extremes = torch.stack(seen.aminmax())
        scores = scores.reshape(self.outer, self.classes, self.inner)
        return scores, labels.clamp(0, self.classes - 1), counted

    def verify(self) -> None:
        extremes, self._extremes = self._extremes, None
        for label in [] if extremes is None else extremes.tolist():
            if not 0 <= label < self.classes:
                raise InputError(
                    f"label {label} is outside the {self.classes} classes of "
                    f"{self.spec.bottom[0]!r}; check num_output, or set ignore_label"
                )


@register
class SoftmaxWithLoss(Classifying):
    blocks = ("softmax_param", "loss_param")
    is_loss = True

    def configure(self) -> None:
        block = self.spec.loss_param
        self.read_label_settings(block)
        self.normalization: int = block.normalization
        if block.HasField("normalize") and not block.HasField("normalization"):
            self.normalization = block.VALID if block.normalize else block.BATCH_SIZE

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        self.check_shapes(*bottoms)
        return [(), bottoms[0]][: max(1, len(self.spec.top))]

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor | list[Tensor]:
        arranged, indices, counted = self.arrange(scores, labels)
        log_probabilities = F.log_softmax(arranged, 1)
        terms = -log_probabilities.gather(1, indices)
        # The reported value is capped, but the gradient is not.
        terms.detach().clamp_(max=_LARGEST_NEGATIVE_LOG)
        if counted is not None:
            terms = torch.where(counted, terms, 0)
        loss = terms.sum() / self._divisor(counted)
        if len(self.spec.top) < 2:
            return loss
        return [loss, log_probabilities.detach().exp().reshape(scores.shape)]

    def _divisor(self, counted: Tensor | None) -> Tensor | int:
        modes = self.spec.loss_param
        if self.normalization == modes.VALID and counted is not None:
            return counted.sum().clamp(min=1)
        fixed = {modes.BATCH_SIZE: self.outer, modes.NONE: 1}
        return fixed.get(self.normalization, self.outer * self.inner)


@register
class EuclideanLoss(Layer):
    bottom_count = (2, 2)
    is_loss = True

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        first, second = bottoms
        require(
            first and first[:1] == second[:1] and math.prod(first) == math.prod(second),
            f"the bottoms need equal batches of equal items, "
            f"but are {describe(first)} and {describe(second)}",
        )
        return [()]

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return F.mse_loss(first, second.reshape(first.shape), reduction="sum") / (2 * len(first))


@register
class Accuracy(Classifying):
    blocks = ("accuracy_param",)

    def configure(self) -> None:
        self.read_label_settings(self.param)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        self.check_shapes(*bottoms)
        require(
            self.param.top_k <= self.classes,
            f"accuracy_param.top_k {self.param.top_k} exceeds the {self.classes} classes",
        )
        return [(), (self.classes,)][: len(self.spec.top)]

    def has_gradient(self, bottom: int) -> bool:
        return False

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor | list[Tensor]:
        arranged, indices, counted = self.arrange(scores.detach(), labels)
        # Ties count against the label, and so does NaN.
        beaten = (arranged < arranged.gather(1, indices)).sum(1, keepdim=True)
        trials = torch.ones_like(indices) if counted is None else counted.long()
        hits = (self.classes - beaten <= self.param.top_k) * trials
        overall: Tensor = hits.sum().to(scores.dtype) / trials.sum().clamp(min=1)
        if len(self.spec.top) < 2:
            return overall
        class_hits, class_trials = (
            indices.new_zeros(self.classes).index_add_(0, indices.flatten(), tally.flatten())
            for tally in (hits, trials)
        )
        return [overall, class_hits.to(scores.dtype) / class_trials.clamp(min=1)]
