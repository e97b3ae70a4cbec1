"""How far apart two curves may lie when only the seed or the rounding differs.

Curves are compared as logarithms, by their means over windows of iterations. The constants
were set with tools/calibrate_diff.py, which must count again on fresh seeds if one changes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from caffelike.logs.curves import Curve, Curves, Floats
from caffelike.logs.parsed import Integers
from caffelike.logs.tolerances import Tolerances

# The noise assumed of a point, which counts as one observation among the curve's own.
_USUAL_TRAIN_NOISE, _USUAL_TEST_NOISE = 0.12, 0.05
POINTS_FOR_NOISE = 8
# Losses and errors this small, relative to the curve's larger ones, are as good as zero.
_NEGLIGIBLE = 0.01
_USUAL_SCATTER_RATIO = 1.4
# A loss within this of its first value is still on the plateau.
_FLAT = 0.1


@dataclass(frozen=True)
class Window:
    """B's gap to A or the references over some iterations, as a logarithm: positive if worse."""

    first: int
    last: int
    gap: float
    allowed: float
    # The part of `allowed` that is for the curves' noise.
    noise: float
    # The first iteration at which B is out by more than is allowed, or else `first`.
    onset: int
    mean_a: float
    mean_b: float

    @property
    def deviation(self) -> float:
        """Above 1, B is outside the band."""
        return abs(self.gap) / self.allowed if self.allowed else math.inf if self.gap else 0.0


