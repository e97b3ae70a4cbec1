"""How two runs differ in their curves, means, learning rates and first losses."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from caffelike.errors import InputError
from caffelike.formats import schema
from caffelike.logs import band
from caffelike.logs.band import Window
from caffelike.logs.coverage import iterations
from caffelike.logs.curves import Curve, Curves, Floats
from caffelike.logs.lockstep import Lockstep
from caffelike.logs.parsed import Integers, LoggedRun
from caffelike.logs.setups import Change, is_batch_factor
from caffelike.logs.tolerances import USUAL_GAP_OF_MEANS, Tolerances
from caffelike.tables import brief

_DRAWS = re.compile(r'(shuffle|mirror): true|rand_skip|type: "Python"|data_filler \{\s*type')

Kind = Literal["rate", "crash", "train", "test", "mean"]
# JPEG decoders and resizers differ by a few levels of grey, and a database may hold JPEG files.
_GAP_OF_DECODERS = {"ImageData": 0.02, "WindowData": 0.02, "Data": 0.001}
_DRAWS_IN_PASS = re.compile(r'type: "(Dropout|DummyData)"|pool: STOCHASTIC')
_DRAWS_MASKS = re.compile(r'type: "Dropout"|pool: STOCHASTIC')
# The seed does not decide what data these layers give.
_UNSEEDED = re.compile(
    r'type: "(Python|MemoryData|Input)"|hdf5_data_param \{[^}]*shuffle: true|^layers \{', re.M
)


@dataclass(frozen=True)
class Discrepancy:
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


def divergence(a: Curve, b: Curve) -> Iterator[Discrepancy]:
    """Two runs that both diverge agree, whenever they do."""
    for own, other, label in (a, b, "A"), (b, a, "B"):
        at = _diverges_at(own)
        if at is not None and _diverges_at(other) is None and (other.iteration >= at).any():
            text = f"{own.title} is {own.value[-1]:g} from here on, in {label} alone"
            yield Discrepancy(_kind(own), own.title, at, text, _unexplained(f"{label} diverges"))


def _unexplained(description: str) -> str:
    return f"{description}; the curves alone do not tell why, but for a port `compare` can"


def crashes(a: Curves, b: Curves) -> Iterator[Discrepancy]:
    for own, other, label in (a, b, "A"), (b, a, "B"):
        run, other_run = own.log.runs[-1], other.log.runs[-1]
        at = max((span.stop - 1 for span in own.spans.values()), default=0)
        goes_on = (other.loss.iteration > at).any() and _diverges_at(other.loss) is None
        if run.failure and not (own.run.finished or other_run.failure) and goes_on:
            text = f"{label} ends in an error: {brief(run.failure)}"
            yield Discrepancy("crash", "run", at, text, text)


def sudden_parting(lockstep: Lockstep | None) -> Iterator[Discrepancy]:
    if lockstep and lockstep.is_sudden and lockstep.parting:
        at, a, b = lockstep.parting
        text = f"train loss leaves lockstep too fast for rounding: {a:g} in A, {b:g} in B"
        cause = _unexplained("the runs start alike, but their first updates differ")
        yield Discrepancy("train", "train loss", at, text, cause)


def scatter(a: Curve, b: Curve, ratio: float | None) -> Iterator[Discrepancy]:
    if ratio is not None:
        noisier = "B" if ratio > 1 else "A"
        text = f"{a.title} scatters {max(ratio, 1 / ratio):.1f} times more in {noisier}"
        cause = _unexplained(
            f"{noisier} scatters more, as a smaller batch or less averaging would make it"
        )
        at = band.aligned(a, b)[0]
        yield Discrepancy(_kind(a), a.title, int(at[len(at) // 4]), text, cause)


def departure(a: Curve, windows: Sequence[Window], shape: str) -> Iterator[Discrepancy]:
    outside = [window for window in windows if window.deviation > 1]
    if outside:
        first = min(outside, key=lambda window: window.onset)
        span = f"over iterations {first.first} to {first.last}"
        text = (
            f"{a.title} is {first.mean_a:.4g} in A, {first.mean_b:.4g} in B"
            f"{f' {span}' if first.last > first.first else ''}: "
            f"a gap of {first.deviation:.0%} of the band"
        )
        yield Discrepancy(_kind(a), a.title, first.onset, text, _unexplained(shape))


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
) -> Iterator[Discrepancy]:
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
            yield Discrepancy("mean", name, 0, text, f"other weights or other data: {text}")


@dataclass
class RateComparison:
    count: int = 0
    first_difference: Discrepancy | None = None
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
            found.append(
                Discrepancy("rate", "rate", int(at), text, _cause_of_rates(a.rate, b.rate))
            )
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


def _cause_of_rates(a: Curve, b: Curve) -> str:
    if differ_at_start(a, b):
        return f"base_lr is {a.value[0]:g} in A, {b.value[0]:g} in B"
    return "another schedule: lr_policy, gamma, power, stepsize, stepvalue or max_iter"


def first_loss(
    a: Curves, b: Curves, changes: Sequence[Change], tolerance: float, notes: list[str]
) -> Iterator[Discrepancy]:
    if not all(len(curves.loss) and curves.loss.iteration[0] == 0 for curves in (a, b)):
        return
    runs = [curves.log.runs[min(curves.spans)] for curves in (a, b)]
    seeds, x, y = set(map(_seed, runs)), float(a.loss.value[0]), float(b.loss.value[0])
    if len(seeds) > 1 or None in seeds or any(change.matters for change in changes):
        return
    if math.isclose(x, y, rel_tol=tolerance) or not (math.isfinite(x) or math.isfinite(y)):
        return
    text = f"both runs have seed {seeds.pop()}, yet the first loss is {x:g} in A, {y:g} in B"
    nets = "".join(run.train_net.text for run in runs if run.train_net)
    decoders = [gap for kind, gap in _GAP_OF_DECODERS.items() if f'type: "{kind}"' in nets]
    reasons = [reason for run in runs for reason in _reasons_to_differ(run)]
    if _DRAWS_IN_PASS.search(nets) and any(c.is_of_test_net or "test" in c.field for c in changes):
        reasons.append("the tests differ, and draw from the same stream")
    if _DRAWS_MASKS.search(nets) and len(set(map(_mask_generator, runs))) > 1:
        reasons.append("the masks of Caffe's GPU mode are not those of its CPU mode")
    if any(map(is_batch_factor, changes)):
        reasons.append("the runs split the batch in different ways")
    if math.isclose(x, y, rel_tol=max(decoders, default=0)):
        reasons.append("two JPEG decoders may differ by that much")
    if reasons:
        notes.append(f"{text}; {reasons[0]}")
    else:
        yield Discrepancy(
            "train", "first loss", 0, text, f"other data or other first weights: {text}"
        )


def _seed(run: LoggedRun) -> int | None:
    given = run.solver.integer("random_seed") if run.solver else None
    return run.picked_seed if given is None else given


def _mask_generator(run: LoggedRun) -> str:
    return run.masks or ("CPU" if run.on_cpu else "cuRAND")


def _reasons_to_differ(run: LoggedRun) -> Iterator[str]:
    """Why this run may draw other random numbers than another run with its seed."""
    solver, net = run.solver, run.train_net
    if not (solver and net and solver.is_whole) or not (net.is_whole or run.on_cpu):
        yield "a log does not show every layer that may draw random numbers"
        return
    if run.gpus > 1 or run.has_other_ranks:
        yield "several ranks share the data in their own way"
    if run.masks == "torch":
        yield "torch draws its own masks"
    if run.is_rounded:
        yield "one run computes with fewer digits than float32 has"
    if _UNSEEDED.search(net.text):
        yield "the seed does not settle this net's data"
    try:
        settings, unknown = solver.parse(schema.SolverParameter)
        layers, more = net.parse(schema.NetParameter)
    except InputError:
        return
    if unknown or more or _has_forks_fields(settings) or _has_forks_fields(layers):
        yield "a fork draws in its own way"


def _has_forks_fields(message: schema.NetParameter) -> bool:
    for declared, value in message.ListFields():
        blocks = (value if declared.is_repeated else [value]) if declared.message_type else []
        if declared.number >= schema.FIRST_FORK_FIELD or any(map(_has_forks_fields, blocks)):
            return True
    return False
