"""How two trainings differ in their learning rates, first losses and curves."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from caffelike.errors import InputError
from caffelike.formats import schema
from caffelike.logs.band import CurvePair, Window
from caffelike.logs.coverage import iterations
from caffelike.logs.curves import Curve, Curves, Floats
from caffelike.logs.diff_report import Discrepancy, LogComparison
from caffelike.logs.parsed import Integers, LoggedRun
from caffelike.logs.setups import SOLVER, Change, is_batch_factor
from caffelike.tables import brief

# JPEG decoders and resizers differ by a few levels of grey, and a database may hold JPEG files.
_GAP_OF_DECODERS = {"ImageData": 0.02, "WindowData": 0.02, "Data": 0.001}
_DRAWS_IN_PASS = re.compile(r'type: "(Dropout|DummyData)"|pool: STOCHASTIC')
_DRAWS_MASKS = re.compile(r'type: "Dropout"|pool: STOCHASTIC')
# The seed does not decide what data these layers give.
_UNSEEDED = re.compile(
    r'type: "(Python|MemoryData|Input)"|hdf5_data_param \{[^}]*shuffle: true|^layers \{', re.M
)


def compare_rates(result: LogComparison, a: Curves, b: Curves, tolerance: float) -> None:
    """Where only one log gives a rate, it must lie between the other's before and after."""
    # Other programs count their steps from 0 or 1, and log the rate before or after one.
    slack = 2 if a.log.columns or b.log.columns else 0
    found = []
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
        result.rates_compared = max(result.rates_compared, int(known.sum()))
        wrong = known & ~is_equal & ~np.isclose(own.value, nearest, tolerance, 0, equal_nan=True)
        for index in np.flatnonzero(wrong)[:1]:
            low, high = (f"{side[index]:g}" for side in around)
            theirs = low if low == high else f"between {low} and {high}"
            text = f"the rate is {own.value[index]:g} in {label}, {theirs} in {other_label}"
            found.append((int(own.iteration[index]), text))
        if len(at := own.iteration[~known & other_log.reaches(own.iteration)]):
            reason = f"{other_label}'s rates end or turn round there"
            result.notes.append(f"not compared, since {reason}: {label}'s rate at {iterations(at)}")
    if found:
        _explain_rates(result, a.rate, b.rate, *min(found, key=lambda finding: finding[0]))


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


def _explain_rates(result: LogComparison, a: Curve, b: Curve, at: int, text: str) -> None:
    name = "the rate under its lr_policy"
    cause = "another schedule: lr_policy, gamma, power, stepsize, stepvalue or max_iter"
    if max(a.iteration[0], b.iteration[0]) <= 1 and not np.isclose(a.value[0], b.value[0], 1e-5, 0):
        name, cause = "base_lr", f"base_lr is {a.value[0]:g} in A, {b.value[0]:g} in B"
    result.findings.append(Discrepancy("rate", "rate", at, text, cause))
    if result.differences and SOLVER not in result.compared:
        # With no echo, the printed rates stand for the solver among the causes.
        x, y = (f"{np.interp(at, rate.iteration, rate.value):g}" for rate in (a, b))
        result.changes.append(Change(SOLVER, name, x, y, matters=True))


def compare_first_losses(result: LogComparison, a: Curves, b: Curves, tolerance: float) -> None:
    if not all(0 in curves.loss.iteration[:1] for curves in (a, b)):
        return
    runs = [curves.log.runs[min(curves.spans)] for curves in (a, b)]
    seeds, x, y = set(map(_seed, runs)), float(a.loss.value[0]), float(b.loss.value[0])
    if len(seeds) > 1 or None in seeds or result.differences:
        return
    if math.isclose(x, y, rel_tol=tolerance) or not (math.isfinite(x) or math.isfinite(y)):
        return
    text = f"both runs have seed {seeds.pop()}, yet the first loss is {x:g} in A, {y:g} in B"
    nets = "".join(run.train_net.text for run in runs if run.train_net)
    decoders = [gap for kind, gap in _GAP_OF_DECODERS.items() if f'type: "{kind}"' in nets]
    reasons = [reason for run in runs for reason in _reasons_to_differ(run)]
    tests_differ = any(c.is_of_test_net or "test" in c.field for c in result.changes)
    if _DRAWS_IN_PASS.search(nets) and tests_differ:
        reasons.append("the tests differ, and draw from the same stream")
    if _DRAWS_MASKS.search(nets) and len(set(map(_mask_generator, runs))) > 1:
        reasons.append("the masks of Caffe's GPU mode are not those of its CPU mode")
    if any(map(is_batch_factor, result.changes)):
        reasons.append("the runs split the batch in different ways")
    if math.isclose(x, y, rel_tol=max(decoders, default=0)):
        reasons.append("two JPEG decoders may differ by that much")
    if reasons:
        result.notes.append(f"{text}; {reasons[0]}")
    else:
        cause = f"other data or other first weights: {text}"
        result.findings.append(Discrepancy("train", "first loss", 0, text, cause))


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


