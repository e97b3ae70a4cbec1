"""Normal values from raw draws, by Marsaglia and Tsang's ziggurat as Boost 1.72 runs it.

One attempt decided differently shifts every later value, and a large net has several attempts
within a rounding error of the curve. So the order and precision of each operation here matter.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Draws = NDArray[np.uint32]
f32 = np.float32

# Draws that an attempt may need past its first. Running out has a chance below 1e-30.
LOOKAHEAD = 128


class _Strips:
    """Strips of equal area under a falling curve. Strip 0 includes the tail beyond `edge`."""

    def __init__(
        self,
        count: int,
        edge: float,
        tail_area: float,
        curve: Callable[[float], float],
        inverse: Callable[[float], float],
    ) -> None:
        area = edge * curve(edge) + tail_area
        widths = [area / curve(edge), edge]
        while len(widths) < count:
            widths.append(inverse(area / widths[-1] + curve(widths[-1])))
        widths.append(0)
        heights = np.array([0, *map(curve, widths[1:])])
        self.exact_x = np.array(widths)
        self.x, self.y = self.exact_x.astype(f32), heights.astype(f32)
        self.dx, self.dy = (-np.diff(widths)).astype(f32), np.diff(heights).astype(f32)


_EDGE = 3.4426198558966521
_NORMAL = _Strips(
    128,
    _EDGE,
    math.sqrt(math.pi / 2) * math.erfc(_EDGE / math.sqrt(2)),
    lambda x: math.exp(-x * x / 2),
    lambda y: math.sqrt(-2 * math.log(y)),
)
_EXPONENTIAL_EDGE = 7.6971174701310497
_EXPONENTIAL = _Strips(
    256,
    _EXPONENTIAL_EDGE,
    math.exp(-_EXPONENTIAL_EDGE),
    lambda x: math.exp(-x),
    lambda y: -math.log(y),
)
# By a draw's low byte, which holds the sign in bit 0 and the strip above it.
_SIGNED_STEP = np.repeat(_NORMAL.x[:-1], 2) * np.tile([-(2**-24), 2**-24], 128).astype(f32)
_INNER_WIDTH = np.repeat(_NORMAL.exact_x[1:], 2)


def normals(draws: Draws) -> tuple[NDArray[np.float32], int]:
    """Decode the attempts that start before the last LOOKAHEAD draws.

    Returns the values, and the number of draws used up. Every draw is first treated as the start
    of an attempt; those that an earlier attempt turns out to consume are then dropped.
    """
    count = len(draws) - LOOKAHEAD
    low_byte = (draws[:count] & 255).astype(np.intp)
    values = (draws[:count] >> 8).astype(f32) * _SIGNED_STEP[low_byte]

    # About 3% fall outside their strip's core, and need further draws.
    starts = np.flatnonzero(np.abs(values) >= _INNER_WIDTH[low_byte])
    strips = low_byte[starts] >> 1
    fractions, ends = draws[starts + 1].astype(f32) * f32(2**-32), starts + 2
    for index in np.flatnonzero(fractions == 1):
        fractions[index], ends[index] = _fraction(draws, starts[index] + 1)
    accepted = _under_bell(strips, np.abs(values[starts]), fractions)
    for index in np.flatnonzero(strips == 0):
        magnitude, ends[index] = _tail(draws, starts[index] + 1)
        values[starts[index]] = np.copysign(magnitude, values[starts[index]])
        accepted[index] = True

    keep = np.ones(len(draws), bool)
    keep[starts] = accepted
    real = _not_consumed(starts, ends)
    starts, ends = starts[real], ends[real]
    keep[starts + 1] = False
    for index in np.flatnonzero(ends - starts > 2):
        keep[starts[index] + 1 : ends[index]] = False
    return values[keep[:count]], int(ends.max(initial=count))


def _not_consumed(starts: NDArray[np.intp], ends: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Which attempts really happen. Each pass settles one more of any overlapping run."""
    real = np.ones(len(starts), bool)
    while True:
        free = starts[1:] >= np.maximum.accumulate(ends * real)[:-1]
        if np.array_equal(free, real[1:]):
            return real
        real[1:] = free


def _under_bell(strip: Any, x: Any, fraction: Any) -> Any:
    """The curve lies between a strip's chord and tangent, which are consulted first."""
    table = _NORMAL
    y = table.y[strip] + fraction * table.dy[strip]
    gap = table.x[strip] - x
    below_chord = table.dx[strip] * fraction < gap
    below_tangent = y < table.y[strip] + gap * table.y[strip] * table.x[strip]
    below_curve = y < _exp(-(x * x / 2))
    return np.where(
        table.exact_x[strip] >= 1,
        below_chord & (below_tangent | below_curve),
        below_tangent & (below_chord | below_curve),
    )


def _tail(draws: Draws, at: int) -> tuple[np.float32, int]:
    while True:
        first, at = _exponential(draws, at)
        second, at = _exponential(draws, at)
        excess = first / f32(_EDGE)
        if 2 * second > excess * excess:
            return excess + f32(_EDGE), at


def _exponential(draws: Draws, at: int) -> tuple[np.float32, int]:
    table, shift = _EXPONENTIAL, f32(0)
    while True:
        mantissa, strip = divmod(int(draws[at]), 256)
        at += 1
        x = f32(mantissa * 2**-24) * table.x[strip]
        if x < table.x[strip + 1]:
            return shift + x, at
        if strip == 0:
            shift += table.x[1]
            continue
        fraction, at = _fraction(draws, at)
        y = table.y[strip] + fraction * table.dy[strip]
        below_chord = table.dx[strip] * fraction < table.x[strip] - x
        below_tangent = y < table.y[strip + 1] + (table.x[strip + 1] - x) * table.y[strip + 1]
        if below_chord and (below_tangent or y < _exp(-x)):
            return shift + x, at


def _fraction(draws: Draws, at: int) -> tuple[np.float32, int]:
    """A value in [0, 1): a draw that rounds up to 1 is passed over."""
    while f32(draws[at]) == 2**32:
        at += 1
    return f32(draws[at]) * f32(2**-32), at + 1


def _exp(x: Any) -> Any:
    """Correctly rounded, like the C library's expf; NumPy's float32 exp is not."""
    return np.exp(x, dtype=np.float64).astype(f32)
