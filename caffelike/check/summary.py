"""A check's report, as a table and as JSON."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from caffelike.check.findings import SEVERITIES, Finding
from caffelike.check.inspection import Inspection
from caffelike.check.project import Report
from caffelike.formats.blobs import Shape
from caffelike.formats.recognition import DIALECTS
from caffelike.glog import one_line
from caffelike.graph.dialects import describe_dialect
from caffelike.graph.model import Step
from caffelike.tables import aligned


def as_json(report: Report, main: int) -> dict[str, Any]:
    """The keys of net number `main` also stand at the top."""
    nets = [_describe(net) for net in report.nets]
    return {
        "ok": not report.errors,
        **(nets[min(main, len(nets) - 1)] if nets else {"blobs": {}}),
        **report.findings.as_json("problems", "traps", "notes"),
        "nets": nets,
    }


def _describe(net: Inspection) -> dict[str, Any]:
    graph = net.graph
    layers = [_describe_step(net, step) for step in graph.steps if step not in net.added]
    complete = all(layer["flops"] is not None for layer in layers)
    owned = (math.prod(parameter.uses[0].blob.shape) for parameter in graph.parameters)
    return {
        "source": graph.source,
        "phase": "TRAIN" if graph.is_train else "TEST",
        "dialects": {
            name: describe_dialect(name, reason, graph.definition.net.layer)
            for name, reason in graph.definition.dialects.items()
            if name in DIALECTS
        },
        "blobs": {
            top.name: top.shape
            for step in graph.steps
            for top in step.tops
            if step.spec.top and top not in net.unknown
        },
        "layers": layers,
        "parameters": sum(owned) if complete else None,
        "flops": sum(layer["flops"] for layer in layers) if complete else None,
    }


def _describe_step(net: Inspection, step: Step) -> dict[str, Any]:
    known, layer = step not in net.unknown, step.layer
    bottoms, tops = ([value.shape for value in values] for values in (step.bottoms, step.tops))
    return {
        "name": step.name,
        "type": step.spec.type,
        "tops": {top.name: net.shape(top) for top in step.tops},
        "parameters": sum(math.prod(blob.shape) for blob in layer.declared) if known else None,
        "flops": layer.flops(bottoms, tops) if known else None,
    }


def as_text(report: Report) -> str:
    lines = [line for net in report.nets for line in _table(_describe(net))]
    for severity in SEVERITIES:
        if found := report.findings.of(severity):
            lines += [f"{severity.title()}s:", *(f"  {text}" for text in gathered(found)), ""]
    count = len(report.errors)
    verdict = f"It cannot run: {count} error{'s' * (count > 1)}." if count else "No errors."
    return "\n".join(map(one_line, [*lines, verdict]))


def gathered(findings: list[Finding]) -> Iterator[str]:
    """What is said of several layers is shown once."""
    alike = defaultdict(list)
    for finding in findings:
        alike[finding.source, finding.message].append(str(finding))
    for first, *others in alike.values():
        more = f" (and in {len(others)} more layer{'s' * (len(others) > 1)})"
        yield first + (more if others else "")


def _table(net: dict[str, Any]) -> Iterator[str]:
    rows = [["Layer", "Type", "Tops", "Parameters", "FLOPs"]]
    total: dict[str, Any] = net | {"name": "Total", "type": "", "tops": {}}
    for layer in [*net["layers"], total]:
        tops = ", ".join(map(show_shape, layer["tops"].values()))
        counts = (layer["parameters"], layer["flops"])
        shown = ["?" if count is None else f"{count:,}" if count else "" for count in counts]
        rows.append([layer["name"], layer["type"], tops, *shown])
    yield f"{net['source']}, phase {net['phase']}"
    yield from (f"It is read in {dialect}." for dialect in net["dialects"].values())
    yield from aligned(rows, "<<<>>")
    yield ""


def show_shape(shape: Shape | None) -> str:
    return "?" if shape is None else "x".join(map(str, shape)) or "scalar"
