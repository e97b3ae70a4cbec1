"""The verdict on whether two logs show the same training."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from caffelike.errors import InputError, require
from caffelike.logs import band, coverage, discrepancies, lockstep, ranking
from caffelike.logs.band import CurvePair
from caffelike.logs.curves import Curve, Curves
from caffelike.logs.diff_report import Discrepancy, LogComparison
from caffelike.logs.parsed import Log
from caffelike.logs.setups import SOLVER, TRAIN_NET
from caffelike.logs.tolerances import Tolerances, require_verdict
from caffelike.tables import brief

# Rounding and JPEG decoders flip a few close predictions.
_USUAL_GAP_OF_MEANS = 1e-3
_DRAWS = re.compile(r'(shuffle|mirror): true|rand_skip|type: "Python"|data_filler \{\s*type')


def compare(
    a: Log, b: Log, references: Sequence[Log] = (), tolerances: Tolerances | None = None
) -> LogComparison:
    """Compare `b` with `a`. `references` are runs like `a` with other seeds.

    If nothing differs, but something could not be read, there is no verdict but an InputError.
    """
    tolerances = tolerances or Tolerances()
    result = LogComparison(a, b, references)
    with np.errstate(all="ignore"):  # A log may hold any number.
        x, y = Curves(_without_cut_iteration(a)), Curves(_without_cut_iteration(b))
        require(
            x.run.command == y.run.command,
            f"{a.path} is a log of caffe {x.run.command}, and {b.path} of caffe {y.run.command}",
        )
        result.notes += [*_notes_on_log(x, "A"), *_notes_on_log(y, "B")]
        _compare_setups(result, x, y)
        result.notes = list(dict.fromkeys(result.read_errors + result.notes))
        if x.run.command == "train":
            _compare_training(result, x, y, tolerances)
        else:
            _compare_means(result, x, y, tolerances)
        result.changes = ranking.ranked(result.changes, _evidence(result, x, y))
    unread = [f"{log.path}: {text}" for log in (a, b, *references) for text in log.read_errors]
    require(
        result.different or result.curves or result.lockstep or result.means,
        "; ".join([f"no loss or test result can be compared: {_held(x)}, and {_held(y)}", *unread]),
    )
    require_verdict(not result.different, unread + result.read_errors)
    if result.different:
        result.reason = None
    return result


def _compare_training(result: LogComparison, a: Curves, b: Curves, limits: Tolerances) -> None:
    others = _usable_references(result, a, limits)
    discrepancies.compare_rates(result, a, b, limits.rate)
    discrepancies.compare_first_losses(result, a, b, limits.lockstep)
    groups = [_comparable_losses([a, b, *others])]
    for curve in a.tests:
        if curve.kind != "other" and (partner := _partner(curve, a, b)):
            groups.append([curve, partner, *filter(None, (_partner(curve, a, x) for x in others))])
    pairs = [CurvePair(*group[:2]) for group in groups]
    result.lockstep = lockstep.follow(pairs[0].a, pairs[0].b, limits.lockstep)
    has_one_seed = result.lockstep and result.lockstep.has_one_seed
    for pair, group in zip(pairs, groups, strict=True):
        lag = 0 if has_one_seed else band.lag_of_seeds(pair.at, a, b, limits.pace)
        pair.measure(group[2:], lag, limits)
    result.curves = [pair for pair in pairs if pair.windows]
    discrepancies.compare_curves(result, pairs, limits.sigmas)
    discrepancies.compare_endings(result, a, b)
    result.notes += coverage.left_out(a, b, pairs)
    # The same first losses show the same weights and data, and the set-up settles the updates.
    starts_alike = has_one_seed and np.isfinite(pairs[0].a.value[0])
    # The loss of guessing, which every seed may have, would be the same in training and tests.
    equal = {x for p in pairs if p.a.kind == "loss" for x in p.x[:1][p.x[:1] == p.y[:1]]}
    if not ((starts_alike or len(equal) > 1) and {SOLVER, TRAIN_NET} <= set(result.compared)):
        result.reason = coverage.why_inconclusive(a, b, pairs, limits.lockstep)


def _means(curves: Curves) -> dict[str, float]:
    """A log that is cut short lacks the final means, and has only its batches."""
    means = {curve.name: float(curve.value.mean()) for curve in curves.train_outputs}
    return means | {curve.name: float(curve.value[-1]) for curve in curves.tests}


def _compare_means(result: LogComparison, a: Curves, b: Curves, limits: Tolerances) -> None:
    require(not result.references, f"logs of caffe {a.run.command} take no reference")
    x, y = _means(a), _means(b)
    result.means = {name: (x[name], y[name]) for name in x if name in y}
    if names := ", ".join(name for name in x | y if name not in result.means):
        result.notes.append(f"not compared, since only one log has it: {names}")
    if a.run.command == "test":
        _compare_scores(result, a, b, limits)
        return
    result.notes.append("the times, in milliseconds, depend on the machine and are not compared")
    is_known = result.compared or result.different
    require(is_known, "logs of caffe time are compared by their nets, which these do not show")


def _compare_scores(result: LogComparison, a: Curves, b: Curves, limits: Tolerances) -> None:
    """The same batches must give the same means; others may differ by their standard errors."""
    counts = {max(map(len, curves.train_outputs), default=0) for curves in (a, b)}
    draws = any(x.run.train_net and _DRAWS.search(x.run.train_net.text) for x in (a, b))
    is_resized = any("batch_size" in change.field for change in result.changes)
    sigmas = limits.sigmas if draws or is_resized or len(counts) > 1 else 0
    variances: dict[str, float] = defaultdict(float)
    for curve in (*a.train_outputs, *b.train_outputs):
        variances[curve.name] += curve.value.var(ddof=1) / len(curve) if len(curve) > 1 else 0
    for name, (x, y) in result.means.items():
        noise = np.nan_to_num(sigmas * math.sqrt(variances[name])) + 1e-6
        if not np.isclose(x, y, max(_USUAL_GAP_OF_MEANS, limits.lockstep), noise, equal_nan=True):
            text = f"the mean of {name} is {x:g} in A, {y:g} in B"
            cause = f"other weights or other data: {text}"
            result.findings.append(Discrepancy("mean", name, 0, text, cause))
    finite = [pair for pair in result.means.values() if all(map(math.isfinite, pair))]
    theirs = {curve.name: curve for curve in b.train_outputs}
    pairs = [(curve, theirs[curve.name]) for curve in a.train_outputs if curve.name in theirs]
    needed = band.POINTS_FOR_NOISE
    count = min((len(curve) for pair in pairs for curve in pair), default=needed)
    is_equal = all(math.isclose(*pair, rel_tol=_USUAL_GAP_OF_MEANS) for pair in finite)
    is_in_lockstep = any(lockstep.is_evidence(*pair, limits.lockstep) for pair in pairs)
    if not finite:
        result.reason = "no output has a finite mean in both logs"
    elif count < needed and not (is_equal or is_in_lockstep):
        result.reason = f"one log has {count} of the {needed} batches that show the noise"


def _evidence(result: LogComparison, a: Curves, b: Curves) -> ranking.Evidence:
    starts_apart = discrepancies.is_apart_at_start(*lockstep.shared_points(a.loss, b.loss))
    has_one_seed = result.lockstep and result.lockstep.has_one_seed
    first = min(result.findings, key=lambda finding: finding.iteration, default=None)
    nets = (curves.run.train_net for curves in (a, b))
    return ranking.Evidence(
        rates_part_first=bool(first and first.kind == "rate"),
        same_first_loss=True if has_one_seed else False if starts_apart else None,
        only_tests_differ={finding.kind for finding in result.findings} == {"test"},
        has_batch_norm=any(net and 'type: "BatchNorm"' in net.text for net in nets),
    )


def _without_cut_iteration(log: Log) -> Log:
    """The log less its last iteration, if a number there may be cut short."""
    last = log.runs[-1]
    if not log.ends_mid_line or last.first_iteration == last.last_iteration:
        return log
    shortened = replace(last, last_iteration=(last.last_iteration or 0) - 1)
    return replace(log, runs=[*log.runs[:-1], shortened])


def _held(curves: Curves) -> str:
    failure = curves.log.runs[-1].failure
    ending = f" (it ends in an error: {brief(failure)})" if failure else ""
    return f"{curves.log.path} has {coverage.extent(curves)}{ending}"


def _notes_on_log(curves: Curves, label: str) -> Iterator[str]:
    log, spans = curves.log, curves.spans
    yield from (f"{label}: {warning}" for warning in log.warnings)
    if len(log.runs) > 1:
        used = brief(", ".join(str(index + 1) for index in spans)) or "none"
        yield f"{label} holds {len(log.runs)} runs; those that lead to its end are used: {used}"
    if log.runs[-1].failure:
        yield f"{label} ends in an error: {brief(log.runs[-1].failure)}"


def _compare_setups(result: LogComparison, a: Curves, b: Curves) -> None:
    """Compare each run with those that it overlaps: a resumed run may have another solver."""
    pairs = []
    later_a, later_b = list(a.spans.items()), list(b.spans.items())
    while later_a and later_b:
        (run_a, span_a), (run_b, span_b) = later_a[-1], later_b[-1]
        # A run's last iteration is only displayed, and is the first of the one that resumes it.
        if min(span_a.stop, span_b.stop) - max(span_a.start, span_b.start) > 1:
            pairs.append((run_a, run_b))
        (later_a if span_a.start >= span_b.start else later_b).pop()
    for run_a, run_b in reversed(pairs or [(max(a.spans, default=-1), max(b.spans, default=-1))]):
        result.compare_runs(a.log.runs[run_a], b.log.runs[run_b])
    result.weigh_batch(a.run.train_net, b.run.train_net)


def _usable_references(result: LogComparison, a: Curves, limits: Tolerances) -> list[Curves]:
    kept: list[Curves] = []
    for log in result.references:
        curves, trial = Curves(_without_cut_iteration(log)), LogComparison(a.log, log)
        _compare_setups(trial, a, curves)
        discrepancies.compare_rates(trial, a, curves, limits.rate)
        if trial.different:
            unlike = trial.differences[0] if trial.differences else trial.findings[0].text
            raise InputError(f"{log.path} is no reference for {a.log.path}; as B, {unlike}")
        steps = (lockstep.follow(curves.loss, other.loss, limits.lockstep) for other in (a, *kept))
        # A run with the same seed would make the seeds look closer than they are.
        if any(step and step.has_one_seed for step in steps):
            result.notes.append(
                f"{log.path} is not used, since it has the seed of another reference"
            )
        elif not len(CurvePair(a.loss, curves.loss).at):
            result.notes.append(f"{log.path} is not used, since it shares no iterations with A")
        else:
            kept.append(curves)
    return kept


def _comparable_losses(runs: list[Curves]) -> list[Curve]:
    """The solver's losses, unless the runs average them over different windows."""
    shown = [curves.loss for curves in runs]
    raw = [curves.unsmoothed_loss() for curves in runs]
    if not all(map(len, raw)):
        return shown
    windows = {curves.average_loss for curves in runs} - {None}
    smoothed = {
        not np.allclose(*lockstep.shared_points(x, y)[1:], 1e-3, 1e-4, equal_nan=True)
        for x, y in zip(shown, raw, strict=True)
    }
    return raw if len(windows) > 1 or len(smoothed) > 1 else shown


def _partner(curve: Curve, own: Curves, other: Curves) -> Curve | None:
    """The test curve of that name or else, as names change, the only other one of its kind."""
    candidates, siblings = (
        [c for c in curves.tests if _quantity(c) == _quantity(curve)] for curves in (other, own)
    )
    for key in _plain_name, _top_k:
        alike, peers = (
            [c for c in side if key(c) == key(curve)] for side in (candidates, siblings)
        )
        if len(alike) == len(peers) == 1:
            return alike[0]
    return next((c for c in candidates if c.name == curve.name), None)


def _quantity(curve: Curve) -> tuple[int, str, bool]:
    """A top-1 error is no top-1 accuracy."""
    return curve.net, curve.kind, curve.kind == "accuracy" and "err" in curve.name.lower()


def _plain_name(curve: Curve) -> str:
    return re.sub(r"[\W_]", "", curve.name).lower()


def _top_k(curve: Curve) -> str:
    found = curve.kind == "accuracy" and re.search(
        r"(?i)(?:top|acc(?:uracy)?)[\W_]?(\d+)$", curve.name
    )
    return found[1] if found else "1"
