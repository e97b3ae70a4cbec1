"""Two solvers or nets as files, or a file and its echo in a log, compared by meaning."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

from caffelike.errors import MissingInputError, error_context, require
from caffelike.formats import prototxt
from caffelike.formats.schema import PHASES, TEST, TRAIN, NetParameter, NetState, SolverParameter
from caffelike.formats.upgrade import upgrade_net
from caffelike.logs import diff_report, ranking
from caffelike.logs.echo import Echo
from caffelike.logs.parsed import Log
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


@dataclass(frozen=True)
class _Side:
    path: str
    solver: Echo | None = None
    # A net's file.
    net: Echo | None = None
    # The nets in a log, by their titles.
    logged: dict[str, Echo] | None = None


def compare_prototxts(
    a: str | os.PathLike[str] | Log, b: str | os.PathLike[str] | Log
) -> PrototxtComparison:
    """Two solvers with the nets that they name, or two nets in each state that they mention.

    Either may be a log, which stands for the solver and nets that its last run shows.
    """
    setups = SetUpComparison()
    sides = x, y = _side(a, setups), _side(b, setups)
    if x.net and y.net:
        for (words, extra), (name, phase) in product(_states(x.net, y.net).items(), PHASES.items()):
            part = f"{name.lower()} net{words and f' ({words})'}"
            nets = _in_state(x.net.text, phase, extra), _in_state(y.net.text, phase, extra)
            setups.compare_echoes(part, *nets, phase)
    elif x.net or y.net:
        _compare_logged_nets(setups, sides)
    else:
        for side in sides:
            require(side.solver, f"{side.path} does not show its solver")
        setups.compare_echoes(SOLVER, x.solver, y.solver)
        _compare_named_nets(setups, sides)
    changes = ranking.ranked(setups.changes, ranking.Evidence(rates_part_first=True))
    notes = setups.read_errors + setups.notes
    result = PrototxtComparison(x.path, y.path, setups.compared, changes, notes)
    require_verdict(result.consistent, setups.read_errors)
    return result


def _side(given: str | os.PathLike[str] | Log, setups: SetUpComparison) -> _Side:
    if isinstance(given, str | os.PathLike):
        file, is_solver = _read(path := os.fspath(given))
        return _Side(path, solver=file) if is_solver else _Side(path, net=file)
    if (count := len(given.runs)) > 1:
        setups.notes.append(f"run {count} of {given.path} is compared, and no earlier one")
    run = given.runs[-1]
    first = title_of_test_net(0) if run.command == "test" else TRAIN_NET
    nets = {first: run.train_net} | {title_of_test_net(n): x for n, x in run.test_nets.items()}
    return _Side(given.path, run.solver, logged={part: x for part, x in nets.items() if x})


def _compare_logged_nets(setups: SetUpComparison, sides: Sequence[_Side]) -> None:
    """A net's file is taken in the state that the log gives each net."""
    file, log = sides if sides[0].net else sides[::-1]
    require(log.logged is not None, "give two solvers or two nets, not one of each")
    require(log.logged, f"{log.path} does not show its net")
    assert file.net
    for part, echo in (log.logged or {}).items():
        phase = TRAIN if part == TRAIN_NET else TEST
        ours = _in_state(file.net.text, phase, echo.parse(NetParameter)[0].state)
        a, b = (ours, echo) if file is sides[0] else (echo, ours)
        setups.compare_echoes(part, a, b, phase)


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


def _compare_named_nets(setups: SetUpComparison, given: Sequence[_Side]) -> None:
    sides, missing = [], []
    for side in given:
        path, solver = side.path, side.solver
        if side.logged is not None or solver is None:
            sides.append(side.logged or {})
            continue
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
