"""Writing the .caffemodel and .solverstate of a run."""

import os
from collections.abc import Iterable

from caffelike.errors import DivergenceError, MachineError, error_context
from caffelike.files import draft_name, write_whole
from caffelike.formats import binary, blobs
from caffelike.formats.schema import StoredState
from caffelike.formats.wire import Chunk
from caffelike.graph.model import Graph
from caffelike.net import weights
from caffelike.solvers.update import Updater
from caffelike.strings import for_message


class SnapshotWriter:
    def __init__(self, prefix: str, overwrite: bool, as_hdf5: bool) -> None:
        self._prefix, self._overwrite, self._as_hdf5 = prefix, overwrite, as_hdf5

    def names(self, iteration: int) -> tuple[str, str]:
        stem = f"{self._prefix}_iter_{iteration}"
        suffix = ".h5" if self._as_hdf5 else ""
        return f"{stem}.caffemodel{suffix}", f"{stem}.solverstate{suffix}"

    def prepare(self, graph: Graph) -> None:
        """Find out before training whether its result can be saved."""
        if self._as_hdf5:
            from caffelike.formats import hdf5

            with error_context(graph.source):
                hdf5.check_layer_names([step.name for step in graph.steps])
        probe = draft_name(self._prefix)
        try:
            os.makedirs(os.path.dirname(probe) or ".", exist_ok=True)
            open(probe, "xb").close()
            os.remove(probe)
        except OSError as error:
            raise MachineError(
                f"cannot write to snapshot_prefix {self._prefix!r}: {error.strerror}"
            ) from None

    def write(self, head: StoredState, graph: Graph, updater: Updater) -> None:
        if not all(bound.isfinite() for weight in updater.weights for bound in weight.aminmax()):
            raise DivergenceError(
                f"the weights are not finite at iteration {head.iter}, so they are not saved"
            )
        self.prepare(graph)
        model, state = self.names(head.iter)
        head.learned_net, head.run.version = for_message(model), binary.RUN_STATE_VERSION
        diffs = updater.last_amounts if updater.solver.snapshot_diff else None
        contents = {
            model: weights.model_chunks(graph, diffs, as_hdf5=self._as_hdf5),
            state: self._state_chunks(head, map(weights.to_numpy, updater.history)),
        }
        run = f"{head.run.identity.settings[:1]} {head.run.identity.weights}"
        write_whole(contents, overwrite=self._overwrite, run=run)

    def _state_chunks(self, head: StoredState, history: Iterable[blobs.Array]) -> Iterable[Chunk]:
        if not self._as_hdf5:
            return binary.state_chunks(head, history)
        from caffelike.formats import hdf5

        return [hdf5.state_bytes(head, history)]
