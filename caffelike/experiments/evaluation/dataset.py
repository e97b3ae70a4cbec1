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


def _is_feed(layer: LayerParameter) -> bool:
    return kind_of(layer).is_data and not kind_of(layer).is_fed


def _has_records(layer: LayerParameter) -> bool:
    """WindowData draws its windows at random, so no pass reads each of them once."""
    return _is_feed(layer) and kind_of(layer).source not in ("", "windows")


def read_in_order(
    definition: NetDefinition, source: str | None, batch_size: int | None, count: int | None
) -> None:
    """Make the data layers read each record once, from `source` if that is given."""
    layers = [layer for layer in definition.net.layer if is_included(layer, definition.state)]
    feeds = [layer for layer in layers if _is_feed(layer)]
    advice = "give a train/val net or a solver"
    require(feeds, f"{definition.source}: in TEST, no layer has data of its own; {advice}")
    is_counted = any(map(_has_records, feeds))
    require(not (count and is_counted), "--records is for data that does not tell its own size")
    for layer in () if count or is_counted else feeds:
        require(
            kind_of(layer).is_dummy or kind_of(layer).source == "windows",
            f"{layer.name!r} is of type {layer.type}; give the number of its records as --records",
        )
    blocks = [block_of(layer) for layer in feeds if kind_of(layer).source]
    require(blocks or not batch_size, "--batch-size: no data layer has a batch_size to set")
    require(len(blocks) == 1 or not source, f"--source: {len(blocks)} data layers have a source")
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

    def __init__(self, graph: Graph, count: int | None, batches: int) -> None:
        """A layer that has no records to count gives `count` of them, or else so many `batches`."""
        readers: list[Any] = [step.layer for step in graph.steps if _has_records(step.spec)]
        if not readers:
            feeds = [step for step in graph.steps if _is_feed(step.spec)]
            feed = min(feeds, key=lambda step: kind_of(step.spec).is_dummy)
            self.source, self.batch_size = f"layer {feed.spec.name!r}", feed.tops[0].shape[0]
            self._layer, self._count = None, count or batches * self.batch_size
            return
        self._layer = first = readers[0]
        self.source = first.param.source
        self.batch_size = first.param.batch_size
        self._count = first.record_count() or 0
        for layer in readers:
            require(
                (layer.record_count(), layer.param.batch_size) == (self._count, self.batch_size),
                f"{graph.source}: {first.spec.name!r} and {layer.spec.name!r} differ in records or "
                "in batch_size",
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
