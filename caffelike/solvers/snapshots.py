"""Writing the .caffemodel and .solverstate of a run."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from caffelike import glog
from caffelike.data.labels import renumbered
from caffelike.data.preprocessing import Preprocessing, image_feed, of_layer, read_record
from caffelike.errors import DivergenceError, InputError, MachineError, error_context
from caffelike.files import draft_for, write_whole
from caffelike.formats import binary, blobs
from caffelike.formats.metadata import with_metadata
from caffelike.formats.schema import TEST, StoredState, copy_of
from caffelike.formats.wire import Chunk
from caffelike.graph.model import Graph
from caffelike.graph.rules import is_included
from caffelike.net import weights
from caffelike.paths import Paths
from caffelike.solvers.update import Updater
from caffelike.strings import for_message


class SnapshotWriter:
    def __init__(
        self, prefix: str, overwrite: bool, as_hdf5: bool, graphs: Sequence[Graph]
    ) -> None:
        """`graphs` begins with the train net's. Its data may be made again while the run lasts."""
        self._prefix, self._overwrite, self._as_hdf5 = prefix, overwrite, as_hdf5
        self._record = Preprocessing()
        with suppress(InputError), glog.collected_warnings():
            self._record = record_of(graphs)

    def resume(self, model: str) -> None:
        """The data must still number the classes as that model does."""
        trained, names = read_record(model, Paths()).labels, self._record.labels
        for label, before in renumbered(trained or (), names or ()).items():
            raise InputError(
                f"{model} was trained with {(names or ())[label]!r} as class {before}, but it is "
                f"class {label} in the data now. Make the data again with convert-imageset "
                "--labels, or fine-tune from the model with --weights"
            )
        self._record = replace(self._record, labels=names or trained)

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
        try:
            os.makedirs(os.path.dirname(self._prefix) or ".", exist_ok=True)
            with draft_for(self._prefix) as probe:
                open(probe, "xb").close()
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
        chunks = weights.model_chunks(graph, diffs, as_hdf5=self._as_hdf5)
        contents = {
            model: with_metadata(chunks, self._record.entries(self._record.shape or ()), model),
            state: self._state_chunks(head, map(weights.to_numpy, updater.history)),
        }
        run = f"{head.run.identity.settings[:1]} {head.run.identity.weights}"
        write_whole(contents, overwrite=self._overwrite, run=run)

    def _state_chunks(self, head: StoredState, history: Iterable[blobs.Array]) -> Iterable[Chunk]:
        if not self._as_hdf5:
            return binary.state_chunks(head, history)
        from caffelike.formats import hdf5

        return [hdf5.state_bytes(head, history)]


def record_of(graphs: Sequence[Graph]) -> Preprocessing:
    """The train net's preprocessing, with the size of the test images before their crop."""
    train, test = graphs[0], graphs[:2][-1].definition
    feed = image_feed(step.spec for step in train.steps)
    if feed is None:
        return Preprocessing()
    shape = next(step.tops[0].shape[1:] for step in train.steps if step.spec is feed)
    record = replace(of_layer(feed, [feed], train.definition.paths), shape=shape)
    state = copy_of(test.state)
    state.phase = TEST
    twin = image_feed(layer for layer in test.net.layer if is_included(layer, state))
    if record.crops and twin and twin.transform_param.crop_size == feed.transform_param.crop_size:
        tested = of_layer(twin, (), test.paths)  # Training images are often padded.
        if not tested.lacks_size and tested.size_for(shape) != record.size_for(shape):
            mean = tested.mean if record.mean_size else record.mean
            return replace(record, resize=tested.size_for(shape), mean=mean)
    return record
