"""A solver file: read, checked, and resolved into the nets and paths that it names."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from caffelike import glog
from caffelike.errors import blame, require
from caffelike.formats import prototxt
from caffelike.formats.overrides import override
from caffelike.formats.schema import TEST, TRAIN, NetParameter, NetState, SolverParameter, copy_of
from caffelike.formats.upgrade import upgrade_net, upgrade_solver
from caffelike.paths import Paths
from caffelike.solvers import policies, rules

_TRAIN_NET_FIELDS = ("net", "net_param", "train_net", "train_net_param")
_OTHER_SPELLING = {"type": "solver_type", "solver_type": "type"}


def read_solver(path: str, settings: Iterable[tuple[str, str]] = ()) -> SolverParameter:
    """Parse a solver file and apply (field, value) overrides. Nothing is logged yet."""
    solver = prototxt.read(path, SolverParameter)
    settings = list(settings)
    for name in _OTHER_SPELLING.keys() & dict(settings).keys():
        solver.ClearField(_OTHER_SPELLING[name])
    override(solver, settings)
    return solver


def prepare_update_settings(solver: SolverParameter) -> None:
    """Upgrade and check the fields that an optimizer and scheduler use."""
    upgrade_solver(solver)
    rules.check(solver)
    policies.check(solver)


@dataclass(frozen=True)
class NetDefinition:
    net: NetParameter
    state: NetState
    source: str
    paths: Paths


class SolverDefinition:
    def __init__(self, solver: SolverParameter, source: str, paths: Paths) -> None:
        self.solver, self.source, self.paths = solver, source, paths.named_by(source)
        with blame(source):
            prepare_update_settings(solver)
            _check(solver)
        self._complete_snapshot_prefix()

    def _complete_snapshot_prefix(self) -> None:
        solver, unsuffixed = self.solver, os.path.splitext(self.source)[0]
        prefix = self.paths.mapped(solver.snapshot_prefix)
        if not solver.HasField("snapshot_prefix"):
            prefix = unsuffixed
        elif prefix.endswith("/") or os.path.isdir(prefix):
            prefix = os.path.join(prefix, os.path.basename(unsuffixed))
        if prefix != solver.snapshot_prefix:
            glog.note(f"Snapshots get the prefix {prefix}")
        self.snapshot_prefix: str = prefix

    def weight_files(self) -> list[str]:
        with blame(f"{self.source}: weights"):
            entries = ",".join(self.solver.weights).split(",") if self.solver.weights else []
            return [self.paths.find(entry.strip()) for entry in entries]

    def train_net(self) -> NetDefinition:
        [field] = filter(self.solver.HasField, _TRAIN_NET_FIELDS)
        content = getattr(self.solver, field)
        line = {"train_net_param": 73, "train_net": 77, "net_param": 82, "net": 87}[field]
        is_file = isinstance(content, str)
        whence = f"from {field} file: {content}" if is_file else f"specified in {field}."
        glog.say(f"solver.cpp:{line}", f"Creating training net {whence}")
        return self._net(field, content, TRAIN, self.solver.train_state)

    def test_net(self, index: int) -> NetDefinition:
        """Inline test nets come first, then files, then copies of `net` for the rest."""
        solver = self.solver
        listed = [("test_net_param", net) for net in solver.test_net_param]
        listed += [("test_net", file) for file in solver.test_net]
        general = "net" if solver.HasField("net") else "net_param"
        field, content = (
            listed[index] if index < len(listed) else (general, getattr(solver, general))
        )
        whence = f"{field} file: {content}" if isinstance(content, str) else field
        glog.say("solver.cpp:172", f"Creating test net (#{index}) specified by {whence}")
        state = solver.test_state[index] if solver.test_state else NetState()
        return self._net(field, content, TEST, state)

    def _net(
        self, field: str, content: str | NetParameter, phase: int, extra: NetState
    ) -> NetDefinition:
        if isinstance(content, str):
            with blame(f"{self.source}: {field}"):
                source = self.paths.find(content)
            net, paths = prototxt.read(source, NetParameter), self.paths.named_by(source)
        else:
            net, source, paths = copy_of(content), f"{self.source}: {field}", self.paths
        with blame(source):
            upgrade_net(net)
        state = NetState(phase=phase)
        state.MergeFrom(net.state)
        state.MergeFrom(extra)
        return NetDefinition(net, state, source, paths)


def _check(solver: SolverParameter) -> None:
    require(not solver.debug_info, "debug_info is not supported yet")
    require(solver.snapshot_format != solver.HDF5, "snapshot_format HDF5 is not supported yet")
    require(solver.average_loss > 0, "average_loss must be positive")
    require("\0" not in solver.snapshot_prefix, "snapshot_prefix holds a NUL character")
    given = list(filter(solver.HasField, _TRAIN_NET_FIELDS))
    require(len(given) == 1, f"give exactly one of {', '.join(_TRAIN_NET_FIELDS)}")
    listed, tests = len(solver.test_net_param) + len(solver.test_net), len(solver.test_iter)
    require(
        tests >= listed if given[0] in ("net", "net_param") else tests == listed,
        f"there are {listed} test nets, but {tests} test_iter",
    )
    require(
        len(solver.test_state) in (0, tests),
        f"give one test_state for each of the {tests} test nets, or none",
    )
    require(solver.test_interval > 0 or not tests, "test_iter needs a positive test_interval")
