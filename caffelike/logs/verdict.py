"""The verdict on whether two logs show the same training."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from caffelike.errors import require
from caffelike.logs import band, coverage, discrepancies, lockstep, ranking
from caffelike.logs.band import CurvePair
from caffelike.logs.coverage import extent
from caffelike.logs.curves import Curve, Curves
from caffelike.logs.discrepancies import Discrepancy
from caffelike.logs.lockstep import Lockstep
from caffelike.logs.parsed import Log
from caffelike.logs.setups import SOLVER, TRAIN_NET, Change, SetUpComparison, is_batch_factor
from caffelike.logs.tolerances import Tolerances, require_verdict
from caffelike.tables import brief


@dataclass
class LogComparison:
    a: Log
    b: Log
    references: Sequence[Log]
    # The parts of the set-up that both logs echo.
    compared: list[str] = field(default_factory=list)
    # The largest effect first.
    changes: list[Change] = field(default_factory=list)
    rates_compared: int = 0
    lockstep: Lockstep | None = None
    curves: list[CurvePair] = field(default_factory=list)
    # The first gives the likely cause.
    findings: list[Discrepancy] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Of `caffe test` and `caffe time`: each output's mean in A and in B.
    means: dict[str, tuple[float, float]] = field(default_factory=dict)
    # Why the logs share too little to tell, if nothing differs.
    reason: str | None = None

    @property
    def differences(self) -> list[Change]:
        return [change for change in self.changes if change.matters]

    @property
    def different(self) -> bool:
        return bool(self.differences or self.findings)

    @property
    def verdict(self) -> Literal["consistent", "different", "inconclusive"]:
        return "different" if self.different else "inconclusive" if self.reason else "consistent"

    @property
    def consistent(self) -> bool:
        return self.verdict == "consistent"

    @property
    def first_iteration(self) -> int | None:
        """Where a difference first shows. None if there is none, or only in the set-up."""
        shown = [finding.iteration for finding in self.findings]
        # Rounding alone ends lockstep too, so its end dates only a cause that acts at once.
        acts_at_once = all(finding.kind not in ("rate", "crash") for finding in self.findings)
        if self.different and acts_at_once and self.lockstep and self.lockstep.parting:
            shown.append(self.lockstep.parting[0])
        return min(shown, default=None)

    @property
    def cause(self) -> str | None:
        if differences := self.differences:
            more = f" (and {len(differences) - 1} more)" if len(differences) > 1 else ""
            return f"{brief(str(differences[0]), 400)}{more}"
        return self.findings[0].cause if self.findings else None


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
        setups = _compare_setups(x, y)
        result.changes, result.compared = setups.changes, list(dict.fromkeys(setups.compared))
        notes = [*setups.read_errors, *_notes_on_log(x, "A"), *_notes_on_log(y, "B"), *setups.notes]
        result.notes = list(dict.fromkeys(notes))
        if x.run.command == "train":
            _compare_training(result, x, y, tolerances)
        else:
            _compare_means(result, x, y, tolerances)
        result.changes = ranking.ranked(result.changes, _evidence(result, x, y))
    unread = [f"{log.path}: {text}" for log in (a, b, *references) for text in log.read_errors]
    require(
        result.different or result.curves or result.lockstep or result.means,
        f"no loss or test result can be compared: {a.path} has {extent(x)}{_ending(x)}, "
        + "; ".join([f"and {b.path} has {extent(y)}{_ending(y)}", *unread]),
    )
    require_verdict(not result.different, unread + setups.read_errors)
    if result.different:
        result.reason = None
    return result


def _compare_training(result: LogComparison, a: Curves, b: Curves, tolerances: Tolerances) -> None:
    others = _usable_references(a, result.references, tolerances, result.notes)
    compared = discrepancies.compare_rates(a, b, tolerances.rate)
    result.rates_compared, rate = compared.count, compared.first_difference
    result.notes += compared.notes
    result.findings += [rate] if rate else []
    if rate and result.differences and SOLVER not in result.compared:
        # With no echo, the printed rates stand for the solver among the causes.
        x, y = (f"{np.interp(rate.iteration, c.iteration, c.value):g}" for c in (a.rate, b.rate))
        is_base = discrepancies.differ_at_start(a.rate, b.rate)
        name = "base_lr" if is_base else "the rate under its lr_policy"
        result.changes.append(Change(SOLVER, name, x, y, matters=True))
    result.findings += discrepancies.first_loss(
        a, b, result.changes, tolerances.lockstep, result.notes
    )
    _compare_curves(result, a, b, others, tolerances)
    result.findings += discrepancies.crashes(a, b)


def _compare_means(result: LogComparison, a: Curves, b: Curves, tolerances: Tolerances) -> None:
    require(not result.references, f"logs of caffe {a.run.command} take no reference")
    x, y = a.means(), b.means()
    result.means = {name: (x[name][0], y[name][0]) for name in x if name in y}
    if names := ", ".join(name for name in x | y if name not in result.means):
        result.notes.append(f"not compared, since only one log has it: {names}")
    if a.run.command == "test":
        has_one_batch = not any("batch_size" in change.field for change in result.changes)
        result.findings += discrepancies.differing_means(a, b, has_one_batch, tolerances)
        result.reason = coverage.why_means_inconclusive(a, b, tolerances.lockstep)
    else:
        result.notes.append(
            "the times, in milliseconds, depend on the machine and are not compared"
        )
        is_known = result.compared or result.different
        require(is_known, "logs of caffe time are compared by their nets, which these do not show")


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


def _ending(curves: Curves) -> str:
    failure = curves.log.runs[-1].failure
    return f" (it ends in an error: {brief(failure)})" if failure else ""


def _notes_on_log(curves: Curves, label: str) -> Iterator[str]:
    log, spans = curves.log, curves.spans
    yield from (f"{label}: {warning}" for warning in log.warnings)
    if len(log.runs) > 1:
        used = brief(", ".join(str(index + 1) for index in spans)) or "none"
        yield f"{label} holds {len(log.runs)} runs; those that lead to its end are used: {used}"
    if log.runs[-1].failure:
        yield f"{label} ends in an error: {brief(log.runs[-1].failure)}"


def _compare_setups(a: Curves, b: Curves) -> SetUpComparison:
    """Compare each run with those that it overlaps: a resumed run may have another solver."""
    setups = SetUpComparison()
    pairs = []
    later_a, later_b = list(a.spans.items()), list(b.spans.items())
    while later_a and later_b:
        (run_a, span_a), (run_b, span_b) = later_a[-1], later_b[-1]
        # A run's last iteration is only displayed, and is the first of the one that resumes it.
        if min(span_a.stop, span_b.stop) - max(span_a.start, span_b.start) > 1:
            pairs.append((run_a, run_b))
        (later_a if span_a.start >= span_b.start else later_b).pop()
    for run_a, run_b in reversed(pairs or [(max(a.spans, default=-1), max(b.spans, default=-1))]):
        setups.compare(a.log.runs[run_a], b.log.runs[run_b])
    setups.weigh_batch(a.run.train_net, b.run.train_net)
    return setups


def _usable_references(
    a: Curves, references: Sequence[Log], tolerances: Tolerances, notes: list[str]
) -> list[Curves]:
    kept: list[Curves] = []
    for log in references:
        curves = Curves(_without_cut_iteration(log))
        unlike = [str(change) for change in _compare_setups(a, curves).changes if change.matters]
        rate = discrepancies.compare_rates(a, curves, tolerances.rate).first_difference
        unlike += [rate.text] if rate else []
        require(
            not unlike, f"{log.path} is no reference for {a.log.path}; as B, {''.join(unlike[:1])}"
        )
        steps = (
            lockstep.follow(curves.loss, other.loss, tolerances.lockstep) for other in (a, *kept)
        )
        # A run with the same seed would make the seeds look closer than they are.
        if any(step and step.has_one_seed for step in steps):
            notes.append(f"{log.path} is not used, since it has the seed of another reference")
        elif not len(band.aligned(a.loss, curves.loss)[0]):
            notes.append(f"{log.path} is not used, since it shares no iterations with A")
        else:
            kept.append(curves)
    return kept


def _compare_curves(
    result: LogComparison, a: Curves, b: Curves, others: list[Curves], tolerances: Tolerances
) -> None:
    losses = _comparable_losses([a, b, *others])
    result.lockstep = lockstep.follow(losses[0], losses[1], tolerances.lockstep)
    has_one_seed = bool(result.lockstep and result.lockstep.has_one_seed)
    timing = band.Timing.of(a, b, tolerances.pace, has_one_seed)
    groups = [(losses[0], losses[1], losses[2:])]
    for curve in a.tests:
        if curve.kind != "other" and (partner := _partner(curve, a, b)):
            alike = [found for other in others if (found := _partner(curve, a, other))]
            groups.append((curve, partner, alike))
    pairs = [CurvePair(x, y, band.windows(x, y, rest, timing, tolerances)) for x, y, rest in groups]
    result.curves = [curve for curve in pairs if curve.windows]

    ratio = band.scatter_ratio(losses[0], losses[1], tolerances)
    # A test loss may rise in the better run too, as it grows confident.
    accuracies = [curve for curve in pairs if curve.a.kind == "accuracy"]
    decisive = accuracies if accuracies and pairs[0].deviation > 1 else pairs[1:]
    tests = [window for curve in decisive for window in curve.windows]
    shape = discrepancies.shape_of_gap(losses[0], losses[1], pairs[0].windows, tests, ratio)
    for pair in pairs:
        result.findings += discrepancies.divergence(pair.a, pair.b)
    for pair in pairs:
        result.findings += discrepancies.departure(pair.a, pair.windows, shape)
    result.findings += discrepancies.sudden_parting(result.lockstep)
    if ratio and any(map(is_batch_factor, result.changes)):
        result.notes.append("the losses scatter differently, as batches of other sizes do")
    elif ratio and (b if ratio < 1 else a).log.columns:
        result.notes.append("the table's loss scatters less, so it is taken for a running mean")
    elif not result.findings:  # A curve at another level scatters differently anyway.
        result.findings += discrepancies.scatter(losses[0], losses[1], ratio)

    result.notes += coverage.left_out(a, b, pairs)
    # The same first loss shows the same weights and data, and the set-up settles the updates.
    starts_alike = has_one_seed and np.isfinite(losses[0].value[0])
    if not (starts_alike and {SOLVER, TRAIN_NET} <= set(result.compared)):
        result.reason = coverage.why_inconclusive(a, b, pairs, tolerances.lockstep)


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
