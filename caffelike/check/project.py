"""Checking a net or solver file, with all that it names."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from caffelike import glog, hooks
from caffelike.check import settings
from caffelike.check.findings import Findings, Severity
from caffelike.check.inspection import Inspection, inspect_net
from caffelike.errors import did_you_mean
from caffelike.formats import binary, lint, prototxt
from caffelike.formats.kinds import kind_of
from caffelike.formats.schema import TEST, TRAIN, NetParameter, NetState, SolverParameter
from caffelike.formats.upgrade import upgrade_solver
from caffelike.graph.dialects import describe_changes, dialect_of_model, unknown_changes
from caffelike.graph.loader import NetDefinition, define_net, read_net
from caffelike.graph.model import Step
from caffelike.layers.readers import require_one_label_map
from caffelike.layers.sources import GivenShapes
from caffelike.net.weights import differences_from, fitted_arrays, pair_by_name, pair_layers
from caffelike.paths import Paths
from caffelike.solvers.definition import (
    SolverDefinition,
    lacks_max_iter,
    net_errors,
    setting_errors,
)

_PLUG_IN_ADVICE = (
    "A layer type can be added as a plug-in, with caffelike.register_layer and --plugin; "
    "check --stubs FILE writes a skeleton for each"
)


@dataclass
class Report:
    given: GivenShapes
    findings: Findings = field(default_factory=Findings)
    # A solver's train net comes first.
    nets: list[Inspection] = field(default_factory=list)
    # The weights that they were checked against.
    model: str | None = None

    @property
    def errors(self) -> list[str]:
        return self.findings.texts("error")

    @property
    def steps(self) -> list[Step]:
        return [step for net in self.nets for step in net.graph.steps]

    def inspect(self, definition: NetDefinition) -> Inspection:
        self.nets.append(inspect_net(definition, self.given, self.findings))
        return self.nets[-1]

    def read(self, path: str, message_class: Any) -> Any:
        """Report the fields that cannot be read, and go on with the rest."""
        text = prototxt.read_text(path)
        message, unknown = prototxt.parse_leniently(text, message_class, path, lambda entry: True)
        refused = ((x.line, x.message, x.is_template) for x in unknown if not x.is_taken)
        self._add_lines("error", path, refused)
        templates = (
            (text.count("\n", 0, found.start()) + 1, lint.describe_template(found[0]), True)
            for found in lint.templates_in_strings(text)
        )
        self._add_lines("warning", path, templates)
        return message

    def _add_lines(
        self, severity: Severity, path: str, found: Iterable[tuple[int, str, bool]]
    ) -> None:
        """What is said of several lines is said once."""
        lines = defaultdict(list)
        for line, message, is_template in found:
            lines[message, "template" if is_template else "other"].append(line)
        for (message, kind), (first, *others) in lines.items():
            if others:
                message += f" (and on {len(others)} more line{'s' * (len(others) > 1)})"
            self.findings.add(severity, message, kind=kind, source=f"{path}:{first}")


def check_file(path: str, state: NetState, paths: Paths, given: GivenShapes) -> Report:
    """`state` selects the layers of a net file, or is added to that of a solver's train net."""
    report = Report(given)
    findings = report.findings
    with glog.collected_warnings() as warnings, findings.catching():
        if binary.is_model(path):
            report.inspect(read_net(path, state, paths))
        elif prototxt.is_solver(prototxt.read_text(path)):
            _check_solver(report, path, state, paths)
        else:
            _check_net(report, path, state, paths)
        names = {top.name for step in report.steps for top in step.tops}
        for name in given.keys() - names - {""}:
            findings.add("error", f"--shape: there is no blob {name!r}{did_you_mean(name, names)}")
        require_one_label_map(layer for net in report.nets for layer in net.opened)
        changed = (file for net in report.nets for file in unknown_changes(net.graph.definition))
        if files := dict.fromkeys(changed):
            findings.add("warning", describe_changes(files), kind="own code")
    for net in report.nets:
        findings.extend(settings.in_place(net.graph))
    findings.add_all("warning", warnings)
    if any(step.spec.type and not kind_of(step.spec).is_known for step in report.steps):
        findings.add("note", _PLUG_IN_ADVICE)
    return report


