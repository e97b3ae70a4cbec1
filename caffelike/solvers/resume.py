"""Going on from a snapshot."""

import os
import re
from collections.abc import Iterator, Sequence

from caffelike import glog
from caffelike.errors import InputError, error_context, require
from caffelike.formats import binary, blobs
from caffelike.formats.schema import LayerState
from caffelike.graph.model import Graph, Step
from caffelike.net import weights
from caffelike.paths import Paths
from caffelike.solvers.update import Updater


class DamagedSnapshotError(InputError):
    """A snapshot is not whole, as opposed to being of another net."""


class Snapshot:
    """A .solverstate and its model, read and checked against a run before anything is changed."""

    def __init__(self, path: str, graph: Graph, updater: Updater, paths: Paths) -> None:
        self.path, self._model, self._history = path, None, updater.history
        try:
            self.state, stored = binary.read_state(path)
            with error_context(f"{path}: learned_net"):
                named = self.state.HasField("learned_net")
                model_path = find_model(path, self.state.learned_net, paths) if named else ""
            model = binary.read_model(model_path) if model_path else []
        except InputError as error:
            raise DamagedSnapshotError(str(error)) from None
        self.model_path, version = model_path, self.state.run.version
        require(
            not self.state.HasField("run") or version == binary.RUN_STATE_VERSION,
            f"{path}: its format version is {version}; upgrade caffelike to resume from it",
        )
        if model_path:
            with error_context(model_path):
                self._model = weights.Transfer(model, graph)
            if missing := weights.unloaded(graph, self._model.steps):
                names = [layer.name for layer in model]
                ends_early = names == [step.name for step in graph.steps[: len(names)]]
                raise (DamagedSnapshotError if ends_early else InputError)(
                    f"{model_path}: it has no weights for these layers: {missing}"
                )
        if len(stored) != len(self._history):
            ends_early = len(stored) < len(self._history) and len(stored) != len(updater.weights)
            raise (DamagedSnapshotError if ends_early else InputError)(
                f"{path}: it has {len(stored)} history blobs, but this net needs "
                f"{len(self._history)} under {updater.solver.type}; it is cut short, or from "
                "another net or solver type"
            )
        self._arrays = []
        for index, (blob, tensor) in enumerate(zip(stored, self._history, strict=True)):
            with error_context(f"{path}: history blob {index}"):
                self._arrays.append(blobs.to_array(blob, tuple(tensor.shape)))

    def restore_tensors(self) -> None:
        if self._model is not None:
            self._model.apply()
        if not self.path.endswith(".h5"):
            glog.say("sgd_solver.cpp:318", "SGDSolver: restoring history")
        for tensor, values in zip(self._history, self._arrays, strict=True):
            weights.assign(tensor, values)


def find_model(state_path: str, recorded: str, paths: Paths) -> str:
    """The state's twin comes first: after a move, the recorded path may be another run's model."""
    folder, name = os.path.split(state_path)
    twin = os.path.join(folder, ".caffemodel".join(name.rsplit(".solverstate", 1)))
    if ".solverstate" in name and os.path.isfile(twin):
        if os.path.abspath(twin) != os.path.abspath(recorded):
            glog.note(f"Taking the weights from {twin}, beside the state")
        return twin
    require(not re.search(r"\.bak\d+$", name), f"{twin}, the backup of its model, is missing")
    require("\0" not in recorded, "the path is damaged")
    return paths.named_by(state_path).find(recorded)


def layer_states(graphs: Sequence[Graph]) -> list[LayerState]:
    return [state for _, state in _stateful(graphs)]


def restore_layers(graphs: Sequence[Graph], states: Sequence[LayerState]) -> None:
    """Put each data or recurrent layer back where it stood, unless it has changed since."""
    unused = list(states)
    for step, now in _stateful(graphs):
        identity = (now.net, now.layer, now.source)
        state = next((s for s in unused if (s.net, s.layer, s.source) == identity), None)
        try:
            require(state is not None, f"it has no position in {now.source or 'time'}")
            unused.remove(state)
            step.restore(state)
        except InputError as error:
            glog.warn(f"Layer {now.layer} starts again, since for the snapshot {error}")


def _stateful(graphs: Sequence[Graph]) -> Iterator[tuple[Step, LayerState]]:
    for net, graph in enumerate(graphs):
        for step in graph.steps:
            if (state := step.state()) is not None:
                state.net, state.layer = net, step.name
                yield step, state
