"""From flags or keywords to a net. The methods import torch, so that the commands start quickly."""

import os
import runpy
import sys
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from importlib import import_module
from typing import TYPE_CHECKING, Self

from caffelike.errors import error_context, require, require_choice, require_none
from caffelike.paths import Paths

if TYPE_CHECKING:
    from caffelike.data.recording import Recording
    from caffelike.graph.loader import NetDefinition
    from caffelike.graph.model import Graph
    from caffelike.solvers.definition import SolverDefinition

Shapes = Sequence[int] | Mapping[str, Sequence[int]]


def shapes_by_name(shape: Shapes | None) -> dict[str, tuple[int, ...]]:
    """The empty name stands for the first input."""
    by_name = {} if shape is None else shape if isinstance(shape, Mapping) else {"": shape}
    return {name: tuple(dims) for name, dims in by_name.items()}


@dataclass(frozen=True)
class NetSource:
    """A net file or a solver, and the settings with which its net is read."""

    model: str | None = None
    solver: str | None = None
    paths: Paths = field(default_factory=Paths)
    stages: Sequence[str] = ()
    # By default, a net file has level 0, as in Caffe, and a solver's nets have their own.
    level: int | None = None
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    _: KW_ONLY
    weights: Sequence[str] = ()
    device: str | None = None
    # What a script gave this net.
    recording: "Recording | None" = None
    # The library maps only the paths inside a file, and the commands also the file's own.
    maps_model: bool = True

    def read(self, phase: str, if_solver: str = "give the file of its net") -> "NetDefinition":
        from caffelike.formats.schema import PHASES, NetState
        from caffelike.graph.loader import read_net

        require_choice("phase", phase, PHASES)
        state = NetState(phase=phase, level=self.level or 0, stage=self.stages)
        path = self.paths.mapped(self.model or "") if self.maps_model else self.model or ""
        return read_net(path, state, self.paths, if_solver)

    def read_tested(self, index: int = 0) -> tuple["NetDefinition", "SolverDefinition | None"]:
        """A solver gives its test net number `index`, or its train net in TEST if it has none."""
        from caffelike.formats.schema import TEST, NetState
        from caffelike.formats.upgrade import upgrade_solver
        from caffelike.solvers.definition import SolverDefinition, net_errors, read_solver

        if self.solver is None:
            return self.read("TEST", "give it as --solver"), None
        source = self.paths.mapped(self.solver)
        owner = SolverDefinition(read_solver(source), source, self.paths)
        tests = len(owner.solver.test_iter)
        with error_context(source):
            upgrade_solver(owner.solver)
            require_none(net_errors(owner.solver))
            require(index < max(1, tests), f"it has {tests} test nets, which are numbered from 0")
        state, train_state = NetState(level=self.level, stage=self.stages), owner.solver.train_state
        # As in `caffe train`, the solver's level overrules that of the train net's file.
        train_state.level = train_state.level
        train_state.MergeFrom(state)
        definition = owner.test_net(index) if tests else owner.train_net()
        definition.state.MergeFrom(state)
        definition.state.phase = TEST
        return definition, owner

    def graph(self, phase: str, *, opens_data: bool = True) -> "Graph":
        """In TEST, a .caffemodel gives its deploy net."""
        from caffelike.check.deploy import derive_deploy
        from caffelike.graph.build import build_graph
        from caffelike.graph.inputs import with_inputs

        definition = self.read(phase)
        if definition.is_model and phase == "TEST":
            definition = derive_deploy(definition, self.shapes).definition(definition)
        elif not opens_data:
            definition = with_inputs(definition, self.shapes)
        return build_graph(definition)

    def with_recording(self, folder: str) -> Self:
        """Without a net, it takes the files that the script had."""
        from caffelike.data.recording import read_recording

        found = read_recording(folder, [*filter(None, [self.model]), *self.weights])
        if self.model or self.solver:
            return replace(self, recording=found)
        model, *weights = found.files
        return replace(self, model=model, weights=self.weights or weights, recording=found)

    def find_weights(self) -> str | None:
        """The first file of weights, if any is given."""
        with error_context("weights"):
            return self.paths.find(self.weights[0]) if self.weights else None


def load_plugin(name: str) -> None:
    from caffelike.layers.user_code import user_code

    is_file = name.endswith(".py") or os.sep in name or os.path.isfile(name)
    require(not is_file or os.path.isfile(name), f"--plugin {name}: there is no such file")
    with user_code(f"--plugin {name}"):
        if is_file:
            sys.path.append(os.path.dirname(os.path.abspath(name)))  # For the modules beside it.
            runpy.run_path(name, run_name="caffelike_plugin")
        else:
            import_module(name)


def search_first(folders: Sequence[str]) -> None:
    """For the modules of Python layers."""
    for folder in folders:
        require(os.path.exists(folder), f"--python-path {folder}: there is no such folder")
    sys.path[:0] = map(os.path.abspath, folders)
