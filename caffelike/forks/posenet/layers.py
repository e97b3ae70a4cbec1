"""PoseNet's Data, which has several labels for each item."""

from typing import Any

import numpy as np

from caffelike import glog, hooks
from caffelike.data import Image, Record
from caffelike.data.batches import DatabaseReader
from caffelike.errors import require
from caffelike.formats.blobs import Shape
from caffelike.formats.recognition import BVLC, chosen_dialect
from caffelike.formats.schema import Datum
from caffelike.layers.base import register_variant
from caffelike.layers.readers import Data
from caffelike.layers.sources import GivenShapes, PortedDataset


@register_variant("Data", lambda spec: len(spec.top) == 2, dialect="posenet")
class PoseData(Data):
    """If the first record has `float_data`, that is each record's label."""

    reader: "_PoseReader"
    keeps_records = False

    def make_reader(self) -> DatabaseReader:
        return _PoseReader(self.database, self.transform, self.param.batch_size)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        images, labels = super().top_shapes()
        return [images, labels + self.reader.label_shape]

    def shapes_with(self, given: GivenShapes, found: list[Shape] | None) -> list[Shape] | None:
        """Only the data tells how many values a label has."""
        is_known = found is not None or self.spec.top[1] in given
        return super().shapes_with(given, found) if is_known else None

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


def _warn_of_float_labels(layer: Data) -> None:
    if len(layer.spec.top) == 2 and not layer.spec.dialect and chosen_dialect() != BVLC:
        first = Datum.FromString(layer.database.read(b"", 1)[0][0][1])
        if first.data and first.float_data:
            glog.warn(
                f"layer {layer.spec.name!r}: its records have float_data beside their pixels, "
                "which BVLC Caffe ignores and PoseNet's fork gives as the label; "
                "choose with --dialect bvlc or --dialect posenet"
            )


hooks.AFTER_DATABASE_OPENS.append(_warn_of_float_labels)
