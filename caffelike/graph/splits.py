"""The Split layers that Caffe adds, whose names show in its logs and snapshots."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from caffelike.errors import did_you_mean, require_none
from caffelike.formats.schema import LayerParameter, copy_of


def insert_splits(layers: Sequence[LayerParameter]) -> list[LayerParameter]:
    """Give each use of a top that has several its own copy. An explicit loss weight is a use."""
    require_none(error for _, error in unknown_bottoms(layers))
    layers = [copy_of(layer) for layer in layers]
    readers = _readers(layers)
    result = []
    for position, layer in enumerate(layers):
        result.append(layer)
        for index, top in enumerate(layer.top):
            weight = layer.loss_weight[index] if index < len(layer.loss_weight) else 0
            if len(readers[position, index]) + bool(weight) < 2:
                continue
            name = f"{top}_{layer.name}_{index}_split"
            split = LayerParameter(name=name, type="Split", bottom=[top])
            if weight:
                split.top.append(f"{name}_0")
                split.loss_weight.extend([weight] + [0] * len(readers[position, index]))
                layer.loss_weight[index] = 0
            for reader, bottom in readers[position, index]:
                split.top.append(f"{name}_{len(split.top)}")
                reader.bottom[bottom] = split.top[-1]
            result.append(split)
    return result


def unknown_bottoms(layers: Sequence[LayerParameter]) -> Iterator[tuple[str, str]]:
    """Each with its message."""
    written: set[str] = set()
    for layer in layers:
        for bottom in (name for name in layer.bottom if name not in written):
            error = f"layer {layer.name!r}: bottom {bottom!r} is not a top of an earlier layer"
            yield bottom, error + did_you_mean(bottom, written)
        written.update(layer.top)


def _readers(
    layers: Sequence[LayerParameter],
) -> dict[tuple[int, int], list[tuple[LayerParameter, int]]]:
    """For each (layer position, top index): the layers that read it, and as which bottom."""
    readers = defaultdict(list)
    last_written: dict[str, tuple[int, int]] = {}
    for position, layer in enumerate(layers):
        for index, bottom in enumerate(layer.bottom):
            readers[last_written[bottom]].append((layer, index))
        last_written |= {top: (position, index) for index, top in enumerate(layer.top)}
    return readers
