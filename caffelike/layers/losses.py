"""Losses between two blobs of values, losses over class labels, and Accuracy."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from caffelike.errors import error_context, require
from caffelike.formats import binary
from caffelike.formats.blobs import Shape, describe
from caffelike.layers.base import Content, Layer, Reads, canonical_axis
from caffelike.layers.indices import Indices
from caffelike.layers.op import Op
from caffelike.nn.losses import (
    contrastive_loss,
    euclidean_loss,
    hinge_loss,
    multinomial_loss,
    sigmoid_loss,
    softmax_loss,
    top_k_accuracy,
)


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


_CAPPED = "Caffe caps the loss of a very unlikely label, but not its gradient"


class Classifying(Layer):
    """Takes scores with a class axis, and one label for each position along the other axes."""

    ignored: int | None = None
    reads = Reads(Content.VALUES, except_bottom=0)
    gradient_count = 1

    def class_axis(self, scores: Shape) -> tuple[int, int, int]:
        """How many positions lie before it, its length, and how many positions lie after it."""
        axis = canonical_axis(self.param.axis, scores, f"{self.blocks[0]}.axis")
        return math.prod(scores[:axis]), scores[axis], math.prod(scores[axis + 1 :])

    def top_shapes(self, scores: Shape, labels: Shape) -> list[Shape]:
        outer, _, inner = self.class_axis(scores)
        require(math.prod(labels) == outer * inner, f"the scores need {outer * inner} labels")
        return [(), scores][: max(1, len(self.spec.top))]

    def indices(self, *bottoms: Shape) -> Indices:
        of = f"classes of {self.spec.bottom[0]!r}; check num_output, or set ignore_label"
        return Indices(1, self.class_axis(bottoms[0])[1], "label", of, self.ignored)


class SoftmaxWithLoss(Classifying):
    """A loss on the softmax of the scores, which is also its second top."""

    blocks: ClassVar[tuple[str, ...]] = ("softmax_param", "loss_param")
    top_count = (1, 2)
    gradient_note = f"{_CAPPED}, and passes no gradient from a second top"

    def configure(self) -> None:
        self.ignored = ignore_label_of(self.spec.loss_param)
        self.normalization = normalization_of(self.spec.loss_param, "VALID")

    def lower(self, *bottoms: Shape) -> Op:
        return Op(
            softmax_loss,
            axis=self.param.axis % len(bottoms[0]),
            ignore_label=self.ignored,
            normalization=self.normalization,
            with_probabilities=len(self.spec.top) == 2,
            **self.constants(bottoms[0]),
        )

    def constants(self, scores: Shape) -> dict[str, Tensor]:
        """Those of `softmax_loss`'s arguments."""
        return {}


class InfogainLoss(SoftmaxWithLoss):
    """A label's row of the matrix, which is a file or a third bottom, weighs each class."""

    blocks = ("infogain_loss_param", "loss_param")

    def configure(self) -> None:
        super().configure()
        require(
            len(self.spec.bottom) > 2 or self.param.HasField("source"),
            "give the matrix as infogain_loss_param.source or as a third bottom",
        )

    def top_shapes(self, scores: Shape, labels: Shape, matrix: Shape | None = None) -> list[Shape]:
        if matrix is not None:
            self._check_matrix(matrix, scores)
        return super().top_shapes(scores, labels)

    def _check_matrix(self, shape: Shape, scores: Shape) -> int:
        count = self.class_axis(scores)[1]
        require(
            math.prod(shape) == count**2, f"the matrix is {describe(shape)}, for {count} classes"
        )
        return count

    def constants(self, scores: Shape) -> dict[str, Tensor]:
        if len(self.spec.bottom) > 2:
            return {}
        with error_context("infogain_loss_param.source"):
            values = torch.tensor(binary.read_array(self.paths.find(self.param.source)))
            return {"gains": values.reshape(self._check_matrix(values.shape, scores), -1)}


class PerItem(Classifying):
    """Has one label for each item, whose values all count as classes."""

    def class_axis(self, scores: Shape) -> tuple[int, int, int]:
        require(scores, "the scores need a batch axis")
        return scores[0], math.prod(scores[1:]), 1


class MultinomialLogisticLoss(PerItem):
    gradient_note = _CAPPED
    reads = Reads(Content.VALUES)

    def lower(self, *bottoms: Shape) -> Op:
        return Op(multinomial_loss)


class HingeLoss(PerItem):
    def lower(self, *bottoms: Shape) -> Op:
        return Op(hinge_loss, squared=self.param.norm == self.param.L2)


class Accuracy(Classifying):
    top_count = (1, 2)
    chooses = True
    gradient_count = 0

    def configure(self) -> None:
        self.ignored = ignore_label_of(self.param)

    def top_shapes(self, scores: Shape, labels: Shape) -> list[Shape]:
        super().top_shapes(scores, labels)
        top_k, classes = self.param.top_k, self.class_axis(scores)[1]
        require(top_k <= classes, f"accuracy_param.top_k {top_k} exceeds the {classes} classes")
        return [(), (classes,)][: len(self.spec.top)]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(
            top_k_accuracy,
            k=self.param.top_k,
            axis=self.param.axis % len(bottoms[0]),
            ignore_label=self.ignored,
            per_class=len(self.spec.top) == 2,
        )