class CurvePair:
    """One curve of both runs. `x` and `y` are its finite values at the same iterations, `at`.

    Those that both logs display are best, since with one data order they share the batch.
    """

    def __init__(self, a: Curve, b: Curve) -> None:
        self.a, self.b = a, b
        self.windows: list[Window] = []
        a, b = a.finite(), b.finite()
        shared = np.intersect1d(a.iteration, b.iteration, assume_unique=True)
        inside = a.iteration[covers(b, a.iteration)], b.iteration[covers(a, b.iteration)]
        sparse = min(inside, key=len)
        self.at = shared if len(shared) >= min(len(sparse) / 2, 2 * POINTS_FOR_NOISE) else sparse
        self.x, self.y = _sample(a, self.at), _sample(b, self.at)
        # Untrained BatchNorm statistics make the test at iteration 0 anything at all.
        has_later_tests = a.phase != "train" and max(len(self.a), len(self.b)) > 1
        self.skips_first_test = has_later_tests and 0 in self.at[:1]

    @property
    def deviation(self) -> float:
        return max((window.deviation for window in self.windows), default=0)

    def measure(self, references: Sequence[Curve], lag: Floats | int, limits: Tolerances) -> None:
        """Fill `windows`. At each of `at`, a slow seed may be `lag` iterations behind."""
        at, skipped = self.at, int(self.skips_first_test)
        if len(at) == skipped:
            return
        others = list(filter(len, map(Curve.finite, references)))
        covered = [covers(other, at) for other in others]
        rows = np.array([self.x, self.y, *(_sample(other, at) for other in others)])
        log_a, log_b, *log_others = _logarithms(self.a.kind, rows)
        gaps = log_b - log_a
        progress = [np.interp(at - lag, at, values) - values for values in (log_a, log_b)]
        usual = _USUAL_TRAIN_NOISE if self.a.phase == "train" else _USUAL_TEST_NOISE
        for span in _spans(len(at) - skipped):
            part = slice(span.start + skipped, span.stop + skipped)
            count, gap = part.stop - part.start, float(gaps[part].mean())
            noise = limits.sigmas * _noise(gaps[skipped:], span, usual) / math.sqrt(count)
            allowed = math.log1p(limits.level) + noise + abs(float(progress[gap < 0][part].mean()))
            spread = [
                float((values - log_a)[part].mean())
                for values, known in zip(log_others, covered, strict=True)
                if known[part].all()
            ]
            if spread:
                centre, allowed = _among_references([0, *spread], allowed, limits.sigmas)
                gap -= centre
            onset = at[part][np.argmax(gaps[part] * np.sign(gap) > allowed)]
            means = float(self.x[part].mean()), float(self.y[part].mean())
            first, last = int(at[part][0]), int(at[part][-1])
            self.windows.append(Window(first, last, gap, allowed, noise, int(onset), *means))

    def stays_at_first_value(self) -> bool:
        if len(self.at) < 2 or self.at[0] > 1:
            return False
        return all(np.isclose(x[len(x) // 2 :].mean(), x[0], _FLAT) for x in (self.x, self.y))

    def scatter_ratio(self, sigmas: float) -> float | None:
        """How many times more B jumps between displays than A, if that is beyond chance."""
        a, b, at = self.a, self.b, self.at
        late = np.isin(at, a.iteration) & np.isin(at, b.iteration)  # Interpolation would smooth.
        late[: len(at) // 4] = False
        late &= at > max(_plateau(a), _plateau(b))
        if late.sum() < POINTS_FOR_NOISE:
            return None
        logarithms = _logarithms(a.kind, np.array([self.x[late], self.y[late]]))
        # Below a thousandth, the jumps may be the printed digits.
        scatter_a, scatter_b = (_robust_std(np.diff(values)) + 1e-3 for values in logarithms)
        allowed = math.log(_USUAL_SCATTER_RATIO) + sigmas / math.sqrt(late.sum())
        allowed += abs(float(np.diff(logarithms, axis=0).mean()))  # Scatter changes with the level.
        return scatter_b / scatter_a if abs(math.log(scatter_b / scatter_a)) > allowed else None


def covers(curve: Curve, at: Integers) -> NDArray[np.bool_]:
    """Which iterations are on the curve, and not in a hole where part of the log is cut out."""
    if len(curve) < 2:
        return np.isin(at, curve.iteration)
    steps = np.diff(curve.iteration)
    step = steps[np.clip(np.searchsorted(curve.iteration, at) - 1, 0, len(steps) - 1)]
    inside = (at >= curve.iteration[0]) & (at <= curve.iteration[-1])
    between = inside & (step <= 3 * np.sort(steps)[len(steps) // 2])
    return np.asarray(between | np.isin(at, curve.iteration))


def _sample(curve: Curve, at: Integers) -> Floats:
    return np.interp(at, curve.iteration, curve.value) if len(at) else np.zeros(0)


def _logarithms(kind: str, rows: Floats) -> Floats:
    """The logarithms of the loss or error, so that higher is worse. A loss may be negative."""
    if kind == "accuracy":
        errors = np.abs(1 - rows / np.where(rows.max(axis=1, keepdims=True) > 1, 100, 1))
        return np.log(errors + _NEGLIGIBLE)
    smaller = np.abs(rows).min(axis=0)
    large = np.sort(smaller)[(len(smaller) - 1) * 9 // 10]
    return np.arcsinh(rows / (_NEGLIGIBLE * float(large) + 1e-30))


def lag_of_seeds(at: Integers, a: Curves, b: Curves, pace: float) -> Floats:
    """How many iterations a slow seed may be behind a quick one that is `at`."""
    # Whenever the rate falls by a quarter or more from a steady value, a seed may get ahead anew.
    before, rate, after = a.rate.value[:-2], a.rate.value[1:-1], a.rate.value[2:]
    drops = np.compress((before == rate) & (after < 0.75 * rate), a.rate.iteration[2:])
    since = np.append(0, drops)[np.searchsorted(drops, at)]
    # Seeds leave the plateau of the first loss far apart.
    plateau = min(_plateau(a.loss), _plateau(b.loss))
    return np.asarray(at - since - np.maximum(at - since - plateau, 0) / pace)


def _plateau(loss: Curve) -> int:
    """The last iteration at which the loss is still near its first value."""
    if not len(loss) or loss.iteration[0] > 1:
        return 0
    flat = np.isclose(loss.value, loss.value[0], _FLAT)
    return int(loss.iteration[max(int(np.argmin(np.append(flat, False))) - 1, 0)])


def _among_references(gaps: list[float], allowed: float, sigmas: float) -> tuple[float, float]:
    """The references' mean gap, and a band that follows their spread more as they grow many."""
    count = len(gaps)
    seen = sigmas**2 * float(np.var(gaps, ddof=1)) * (1 + 1 / count)
    return float(np.mean(gaps)), math.sqrt((allowed**2 + (count - 1) * seen) / count)


def _spans(count: int) -> Iterator[slice]:
    """Overlapping windows: short at the start, where curves fall fast, and at the very end."""
    edges = {0, count} | {round(count / 2 ** (step / 2)) for step in range(2 * count.bit_length())}
    ends = sorted(edges)
    yield from (slice(end // 2, end) for end in ends[1:])
    yield slice(count // 8, count)
    length = count // 4
    while length >= 2:
        yield slice(count - length, count)
        length //= 2


def _noise(gaps: Floats, part: slice, usual: float) -> float:
    """The standard deviation of one gap, from successive ones, so that a trend is not noise."""
    start = max(0, min(part.start, part.stop - POINTS_FOR_NOISE))
    near = gaps[start : max(part.stop, start + POINTS_FOR_NOISE)]
    steps = np.diff(near, 2) / math.sqrt(3) if len(near) > 3 else np.diff(near)
    return math.sqrt((len(steps) * _robust_std(steps) ** 2 + usual**2) / (len(steps) + 1))


def _robust_std(steps: Floats) -> float:
    """The standard deviation of a normal variable with these differences, outliers capped."""
    if not len(steps):
        return 0.0
    sizes = np.sort(np.abs(steps))
    capped = np.minimum(sizes, 3 * sizes[len(sizes) // 2])
    return float(capped.mean()) * math.sqrt(math.pi) / 2
