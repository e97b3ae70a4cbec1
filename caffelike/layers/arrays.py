"""Blobs as the user's Python sees them: NumPy arrays over memory that lasts from pass to pass."""

import math
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from caffelike.errors import require
from caffelike.formats.blobs import Array, Shape
from caffelike.layers.base import four_axes
from caffelike.layers.exclusive import exclusive, lock


def on_host(tensor: Tensor) -> Tensor:
    """The tensor itself on the CPU, and a copy of any other in pinned memory."""
    if tensor.is_cpu:
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)


class Store:
    """Flat memory, allocated on first use, which several blobs may share.

    On the CPU an array is the tensor's own memory. Elsewhere it is a copy, which is kept level for
    as long as the user holds a view of it: by a `push` before the tensor is used, and a `pull`
    after it is changed.
    """

    # Those that have an array, and so may need a `push` or a `pull`.
    with_array: ClassVar["weakref.WeakSet[Store]"] = weakref.WeakSet()

    def __init__(self) -> None:
        self.device, self.capacity = torch.device("cpu"), 0
        self._tensor: Tensor | None = None
        # Gives the first values, if they are not zeros.
        self._source: Callable[[], Tensor] | None = None
        self._host: Tensor | None = None
        self._lent: weakref.ref[Array] | None = None
        # Each is called once, before the memory is next read or written.
        self.watchers: set[Callable[[], None]] = set()
        # Set whenever the user takes a view.
        self.was_seen = False

    def __getstate__(self) -> dict[str, object]:
        """The views that the user holds stay with the original."""
        self.touch()
        self.push()
        tensor = None if self.is_blank else self.tensor
        return vars(self) | {"_tensor": tensor, "_host": None, "_lent": None, "watchers": set()}

    @property
    def tensor(self) -> Tensor:
        if self._tensor is None:
            with torch.inference_mode(False):  # It outlives this pass.
                self._tensor = torch.zeros(self.capacity, dtype=torch.float32, device=self.device)
            source, self._source = self._source, None
            if source:
                self._tensor.copy_(source().flatten())
        return self._tensor

    @property
    def is_blank(self) -> bool:
        """It stands for zeros, and has no memory yet."""
        return self._tensor is None and self._source is None

    def defer(self, source: Callable[[], Tensor] | None) -> None:
        """Give up the memory. On its next use it holds what `source` gives then, or zeros."""
        self._tensor, self._source, self._host, self._lent = None, source, None, None

    def touch(self) -> None:
        while self.watchers:
            self.watchers.pop()()

    def reserve(self, count: int) -> None:
        """As in Caffe, memory never shrinks, and is zeros again once it has grown."""
        if count > self.capacity:
            self.capacity = count
            self.defer(None)

    def array(self, prepare: Callable[[Tensor], Tensor] | None = None) -> Array:
        """`prepare` may move the host's memory, or give a copy. No array is over it then."""
        if self.watchers or self._source:
            with exclusive():
                self.touch()
                _ = self.tensor
        self.was_seen = True
        if self._host is None:
            self._host = on_host(self.tensor)
            Store.with_array.add(self)
        array = self._held()
        if array is None:
            if prepare:
                self._host = prepare(self._host)
            array = self._host.numpy()
            self._lent = weakref.ref(array)
        return array

    @property
    def is_lent(self) -> bool:
        return self._held() is not None

    def _held(self) -> Array | None:
        """Every view keeps alive the array that it stems from."""
        return None if self._lent is None else self._lent()

    def push(self) -> None:
        if self._host is not None:
            if self._host is not self._tensor:
                self.tensor.copy_(self._host)
            if self._held() is None:
                self._host = None
                Store.with_array.discard(self)

    def pull(self) -> None:
        if self._host is not None and self._host is not self._tensor:
            self._host.copy_(self.tensor)

    def adopt(self, tensor: Tensor) -> None:
        """Be the memory of `tensor` from now on, also for the views that are held."""
        if self.capacity != tensor.numel():
            self._host = self._lent = None
        self._tensor, self.device = tensor.data.view(-1), tensor.device
        self.capacity = tensor.numel()
        self.pull()

    def move(self, device: torch.device) -> None:
        self.push()
        self.device = device
        if self._tensor is not None:
            self._tensor = self._tensor.to(device)


class ArrayBlob:
    """pycaffe's Blob."""

    # How often any blob has changed its shape, so that a pass need not ask each.
    reshapes: ClassVar[int] = 0

    def __init__(self, *dims: int, data_store: Store | None = None) -> None:
        self.data_store, self.diff_store = data_store or Store(), Store()
        self.dims: Shape = ()
        self.reshape(*dims)

    def reshape(self, *dims: int) -> None:
        # Sizes worked out with Python 2's division come as whole floats.
        shape = tuple(int(dim) if dim % 1 == 0 else operator.index(dim) for dim in dims)
        require(min(shape, default=0) >= 0, f"a blob cannot be reshaped to {shape}")
        with lock:
            ArrayBlob.reshapes += shape != self.dims
            self.dims = shape
            self.data_store.reserve(self.count)
            self.diff_store.reserve(self.count)

    @property
    def data(self) -> Array:
        with lock:
            return self.data_store.array()[: self.count].reshape(self.dims)

    @property
    def diff(self) -> Array:
        with lock:
            return self.diff_store.array()[: self.count].reshape(self.dims)

    @property
    def shape(self) -> list[int]:
        return list(self.dims)

    @property
    def count(self) -> int:
        return math.prod(self.dims)

    @property
    def num(self) -> int:
        return four_axes(self.dims)[0]

    @property
    def channels(self) -> int:
        return four_axes(self.dims)[1]

    @property
    def height(self) -> int:
        return four_axes(self.dims)[2]

    @property
    def width(self) -> int:
        return four_axes(self.dims)[3]

    def read_data(self) -> Tensor:
        """The memory itself, not a copy."""
        return self._read(self.data_store)

    def read_diff(self) -> Tensor:
        return self._read(self.diff_store)

    def write_data(self, values: Tensor) -> None:
        """The blob takes the shape of the values."""
        if values.shape != self.dims:
            self.reshape(*values.shape)
        self.read_data().copy_(values.detach())
        self.data_store.pull()

    def write_diff(self, values: Tensor | float) -> None:
        self.read_diff()[...] = values
        self.diff_store.pull()

    def defer_diff(self, source: Callable[[], Tensor] | None) -> None:
        """Write what `source` gives, or zeros, but not before that is needed."""
        if self.diff_store.is_lent or self.diff_store.capacity != self.count:
            self.write_diff(source().reshape(self.dims) if source else 0)
        else:
            self.diff_store.defer(source)

    def _read(self, store: Store) -> Tensor:
        store.touch()
        store.push()
        return store.tensor[: self.count].view(self.dims)

    def __repr__(self) -> str:
        return f"<Blob of shape {self.dims}>"


class BlobVec(list[ArrayBlob]):
    def add_blob(self, *dims: int) -> None:
        self.append(ArrayBlob(*dims))

    def append(self, blob: ArrayBlob) -> None:
        self.extend([blob])

    def extend(self, blobs: Iterable[ArrayBlob]) -> None:
        super().extend(list(map(_require_blob, blobs)))

    def __setitem__(self, place: Any, given: Any) -> None:
        is_slice = isinstance(place, slice)
        super().__setitem__(
            place, list(map(_require_blob, given)) if is_slice else _require_blob(given)
        )


def _require_blob(given: object) -> Any:
    if not isinstance(given, ArrayBlob):
        raise TypeError(
            f"a layer holds blobs, not {type(given).__name__}; write into blob.data[...]"
        )
    return given