def compare_curves(result: LogComparison, pairs: Sequence[CurvePair], sigmas: float) -> None:
    """The first pair is the train loss."""

    def add(curve: Curve, at: int, text: str, description: str) -> None:
        cause = f"{description}; the curves alone do not tell why, but for a port `compare` can"
        kind: Literal["train", "test"] = "train" if curve.phase == "train" else "test"
        result.findings.append(Discrepancy(kind, curve.title, int(at), text, cause))

    for pair in pairs:  # Two runs that both diverge agree, whenever they do.
        for own, other, label in (pair.a, pair.b, "A"), (pair.b, pair.a, "B"):
            at = _diverges_at(own)
            if at is not None and _diverges_at(other) is None and (other.iteration >= at).any():
                text = f"{own.title} is {own.value[-1]:g} from here on, in {label} alone"
                add(own, at, text, f"{label} diverges")
    losses, ratio = pairs[0], pairs[0].scatter_ratio(sigmas)
    # A test loss may rise in the better run too, as it grows confident.
    accuracies = [pair for pair in pairs if pair.a.kind == "accuracy"]
    decisive = accuracies if accuracies and losses.deviation > 1 else pairs[1:]
    shape = _shape_of_gap(losses, [window for pair in decisive for window in pair.windows], ratio)
    for pair in pairs:
        if outside := [window for window in pair.windows if window.deviation > 1]:
            first = min(outside, key=lambda window: window.onset)
            means = f"{pair.a.title} is {first.mean_a:.4g} in A, {first.mean_b:.4g} in B"
            span = (
                f" over iterations {first.first} to {first.last}"
                if first.last > first.first
                else ""
            )
            add(
                pair.a,
                first.onset,
                f"{means}{span}: a gap of {first.deviation:.0%} of the band",
                shape,
            )
    if result.lockstep and result.lockstep.is_sudden and result.lockstep.parting:
        at, x, y = result.lockstep.parting
        text = f"train loss leaves lockstep too fast for rounding: {x:g} in A, {y:g} in B"
        add(losses.a, at, text, "the runs start alike, but their first updates differ")
    if ratio and any(map(is_batch_factor, result.changes)):
        result.notes.append("the losses scatter differently, as batches of other sizes do")
    elif ratio and (result.b if ratio < 1 else result.a).columns:
        result.notes.append("the table's loss scatters less, so it is taken for a running mean")
    elif ratio and not result.findings:  # A curve at another level scatters differently anyway.
        description = "scatters more, as a smaller batch or less averaging would make it"
        at, noisier = losses.at[len(losses.at) // 4], "B" if ratio > 1 else "A"
        add(losses.a, at, _scatters(losses.a, ratio), f"{noisier} {description}")


def _diverges_at(curve: Curve) -> int | None:
    """The iteration from which the curve is never finite again."""
    finite = np.flatnonzero(np.isfinite(curve.value))
    after = finite[-1] + 1 if len(finite) else 0
    return int(curve.iteration[after]) if after < len(curve) else None


def _scatters(curve: Curve, ratio: float) -> str:
    noisier = "B" if ratio > 1 else "A"
    return f"{curve.title} scatters {max(ratio, 1 / ratio):.1f} times more in {noisier}"


def _shape_of_gap(pair: CurvePair, tests: Sequence[Window], ratio: float | None) -> str:
    """Describe how two runs differ, from their train losses and the windows of their tests."""
    at, x, y = pair.at, pair.x, pair.y
    if len(at) < 2:
        return "the results differ"
    worst = max(pair.windows, key=lambda window: window.deviation)
    worst_test = max(tests, key=lambda window: window.deviation, default=None)
    gap = (worst_test if worst.deviation <= 1 and worst_test else worst).gap
    (worse, better), high, low = ("BA", y, x) if gap > 0 else ("AB", x, y)
    start, end = (max(high[0], 1e-30), max(low[0], 1e-30)), (_final(high), _final(low))
    starts_apart = is_apart_at_start(at, x, y)
    if starts_apart and np.allclose(high / start[0], low / start[1], 0.3):
        return f"the losses keep one ratio, {start[0] / start[1]:.3g} of {worse} to 1 of {better}"
    if starts_apart:
        return f"the very first loss differs: {x[0]:g} in A, {y[0]:g} in B"
    if end[0] > 2 * abs(start[0]):
        return f"{worse} diverges"
    if end[0] > 0.95 * start[0] and end[1] < 0.8 * start[1]:
        return f"{worse} does not learn"
    late = [window for window in tests if window.last == max(s.last for s in tests)]
    if worst.deviation > 1 and any(s.deviation > 0.3 and s.gap * gap < 0 for s in late):
        return f"{better} trains to a lower loss, but tests worse"
    # A run that learns less also scatters less, so only the reverse is worth reporting.
    if ratio is not None and (worst.deviation <= 1 or (ratio > 1) == (gap > 0)):
        return _scatters(pair.a, ratio)
    if worst.deviation <= 1 and np.mean([s.gap for s in pair.windows]) * gap < 0.3 * gap * gap:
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


def compare_endings(result: LogComparison, a: Curves, b: Curves) -> None:
    for own, other, label in (a, b, "A"), (b, a, "B"):
        failure, at = own.log.runs[-1].failure, max(own.extent.stop - 1, 0)
        goes_on = (other.loss.iteration > at).any() and _diverges_at(other.loss) is None
        if failure and goes_on and not (own.run.finished or other.log.runs[-1].failure):
            text = f"{label} ends in an error: {brief(failure)}"
            result.findings.append(Discrepancy("crash", "run", at, text, text))