def _check_net(report: Report, path: str, state: NetState, paths: Paths) -> None:
    net = report.read(path, NetParameter)
    state.level = state.level  # As in NetSource, 0 overrules the level that the file states.
    definition = define_net(net, state, path, paths.named_by(path))
    if not state.HasField("phase"):
        definition.state.phase = TRAIN if _has_only_train_data(net) else TEST
    graph = report.inspect(definition).graph
    report.findings.add_all("warning", settings.zero_weights(graph), graph.source)


def _has_only_train_data(net: NetParameter) -> bool:
    sources = [layer for layer in net.layer if not layer.bottom]
    return bool(sources) and all(
        any(rule.phase == TEST and rule.HasField("phase") for rule in layer.exclude)
        or (layer.include and all(r.phase == TRAIN and r.HasField("phase") for r in layer.include))
        for layer in sources
    )


def _check_solver(report: Report, path: str, state: NetState, paths: Paths) -> None:
    findings, solver = report.findings, report.read(path, SolverParameter)
    state.ClearField("phase")
    solver.train_state.level = solver.train_state.level  # As in `caffe train`.
    solver.train_state.MergeFrom(state)
    with findings.catching(source=path):
        upgrade_solver(solver)
    end = math.inf if lacks_max_iter(solver) else solver.max_iter
    unclear_nets = list(net_errors(solver))
    findings.add_all("error", [*setting_errors(solver, end), *unclear_nets], path)
    findings.add_all("warning", settings.solver_settings(solver), path)
    if unclear_nets:
        return
    definition = SolverDefinition(solver, path, paths, report.read)
    if not (report.errors or lacks_max_iter(solver)):
        with findings.catching():
            definition.check()
    for name in filter(None, ",".join(solver.weights).split(",")):
        with findings.catching(if_missing="note", source=f"{path}: weights"):
            definition.paths.find(name.strip())
    train = None
    with findings.catching():
        train = report.inspect(definition.train_net())
        if not solver.weights:
            findings.add_all("warning", settings.zero_weights(train.graph), train.graph.source)
    for index, test_iter in enumerate(solver.test_iter):
        with findings.catching():
            test = report.inspect(definition.test_net(index))
            findings.add_all("warning", settings.coverage(test, test_iter), test.graph.source)
            for check in hooks.TEST_NET_CHECKS:
                check(test.graph, solver)
            if train and not (train.unknown or test.unknown):
                pair_layers(train.graph, test.graph)
    reasons = list(map(unfed_layer, report.nets))
    if lacks_max_iter(solver):
        reasons.append("without max_iter, only a script can step this solver")
    for reason in filter(None, reasons):
        findings.add("note", reason, kind="script only", source=path)


def unfed_layer(net: Inspection) -> str:
    """Why only a script can run the net, if so. An Input gives zeros, which train nothing."""
    sources = {step.name: kind for step in net.graph.steps if (kind := kind_of(step.spec)).is_data}
    has_data = any(not (kind.is_fed or kind.is_dummy) for kind in sources.values())
    for name, kind in sources.items():
        if kind.is_fed and (not kind.is_input or (net.graph.is_train and not has_data)):
            return f"only a script can run it, which feeds layer {name!r}"
    return ""


def check_fit(report: Report, path: str) -> None:
    """A model that does not fit is an error. What Caffe would load in silence is a warning."""
    report.model, findings, model = path, report.findings, binary.read_model(path)
    for net in report.nets:
        if shown := dialect_of_model(net.graph, path):
            findings[:] = [each for each in findings if each.message not in net.graph.warnings]
            findings.add("note", f"with it, Crop is read in the dialect {shown[0]}", source=path)
    if not report.nets:
        return
    graph, unknown = report.nets[0].graph, report.nets[0].unknown
    pairs, _ = pair_by_name(model, graph)
    for stored, step in pairs:
        if step not in unknown:
            with findings.catching(source=path):
                fitted_arrays(stored, step, graph)
    filled = {step for stored, step in pairs if stored.blobs}
    if filled & unknown:
        findings.add("note", "blobs are not checked where the net has no shapes", source=path)
    if lacking := [step.name for step in graph.steps if step.layer.declared and step not in filled]:
        findings.add("warning", f"it has no weights for {', '.join(lacking)}", source=path)
    differences = differences_from(path, graph)
    if differences is None:
        findings.add("note", "it holds no definitions to compare the layers with", source=path)
    findings.add_all("warning", differences or [], path)
