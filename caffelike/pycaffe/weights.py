"""A net's parameters as blobs that a script can write to, and share with other nets."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain
from operator import attrgetter

import torch
from torch import Tensor, nn

from caffelike.errors import InputError, require
from caffelike.formats.blobs import describe
from caffelike.graph.model import Graph, Step, Use
from caffelike.layers.arrays import ArrayBlob, BlobVec, Store
from caffelike.layers.exclusive import exclusive, giving_way
from caffelike.layers.python import Python
from caffelike.net.weights import pair_layers, tensor_of

_ADVICE = "save the net, and load that into one that fits"


class _WeightBlob(ArrayBlob):
    @exclusive()
    def reshape(self, *dims: int) -> None:
        """As in Caffe, a blob that outgrows shared memory leaves it to the others."""
        self.data_store.touch()
        if math.prod(dims) > self.data_store.capacity:
            self.data_store, self.diff_store = Store(), Store()
        super().reshape(*dims)


@dataclass(eq=False)
class _Entry:
    """A parameter, and the blob whose memory it uses."""

    tensor: nn.Parameter
    blob: ArrayBlob
    # The memory that `tensor` was last pointed at.
    attached: Tensor | None = None
    store: Store = field(default_factory=Store)

    def attach(self, device: torch.device, before_moving: Callable[[], None]) -> None:
        for store in (self.blob.data_store, self.blob.diff_store):
            if store.device != device:
                store.move(device)
        store, count = self.blob.data_store, self.tensor.numel()
        store.push()
        # Memory that is too small can still be saved, and a pass refuses it.
        if self.attached is not store.tensor and store.capacity >= count:
            before_moving()
            self.store.touch()
            self.attached, self.store = store.tensor, store
            self.tensor.data = self.attached[:count].view(self.tensor.shape)

    def is_in(self, blob: ArrayBlob) -> bool:
        return blob.data_store is self.blob.data_store and blob.diff_store is self.blob.diff_store


@dataclass(eq=False)
class _Slot:
    """A place in a layer's `blobs`. A script may put another blob there.

    As in Caffe, the layer then uses that blob, but a solver goes on training the `first`.
    """

    use: Use
    index: int
    first: _Entry
    current: _Entry

    def follow(self, blobs: BlobVec, before_moving: Callable[[], None]) -> None:
        if self.index < len(blobs) and not self.current.is_in(blob := blobs[self.index]):
            before_moving()
            self.current.store.touch()
            if self.first.is_in(blob):
                self.current = self.first
            else:
                like = self.first.tensor
                self.current = _Entry(nn.Parameter(like.detach().clone(), like.requires_grad), blob)
            self.register()

    def register(self) -> None:
        self.use.step.set_parameter(self.use.blob, self.current.tensor)


class Weights:
    def __init__(
        self, graph: Graph, device: torch.device, before_moving: Callable[[], None]
    ) -> None:
        self._graph, self._device, self._before_moving = graph, device, before_moving
        self.of_step = {step: _blobs_of(step) for step in graph.steps}
        self._slots: list[_Slot] = []
        # It grows whenever a parameter moves to other memory, or its blob changes its shape.
        self.version = 0
        self._layout: list[object] = []
        self._last_seen: object = None
        for parameter in graph.parameters:
            tensor, uses = tensor_of(parameter), parameter.uses
            blobs = [self.of_step[use.step][_index(use)] for use in uses]
            blobs[0].data_store.adopt(tensor)
            for blob in blobs:
                blob.data_store, blob.diff_store = blobs[0].data_store, blobs[0].diff_store
            entry = _Entry(tensor, blobs[0])
            self._slots += [_Slot(use, _index(use), entry, entry) for use in uses]
        self.push()

    def push(self) -> None:
        """Let the layers have what the script has written or assigned."""
        blobs = list(chain.from_iterable(self.of_step.values()))
        seen = ArrayBlob.reshapes, blobs, list(map(attrgetter("data_store"), blobs)), self._device
        if seen != self._last_seen:
            self._last_seen = seen
            self._attach(blobs)
        for store in self._stores.intersection(Store.with_array):
            store.push()

    def _attach(self, blobs: list[ArrayBlob]) -> None:
        for slot in self._slots:
            slot.follow(self.of_step[slot.use.step], self._before_moving)
        self._entries: dict[Tensor, _Entry] = {
            entry.tensor: entry for slot in self._slots for entry in (slot.first, slot.current)
        }
        for entry in self._entries.values():
            entry.attach(self._device, self._before_moving)
        self._stores = {entry.blob.data_store for entry in self._entries.values()}
        layout: list[object] = [(blob, blob.dims) for blob in blobs]
        layout += [(entry, entry.tensor.data_ptr()) for entry in self._entries.values()]
        self.version += layout != self._layout
        self._layout = layout

    def pull(self) -> None:
        """Let the script's views have what the layers or the solver have written."""
        for store in self._stores.intersection(Store.with_array):
            store.pull()

    def touch(self) -> None:
        """Before the weights change in another way than through their blobs."""
        for entry in self._entries.values():
            entry.store.touch()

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
            with giving_way():
                yield
        finally:
            self.push()

    def require_sizes(self, step: Step) -> None:
        """Blobs that a script has added do not matter to the layer."""
        blobs, needed = self.of_step[step], step.layer.declared
        if len(blobs) < len(needed):
            raise InputError(f"its {needed[len(blobs)].name} was removed; {_ADVICE}")
        for blob, declared in zip(blobs, needed, strict=False):
            if blob.dims != declared.shape and blob.count != math.prod(declared.shape):
                raise InputError(
                    f"its {declared.name} was reshaped to {describe(blob.dims)}, but the layer "
                    f"needs {describe(declared.shape)}; {_ADVICE}"
                )

    def untrained_layers(self) -> list[str]:
        """Those whose gradient no longer reaches a blob that a solver trains."""
        return [
            slot.use.step.name
            for slot in self._slots
            if slot.use.learns and slot.current.blob.diff_store is not slot.first.blob.diff_store
        ]

    def diffs(self) -> dict[Tensor, Tensor]:
        return {tensor: self.diff_of(tensor) for tensor in self._entries}

    def diff_of(self, tensor: Tensor) -> Tensor:
        return self._entries[tensor].blob.read_diff().view(tensor.shape)

    def hand_over_diffs(self, tensors: Sequence[Tensor]) -> None:
        """As their `grad`. Statistics get none, since a kernel each would go to clearing them."""
        for tensor in tensors:
            is_blank = self._entries[tensor].blob.diff_store.is_blank
            tensor.grad = None if is_blank else self.diff_of(tensor)

    def defer_diffs(self, tensors: Sequence[Tensor], give: Callable[[], Sequence[Tensor]]) -> None:
        """`give` is called once, and only if the script looks at one of these diffs."""
        once = cache(give)
        for index, tensor in enumerate(tensors):
            self._entries[tensor].blob.defer_diff(partial(lambda at: once()[at], index))

    def add_to_diff(self, tensor: Tensor, gradient: Tensor, *, is_spare: bool = False) -> None:
        """A spare gradient is used by nothing else, so it may become the diff's memory."""
        store = self._entries[tensor].blob.diff_store
        if is_spare and store.is_blank and store.capacity == gradient.numel():
            store.adopt(gradient)
        else:
            self.diff_of(tensor).add_(gradient)
            store.pull()

    def clear_diffs(self) -> None:
        for blob in {slot.first.blob for slot in self._slots}:
            blob.defer_diff(None)

    def share_with(self, other: "Weights") -> list[str]:
        """Use the memory of the other's layers. Return the names of those that this net lacks."""
        pairs, unmatched = pair_layers(other._graph, self._graph)
        lent: dict[ArrayBlob, Store] = {}
        for source, target in pairs:
            theirs, ours = other.of_step[source], self.of_step[target]
            require(
                [blob.count for blob in theirs] == [blob.count for blob in ours],
                f"{target.place}: its blobs now differ in size from those of the other net",
            )
            lent |= {own: blob.data_store for own, blob in zip(ours, theirs, strict=True)}
        # Layers found only in this net follow those with which they share a param name.
        by_name = {blob.diff_store: store for blob, store in lent.items()}
        for blob in chain.from_iterable(self.of_step.values()):
            blob.data_store = lent.get(blob) or by_name.get(blob.diff_store, blob.data_store)
        return unmatched

    def reclaim(self) -> None:
        """Give the layers back their own parameters, which a solver swaps for its train net's."""
        for slot in self._slots:
            slot.register()

    def move(self, device: torch.device) -> None:
        self._device = device
        self.push()


def _blobs_of(step: Step) -> BlobVec:
    if isinstance(step.layer, Python):
        own: BlobVec = step.layer.user.blobs
        return own
    return BlobVec(_WeightBlob(*blob.shape) for blob in step.layer.declared)


def _index(use: Use) -> int:
    return [blob.name for blob in use.step.layer.declared].index(use.blob.name)
