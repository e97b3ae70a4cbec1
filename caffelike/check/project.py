"""Checking a net or solver file, with all that it names."""

import math
from dataclasses import dataclass, field
from typing import Any

from caffelike import glog
from caffelike.check import traps
from caffelike.check.reading import PLUG_IN_ADVICE, read_noting
from caffelike.check.survey import Findings, Survey, survey_net, unused_shapes
from caffelike.errors import InputError, MissingInputError, error_context
from caffelike.formats import binary, prototxt
from caffelike.formats.schema import TEST, TRAIN, NetParameter, NetState, SolverParameter
from caffelike.formats.upgrade import upgrade_solver
from caffelike.graph.loader import NetDefinition, define_net, read_net
from caffelike.layers.base import LAYER_TYPES
from caffelike.layers.readers import require_one_label_map
from caffelike.layers.sources import GivenShapes
from caffelike.net.weights import pair_layers
from caffelike.paths import Paths
from caffelike.solvers.definition import (
    SolverDefinition,
    lacks_max_iter,
    net_errors,
    setting_errors,
)


@dataclass
class Report(Findings):
    # A solver's train net comes first.
    nets: list[Survey] = field(default_factory=list)
    # The weights that they were checked against.
    model: str | None = None


def check_file(path: str, state: NetState, paths: Paths, given: GivenShapes) -> Report:
    """`state` selects the layers of a net file, or is added to that of a solver's train net."""
    report = Report()
    with glog.collected_warnings() as warnings, report.noting():
        checker = _Checker(report, given)
        if binary.is_model(path):
            checker.survey(read_net(path, state, paths))
        elif prototxt.is_solver(prototxt.read_text(path)):
            checker.solver(path, state, paths)
        else:
            checker.net(path, state, paths)
        report.problems += unused_shapes(given, report.nets)
        require_one_label_map(layer for survey in report.nets for layer in survey.opened)
    for survey in report.nets:
        report.traps += traps.in_place(survey.graph)
    report.traps += warnings
    steps = (step for survey in report.nets for step in survey.graph.steps)
    if any(step.spec.type and step.spec.type not in LAYER_TYPES for step in steps):
        report.notes.append(PLUG_IN_ADVICE)
    for found in (report.problems, report.traps, report.notes):
        found[:] = dict.fromkeys(found)  # The train and test nets have most in common.
    return report


def _has_only_train_data(net: NetParameter) -> bool:
    sources = [layer for layer in net.layer if not layer.bottom]
    return bool(sources) and all(
        any(rule.phase == TEST and rule.HasField("phase") for rule in layer.exclude)
        or (layer.include and all(r.phase == TRAIN and r.HasField("phase") for r in layer.include))
        for layer in sources
    )


class _Checker:
    def __init__(self, report: Report, given: GivenShapes) -> None:
        self.report, self.given = report, given

    def read(self, path: str, message_class: Any) -> Any:
        return read_noting(path, message_class, self.report)

    def survey(self, definition: NetDefinition) -> Survey:
        survey = survey_net(definition, self.given, self.report)
        self.report.nets.append(survey)
        return survey

    def net(self, path: str, state: NetState, paths: Paths) -> None:
        net = self.read(path, NetParameter)
        definition = define_net(net, state, path, paths.named_by(path))
        if not state.HasField("phase"):
            definition.state.phase = TRAIN if _has_only_train_data(net) else TEST
        survey = self.survey(definition)
        self.report.traps += traps.zero_weights(survey.graph)

    def solver(self, path: str, state: NetState, paths: Paths) -> None:
        report, solver = self.report, self.read(path, SolverParameter)
        state.ClearField("phase")
        solver.train_state.MergeFrom(state)
        with report.noting(), error_context(path):
            upgrade_solver(solver)
        end = solver.max_iter
        if lacks_max_iter(solver):
            end = math.inf
            report.notes.append(f"{path}: without max_iter, only a script can step this solver")
        problems = [*setting_errors(solver, end), *(unclear := list(net_errors(solver)))]
        report.problems += [f"{path}: {problem}" for problem in problems]
        report.traps += [f"{path}: {trap}" for trap in traps.solver_settings(solver)]
        if not unclear:
            self.nets_of(SolverDefinition(solver, path, paths, self.read))

    def nets_of(self, definition: SolverDefinition) -> None:
        report, solver = self.report, definition.solver
        try:
            definition.weight_files()
        except MissingInputError as error:
            report.notes.append(str(error))
        except InputError as error:
            report.problems.append(str(error))
        train = self.survey(definition.train_net())
        if not solver.weights:
            report.traps += traps.zero_weights(train.graph)
        for index, test_iter in enumerate(solver.test_iter):
            with report.noting():
                test = self.survey(definition.test_net(index))
                report.traps += traps.coverage(test, test_iter)
                if not (train.unknown or test.unknown):
                    pair_layers(train.graph, test.graph)
