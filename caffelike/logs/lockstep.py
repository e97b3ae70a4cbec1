"""Runs that start from the same weights and data, followed for as long as their losses agree."""

from dataclasses import dataclass

import numpy as np

from caffelike.logs.curves import Curve, Floats
from caffelike.logs.parsed import Integers

# Caffe's running mean of the loss is off by this much, which shows when the loss is tiny.
_DRIFT = 1e-5
# Rounding needs more than two iterations to grow from the last printed digit to a hundredth.
_SUDDEN_STEPS, _PRINTED_DIGIT, _SUDDEN_GAP = 2, 2e-5, 0.01
# Later, an epoch may end and be shuffled in another way.
_EARLY_ITERATIONS = 10


@dataclass(frozen=True)
class Lockstep:
    first: int
    last: int
    displays: int
    # The first iteration at which the losses differ, and both; None if they never do.
    parting: tuple[int, float, float] | None
    # They part faster than rounding can explain.
    is_sudden: bool
    has_one_seed: bool

    def __str__(self) -> str:
        span = f"in lockstep from iteration {self.first} to {self.last} ({self.displays} compared)"
        if not self.parting:
            return f"{span}, which is all that they share"
        return "{}; they part at {}, with losses of {:g} in A and {:g} in B".format(
            span, *self.parting
        )

    def as_json(self) -> dict[str, object]:
        return {
            "first": self.first,
            "last": self.last,
            "parts_at": self.parting and self.parting[0],
        }


def shared_points(a: Curve, b: Curve) -> tuple[Integers, Floats, Floats]:
    at, in_a, in_b = np.intersect1d(
        a.iteration, b.iteration, assume_unique=True, return_indices=True
    )
    return at, a.value[in_a], b.value[in_b]


def follow(a: Curve, b: Curve, tolerance: float) -> Lockstep | None:
    """None if the losses differ from the start."""
    at, x, y = shared_points(a, b)
    alike = np.isclose(x, y, tolerance, _DRIFT if tolerance else 0, equal_nan=True)
    count = len(at) if alike.all() else int(np.argmin(alike))
    if not count:
        return None
    first, last = int(at[0]), int(at[count - 1])
    has_one_seed = _has_one_seed(x[:count], y[:count])
    parting = (int(at[count]), float(x[count]), float(y[count])) if count < len(at) else None
    is_sudden = parting is not None and _is_sudden(at, x, y, count, tolerance)
    return Lockstep(first, last, count, parting, is_sudden, has_one_seed)


def is_evidence(a: Curve, b: Curve, tolerance: float) -> bool:
    """Whether two curves agree, after an update, more closely than those of two seeds would."""
    a, b = a.finite(), b.finite()
    step = follow(a, b, tolerance)
    if not step or step.last == 0:
        return False
    x, y = (values[: step.displays] for values in shared_points(a, b)[1:])
    exact = len(np.unique(x[np.isclose(x, y, _PRINTED_DIGIT, 0)]))
    # An accuracy has few digits, so two may be equal by chance.
    return exact > 2 if a.kind == "accuracy" else exact > 1 or step.has_one_seed


def _has_one_seed(x: Floats, y: Floats) -> bool:
    """Small weights give every seed the loss of guessing, and the same slow drift from there."""
    classes = np.exp(x[0])
    is_guessing = np.isclose(classes, np.round(classes), 0.01)
    has_left_start = not np.allclose(x, x[0], 0.1)
    return bool(has_left_start or (np.isclose(x[0], y[0], _PRINTED_DIGIT, 0) and not is_guessing))


def _is_sudden(at: Integers, x: Floats, y: Floats, parted: int, tolerance: float) -> bool:
    exact = np.flatnonzero(np.isclose(x[:parted], y[:parted], _PRINTED_DIGIT, 0))
    # Small weights give every seed the same first loss, so a second value must agree too.
    if at[parted] > _EARLY_ITERATIONS or np.allclose(x[exact], x[0], 50 * _PRINTED_DIGIT):
        return False
    soon = slice(parted, np.searchsorted(at, at[exact[-1]] + _SUDDEN_STEPS, "right"))
    return not np.allclose(x[soon], y[soon], max(_SUDDEN_GAP, tolerance), _DRIFT)
