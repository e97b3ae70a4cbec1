"""How far apart two tensors, or two arrays, are.

Both measures have one rule for NaN and infinity. A place where both sides hold the same one is
left out. A place where they do not, or another shape, makes the error infinite.
"""

import math
from collections.abc import Callable
from typing import Any


def value_error(found: Any, expected: Any, floor: float = 0) -> float:
    """The largest gap, as a share of the largest expected magnitude or of `floor`."""
    return _error(magnitude, found, expected, floor)


def norm_error(found: Any, expected: Any, floor: float = 0) -> float:
    """The L2 norm of the gap, as a share of the expected norm or of `floor`."""
    return _error(norm, found, expected, floor)


def magnitude(values: Any) -> float:
    return max(float(values.max()), -float(values.min())) if math.prod(values.shape) else 0


def norm(values: Any) -> float:
    largest = magnitude(values)  # The squares of unscaled values could overflow.
    return largest and largest * math.sqrt(((values / largest) ** 2).sum())


def finite_parts(first: Any, second: Any) -> tuple[Any, Any] | None:
    """The values that are finite on both sides, or None if the others are not the same."""
    finite = (abs(first) < math.inf) & (abs(second) < math.inf)
    same = (first == second) | ((first != first) & (second != second))
    return (first[finite], second[finite]) if (finite | same).all() else None


def _error(size_of: Callable[[Any], float], found: Any, expected: Any, floor: float) -> float:
    if found.shape != expected.shape:
        return math.inf
    if not math.isfinite(gap := size_of(found - expected)):
        if not (parts := finite_parts(found, expected)):
            return math.inf
        found, expected = parts
        gap = size_of(found - expected)
    size = max(size_of(expected), floor)
    return gap and (gap / size if size and math.isfinite(gap) else math.inf)
