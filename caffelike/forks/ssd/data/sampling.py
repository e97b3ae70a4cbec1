"""batch_sampler: random crops that stand in some relation to an image's objects."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from caffelike.errors import require
from caffelike.forks.ssd.data.draws import Draws, f32
from caffelike.formats.blobs import Array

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
        ratios = shape.min_aspect_ratio, shape.max_aspect_ratio
        self._ranges = shape.min_scale, shape.max_scale, *ratios, narrows_ratios
        self._trials = param.max_trials
        self._most = param.max_sample if param.HasField("max_sample") else param.max_trials
        self._measure, *_ = *stated_measures(constraint), ""
        limits = {field.name: value for field, value in constraint.ListFields()}
        self._lowest = limits.get(f"min_{self._measure}", -math.inf)
        self._highest = limits.get(f"max_{self._measure}", math.inf)

    def windows(self, boxes: Array, draws: Draws) -> Iterator[Array]:
        """Trials are judged many at once, since a loop would keep other threads from Python."""
        trials, wanted = self._trials, self._most
        while trials and wanted:
            draws.refill()
            if self._ranges not in draws.tables:
                draws.tables[self._ranges] = _trials_from_each_word(draws, *self._ranges)
            windows, following = draws.tables[self._ranges]
            places, end = [draws.place], draws.end
            while len(places) <= trials and places[-1] < end:
                places.append(following[places[-1]])
            suits = self._suits(windows[places[:-1]], boxes)
            found = np.flatnonzero(suits)[:wanted].tolist()
            taken = found[-1] + 1 if len(found) == wanted else len(suits)
            draws.place, trials, wanted = places[taken], trials - taken, wanted - len(found)
            yield from (windows[places[trial]] for trial in found)

    def _suits(self, windows: Array, boxes: Array) -> Any:
        if not self._measure:
            return np.ones(len(windows), bool)
        first, second = windows.astype(float)[:, None], boxes.astype(float)
        sides = np.minimum(first[..., 2:], second[:, 2:]) - np.maximum(
            first[..., :2], second[:, :2]
        )
        common = sides[..., 0] * sides[..., 1]
        own, other = ((x[..., 2] - x[..., 0]) * (x[..., 3] - x[..., 1]) for x in (first, second))
        whole = (own + other - common, own, other)[_MEASURES.index(self._measure)]
        shares = np.divide(common, whole, out=np.zeros_like(common), where=(sides > 0).all(-1))
        return ((self._lowest <= shares) & (shares <= self._highest)).any(1)


def _trials_from_each_word(
    draws: Draws, least: float, most: float, low: Any, high: Any, narrows_ratios: bool
) -> tuple[Array, list[int]]:
    """The window that a trial would draw if it began there, and where the next would begin."""
    scales, places = draws.uniform_at(np.arange(draws.end), least, most)
    squares = scales.astype(float) ** 2
    if narrows_ratios:
        low, high = np.sort([np.maximum(low, squares), np.minimum(high, 1 / squares)], 0)
    ratios, places = draws.uniform_at(places, low, high)
    roots = np.sqrt(ratios.clip(squares, 1 / squares).astype(f32))
    widths, heights = scales * roots, scales / roots
    # Rounding can take a side past 1, at which the fork stops.
    lefts, places = draws.uniform_at(places, 0, np.maximum(0, 1 - widths))
    tops, places = draws.uniform_at(places, 0, np.maximum(0, 1 - heights))
    return np.stack([lefts, tops, lefts + widths, tops + heights], 1), places.tolist()
