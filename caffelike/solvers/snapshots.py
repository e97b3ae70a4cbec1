"""Writing and reading the .caffemodel and .solverstate of a run."""

import os
from collections.abc import Iterator, Sequence

from caffelike import glog
from caffelike.errors import CaffelikeError, DivergenceError, blame, require
from caffelike.files import draft_name, write_whole
from caffelike.formats import binary, blobs
from caffelike.formats.schema import SourceState, StoredState
from caffelike.graph.model import Graph
from caffelike.layers.sources import Data
from caffelike.net import weights
from caffelike.paths import Paths
from caffelike.solvers.update import Updater


class SnapshotWriter:
    def __init__(self, prefix: str, overwrite: bool) -> None:
        self._prefix, self._overwrite = prefix, overwrite
        self._last_written = ""

    def names(self, iteration: int) -> tuple[str, str]:
        stem = f"{self._prefix}_iter_{iteration}"
        return f"{stem}.caffemodel", f"{stem}.solverstate"

    def prepare_folder(self) -> None:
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
        self.prepare_folder()
        model, state = self.names(head.iter)
        head.learned_net, head.run.version = model, binary.RUN_STATE_VERSION
        layers = weights.stored_layers(graph, updater.last_amounts)
        contents = {
            model: binary.model_chunks(graph.name, layers),
            state: binary.state_chunks(head, map(weights.to_numpy, updater.history)),
        }
        write_whole(contents, overwrite=self._overwrite or state == self._last_written)
        self._last_written = state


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


def source_states(graphs: Sequence[Graph]) -> Iterator[SourceState]:
    for net, layer in _readers(graphs):
        state = layer.state()
        state.net = net
        yield state


def restore_sources(graphs: Sequence[Graph], states: Sequence[SourceState]) -> None:
    """Put each data layer back where it stood, unless it now reads something else."""
    unused = list(states)
    for net, layer in _readers(graphs):
        identity = (net, layer.spec.name, layer.param.source)
        state = next((s for s in unused if (s.net, s.layer, s.source) == identity), None)
        if state is None:
            glog.warn(
                f"The snapshot has no position in {layer.param.source} for layer "
                f"{layer.spec.name}, so that data starts again from its first record"
            )
        else:
            unused.remove(state)
            layer.restore(state)


def _readers(graphs: Sequence[Graph]) -> list[tuple[int, Data]]:
    return [
        (net, step.layer)
        for net, graph in enumerate(graphs)
        for step in graph.steps
        if isinstance(step.layer, Data)
    ]
