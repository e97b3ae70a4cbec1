"""Resizing by splines, with the numbers of the two libraries that pycaffe resizes with.

Each axis is resampled by a matrix with a row for each new position and a column for each old one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]

_BLUR_REACH = 4  # In standard deviations.


def by_areas(old: int, new: int, order: int) -> Doubles:
    """scikit-image's `resize`: pixels are areas, and are blurred before they are thinned out."""
    weights = _spline(old, (np.arange(new, dtype=np.float64) + 0.5) * (old / new) - 0.5, order)
    sigma = (old / new - 1) / 2
    if sigma <= 0:
        return weights
    reach = int(_BLUR_REACH * sigma + 0.5)
    offsets = np.arange(-reach, reach + 1)
    bell = np.exp(-0.5 * (offsets / sigma) ** 2)
    rows, columns = weights.nonzero()
    blurred = np.zeros_like(weights)
    places = rows[:, None], _mirrored(columns[:, None] + offsets, old)
    np.add.at(blurred, places, np.outer(weights[rows, columns], bell / bell.sum()))
    return blurred


def by_points(old: int, new: int, order: int) -> Doubles:
    """SciPy's `zoom`: pixels are points, and those at the ends stay there."""
    return _spline(old, np.arange(new, dtype=np.float64) * ((old - 1) / max(new - 1, 1)), order)


def resample(
    image: NDArray[Any], size: Sequence[int], order: int, way: Callable[[int, int, int], Doubles]
) -> Doubles:
    """Along the first two axes."""
    result = image.astype(np.float64)
    for axis, new in enumerate(size):
        if new != image.shape[axis]:
            weights = way(image.shape[axis], new, order)
            result = np.moveaxis(np.tensordot(weights, result, (1, axis)), 0, axis)
    return result


def _spline(count: int, positions: Doubles, order: int) -> Doubles:
    """The spline through `count` points, read at the positions."""
    weights = _basis(count, positions, order)
    if order < 2:
        return weights
    at_the_points = _basis(count, np.arange(count, dtype=np.float64), order)
    return np.asarray(np.linalg.solve(at_the_points.T, weights.T).T, np.float64)


def _basis(count: int, positions: Doubles, order: int) -> Doubles:
    # Left of the first point, a position is mirrored before it is rounded.
    positions = np.abs(positions)[:, None]
    knots = np.floor(positions - (order - 1) / 2).astype(int) + np.arange(order + 1)
    weights = np.zeros((len(positions), count))
    places = np.arange(len(positions))[:, None], _mirrored(knots, count)
    np.add.at(weights, places, _b_spline(positions - knots, order) if order else 1)
    return weights


def _b_spline(distances: Doubles, order: int) -> Doubles:
    inward = (order + 1) / 2 - np.abs(distances)
    terms = [
        (-1) ** k * math.comb(order + 1, k) * np.maximum(inward - k, 0) ** order
        for k in range(order // 2 + 1)
    ]
    return np.asarray(np.sum(terms, axis=0) / math.factorial(order))


def _mirrored(indices: NDArray[np.integer], count: int) -> NDArray[np.integer]:
    """Reflected about the first and the last index, neither of which is repeated."""
    period = max(2 * (count - 1), 1)
    return np.minimum(indices % period, -indices % period)
