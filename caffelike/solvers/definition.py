"""A solver file: read, checked, and resolved into the nets and paths that it names."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from caffelike import glog
from caffelike.errors import InputError, error_context, require, require_none
from caffelike.files import expand_home
from caffelike.formats import prototxt
from caffelike.formats.dialect import note_tuning
from caffelike.formats.overrides import override
from caffelike.formats.schema import TEST, TRAIN, NetParameter, NetState, SolverParameter, copy_of
from caffelike.formats.upgrade import upgrade_solver
from caffelike.graph.loader import NetDefinition, define_net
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
    require_none([*rules.errors(solver), *policies.errors(solver)])


class SolverDefinition:
    """`read` gives the message in a file."""

    def __init__(
        self,
        solver: SolverParameter,
        source: str,
        paths: Paths,
        read: Callable[[str, Any], Any] = prototxt.read,
    ) -> None:
        self.solver, self.source, self.paths = solver, source, paths.named_by(source)
        self._read = read
        self._dialects: Mapping[str, str] | None = None
        self._complete_snapshot_prefix()

    def check(self) -> None:
        with error_context(self.source):
            upgrade_solver(self.solver)
            note_tuning(self.solver)
            solver = self.solver
            require_none([*setting_errors(solver, solver.max_iter), *net_errors(solver)])
            is_unread = not (solver.snapshot or solver.snapshot_after_train)
            require(
                is_unread or os.name == "nt" or not re.match("[A-Za-z]:/", self.snapshot_prefix),
                f"snapshot_prefix {self.snapshot_prefix} is on a Windows drive; see --path-map",
            )

    def _complete_snapshot_prefix(self) -> None:
        solver, unsuffixed = self.solver, os.path.splitext(self.source)[0]
        prefix = expand_home(self.paths.output(solver.snapshot_prefix))
        if not solver.HasField("snapshot_prefix"):
            prefix = unsuffixed
        elif prefix.endswith("/") or os.path.isdir(prefix):
            prefix = os.path.join(prefix, os.path.basename(unsuffixed))
        if prefix != solver.snapshot_prefix:
            glog.note(f"Snapshots get the prefix {prefix}")
        self.snapshot_prefix: str = prefix

    def weight_files(self) -> list[str]:
        with error_context(f"{self.source}: weights"):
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
        if index < len(listed) and self._dialects is None:  # The train net's hold here too.
            with suppress(InputError), glog.collected_warnings():
                self.train_net()
        state = solver.test_state[index] if solver.test_state else NetState()
        return self._net(field, content, TEST, state)

    def _net(
        self, field: str, content: str | NetParameter, phase: int, extra: NetState
    ) -> NetDefinition:
        if isinstance(content, str):
            with error_context(f"{self.source}: {field}"):
                source = self.paths.find(content)
            net, paths = self._read(source, NetParameter), self.paths.named_by(source)
        else:
            net, source, paths = copy_of(content), f"{self.source}: {field}", self.paths
        definition = define_net(net, extra, source, paths, self._dialects or {})
        if phase == TRAIN:
            self._dialects = definition.dialects
        if not definition.state.HasField("phase"):
            definition.state.phase = phase
        return definition._replace(solver_type=self.solver.type)


def lacks_max_iter(solver: SolverParameter) -> bool:
    """A solver without a policy cannot be meant to train: it tests, or saves its first weights."""
    return bool(solver.lr_policy) and not solver.HasField("max_iter")


def setting_errors(solver: SolverParameter, end: float = math.inf) -> Iterator[str]:
    """What is wrong for a run that stops at iteration `end`."""
    yield from rules.errors(solver)
    yield from policies.errors(solver, end)
    if solver.average_loss <= 0:
        yield "average_loss must be positive"
    if "\0" in solver.snapshot_prefix:
        yield "snapshot_prefix holds a NUL character"
    if solver.test_iter and solver.test_interval <= 0:
        yield "test_iter needs a positive test_interval"
    if min(solver.test_iter, default=0) < 0:
        yield "test_iter must not be negative"


def net_errors(solver: SolverParameter) -> Iterator[str]:
    """What leaves it unclear which nets there are."""
    given = list(filter(solver.HasField, _TRAIN_NET_FIELDS))
    if len(given) != 1:
        yield f"give exactly one of {', '.join(_TRAIN_NET_FIELDS)}"
    listed, tests = len(solver.test_net_param) + len(solver.test_net), len(solver.test_iter)
    if tests < listed or (tests > listed and given in (["train_net"], ["train_net_param"])):
        yield f"there are {listed} test nets, but {tests} test_iter"
    if len(solver.test_state) not in (0, tests):
        yield f"give one test_state for each of the {tests} test nets, or none"
