"""What a comparison found, as text and as JSON."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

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

    @classmethod
    def at(cls, step: Step, *fields: Any, **named: Any) -> "Difference":
        return cls(step.name, step.spec.type, *fields, **named)

    def lines(self) -> Iterable[str]:
        size = f", by {self.error:.2g}" if self.error and math.isfinite(self.error) else ""
        yield f"{_HEADINGS[self.stage]} {self.layer} ({self.type}){size}."
        rows = {
            "In the port": self.port,
            "Cause": f"{self.cause or 'none of the known mistakes fits'}. {self.explanation}",
            "Remedy": self.remedy,
        }
        yield from (f"  {title}: {text}" for title, text in rows.items() if text)


@dataclass
class Comparison:
    """`differences` are in the order in which a training step meets them."""

    differences: list[Difference] = field(default_factory=list)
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
            lines += difference.lines()
        differing = {difference.stage for difference in self.differences}
        lines += [seen for stage, seen in self.compared.items() if stage not in differing]
        lines += [f"Note: {note}" for note in self.notes]
        return printable_lines([*lines, *([f"Wrote {self.saved}"] if self.saved else [])])

    def as_json(self) -> dict[str, Any]:
        differences = [asdict(x) | {"error": json_number(x.error)} for x in self.differences]
        return json_verdict(self.consistent) | {
            "first_difference": next(iter(differences), None),
            "differences": differences,
            "compared": list(self.compared),
            "matches": self.matches,
            "notes": self.notes,
            "saved": self.saved,
        }
