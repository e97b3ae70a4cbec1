"""The net that a model is run in: a net file in TEST, or a solver's test net."""

from caffelike.errors import error_context, require, require_none
from caffelike.formats.schema import TEST, NetState
from caffelike.formats.upgrade import upgrade_solver
from caffelike.graph.loader import NetDefinition, read_net
from caffelike.paths import Paths
from caffelike.solvers.definition import SolverDefinition, net_errors, read_solver


def read_tested(
    model: str | None, solver: str | None, state: NetState, paths: Paths, index: int = 0
) -> tuple[NetDefinition, SolverDefinition | None]:
    """A solver gives its test net number `index`, or its train net if it has none."""
    owner = None
    if solver is None:
        in_test = NetState(phase=TEST)
        in_test.MergeFrom(state)
        definition = read_net(paths.mapped(model or ""), in_test, paths, "give it as --solver")
    else:
        source = paths.mapped(solver)
        owner = SolverDefinition(read_solver(source), source, paths)
        tests = len(owner.solver.test_iter)
        with error_context(source):
            upgrade_solver(owner.solver)
            require_none(net_errors(owner.solver))
            require(index < max(1, tests), f"it has {tests} test nets, which are numbered from 0")
        # As `caffe train` does, whatever level the net file states.
        train_state = owner.solver.train_state
        train_state.MergeFrom(NetState(level=train_state.level))
        train_state.MergeFrom(state)
        definition = owner.test_net(index) if tests else owner.train_net()
        definition.state.MergeFrom(state)
    definition.state.phase = TEST
    return definition, owner
