"""Losses over class labels, and Accuracy."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.errors import blame, require
from caffelike.formats import binary
from caffelike.formats.blobs import Shape, describe
from caffelike.layers.base import Layer, Trait, canonical_axis, register, with_gradient_of
from caffelike.layers.indices import IndexGuard
from caffelike.layers.losses import Normalizer
from caffelike.layers.point import Point
from caffelike.randomness.generators import Randomness

# Caffe takes the logarithm of no less than these.
_SMALLEST_NORMAL = torch.finfo(torch.float32).tiny
_SMALLEST_PROBABILITY = 1e-20
_CAPPED = "Caffe caps the loss of a very unlikely label, but not its gradient"


class Classifying(Layer):
    """Takes scores with a class axis, and one label for each position along the other axes."""

    bottom_count = (2, 2)

    def configure(self) -> None:
        self.ignored: int | None = None
        remedy = "check num_output, or set ignore_label"
        self.guard = IndexGuard("label", f"classes of {self.spec.bottom[0]!r}; {remedy}")

    def ignore_label_of(self, block: Any) -> None:
        self.ignored = block.ignore_label if block.HasField("ignore_label") else None

    def class_axis(self, scores: Shape) -> tuple[int, int, int]:
        """How many positions lie before it, its length, and how many positions lie after it."""
        axis = canonical_axis(self.param.axis, scores, f"{self.blocks[0]}.axis")
        return math.prod(scores[:axis]), scores[axis], math.prod(scores[axis + 1 :])

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        scores, labels = bottoms[:2]
        self.outer, self.classes, self.inner = self.class_axis(scores)
        require(
            math.prod(labels) == self.outer * self.inner,
            f"scores of {describe(scores)} need {self.outer * self.inner} labels, "
            f"but the second bottom is {describe(labels)}",
        )
        return [(), scores][: max(1, len(self.spec.top))]

    def has_gradient(self, bottom: int) -> bool:
        return bottom == 0

    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.VALUES if index else None

    def arrange(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Scores as (outer, classes, inner); class indices, and which of them count, to match."""
        labels = labels.detach().reshape(self.outer, 1, self.inner).long()
        counted = None if self.ignored is None else labels != self.ignored
        indices = self.guard.admit(labels if counted is None else labels * counted, self.classes)
        return scores.reshape(self.outer, self.classes, self.inner), indices, counted

    def verify(self) -> None:
        self.guard.verify()


class CrossEntropy(Classifying):
    """A loss on the softmax of the scores, which is also its second top."""

    top_count = (1, 2)
    is_loss = True
    gradient_note = f"{_CAPPED}, and passes no gradient from a second top"

    def configure(self) -> None:
        super().configure()
        self.ignore_label_of(self.spec.loss_param)
        self.normalizer = Normalizer(self.spec.loss_param, "VALID")

    def forward(self, scores: Tensor, labels: Tensor, *others: Tensor) -> Tensor | list[Tensor]:
        arranged, indices, counted = self.arrange(scores, labels)
        log_probabilities = F.log_softmax(arranged, 1)
        terms = self.terms(log_probabilities, indices, *others)
        loss = self.normalizer.total(terms, counted, self.outer)
        if len(self.spec.top) < 2:
            return loss
        return [loss, log_probabilities.detach().exp().reshape(scores.shape)]

    def terms(self, log_probabilities: Tensor, indices: Tensor, *others: Tensor) -> Tensor:
        """The loss at each label. Its value is capped, but its gradient is not."""
        raise NotImplementedError

    def targets(self, indices: Tensor, *others: Tensor) -> Tensor:
        """How much each class counts, as (outer, classes, inner)."""
        return F.one_hot(indices[:, 0], self.classes).transpose(1, 2)

    def surrogate(self, point: Point, bottoms: Sequence[Tensor]) -> list[Tensor]:
        arranged, indices, counted = self.arrange(*bottoms[:2])
        terms = -(self.targets(indices, *bottoms[2:]) * arranged.log_softmax(1)).sum(1, True)
        return [self.normalizer.total(terms, counted, self.outer)]


