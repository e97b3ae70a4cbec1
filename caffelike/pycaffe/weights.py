"""A net's parameters as blobs that a script can write to, and share with other nets."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from caffelike.errors import InputError
from caffelike.formats.blobs import describe
from caffelike.graph.model import Graph, Step, Use
from caffelike.layers.arrays import ArrayBlob, BlobVec, Store
from caffelike.layers.python import Python
from caffelike.net.weights import pair_layers, tensor_of


@dataclass(eq=False)
class _Entry:
    """A parameter, and a blob for each layer that uses it. The blobs are one memory."""

    tensor: nn.Parameter
    uses: list[Use]
    blobs: list[ArrayBlob]
    # The memory that `tensor` was last pointed at.
    attached: Tensor | None = None

    @property
    def store(self) -> Store:
        return self.blobs[0].data_store

    def attach(self) -> None:
        self.store.push()
        if self.attached is not self.store.tensor:
            self.attached = self.store.tensor
            self.tensor.data = self.attached[: self.tensor.numel()].view(self.tensor.shape)


class Weights:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.of_step = {step: _blobs_of(step) for step in graph.steps}
        self._entries: dict[Tensor, _Entry] = {}
        for parameter in graph.parameters:
            tensor, uses = tensor_of(parameter), parameter.uses
            blobs = [self.of_step[use.step][_index(use)] for use in uses]
            blobs[0].data_store.adopt(tensor)
            for blob in blobs:
                blob.data_store, blob.diff_store = blobs[0].data_store, blobs[0].diff_store
            self._entries[tensor] = _Entry(tensor, uses, blobs)
        self._entry_of = {blob: entry for entry in self._entries.values() for blob in entry.blobs}

    def push(self) -> None:
        """Let the layers have what the script has written."""
        for entry in self._entries.values():
            entry.attach()

    def pull(self) -> None:
        """Let the script's views have what the layers or the solver have written."""
        for entry in self._entries.values():
            entry.store.pull()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.push()
        try:
            yield
        finally:
            self.pull()

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Around the user's code, where it runs while the weights are in use."""
        self.pull()
        try:
            yield
        finally:
            self.push()

    def require_sizes(self, step: Step) -> None:
        for blob, declared in zip(self.of_step[step], step.layer.declared, strict=False):
            if blob.dims != declared.shape and blob.count != math.prod(declared.shape):
                raise InputError(
                    f"its {declared.name} was reshaped to {describe(blob.dims)}, but the layer "
                    f"needs {describe(declared.shape)}; save it, and load that into a net that fits"
                )

    def diff_of(self, tensor: Tensor) -> Tensor:
        return self._entries[tensor].blobs[0].read_diff().view(tensor.shape)

    def set_diff(self, tensor: Tensor, values: Tensor) -> None:
        blob = self._entries[tensor].blobs[0]
        blob.write_diff(values.reshape(blob.dims))

    def add_to_diff(self, tensor: Tensor, gradient: Tensor) -> None:
        self.diff_of(tensor).add_(gradient)
        self._entries[tensor].blobs[0].diff_store.pull()

    def clear_diffs(self) -> None:
        for entry in self._entries.values():
            entry.blobs[0].write_diff(0)

    def share_with(self, other: "Weights") -> list[str]:
        """Use the memory of the other's layers. Return the names of those that this net lacks."""
        pairs, unmatched = pair_layers(other._graph, self._graph)
        for source, target in pairs:
            for theirs, ours in zip(other.of_step[source], self.of_step[target], strict=True):
                for blob in self._entry_of[ours].blobs:
                    blob.data_store = theirs.data_store
        return unmatched

    def reclaim(self) -> None:
        """Give the layers back their own parameters, which a solver swaps for its train net's."""
        for entry in self._entries.values():
            for use in entry.uses:
                use.step.layer.register_parameter(use.blob.name, entry.tensor)

    def move(self, device: torch.device) -> None:
        for entry in self._entries.values():
            entry.store.move(device)
            entry.blobs[0].diff_store.move(device)
        self.push()


def _blobs_of(step: Step) -> BlobVec:
    if isinstance(step.layer, Python):
        own: BlobVec = step.layer.user.blobs
        return own
    return BlobVec(ArrayBlob(*blob.shape) for blob in step.layer.declared)


def _index(use: Use) -> int:
    return [blob.name for blob in use.step.layer.declared].index(use.blob.name)
