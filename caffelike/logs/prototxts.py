"""Two solvers or nets as files, or a file and its echo in a log, compared by meaning."""

import os
from collections.abc import Iterable
from itertools import product

from caffelike.errors import InputError, MissingInputError, error_context, require
from caffelike.formats import prototxt
from caffelike.formats.schema import PHASES, TEST, TRAIN, NetParameter, NetState, SolverParameter
from caffelike.formats.upgrade import upgrade_net
from caffelike.logs import ranking
from caffelike.logs.diff_report import PrototxtComparison
from caffelike.logs.echo import Echo
from caffelike.logs.parsed import Log
from caffelike.logs.setups import SOLVER, TRAIN_NET, echoes_of, title_of_test_net
from caffelike.logs.tolerances import require_verdict
from caffelike.paths import Paths

# The title of a file that is a net, and has no state yet.
_NET = "net"
_Echoes = dict[str, Echo]


def compare_prototxts(
    a: str | os.PathLike[str] | Log, b: str | os.PathLike[str] | Log
) -> PrototxtComparison:
    """Two solvers with the nets that they name, or two nets in each state that they mention.

    Either may be a log, which stands for the solver and nets that its last run shows.
    """
    sides = [os.fspath(side) if isinstance(side, os.PathLike) else side for side in (a, b)]
    paths = [side if isinstance(side, str) else side.path for side in sides]
    result = PrototxtComparison(*paths)
    x, y = (_read(side) if isinstance(side, str) else _logged(side, result) for side in sides)
    if _NET in x and _NET in y:
        for (words, state), (name, phase) in product(
            _states(x[_NET], y[_NET]).items(), PHASES.items()
        ):
            nets = _in_state(x[_NET].text, phase, state), _in_state(y[_NET].text, phase, state)
            result.compare_echoes(f"{name.lower()} net{words and f' ({words})'}", *nets, phase)
    elif _NET in x:
        result.compare_parts(*_as_logged(x[_NET], y, sides[1]))
    elif _NET in y:
        result.compare_parts(*reversed(_as_logged(y[_NET], x, sides[0])))
    else:
        for path, echoes in zip(paths, (x, y), strict=True):
            require(SOLVER in echoes, f"{path} does not show its solver")
        result.compare_echoes(SOLVER, x[SOLVER], y[SOLVER], TRAIN)
        _compare_named_nets(result, zip(sides, (x, y), strict=True))
    result.changes = ranking.ranked(result.changes, ranking.Evidence(rates_part_first=True))
    result.notes[:0] = result.read_errors
    require_verdict(result.consistent, result.read_errors)
    return result


def _logged(log: Log, result: PrototxtComparison) -> _Echoes:
    if len(log.runs) > 1:
        result.notes.append(f"run {len(log.runs)} of {log.path} is compared, and no earlier one")
    return {part: echo for part, echo in echoes_of(log.runs[-1]).items() if echo}


def _as_logged(file: Echo, logged: _Echoes, log: Log | str) -> tuple[_Echoes, _Echoes]:
    """A net's file in the state that the log gives each of its nets, and those nets."""
    if isinstance(log, str):
        raise InputError("give two solvers or two nets, not one of each")
    logged.pop(SOLVER, None)
    require(logged, f"{log.path} does not show its net")
    own = {}
    for part, echo in logged.items():
        phase = TRAIN if part == TRAIN_NET else TEST
        own[part] = _in_state(file.text, phase, echo.parse(NetParameter)[0].state)
    return own, logged


def _read(path: str) -> _Echoes:
    text = prototxt.read_text(path)
    title, kind = (SOLVER, SolverParameter) if prototxt.is_solver(text) else (_NET, NetParameter)
    message, _ = prototxt.parse_leniently(text, kind, path)
    require(message.ListFields(), f"{path}: this is neither a solver nor a net")
    return {title: Echo(text)}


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
    result: PrototxtComparison, sides: Iterable[tuple[Log | str, _Echoes]]
) -> None:
    found, missing = [], []
    for side, echoes in sides:
        solver = echoes.pop(SOLVER)
        if not isinstance(side, str):
            found.append(echoes)
            continue
        try:
            with error_context(side):
                settings, unknown = solver.parse(SolverParameter)
                found.append(_nets(settings, Paths().named_by(side)))
            if names := ", ".join(field.name for field in unknown if field.blocks):
                result.notes.append(f"{side}: a fork's fields in its net are not compared: {names}")
        except MissingInputError as error:
            missing.append(f"the nets are not compared: {side}: {error.path!r} is not found")
    # With neither net at hand, the question was about the solvers alone.
    (result.read_errors if found else result.notes).extend(missing)
    if not missing:
        result.compare_parts(*found)
    result.weigh_batch(*(nets.get(TRAIN_NET) for nets in found))


def _nets(solver: SolverParameter, paths: Paths) -> dict[str, Echo]:
    def texts(files: list[str], inline: list[NetParameter]) -> list[str]:
        found = [net.text for file in files if file for net in _read(paths.find(file)).values()]
        return [*filter(None, map(prototxt.render, inline)), *found]

    general = texts([solver.net], [solver.net_param])
    train = texts([solver.train_net], [solver.train_net_param]) + general
    tests = texts(solver.test_net, solver.test_net_param) + general * len(solver.test_iter)
    nets = {TRAIN_NET: _in_state(train[0], TRAIN, solver.train_state)} if train else {}
    for number, text in enumerate(tests[: len(solver.test_iter)]):
        state = solver.test_state[number] if number < len(solver.test_state) else NetState()
        nets[title_of_test_net(number)] = _in_state(text, TEST, state)
    return nets
