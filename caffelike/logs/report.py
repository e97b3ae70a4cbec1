"""A comparison of two logs, as text and as JSON."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from caffelike.logs.setups import Change
from caffelike.logs.verdict import Comparison
from caffelike.logs.wording import brief, json_number, printable

_MOST_LISTED = 20


def as_text(result: Comparison) -> str:
    return "".join(printable(line) + "\n" for line in _lines(result))


def _lines(result: Comparison) -> Iterator[str]:
    if result.consistent:
        yield "CONSISTENT: nothing in the logs tells these runs apart but seed or rounding."
    else:
        first = result.first_iteration
        yield "DIFFERENT"
        yield "First difference: " + ("in the set-up" if first is None else f"iteration {first}")
        yield f"Likely cause: {result.cause}"
    yield ""
    yield f"A: {result.a.path}"
    yield f"B: {result.b.path}"
    yield from (f"Reference: {log.path}" for log in result.references)

    same = f"the same in {', '.join(result.compared)}" if result.compared else "not compared"
    yield from _section(
        f"Set-up: {'differs' if result.differences else same}", _grouped(result.differences)
    )
    rates = [f"iteration {f.iteration}: {f.text}" for f in result.findings if f.subject == "rate"]
    count = result.rates_compared
    same = f"the same ({count} compared)" if count else "not compared"
    yield from _section(f"Learning rate: {'differs' if rates else same}", rates)
    found = [f"iteration {f.iteration}: {f.text}" for f in result.findings if f.subject != "rate"]
    same = "consistent" if result.curves or result.lockstep else "not compared"
    yield from _section(f"Curves: {'differ' if found else same}", [*_lockstep(result), *found])
    width = min(max((len(curve.a.title) for curve in result.curves), default=0), 40)
    for curve in result.curves[:_MOST_LISTED]:
        last = max(curve.stretches, key=lambda stretch: (stretch.last, stretch.first))
        yield (
            f"  {brief(curve.a.title, 40):{width}}  ends near {last.mean_a:.4g} in A, "
            f"{last.mean_b:.4g} in B; its widest gap is {curve.strain:.0%} of the band"
        )
    noted = [change for change in result.changes if not change.matters]
    if noted or result.notes:
        yield from _section("Noted, and no part of the verdict:", [*result.notes, *_grouped(noted)])


def _grouped(changes: list[Change]) -> list[str]:
    """One line for a change that many layers share."""
    alike = defaultdict(list)
    for change in changes:
        alike[change.place.partition(",")[0], change.field, change.a, change.b].append(change)
    return [
        f"{first} (and in {len(others)} more layers)" if others else str(first)
        for first, *others in alike.values()
    ]


def _section(title: str, items: Sequence[object]) -> Iterator[str]:
    yield from ("", title)
    yield from (f"  {brief(str(item), 400)}" for item in items[:_MOST_LISTED])
    if len(items) > _MOST_LISTED:
        yield f"  and {len(items) - _MOST_LISTED} more, which --json lists"


def _lockstep(result: Comparison) -> Iterator[str]:
    if step := result.lockstep:
        span = f"in lockstep from iteration {step.first} to {step.last} ({step.displays} compared)"
        if step.parting:
            at, a, b = step.parting
            yield f"{span}; they part at {at}, with losses of {a:g} in A and {b:g} in B"
        else:
            yield f"{span}, which is all that they share"
    elif result.curves:
        yield "not in lockstep from the start, so judged by their noise alone"


def as_json(result: Comparison) -> dict[str, Any]:
    step = result.lockstep
    return {
        "verdict": "consistent" if result.consistent else "different",
        "first_iteration": result.first_iteration,
        "cause": result.cause,
        "a": result.a.path,
        "b": result.b.path,
        "references": [log.path for log in result.references],
        "setup": {"compared": result.compared, "changes": list(map(asdict, result.changes))},
        "rates_compared": result.rates_compared,
        "lockstep": step
        and {"first": step.first, "last": step.last, "parts_at": step.parting and step.parting[0]},
        "curves": [
            {"a": curve.a.title, "b": curve.b.title, "share_of_band": json_number(curve.strain)}
            for curve in result.curves
        ],
        "findings": list(map(asdict, result.findings)),
        "notes": result.notes,
    }
