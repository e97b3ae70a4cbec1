"""The checks of two runs' curves. Curves show how runs differ, and not why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from caffelike.logs import band
from caffelike.logs.band import Window
from caffelike.logs.curves import Curve, Curves, Floats
from caffelike.logs.lockstep import Lockstep
from caffelike.logs.records import Integers
from caffelike.logs.wording import brief


@dataclass(frozen=True)
class Finding:
    subject: str
    iteration: int
    text: str
    cause: str


def _breakdown(curve: Curve) -> int | None:
    """The iteration from which the curve is never finite again."""
    finite = np.flatnonzero(np.isfinite(curve.value))
    after = finite[-1] + 1 if len(finite) else 0
    return int(curve.iteration[after]) if after < len(curve) else None


def divergence(a: Curve, b: Curve) -> Iterator[Finding]:
    """Two runs that both diverge agree, whenever they do."""
    for own, other, label in (a, b, "A"), (b, a, "B"):
        at = _breakdown(own)
        if at is not None and _breakdown(other) is None and (other.iteration >= at).any():
            text = f"{own.title} is {own.value[-1]:g} from here on, in {label} alone"
            yield Finding(own.title, at, text, _without_cause(f"{label} diverges"))


def _without_cause(description: str) -> str:
    return f"{description}; the curves alone do not tell why, but for a port `compare` can"


def crashes(a: Curves, b: Curves) -> Iterator[Finding]:
    for own, other, label in (a, b, "A"), (b, a, "B"):
        run, other_run = own.log.runs[-1], other.log.runs[-1]
        at = max((span.stop - 1 for span in own.spans.values()), default=0)
        goes_on = (other.loss.iteration > at).any() and _breakdown(other.loss) is None
        if run.failure and not (own.run.finished or other_run.failure) and goes_on:
            text = f"{label} ends in an error: {brief(run.failure)}"
            yield Finding("run", at, text, text)


def sudden_parting(lockstep: Lockstep | None) -> Iterator[Finding]:
    if lockstep and lockstep.is_sudden and lockstep.parting:
        at, a, b = lockstep.parting
        text = f"train loss leaves lockstep too fast for rounding: {a:g} in A, {b:g} in B"
        cause = _without_cause("the runs start alike, but their first updates differ")
        yield Finding("train loss", at, text, cause)


def scatter(a: Curve, b: Curve, ratio: float | None) -> Iterator[Finding]:
    if ratio is not None:
        noisier = "B" if ratio > 1 else "A"
        text = f"{a.title} scatters {max(ratio, 1 / ratio):.1f} times more in {noisier}"
        cause = _without_cause(
            f"{noisier} scatters more, as a smaller batch or less averaging would make it"
        )
        at = band.aligned(a, b)[0]
        yield Finding(a.title, int(at[len(at) // 4]), text, cause)


def departure(a: Curve, windows: Sequence[Window], shape: str) -> Iterator[Finding]:
    outside = [window for window in windows if window.deviation > 1]
    if outside:
        first = min(outside, key=lambda window: window.onset)
        span = f"over iterations {first.first} to {first.last}"
        text = (
            f"{a.title} is {first.mean_a:.4g} in A, {first.mean_b:.4g} in B"
            f"{f' {span}' if first.last > first.first else ''}: "
            f"a gap of {first.deviation:.0%} of the band"
        )
        yield Finding(a.title, first.onset, text, _without_cause(shape))


def shape_of_gap(
    a: Curve, b: Curve, train: Sequence[Window], tests: Sequence[Window], ratio: float | None
) -> str:
    """In words, from the train losses' shapes, and from how the windows of each phase stand."""
    worst, worst_test = (max(s, key=lambda s: s.deviation, default=None) for s in (train, tests))
    at, *pair = band.aligned(a, b)
    if worst is None or len(at) < 2:
        return "the results differ"
    gap = (worst_test if worst.deviation <= 1 and worst_test else worst).gap
    (worse, better), (high, low) = ("BA", pair[::-1]) if gap > 0 else ("AB", pair)
    start, end = (max(high[0], 1e-30), max(low[0], 1e-30)), (_final(high), _final(low))
    starts_apart = is_apart_at_start(at, *pair)
    if starts_apart and np.allclose(high / start[0], low / start[1], 0.3):
        return f"the losses keep one ratio, {start[0] / start[1]:.3g} of {worse} to 1 of {better}"
    if starts_apart:
        return f"the very first loss differs: {pair[0][0]:g} in A, {pair[1][0]:g} in B"
    if end[0] > 2 * abs(start[0]):
        return f"{worse} diverges"
    if end[0] > 0.95 * start[0] and end[1] < 0.8 * start[1]:
        return f"{worse} does not learn"
    late = [window for window in tests if window.last == max(s.last for s in tests)]
    if worst.deviation > 1 and any(s.deviation > 0.3 and s.gap * gap < 0 for s in late):
        return f"{better} trains to a lower loss, but tests worse"
    # A run that learns less also scatters less, so only the reverse is news.
    if ratio is not None and (worst.deviation <= 1 or (ratio > 1) == (gap > 0)):
        return next(scatter(a, b, ratio)).text
    if worst.deviation <= 1 and np.mean([s.gap for s in train]) * gap < 0.3 * gap * gap:
        return f"the train losses agree, but {worse} tests worse"
    halfway = end[0] + (start[0] - end[0]) / 4
    slow, fast = (_time_to(halfway, at - at[0], values) for values in (high, low))
    if slow > 1.8 * fast > 0:
        return f"{worse} learns about {slow / fast:.0f} times more slowly"
    return f"{worse} levels off higher"


def is_apart_at_start(at: Integers, x: Floats, y: Floats) -> bool:
    """Further than two seeds are."""
    return bool(0 in at[:1] and not 1 / 1.5 <= max(x[0], 1e-30) / max(y[0], 1e-30) <= 1.5)


def _final(values: Floats) -> float:
    return float(values[-max(1, len(values) // 4) :].mean())


def _time_to(level: float, at: Floats, values: Floats) -> float:
    """The iterations spent above `level`, which noise upsets less than the first crossing."""
    return float(np.diff(at)[values[:-1] > level].sum())
