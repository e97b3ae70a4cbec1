"""batch_sampler: random crops that stand in some relation to an image's objects."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from caffelike.errors import require
from caffelike.forks.ssd.data.draws import Draws
from caffelike.formats.blobs import Array

f32 = np.float32
Window = tuple[f32, f32, f32, f32]

_MEASURES = ("jaccard_overlap", "sample_coverage", "object_coverage")
_MOST_TRIALS = 100_000


def stated_measures(constraint: Any) -> list[str]:
    """The fork accepts a crop once the first of them holds for one object."""
    return [
        m for m in _MEASURES if constraint.HasField(f"min_{m}") or constraint.HasField(f"max_{m}")
    ]


class Sampler:
    """With `narrows_ratios`, as in TextBoxes, only ratios that fit the image are drawn."""

    def __init__(self, param: Any, narrows_ratios: bool) -> None:
        shape, constraint = param.sampler, param.sample_constraint
        require(
            0 < shape.min_scale <= shape.max_scale <= 1
            and 0 < shape.min_aspect_ratio <= shape.max_aspect_ratio < math.inf,
            "a sampler needs 0 < min_scale <= max_scale <= 1, "
            "and 0 < min_aspect_ratio <= max_aspect_ratio",
        )
        require(param.max_trials <= _MOST_TRIALS, f"max_trials may be at most {_MOST_TRIALS}")
        self._scales = shape.min_scale, shape.max_scale
        self._ratios = shape.min_aspect_ratio, shape.max_aspect_ratio
        self._narrows_ratios, self._trials = narrows_ratios, param.max_trials
        self._most = param.max_sample if param.HasField("max_sample") else math.inf
        self._measure, *_ = *stated_measures(constraint), ""
        limits = {field.name: value for field, value in constraint.ListFields()}
        self._lowest = limits.get(f"min_{self._measure}", -math.inf)
        self._highest = limits.get(f"max_{self._measure}", math.inf)

    def windows(self, boxes: Array, draws: Draws) -> Iterator[Window]:
        found, listed = 0, boxes.tolist()
        for _ in range(self._trials):
            if found >= self._most:
                return
            window = self._window(draws)
            if not self._measure or self._suits(window, listed):
                found += 1
                yield window

    def _window(self, draws: Draws) -> Window:
        scale = draws.uniform(*self._scales)
        square, (low, high) = float(scale) ** 2, self._ratios
        if self._narrows_ratios:
            ratio = float(draws.uniform(*sorted([max(low, square), min(high, 1 / square)])))
        else:
            ratio = float(draws.uniform(low, high))
        root = np.sqrt(f32(min(max(ratio, square), 1 / square)))
        width, height = scale * root, scale / root
        # Rounding can take a side past 1, at which the fork stops.
        left, top = draws.uniform(0, max(0, 1 - width)), draws.uniform(0, max(0, 1 - height))
        return left, top, left + width, top + height

    def _suits(self, window: Window, boxes: Sequence[Sequence[float]]) -> bool:
        left, top, right, bottom = map(float, window)
        own = (right - left) * (bottom - top)
        for x0, y0, x1, y1 in boxes:
            width, height = min(right, x1) - max(left, x0), min(bottom, y1) - max(top, y0)
            share = 0.0
            if width > 0 and height > 0:
                common, other = width * height, (x1 - x0) * (y1 - y0)
                share = common / (own + other - common, own, other)[_MEASURES.index(self._measure)]
            if self._lowest <= share <= self._highest:
                return True
        return False
