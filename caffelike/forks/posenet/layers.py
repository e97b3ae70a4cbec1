"""Several labels for one item: PoseNet's Data, and bottom-up-attention's SoftmaxWithLoss."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from caffelike.data import Image, Record
from caffelike.data.batches import DatabaseReader
from caffelike.errors import require
from caffelike.formats.blobs import Shape, describe
from caffelike.formats.schema import Datum
from caffelike.layers.base import register_variant
from caffelike.layers.classifying import SoftmaxWithLoss
from caffelike.layers.op import Op
from caffelike.layers.point import Point
from caffelike.layers.readers import Data
from caffelike.layers.sources import GivenShapes, PortedDataset
from caffelike.nn.fork_losses import multi_label_softmax_loss
from caffelike.nn.losses import normalized_sum


@register_variant("Data", lambda spec: len(spec.top) == 2, dialect="posenet")
class PoseData(Data):
    """If the first record has `float_data`, that is each record's label."""

    reader: "_PoseReader"

    def make_reader(self) -> DatabaseReader:
        return _PoseReader(self.database, self.transform, self.param.batch_size)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        images, labels = super().top_shapes()
        return [images, labels + self.reader.label_shape]

    def shapes_with(self, given: GivenShapes, found: list[Shape] | None) -> list[Shape] | None:
        """Only the data tells how many values a label has."""
        is_known = found is not None or self.spec.top[1] in given
        return super().shapes_with(given, found) if is_known else None

    @property
    def may_reside(self) -> bool:
        return False

    def ported(self) -> PortedDataset | None:
        dataset = super().ported()
        return dataset and dataset._replace(options={"float_labels": True})


class _PoseReader(DatabaseReader):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        super()._decode(self._first)  # Which refuses what is no Datum.
        count = len(Datum.FromString(self._first[1]).float_data)
        self.label_shape: Shape = (count, 1, 1) if count else ()

    def _decode(self, record: Record) -> tuple[Image, Any]:
        image, label = super()._decode(record)
        if not self.label_shape:
            return image, label
        values = np.array(Datum.FromString(record[1]).float_data, np.float32)
        require(
            len(values) == self.label_shape[0],
            f"{self._name(record[0])}: it has {len(values)} values in float_data, "
            f"but the first record has {self.label_shape[0]}",
        )
        return image, values.reshape(self.label_shape)


@register_variant("SoftmaxWithLoss", dialect="bottom-up-attention")
class MultiLabelSoftmaxWithLoss(SoftmaxWithLoss):
    """The labels of one position share its weight. With one label each, it is Caffe's loss."""

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        scores, labels = bottoms
        outer, _, inner = self.class_axis(scores)
        require(
            math.prod(labels) and outer * inner and math.prod(labels) % (outer * inner) == 0,
            f"scores of {describe(scores)} need a multiple of {outer * inner} labels, "
            f"but the second bottom is {describe(labels)}",
        )
        return super().top_shapes(scores, (outer, inner))

    def lower(self, *bottoms: Shape) -> Op:
        return Op(
            multi_label_softmax_loss,
            axis=self.param.axis % len(bottoms[0]),
            ignore_label=self.ignored,
            normalization=self.normalization,
            with_probabilities=len(self.spec.top) == 2,
        )

    def surrogate(self, point: Point, bottoms: Sequence[Tensor]) -> list[Tensor]:
        scores, labels = bottoms
        outer, classes, inner = self.class_axis(scores.shape)
        logs = scores.reshape(outer, classes, inner).log_softmax(1).mT
        rows = labels.reshape(outer, inner, -1).long()
        counted = rows != (-1 if self.ignored is None else self.ignored)
        terms = (-logs.gather(2, rows * counted) * counted).sum(2) / counted.sum(2).clamp(min=1)
        return [normalized_sum(terms, counted.any(2), self.normalization)]
