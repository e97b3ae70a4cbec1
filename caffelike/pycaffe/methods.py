"""The methods of `caffe.Net` that are plain Python."""

from __future__ import absolute_import, division

import numpy as np

from .early import EarlyMethods
from .support import InputError, did_you_mean, require

MYPY = False
if MYPY:
    from collections.abc import Collection, Iterator, Mapping, Sequence
    from typing import Any

    from caffelike.formats.blobs import Array

    Arrays = dict[str, Array]


class UnknownLayerError(InputError, ValueError):
    """Scripts catch pycaffe's as a ValueError."""


class SetOnce(object):
    """Some attributes are properties without a setter in pycaffe. A script may add others."""

    _read_only = ()  # type: Collection[str]

    def __setattr__(self, name, value):
        # type: (str, object) -> None
        if name in self._read_only and name in vars(self):
            raise AttributeError("{}.{} cannot be replaced".format(type(self).__name__, name))
        object.__setattr__(self, name, value)


class NetMethods(SetOnce, EarlyMethods):
    _read_only = (
        "blobs", "blob_loss_weights", "inputs", "outputs", "layers", "layer_dict", "params",
        "top_names", "bottom_names", "_blobs", "_blob_loss_weights", "_inputs", "_outputs",
    )  # fmt: skip
    # The back end gives these, and the others above.
    outputs = layers = top_names = bottom_names = _blobs = None  # type: Any
    _layer_names = _forward = _backward = None  # type: Any

    def _number(self, layer):
        # type: (str) -> int
        names = self._layer_names
        if layer not in names:
            hint = did_you_mean(str(layer), names)
            raise UnknownLayerError("{!r} is not a layer of the net{}".format(layer, hint))
        return int(names.index(layer))

    def forward(self, blobs=None, start=None, end=None, **inputs):
        # type: (Sequence[str] | None, str | None, str | None, **Array) -> Arrays
        """Return views of the outputs, or of the tops of `end`, and of `blobs`."""
        first = 0 if start is None else self._number(start)
        last = len(self.layers) - 1 if end is None else self._number(end)
        self._fill("data", inputs, self.inputs, "inputs")
        self._forward(first, last)
        names = self.outputs if end is None else self.top_names[end]
        return {name: self.blobs[name].data for name in list(names) + list(blobs or ())}

    def backward(self, diffs=None, start=None, end=None, **outputs):
        # type: (Sequence[str] | None, str | None, str | None, **Array) -> Arrays
        """Return views of the diffs of the inputs, or of the bottoms of `end`, and of `diffs`."""
        last = len(self.layers) - 1 if start is None else self._number(start)
        first = 0 if end is None else self._number(end)
        self._fill("diff", outputs, self.outputs, "outputs")
        self._backward(last, first)
        names = self.inputs if end is None else self.bottom_names[end]
        return {name: self.blobs[name].diff for name in list(names) + list(diffs or ())}

    def _fill(self, part, arrays, needed, role):
        # type: (str, Arrays, list[str], str) -> None
        require(
            not arrays or set(arrays) == set(needed),
            "the net's {} are {}, so give all of them or none, not {}".format(
                role, needed, list(arrays)
            ),
        )
        for name, values in arrays.items():
            blob = self.blobs[name]
            require(
                np.shape(values)[:1] == blob.dims[:1],
                "{!r} is {}, which is not a batch of {}; reshape the blob first".format(
                    name, np.shape(values), blob.dims
                ),
            )
            getattr(blob, part)[...] = values

    def forward_all(self, blobs=None, **inputs):
        # type: (Sequence[str] | None, **Array) -> Arrays
        """Run any number of items, a batch at a time."""
        results = [_copied(self.forward(blobs, **batch)) for batch in self._batch(inputs)]
        return self._joined(results, inputs)

    def forward_backward_all(self, blobs=None, diffs=None, **given):
        # type: (Sequence[str] | None, Sequence[str] | None, **Array) -> tuple[Arrays, Arrays]
        """`given` holds the data of inputs, and the diffs of outputs."""
        results, gradients = [], []
        for batch in self._batch(given):
            inputs, outputs = (
                {name: batch[name] for name in names if name in batch}
                for names in (self.inputs, self.outputs)
            )
            results.append(_copied(self.forward(blobs, None, None, **inputs)))
            gradients.append(_copied(self.backward(diffs, None, None, **outputs)))
        return self._joined(results, given), self._joined(gradients, given)

    def _batch(self, arrays):
        # type: (Mapping[str, Array]) -> Iterator[dict[str, Any]]
        """The last batch is filled up with zeros. Without arrays, data layers give one batch."""
        size = self._blobs[0].dims[0]
        for start in range(0, _item_count(arrays) if arrays else size, size):
            parts = {
                name: np.asarray(items[start : start + size]) for name, items in arrays.items()
            }
            yield {
                name: np.pad(part, [(0, size - len(part))] + [(0, 0)] * (part.ndim - 1), "constant")
                for name, part in parts.items()
            }

    def _joined(self, batches, given):
        # type: (list[Arrays], Arrays) -> Arrays
        require(batches, "there are no items to run")
        size = self._blobs[0].dims[0]
        joined = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        return {
            name: values[: _item_count(given)]
            if given and len(values) == size * len(batches)
            else values
            for name, values in joined.items()
        }


def _copied(views):
    # type: (Arrays) -> Arrays
    return {name: np.array(view, ndmin=1) for name, view in views.items()}


def _item_count(arrays):
    # type: (Mapping[str, Array]) -> int
    counts = {name: len(items) for name, items in arrays.items()}
    require(len(set(counts.values())) == 1, "the numbers of items differ: {}".format(counts))
    return max(counts.values())
