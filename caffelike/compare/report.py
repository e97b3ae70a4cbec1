"""What a comparison found, as text and as JSON."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from caffelike.compare.trace import Call, Edit, Trace
from caffelike.graph.model import Step
from caffelike.tables import json_number, json_verdict, printable_lines

_HEADINGS = {
    "forward": "The first layer whose output differs is",
    "first weights": "The first weights differ in",
    "training": "In training mode, the port differs in",
    "loss": "The loss differs in",
    "gradients": "The gradients differ in",
    "updates": "The updates differ in",
}


@dataclass(frozen=True)
class Mend:
    """A remedy in the form in which it is applied to the port's next pass."""

    # Caffe's blobs, to take the place of these calls' results.
    blobs: Mapping[Call, Tensor] = field(default_factory=dict)
    edits: Mapping[Call, Edit] = field(default_factory=dict)
    # The port's weights, each with its right values.
    weights: Sequence[tuple[Tensor, Tensor]] = ()
    # What is changed in the trace at these calls, once the pass is over.
    afterwards: Mapping[Call, Callable[[Trace, Call], object]] = field(default_factory=dict)
    # Fields of the input's Preparation.
    flags: Mapping[str, Any] = field(default_factory=dict)
    action: Callable[[], object] = lambda: None


@dataclass(frozen=True)
class Difference:
    # The name and type of Caffe's layer.
    layer: str
    type: str
    # None if no known mistake explains it.
    cause: str | None
    explanation: str
    remedy: str = ""
    # The port's module, source line or node.
    port: str = ""
    error: float | None = None
    stage: str = "forward"
    # Whether the port agreed with Caffe once all remedies had been applied to it.
    checked: bool = False
    mend: Mend | None = field(default=None, repr=False, compare=False)

    @classmethod
    def at(cls, step: Step, *fields: Any, **named: Any) -> "Difference":
        return cls(step.name, step.spec.type, *fields, **named)

    def as_json(self) -> dict[str, Any]:
        shown = {name: value for name, value in vars(self).items() if name != "mend"}
        return shown | {"error": json_number(self.error)}

    def lines(self, is_first: bool) -> Iterable[str]:
        size = f", by {self.error:.2g}" if self.error and math.isfinite(self.error) else ""
        is_later = self.stage == "forward" and not is_first
        heading = "The port also differs in" if is_later else _HEADINGS[self.stage]
        yield f"{heading} {self.layer} ({self.type}){size}."
        rows = {
            "In the port": self.port,
            "Cause": f"{self.cause or 'none of the known mistakes fits'}. {self.explanation}",
            "Remedy" if self.checked else "Possible remedy": self.remedy,
        }
        yield from (f"  {title}: {text}" for title, text in rows.items() if text)


@dataclass
class Comparison:
    """`differences` are in the order in which a training step meets them."""

    differences: list[Difference] = field(default_factory=list)
    # Those whose cause is allowed. They are no part of the verdict.
    allowed: list[Difference] = field(default_factory=list)
    # The stages that were compared, each with what was seen if it agrees.
    compared: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # For each of Caffe's layers with weights, the port's tensors that hold them.
    matches: dict[str, list[str]] = field(default_factory=dict)
    # The file that was written, if any.
    saved: str | None = None

    @property
    def consistent(self) -> bool:
        return not self.differences

    @property
    def first_difference(self) -> Difference | None:
        return next(iter(self.differences), None)

    def as_text(self) -> str:
        lines = ["CONSISTENT" if self.consistent else "DIFFERENT"]
        for difference in self.differences:
            lines += difference.lines(difference is self.first_difference)
        lines += [f"Allowed in {x.layer}: {x.cause}. {x.explanation}" for x in self.allowed]
        differing = {difference.stage for difference in (*self.differences, *self.allowed)}
        lines += [seen for stage, seen in self.compared.items() if stage not in differing]
        lines += [f"Note: {note}" for note in self.notes]
        return printable_lines([*lines, *([f"Wrote {self.saved}"] if self.saved else [])])

    def as_json(self) -> dict[str, Any]:
        differences = [x.as_json() for x in self.differences]
        return json_verdict(self.consistent) | {
            "first_difference": next(iter(differences), None),
            "differences": differences,
            "allowed": [x.as_json() for x in self.allowed],
            "compared": list(self.compared),
            "matches": self.matches,
            "notes": self.notes,
            "saved": self.saved,
        }
