"""Two solvers or nets as files, compared by meaning."""

import os
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

from caffelike.errors import MissingInputError, error_context, require
from caffelike.formats import prototxt
from caffelike.formats.schema import PHASES, TEST, TRAIN, NetParameter, NetState, SolverParameter
from caffelike.formats.upgrade import upgrade_net
from caffelike.logs import diff_report, ranking
from caffelike.logs.echo import Echo
from caffelike.logs.setups import SOLVER, TRAIN_NET, Change, SetUpComparison, title_of_test_net
from caffelike.logs.tolerances import require_verdict
from caffelike.paths import Paths
from caffelike.tables import json_verdict, printable_lines


@dataclass(frozen=True)
class PrototxtComparison:
    a: str
    b: str
    compared: list[str]
    # The largest effect first.
    changes: list[Change]
    notes: list[str]

    @property
    def consistent(self) -> bool:
        return not any(change.matters for change in self.changes)

    def as_text(self) -> str:
        verdict = "CONSISTENT: these files mean the same." if self.consistent else "DIFFERENT"
        setup = diff_report.setup_section(self.compared, self.changes)
        notes = diff_report.notes_section(self.notes, self.changes)
        return printable_lines([verdict, "", f"A: {self.a}", f"B: {self.b}", *setup, *notes])

    def as_json(self) -> dict[str, Any]:
        changes = [change.as_json() for change in self.changes]
        return json_verdict(self.consistent) | asdict(self) | {"changes": changes}


def compare_prototxts(a: str | os.PathLike[str], b: str | os.PathLike[str]) -> PrototxtComparison:
    """Two solvers with the nets that they name, or two nets in each state that they mention."""
    paths = os.fspath(a), os.fspath(b)
    (x, x_is_solver), (y, y_is_solver) = map(_read, paths)
    require(x_is_solver == y_is_solver, "give two solvers or two nets, not one of each")
    setups = SetUpComparison()
    if x_is_solver:
        setups.compare_echoes(SOLVER, x, y)
        _compare_named_nets(setups, paths, (x, y))
    else:
        for (words, extra), (name, phase) in product(_states(x, y).items(), PHASES.items()):
            part = f"{name.lower()} net{words and f' ({words})'}"
            nets = _in_state(x.text, phase, extra), _in_state(y.text, phase, extra)
            setups.compare_echoes(part, *nets, phase)
    changes = ranking.ranked(setups.changes, ranking.Evidence(rates_part_first=True))
    notes = setups.read_errors + setups.notes
    result = PrototxtComparison(*paths, setups.compared, changes, notes)
    require_verdict(result.consistent, setups.read_errors)
    return result


def _read(path: str) -> tuple[Echo, bool]:
    text = prototxt.read_text(path)
    is_solver = prototxt.is_solver(text)
    message, _ = prototxt.parse_leniently(
        text, SolverParameter if is_solver else NetParameter, path
    )
    require(message.ListFields(), f"{path}: this is neither a solver nor a net")
    return Echo(text), is_solver


def _states(*files: Echo) -> dict[str, NetState]:
    """The default state, and each stage or level that a rule asks for."""
    extras = {"": NetState()}
    for file in files:
        net, _ = file.parse(NetParameter)
        upgrade_net(net)
        for rule in (rule for layer in net.layer for rule in (*layer.include, *layer.exclude)):
            stages, level = [*rule.stage, *rule.not_stage], rule.min_level or rule.max_level
            for named in (rule.stage, stages):
                words = [f"stage {x}" for x in named] + ([f"level {level}"] if level else [])
                extras.setdefault(" ".join(words), NetState(stage=named, level=level))
    return extras


def _in_state(text: str, phase: int, state: NetState) -> Echo:
    whole = NetState(phase=phase)
    whole.MergeFrom(state)
    return Echo(text, state=prototxt.render(whole))


def _compare_named_nets(
    setups: SetUpComparison, paths: tuple[str, str], solvers: tuple[Echo, Echo]
) -> None:
    sides, missing = [], []
    for path, solver in zip(paths, solvers, strict=True):
        try:
            with error_context(path):
                settings, unknown = solver.parse(SolverParameter)
                sides.append(_nets(settings, Paths().named_by(path)))
            if names := ", ".join(field.name for field in unknown if field.blocks):
                setups.notes.append(f"{path}: a fork's fields in its net are not compared: {names}")
        except MissingInputError as error:
            missing.append(f"the nets are not compared: {path}: {error.path!r} is not found")
    # With neither net at hand, the question was about the solvers alone.
    (setups.read_errors if sides else setups.notes).extend(missing)
    for part in sides[0] | sides[1] if len(sides) == 2 else ():
        phase = TRAIN if part == TRAIN_NET else TEST
        setups.compare_echoes(part, sides[0].get(part), sides[1].get(part), phase)
    setups.weigh_batch(*(nets.get(TRAIN_NET) for nets in sides))


def _nets(solver: SolverParameter, paths: Paths) -> dict[str, Echo]:
    def texts(files: list[str], inline: list[NetParameter]) -> list[str]:
        found = [_read(paths.find(file))[0].text for file in files if file]
        return [*filter(None, map(prototxt.render, inline)), *found]

    general = texts([solver.net], [solver.net_param])
    train = texts([solver.train_net], [solver.train_net_param]) + general
    tests = texts(solver.test_net, solver.test_net_param) + general * len(solver.test_iter)
    nets = {TRAIN_NET: _in_state(train[0], TRAIN, solver.train_state)} if train else {}
    for number, text in enumerate(tests[: len(solver.test_iter)]):
        state = solver.test_state[number] if number < len(solver.test_state) else NetState()
        nets[title_of_test_net(number)] = _in_state(text, TEST, state)
    return nets
