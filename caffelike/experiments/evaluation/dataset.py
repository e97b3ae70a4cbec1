"""The records of a test net: their order, their names, and their classes' names."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from caffelike import glog
from caffelike.data import Image, datum, images
from caffelike.data.image_list import ListReader
from caffelike.errors import require
from caffelike.formats.kinds import block_of, kind_of
from caffelike.formats.schema import LayerParameter
from caffelike.graph.loader import NetDefinition
from caffelike.graph.model import Graph
from caffelike.graph.rules import is_included
from caffelike.layers.readers import Data
from caffelike.strings import for_message


def _has_records(layer: LayerParameter) -> bool:
    """WindowData draws its windows at random, so no pass reads each of them once."""
    kind = kind_of(layer)
    return kind.is_data and kind.source not in ("", "windows")


def read_in_order(
    definition: NetDefinition, source: str | None, batch_size: int | None, count: int | None
) -> None:
    """Make the data layers read each record once, from `source` if that is given."""
    layers = [layer for layer in definition.net.layer if is_included(layer, definition.state)]
    blocks = [block_of(layer) for layer in layers if _has_records(layer)]
    others = [f"{each.name!r} is of type {each.type}" for each in layers if kind_of(each).is_data]
    require(
        not (count and (blocks or source or batch_size)),
        "--records is for a data layer that is Python code, and takes no --source or --batch-size",
    )
    require(
        blocks or (count and others),
        f"{definition.source}: in TEST, no layer reads a database, images or HDF5 files in order"
        f"{f' ({others[0]})' if others else ''}; give a train/val net or a solver, "
        "or the number of a Python layer's records as --records",
    )
    require(len(blocks) == 1 or not source, "--source: the net has several data layers")
    for block in blocks:
        for field in {"shuffle", "rand_skip"}.intersection(block.DESCRIPTOR.fields_by_name):
            block.ClearField(field)
        block.source = for_message(source) if source else block.source
        block.batch_size = batch_size or block.batch_size
    for layer in layers:
        if layer.HasField("detection_output_param"):  # Each model would replace the last's results.
            layer.detection_output_param.ClearField("save_output_param")
        if layer.transform_param.mirror or getattr(block_of(layer), "mirror", False):
            glog.warn(f"{layer.name}: as in Caffe, mirror acts at random in TEST too; see --seed")


class Records:
    """Those of the first data layer. Any other must run in step with it."""

    _layer: Any

    def __init__(self, graph: Graph, count: int | None = None) -> None:
        """With `count`, the layer is the user's code, which does not tell how many it has."""
        if count:
            feed = next(step for step in graph.steps if kind_of(step.spec).is_data)
            self.source, self.batch_size = f"layer {feed.spec.name!r}", feed.tops[0].shape[0]
            self._layer, self._count = None, count
            return
        readers: list[Any] = [step.layer for step in graph.steps if _has_records(step.spec)]
        self._layer = first = readers[0]
        self.source = first.param.source
        self.batch_size = first.param.batch_size
        self._count = first.record_count() or 0
        for layer in readers:
            require(
                (layer.record_count(), layer.param.batch_size) == (self._count, self.batch_size),
                f"{first.spec.name!r} and {layer.spec.name!r} differ in records or in batch_size",
            )
            if kind_of(layer.spec).source == "database":
                layer.keeps_records = False

    def __len__(self) -> int:
        return self._count

    def look_up(self, numbers: Iterable[int]) -> dict[int, tuple[str, Image]]:
        """Each record's key or file, and its content before the transform."""
        rising = sorted(numbers)
        return dict(zip(rising, self._read(rising), strict=True))

    def _read(self, numbers: list[int]) -> Iterator[tuple[str, Image]]:
        layer, key, at = self._layer, b"", 0
        for number in numbers:
            if layer is None:
                yield f"record {number}", np.zeros((1, 1, 1), np.uint8)
            elif type(layer) is Data:  # A fork's database may hold other messages than Datums.
                gap = number - at
                [record], key, _ = layer.database.read(key, 1, gap, gap + 1)
                at = number + 1
                image, _ = datum.decode(record, layer.database.path, layer.transform.colour)
                yield record[0].decode(errors="backslashreplace"), image
            elif isinstance(reader := getattr(layer, "reader", None), ListReader):
                yield reader.files[number], images.read(reader.files[number], layer.param.is_color)
            else:
                yield f"row {number}", layer[number][0].numpy()
