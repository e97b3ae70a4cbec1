"""A comparison of two logs, as text and as JSON."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from caffelike.logs.setups import Change
from caffelike.logs.verdict import LogComparison
from caffelike.tables import brief, json_number, printable_lines

_MOST_LISTED = 20


def as_text(result: LogComparison) -> str:
    return printable_lines(_lines(result))


def setup_section(compared: list[str], changes: list[Change]) -> Iterator[str]:
    differences = _grouped([change for change in changes if change.matters])
    same = f"the same in {', '.join(compared)}" if compared else "not compared"
    return _section(f"Set-up: {'differs' if differences else same}", differences)


def notes_section(notes: list[str], changes: list[Change]) -> Iterator[str]:
    if items := [*notes, *_grouped([change for change in changes if not change.matters])]:
        yield from _section("Noted, and no part of the verdict:", items)


def _lines(result: LogComparison) -> Iterator[str]:
    if result.consistent:
        yield "CONSISTENT: nothing in the logs tells these runs apart but seed or rounding."
    elif result.reason:
        yield "INCONCLUSIVE: the logs share too little to tell whether these runs differ."
        yield f"Reason: {result.reason}"
    else:
        first = result.first_iteration
        yield "DIFFERENT"
        yield "First difference: " + ("in the set-up" if first is None else f"iteration {first}")
        yield f"Likely cause: {result.cause}"
    yield ""
    yield f"A: {result.a.path}"
    yield f"B: {result.b.path}"
    yield from (f"Reference: {log.path}" for log in result.references)
    yield from setup_section(result.compared, result.changes)
    yield from _means(result) if result.means else _training(result)
    yield from notes_section(result.notes, result.changes)


def _means(result: LogComparison) -> Iterator[str]:
    differing = [finding.subject for finding in result.findings]
    names = list(dict.fromkeys([*differing, *result.means]))
    pairs = [
        f"{name}: {result.means[name][0]:g} in A, {result.means[name][1]:g} in B" for name in names
    ]
    return _section("Means: differ" if differing else "Means:", pairs)


def _training(result: LogComparison) -> Iterator[str]:
    rates = [f"iteration {f.iteration}: {f.text}" for f in result.findings if f.kind == "rate"]
    count = result.rates_compared
    same = f"the same ({count} compared)" if count else "not compared"
    yield from _section(f"Learning rate: {'differs' if rates else same}", rates)
    found = [f"iteration {f.iteration}: {f.text}" for f in result.findings if f.kind != "rate"]
    same = "consistent" if result.curves or result.lockstep else "not compared"
    if result.reason:
        same = "too little to tell"
    yield from _section(f"Curves: {'differ' if found else same}", [*_lockstep(result), *found])
    width = min(max((len(curve.a.title) for curve in result.curves), default=0), 40)
    end = max(run.last_iteration or 0 for run in (result.a.runs[-1], result.b.runs[-1]))
    for curve in result.curves[:_MOST_LISTED]:
        last = max(curve.windows, key=lambda window: (window.last, window.first))
        is_end = last.last >= 0.9 * end
        verb = "ends near" if is_end else f"is last compared at iteration {last.last}:"
        yield (
            f"  {brief(curve.a.title, 40):{width}}  {verb} {last.mean_a:.4g} in A, "
            f"{last.mean_b:.4g} in B; its widest gap is {curve.deviation:.0%} of the band"
        )
    if len(result.curves) > _MOST_LISTED:
        yield f"  and {len(result.curves) - _MOST_LISTED} more, which --json lists"


def _grouped(changes: list[Change]) -> list[str]:
    """One line for a change that many layers share."""
    alike = defaultdict(list)
    for change in changes:
        alike[change.part, change.field, change.a, change.b].append(change)
    return [
        f"{first} (and in {len(others)} more layers)" if others else str(first)
        for first, *others in alike.values()
    ]


def _section(title: str, items: Sequence[object]) -> Iterator[str]:
    yield from ("", title)
    yield from (f"  {brief(str(item), 400)}" for item in items[:_MOST_LISTED])
    if len(items) > _MOST_LISTED:
        yield f"  and {len(items) - _MOST_LISTED} more, which --json lists"


def _lockstep(result: LogComparison) -> Iterator[str]:
    if step := result.lockstep:
        span = f"in lockstep from iteration {step.first} to {step.last} ({step.displays} compared)"
        if step.parting:
            at, a, b = step.parting
            yield f"{span}; they part at {at}, with losses of {a:g} in A and {b:g} in B"
        else:
            yield f"{span}, which is all that they share"
    elif result.curves:
        yield "not in lockstep from the start, so compared by their noise alone"


def as_json(result: LogComparison) -> dict[str, Any]:
    step = result.lockstep
    return {
        "verdict": result.verdict,
        "reason": result.reason,
        "first_iteration": result.first_iteration,
        "cause": result.cause,
        "a": result.a.path,
        "b": result.b.path,
        "references": [log.path for log in result.references],
        "setup": {"compared": result.compared, "changes": [x.as_json() for x in result.changes]},
        "rates_compared": result.rates_compared,
        "lockstep": step
        and {"first": step.first, "last": step.last, "parts_at": step.parting and step.parting[0]},
        "curves": [
            {"a": curve.a.title, "b": curve.b.title, "share_of_band": json_number(curve.deviation)}
            for curve in result.curves
        ],
        "means": {name: list(map(json_number, pair)) for name, pair in result.means.items()},
        "findings": list(map(asdict, result.findings)),
        "notes": result.notes,
    }
