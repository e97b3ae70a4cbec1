"""The seven ways in which a blob gets its first values."""

import math
from collections.abc import Callable

import numpy as np

from caffelike.errors import require, require_choice
from caffelike.formats.blobs import Array, Shape, describe
from caffelike.formats.schema import FillerParameter
from caffelike.randomness.stream import RandomStream

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def check_settings(filler: FillerParameter) -> None:
    require_choice("type", filler.type, FILLERS)
    require(
        filler.sparse == -1 or filler.type == "gaussian", "only the gaussian filler takes sparse"
    )
    if filler.type == "uniform":
        require(
            0 <= filler.max - filler.min < _LARGEST_FLOAT and filler.max < _LARGEST_FLOAT,
            "min and max must be finite, and min not above max",
        )
    require(filler.type != "gaussian" or filler.std > 0, "std must be positive")


def check(filler: FillerParameter, shape: Shape) -> None:
    check_settings(filler)
    if filler.sparse != -1:
        outputs = shape[0] if shape else 0
        require(0 <= filler.sparse <= outputs > 0, f"sparse must be from 0 to {outputs}")
    if filler.type == "bilinear":
        require(
            len(shape) == 4 and shape[2] == shape[3],
            f"bilinear needs a square kernel with four axes, not {describe(shape)}",
        )


def fill(filler: FillerParameter, shape: Shape, stream: RandomStream) -> Array:
    return FILLERS[filler.type](filler, shape or (1,), stream).reshape(shape)


def _constant(filler: FillerParameter, shape: Shape, stream: RandomStream) -> Array:
    return np.full(shape, filler.value, np.float32)


def _uniform(filler: FillerParameter, shape: Shape, stream: RandomStream) -> Array:
    return stream.uniform(math.prod(shape), filler.min, filler.max)


def _gaussian(filler: FillerParameter, shape: Shape, stream: RandomStream) -> Array:
    values = stream.normal(math.prod(shape), filler.mean, filler.std)
    if filler.sparse >= 0:
        values *= stream.bernoulli(values.size, np.float32(filler.sparse) / np.float32(shape[0]))
    return values


def _xavier(filler: FillerParameter, shape: Shape, stream: RandomStream) -> Array:
    bound = float(np.sqrt(3 / _fan(filler, shape)))
    return stream.uniform(math.prod(shape), -bound, bound)


def _msra(filler: FillerParameter, shape: Shape, stream: RandomStream) -> Array:
    return stream.normal(math.prod(shape), 0, float(np.sqrt(2 / _fan(filler, shape))))


def _fan(filler: FillerParameter, shape: Shape) -> np.float32:
    """Of the blob as stored: Caffe takes no account of groups or transposition."""
    count = math.prod(shape)
    fan_in, fan_out = count // shape[0], count // math.prod(shape[1:2])
    fans = {filler.FAN_IN: fan_in, filler.FAN_OUT: fan_out, filler.AVERAGE: (fan_in + fan_out) / 2}
    return np.float32(fans[filler.variance_norm])


def _positive_unitball(filler: FillerParameter, shape: Shape, stream: RandomStream) -> Array:
    rows = stream.uniform(math.prod(shape), 0, 1).reshape(shape[0], -1)
    # cumsum adds in order, as Caffe does; sum adds pairwise and rounds differently.
    rows /= np.cumsum(rows, axis=1)[:, -1:]
    return rows


def _bilinear(filler: FillerParameter, shape: Shape, stream: RandomStream) -> Array:
    size = shape[-1]
    factor = math.ceil(size / 2)
    centre = np.float32((size - 1) / (2 * factor))
    ramp = 1 - np.abs(np.arange(size, dtype=np.float32) / factor - centre)
    return np.tile(np.outer(ramp, ramp), (*shape[:2], 1, 1))


FILLERS: dict[str, Callable[[FillerParameter, Shape, RandomStream], Array]] = {
    "constant": _constant,
    "uniform": _uniform,
    "gaussian": _gaussian,
    "xavier": _xavier,
    "msra": _msra,
    "positive_unitball": _positive_unitball,
    "bilinear": _bilinear,
}