@register
class SoftmaxWithLoss(CrossEntropy):
    blocks = ("softmax_param", "loss_param")

    def terms(self, log_probabilities: Tensor, indices: Tensor, *others: Tensor) -> Tensor:
        terms = -log_probabilities.gather(1, indices)
        terms.detach().clamp_(max=-math.log(_SMALLEST_NORMAL))
        return terms


@register
class InfogainLoss(CrossEntropy):
    """A label's row of the matrix, which is a file or a third bottom, weighs each class."""

    blocks = ("infogain_loss_param", "loss_param")
    bottom_count = (2, 3)
    matrix: Tensor

    def configure(self) -> None:
        super().configure()
        require(
            len(self.spec.bottom) > 2 or self.param.HasField("source"),
            "give the matrix as infogain_loss_param.source or as a third bottom",
        )

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        shapes = super().top_shapes(*bottoms)
        if bottoms[2:]:
            self._check_matrix(bottoms[2])
        return shapes

    def _check_matrix(self, shape: Shape) -> None:
        require(
            math.prod(shape) == self.classes**2,
            f"the matrix is {describe(shape)}, but there are {self.classes} classes",
        )

    def start(self, randomness: Randomness, device: torch.device) -> None:
        if len(self.spec.bottom) == 2:
            with blame("infogain_loss_param.source"):
                values = binary.read_array(self.paths.find(self.param.source))
                self._check_matrix(values.shape)
            self.register_buffer("matrix", torch.tensor(values, device=device), persistent=False)

    def targets(self, indices: Tensor, *others: Tensor) -> Tensor:
        matrix = (others[0].detach() if others else self.matrix).reshape(self.classes, self.classes)
        return matrix[indices[:, 0]].transpose(1, 2)

    def terms(self, log_probabilities: Tensor, indices: Tensor, *others: Tensor) -> Tensor:
        capped = log_probabilities.clone()
        capped.detach().clamp_(min=math.log(_SMALLEST_PROBABILITY))
        return -(self.targets(indices, *others) * capped).sum(1, keepdim=True)


class PerItem(Classifying):
    """Has one label for each item, whose values all count as classes."""

    is_loss = True

    def class_axis(self, scores: Shape) -> tuple[int, int, int]:
        require(scores, "the first bottom is a scalar")
        return scores[0], math.prod(scores[1:]), 1


@register
class MultinomialLogisticLoss(PerItem):
    gradient_note = _CAPPED

    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.VALUES

    def forward(self, probabilities: Tensor, labels: Tensor) -> Tensor:
        arranged, indices, _ = self.arrange(probabilities, labels)
        chosen = arranged.gather(1, indices)
        floored = with_gradient_of(chosen.clamp(min=_SMALLEST_PROBABILITY), chosen)
        return -floored.log().sum() / self.outer

    def surrogate(self, point: Point, bottoms: Sequence[Tensor]) -> list[Tensor]:
        arranged, indices, _ = self.arrange(*bottoms)
        chosen = arranged.gather(1, indices)
        return [-(chosen / point.hold(chosen).clamp(min=_SMALLEST_PROBABILITY)).mean()]


@register
class HingeLoss(PerItem):
    blocks = ("hinge_loss_param",)

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        arranged, indices, _ = self.arrange(scores, labels)
        shortfalls = F.relu(1 + arranged * torch.ones_like(arranged).scatter_(1, indices, -1))
        terms = shortfalls.square() if self.param.norm == self.param.L2 else shortfalls
        return terms.sum() / self.outer


@register
class Accuracy(Classifying):
    blocks = ("accuracy_param",)
    top_count = (1, 2)

    def configure(self) -> None:
        super().configure()
        self.ignore_label_of(self.param)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        super().top_shapes(*bottoms)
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
