"""Writing and reading the .caffemodel and .solverstate of a run."""

import os
from collections.abc import Iterable, Iterator, Sequence

from caffelike import glog
from caffelike.errors import CaffelikeError, DivergenceError, InputError, blame, require
from caffelike.files import draft_name, write_whole
from caffelike.formats import binary, blobs
from caffelike.formats.schema import LayerState, StoredState
from caffelike.graph.model import Graph
from caffelike.layers.base import Layer
from caffelike.net import weights
from caffelike.paths import Paths
from caffelike.solvers.update import Updater


class SnapshotWriter:
    def __init__(self, prefix: str, overwrite: bool, as_hdf5: bool) -> None:
        self._prefix, self._overwrite, self._as_hdf5 = prefix, overwrite, as_hdf5
        self._last_written = ""

    def names(self, iteration: int) -> tuple[str, str]:
        stem = f"{self._prefix}_iter_{iteration}"
        suffix = ".h5" if self._as_hdf5 else ""
        return f"{stem}.caffemodel{suffix}", f"{stem}.solverstate{suffix}"

    def prepare(self, graph: Graph) -> None:
        """Find out before training whether its result can be saved."""
        if self._as_hdf5:
            from caffelike.formats import hdf5

            with blame(graph.source):
                hdf5.check_layer_names([step.name for step in graph.steps])
        probe = draft_name(self._prefix)
        try:
            os.makedirs(os.path.dirname(probe) or ".", exist_ok=True)
            open(probe, "xb").close()
            os.remove(probe)
        except OSError as error:
            raise CaffelikeError(
                f"cannot write to snapshot_prefix {self._prefix!r}: {error.strerror}"
            ) from None

    def write(self, head: StoredState, graph: Graph, updater: Updater) -> None:
        if not all(bound.isfinite() for weight in updater.weights for bound in weight.aminmax()):
            raise DivergenceError(
                f"the weights are not finite at iteration {head.iter}, so they are not saved"
            )
        self.prepare(graph)
        model, state = self.names(head.iter)
        head.learned_net, head.run.version = model, binary.RUN_STATE_VERSION
        contents = {
            model: weights.model_chunks(graph, updater.last_amounts, as_hdf5=self._as_hdf5),
            state: self._state_chunks(head, map(weights.to_numpy, updater.history)),
        }
        write_whole(contents, overwrite=self._overwrite or state == self._last_written)
        self._last_written = state

    def _state_chunks(
        self, head: StoredState, history: Iterable[blobs.Array]
    ) -> Iterable[binary.Chunk]:
        if not self._as_hdf5:
            return binary.state_chunks(head, history)
        from caffelike.formats import hdf5

        return [hdf5.state_bytes(head, history)]


def restore_tensors(
    path: str, state: StoredState, graph: Graph, updater: Updater, paths: Paths
) -> None:
    """Copy in the history from the state at `path`, and the weights from its model."""
    if state.HasField("learned_net"):
        with blame(f"{path}: learned_net"):
            model_path = _find_model(path, state.learned_net, paths)
        model = binary.read_model(model_path)
        with blame(model_path):
            missing = weights.unloaded(graph, weights.copy_model(model, graph))
            require(not missing, f"it has no weights for these layers: {missing}")
    history = updater.history
    require(
        len(state.history) == len(history),
        f"{path}: it has {len(state.history)} history blobs, but this net needs {len(history)} "
        f"under {updater.solver.type}; it is cut short, or from another net or solver type",
    )
    if not path.endswith(".h5"):
        glog.say("sgd_solver.cpp:318", "SGDSolver: restoring history")
    for index, (blob, tensor) in enumerate(zip(state.history, history, strict=True)):
        with blame(f"{path}: history blob {index}"):
            weights.assign(tensor, blobs.to_array(blob, tuple(tensor.shape)))


def _find_model(state_path: str, recorded: str, paths: Paths) -> str:
    """The state's twin comes first: after a move, the recorded path may be another run's model."""
    folder, name = os.path.split(state_path)
    twin = os.path.join(folder, ".caffemodel".join(name.rsplit(".solverstate", 1)))
    if ".solverstate" in name and os.path.isfile(twin):
        if os.path.abspath(twin) != os.path.abspath(recorded):
            glog.note(f"Taking the weights from {twin}, beside the state")
        return twin
    require(isinstance(recorded, str), "the path is not UTF-8")
    return paths.named_by(state_path).find(recorded)


def layer_states(graphs: Sequence[Graph]) -> list[LayerState]:
    return [state for _, state in _stateful(graphs)]


def restore_layers(graphs: Sequence[Graph], states: Sequence[LayerState]) -> None:
    """Put each data or recurrent layer back where it stood, unless it has changed since."""
    unused = list(states)
    for layer, now in _stateful(graphs):
        identity = (now.net, now.layer, now.source)
        state = next((s for s in unused if (s.net, s.layer, s.source) == identity), None)
        try:
            require(state is not None, f"it has no position in {now.source or 'time'}")
            unused.remove(state)
            layer.restore(state)
        except InputError as error:
            glog.warn(f"Layer {now.layer} starts again, since for the snapshot {error}")


def _stateful(graphs: Sequence[Graph]) -> Iterator[tuple[Layer, LayerState]]:
    for net, graph in enumerate(graphs):
        for step in graph.steps:
            if (state := step.layer.state()) is not None:
                state.net, state.layer = net, step.name
                yield step.layer, state
