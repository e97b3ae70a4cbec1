"""The learning rates of two runs, compared at and between their displays."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from caffelike.logs.coverage import iterations
from caffelike.logs.curves import Curve, Curves
from caffelike.logs.findings import Finding
from caffelike.logs.records import Integers


@dataclass
class RateComparison:
    count: int = 0
    first_difference: Finding | None = None
    notes: list[str] = field(default_factory=list)


def compare_rates(a: Curves, b: Curves, tolerance: float) -> RateComparison:
    """Where only one log gives a rate, it must lie between the other's before and after."""
    # Other programs count their steps from 0 or 1, and log the rate before or after one.
    slack = 2 if a.log.columns or b.log.columns else 0
    result, found = RateComparison(), []
    for label, own, other_label, other_log in ("A", a.rate, "B", b), ("B", b.rate, "A", a):
        other = other_log.rate
        if not len(other):
            advice = "; --column lr=NAME names its column" if other_log.log.columns else ""
            result.notes.append(f"no rate is compared, since {other_label} gives none{advice}")
            continue
        before = np.searchsorted(other.iteration, own.iteration - slack, "right").clip(1) - 1
        after = np.searchsorted(other.iteration, own.iteration + slack).clip(max=len(other) - 1)
        around = other.value[before], other.value[after]
        nearest = np.clip(own.value, np.minimum(*around), np.maximum(*around))
        shown = np.interp(own.iteration, other.iteration, other.value)
        is_equal = np.isclose(own.value, shown, tolerance, 0, equal_nan=True)
        is_equal &= np.isin(own.iteration, other.iteration)
        known = is_equal | _is_bounded(own.iteration, other, before, after, slack)
        result.count = max(result.count, int(known.sum()))
        wrong = known & ~is_equal & ~np.isclose(own.value, nearest, tolerance, 0, equal_nan=True)
        for index in np.flatnonzero(wrong)[:1]:
            low, high = (f"{side[index]:g}" for side in around)
            theirs = low if low == high else f"between {low} and {high}"
            text = f"the rate is {own.value[index]:g} in {label}, {theirs} in {other_label}"
            at = own.iteration[index]
            found.append(Finding("rate", "rate", int(at), text, _cause(a.rate, b.rate)))
        if len(at := own.iteration[~known & other_log.reaches(own.iteration)]):
            result.notes.append(
                f"not compared, since {other_label}'s rates end or turn round there: "
                f"{label}'s rate at {iterations(at)}"
            )
    result.first_difference = min(found, key=lambda finding: finding.iteration, default=None)
    return result


def _is_bounded(
    at: Integers, rate: Curve, before: Integers, after: Integers, slack: int
) -> NDArray[np.bool_]:
    """Whether the rate at each iteration must lie between those of the rows before and after."""
    start = rate.iteration[0] + slack if rate.iteration[0] > slack else 0
    is_inside = (at >= start) & (at <= rate.iteration[-1] - slack)
    steps = np.diff(rate.value)
    rises, falls = (np.append(0, np.cumsum(moves)) for moves in (steps > 0, steps < 0))
    # A peak may hide between two rows, so the steps next to them count too.
    first, last = (before - 1).clip(0), (after + 1).clip(max=len(rate) - 1)
    is_monotonic = (rises[first] == rises[last]) | (falls[first] == falls[last])
    # A cyclic rate may turn round twice between two rows, unlike one that warms up and decays.
    is_cyclic = np.count_nonzero(np.diff(np.sign(steps[steps != 0]))) > 1
    is_steady = is_monotonic & (np.isin(at, rate.iteration) | (not is_cyclic))
    return np.asarray(is_inside & ((before == after) | is_steady))


def differ_at_start(a: Curve, b: Curve) -> bool:
    is_start = max(a.iteration[0], b.iteration[0]) <= 1
    return bool(is_start and not np.isclose(a.value[0], b.value[0], 1e-5, 0))


def _cause(a: Curve, b: Curve) -> str:
    if differ_at_start(a, b):
        return f"base_lr is {a.value[0]:g} in A, {b.value[0]:g} in B"
    return "another schedule: lr_policy, gamma, power, stepsize, stepvalue or max_iter"
