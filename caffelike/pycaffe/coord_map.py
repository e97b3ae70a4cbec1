"""`caffe.coord_map`: how positions in two tops of a NetSpec correspond, and a Crop to match."""

from __future__ import absolute_import, division

from collections import OrderedDict, deque, namedtuple

import numpy as np

from .net_spec import layers
from .support import InputError

MYPY = False
if MYPY:
    from typing import Any

    from .net_spec import Function, Top

# Scripts add their own types to it.
PASS_THROUGH_LAYERS = [
    "AbsVal", "BNLL", "BatchNorm", "Bias", "Clip", "Dropout", "ELU", "Eltwise", "Exp", "LRN", "Log",
    "MVN", "PReLU", "Power", "ReLU", "Scale", "Sigmoid", "Split", "Swish", "TanH", "Threshold",
]  # fmt: skip


class NoMapError(InputError, RuntimeError):
    """Scripts catch pycaffe's as a RuntimeError."""


class NoCropError(InputError, AssertionError):
    """Scripts catch pycaffe's as an AssertionError."""


class AxisMismatchException(InputError):  # noqa: N818
    pass


class UndefinedMapException(InputError):  # noqa: N818
    pass


# Position x becomes scale * x + shift, on the axes after `axis`, or on any if it is None.
Map = namedtuple("Map", ["axis", "scale", "shift"])
_SAME = Map(None, 1, 0)


def coord_map_from_to(top_from, top_to):
    # type: (Top, Top) -> Map
    into_first, into_second = _maps_into(top_from), _maps_into(top_to)
    common = next((top for top in into_second if top in into_first), None)
    if common is None:
        raise NoMapError("the two tops do not stem from one blob through layers that keep places")
    return compose(into_second[common], inverse(into_first[common]))


def crop(top_from, top_to):
    # type: (Top, Top) -> Any
    """A Crop layer that cuts from the first top the part that lies over the second."""
    axis, scale, shift = coord_map_from_to(top_from, top_to)
    offsets = -np.atleast_1d(shift)
    if not np.allclose(scale, 1):
        raise NoCropError("the two tops differ in scale, by {}".format(scale))
    if not np.allclose(offsets, offsets.round().clip(0)):
        raise NoCropError("a crop cannot begin at {}; change the padding".format(offsets))
    settings = {"axis": 2 if axis is None else axis + 1, "offset": offsets.round()}
    return layers.Crop(top_from, top_to, crop_param=settings)


def _maps_into(end):
    # type: (Top) -> dict[Top, Map]
    """From each top before it, the nearest first."""
    maps, waiting = OrderedDict([(end, _SAME)]), deque([end])
    while waiting:
        top = waiting.popleft()
        step = _map_of(top.fn)
        if step is not None:
            # A Crop's second bottom gives only a shape.
            for bottom in top.fn.inputs[: 1 if top.fn.type_name == "Crop" else None]:
                if bottom not in maps:
                    maps[bottom] = compose(maps[top], step)
                    waiting.append(bottom)
    return maps


def _map_of(layer):
    # type: (Function) -> Map | None
    """From its bottom to its top."""
    kind, settings = layer.type_name, dict(layer.params)
    for block in ("convolution_param", "pooling_param", "crop_param"):
        settings.update(settings.get(block, {}))
    if kind == "Crop":
        return Map(settings.get("axis", 2) - 1, 1, -np.atleast_1d(settings.get("offset", 0)))
    if kind not in ("Convolution", "Deconvolution", "Im2col", "Pooling"):
        return _SAME if kind in PASS_THROUGH_LAYERS else None

    def lengths(field, stem, default):
        # type: (str, str, int) -> Any
        pair = [settings.get(stem + side) for side in ("_h", "_w")]  # type: Any
        return np.atleast_1d(settings.get(field, default) if None in pair else pair)

    reach = (lengths("kernel_size", "kernel", 1) - 1) * lengths("dilation", "dilation", 1) / 2
    # From the number of a window to the position of its middle.
    middle = Map(
        settings.get("axis", 1), lengths("stride", "stride", 1), reach - lengths("pad", "pad", 0)
    )
    return middle if kind == "Deconvolution" else inverse(middle)


def coord_map(fn):
    # type: (Function) -> Map
    found = _map_of(fn)
    if found is None:
        raise UndefinedMapException("a {} layer does not keep places".format(fn.type_name))
    return found


def compose(base_map, next_map):
    # type: (Map, Map) -> Map
    """`next_map` acts first."""
    first, second = Map(*next_map), Map(*base_map)
    axes = {first.axis, second.axis} - {None}
    if len(axes) > 1:
        raise AxisMismatchException(
            "the layers between two tops work on different axes: {}".format(axes)
        )
    scale, shift = second.scale * first.scale, second.scale * first.shift + second.shift
    return Map(next(iter(axes), None), scale, shift)


def inverse(coord_map):
    # type: (Map) -> Map
    axis, scale, shift = coord_map
    return Map(axis, 1 / scale, -shift / scale)
