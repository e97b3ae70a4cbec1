"""The differences that two runs' curves and means show. They tell how runs differ, not why."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from caffelike.logs import band
from caffelike.logs.band import Window
from caffelike.logs.curves import Curve, Curves, Floats
from caffelike.logs.lockstep import Lockstep
from caffelike.logs.records import Integers
from caffelike.logs.tolerances import Tolerances
from caffelike.logs.wording import brief

# Rounding and JPEG decoders flip a few close predictions.
USUAL_GAP_OF_MEANS = 1e-3
_DRAWS = re.compile(r'(shuffle|mirror): true|rand_skip|type: "Python"|data_filler \{\s*type')

Kind = Literal["rate", "crash", "train", "test", "mean"]


@dataclass(frozen=True)
class Finding:
    kind: Kind
    # The curve or output that shows it.
    subject: str
    iteration: int
    text: str
    cause: str


def _kind(curve: Curve) -> Kind:
    return "train" if curve.phase == "train" else "test"


def _diverges_at(curve: Curve) -> int | None:
    """The iteration from which the curve is never finite again."""
    finite = np.flatnonzero(np.isfinite(curve.value))
    after = finite[-1] + 1 if len(finite) else 0
    return int(curve.iteration[after]) if after < len(curve) else None


def divergence(a: Curve, b: Curve) -> Iterator[Finding]:
    """Two runs that both diverge agree, whenever they do."""
    for own, other, label in (a, b, "A"), (b, a, "B"):
        at = _diverges_at(own)
        if at is not None and _diverges_at(other) is None and (other.iteration >= at).any():
            text = f"{own.title} is {own.value[-1]:g} from here on, in {label} alone"
            yield Finding(_kind(own), own.title, at, text, _unexplained(f"{label} diverges"))


def _unexplained(description: str) -> str:
    return f"{description}; the curves alone do not tell why, but for a port `compare` can"


def crashes(a: Curves, b: Curves) -> Iterator[Finding]:
    for own, other, label in (a, b, "A"), (b, a, "B"):
        run, other_run = own.log.runs[-1], other.log.runs[-1]
        at = max((span.stop - 1 for span in own.spans.values()), default=0)
        goes_on = (other.loss.iteration > at).any() and _diverges_at(other.loss) is None
        if run.failure and not (own.run.finished or other_run.failure) and goes_on:
            text = f"{label} ends in an error: {brief(run.failure)}"
            yield Finding("crash", "run", at, text, text)


def sudden_parting(lockstep: Lockstep | None) -> Iterator[Finding]:
    if lockstep and lockstep.is_sudden and lockstep.parting:
        at, a, b = lockstep.parting
        text = f"train loss leaves lockstep too fast for rounding: {a:g} in A, {b:g} in B"
        cause = _unexplained("the runs start alike, but their first updates differ")
        yield Finding("train", "train loss", at, text, cause)


def scatter(a: Curve, b: Curve, ratio: float | None) -> Iterator[Finding]:
    if ratio is not None:
        noisier = "B" if ratio > 1 else "A"
        text = f"{a.title} scatters {max(ratio, 1 / ratio):.1f} times more in {noisier}"
        cause = _unexplained(
            f"{noisier} scatters more, as a smaller batch or less averaging would make it"
        )
        at = band.aligned(a, b)[0]
        yield Finding(_kind(a), a.title, int(at[len(at) // 4]), text, cause)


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
        yield Finding(_kind(a), a.title, first.onset, text, _unexplained(shape))


def shape_of_gap(
    a: Curve, b: Curve, train: Sequence[Window], tests: Sequence[Window], ratio: float | None
) -> str:
    """Describe how two runs differ, from their train losses and the windows of both phases."""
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
    # A run that learns less also scatters less, so only the reverse is worth reporting.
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
    """Whether the first losses are further apart than those of two seeds."""
    return bool(0 in at[:1] and not 1 / 1.5 <= max(x[0], 1e-30) / max(y[0], 1e-30) <= 1.5)


def _final(values: Floats) -> float:
    return float(values[-max(1, len(values) // 4) :].mean())


def _time_to(level: float, at: Floats, values: Floats) -> float:
    """The iterations spent above `level`, which noise upsets less than the first crossing."""
    return float(np.diff(at)[values[:-1] > level].sum())


def differing_means(
    a: Curves, b: Curves, has_one_batch: bool, limits: Tolerances
) -> Iterator[Finding]:
    """The same batches must give the same means; others may differ by their standard errors."""
    nets = [curves.log.runs[-1].train_net for curves in (a, b)]
    counts = {max(map(len, curves.train_outputs), default=0) for curves in (a, b)}
    draws = any(net and _DRAWS.search(net.text) for net in nets)
    sigmas = 0 if has_one_batch and len(counts) == 1 and not draws else limits.sigmas
    theirs, gap = b.means(), max(USUAL_GAP_OF_MEANS, limits.lockstep)
    for name, (x, error) in a.means().items():
        y, other_error = theirs.get(name, (x, 0))
        noise = np.nan_to_num(sigmas * math.hypot(error, other_error))
        if not np.isclose(x, y, gap, noise + 1e-6, equal_nan=True):
            text = f"the mean of {name} is {x:g} in A, {y:g} in B"
            yield Finding("mean", name, 0, text, f"other weights or other data: {text}")
