"""What `diff` finds in two logs or two prototxts, and its report as text and as JSON."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from caffelike.logs.band import CurvePair
from caffelike.logs.lockstep import Lockstep
from caffelike.logs.parsed import Log
from caffelike.logs.setups import Change, SetUpComparison
from caffelike.tables import brief, json_number, json_verdict, printable_lines

_MOST_LISTED = 20


@dataclass(frozen=True)
class Discrepancy:
    kind: Literal["rate", "crash", "train", "test", "mean"]
    # The curve or output that shows it.
    subject: str
    iteration: int
    text: str
    cause: str

    def __str__(self) -> str:
        return f"iteration {self.iteration}: {self.text}"


class PrototxtComparison(SetUpComparison):
    def __init__(self, a: str, b: str) -> None:
        super().__init__()
        self.a, self.b = a, b

    @property
    def consistent(self) -> bool:
        return not self.differences

    def as_text(self) -> str:
        verdict = "CONSISTENT: these files mean the same." if self.consistent else "DIFFERENT"
        return printable_lines([verdict, "", f"A: {self.a}", f"B: {self.b}", *_sections(self)])

    def as_json(self) -> dict[str, Any]:
        found = {"a": self.a, "b": self.b, **_setup_as_json(self), "notes": self.notes}
        return json_verdict(self.consistent) | found


class LogComparison(SetUpComparison):
    def __init__(self, a: Log, b: Log, references: Sequence[Log] = ()) -> None:
        super().__init__()
        self.a, self.b, self.references = a, b, references
        self.rates_compared = 0
        self.lockstep: Lockstep | None = None
        self.curves: list[CurvePair] = []
        # The first gives the likely cause.
        self.findings: list[Discrepancy] = []
        # Of `caffe test` and `caffe time`: each output's mean in A and in B.
        self.means: dict[str, tuple[float, float]] = {}
        # Why the logs share too little to tell, if nothing differs.
        self.reason: str | None = None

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

    def as_text(self) -> str:
        if self.consistent:
            lines = ["CONSISTENT: nothing in the logs tells these runs apart but seed or rounding."]
        elif self.reason:
            verdict = "INCONCLUSIVE: the logs share too little to tell whether these runs differ."
            lines = [verdict, f"Reason: {self.reason}"]
        else:
            first = self.first_iteration
            place = "in the set-up" if first is None else f"iteration {first}"
            lines = ["DIFFERENT", f"First difference: {place}", f"Likely cause: {self.cause}"]
        lines += ["", f"A: {self.a.path}", f"B: {self.b.path}"]
        lines += [f"Reference: {log.path}" for log in self.references]
        results = self._means() if self.means else self._training()
        return printable_lines([*lines, *_sections(self, *results)])

    def _means(self) -> Iterator[str]:
        differing = {finding.subject: self.means[finding.subject] for finding in self.findings}
        rows = [
            f"{name}: {x:g} in A, {y:g} in B" for name, (x, y) in (differing | self.means).items()
        ]
        return _section("Means: differ" if differing else "Means:", rows)

    def _training(self) -> Iterator[str]:
        rates = [finding for finding in self.findings if finding.kind == "rate"]
        count = self.rates_compared
        same = f"the same ({count} compared)" if count else "not compared"
        yield from _section(f"Learning rate: {'differs' if rates else same}", rates)
        found = [finding for finding in self.findings if finding.kind != "rate"]
        same = "consistent" if self.curves or self.lockstep else "not compared"
        title = "differ" if found else "too little to tell" if self.reason else same
        step = self.lockstep or "not in lockstep from the start, so compared by their noise alone"
        yield from _section(
            f"Curves: {title}", [step, *found] if self.lockstep or self.curves else found
        )
        width = min(max((len(pair.a.title) for pair in self.curves), default=0), 40)
        yield from _listed([f"{brief(x.a.title, 40):{width}}  {self._end(x)}" for x in self.curves])

    def _end(self, pair: CurvePair) -> str:
        window = max(pair.windows, key=lambda window: (window.last, window.first))
        is_end = window.last >= 0.9 * max(x.runs[-1].last_iteration or 0 for x in (self.a, self.b))
        verb = "ends near" if is_end else f"is last compared at iteration {window.last}:"
        means = f"{window.mean_a:.4g} in A, {window.mean_b:.4g} in B"
        return f"{verb} {means}; its widest gap is {pair.deviation:.0%} of the band"

    def as_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "reason": self.reason,
            "first_iteration": self.first_iteration,
            "cause": self.cause,
            "a": self.a.path,
            "b": self.b.path,
            "references": [log.path for log in self.references],
            "setup": _setup_as_json(self),
            "rates_compared": self.rates_compared,
            "lockstep": self.lockstep and self.lockstep.as_json(),
            "curves": [
                {"a": x.a.title, "b": x.b.title, "share_of_band": json_number(x.deviation)}
                for x in self.curves
            ],
            "means": {name: list(map(json_number, pair)) for name, pair in self.means.items()},
            "findings": list(map(asdict, self.findings)),
            "notes": self.notes,
        }


def _setup_as_json(result: SetUpComparison) -> dict[str, Any]:
    keys = "place", "field", "a", "b", "matters", "kind", "count"
    changes = [{key: getattr(change, key) for key in keys} for change in result.changes]
    return {"compared": result.compared, "changes": changes}


def _sections(result: SetUpComparison, *lines: str) -> Iterator[str]:
    """`lines` stand between the set-up and the notes."""
    same = f"the same in {', '.join(result.compared)}" if result.compared else "not compared"
    title = f"Set-up: {'differs' if result.differences else same}"
    yield from _section(title, _grouped(result.differences))
    yield from lines
    if noted := result.notes + _grouped([x for x in result.changes if not x.matters]):
        yield from _section("Noted, and no part of the verdict:", noted)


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
    yield from ("", title, *_listed(items))


def _listed(items: Sequence[object]) -> Iterator[str]:
    yield from (f"  {brief(str(item), 400)}" for item in items[:_MOST_LISTED])
    if len(items) > _MOST_LISTED:
        yield f"  and {len(items) - _MOST_LISTED} more, which --json lists"
