"""Rows of datasets in a list of HDF5 files, as the HDF5Data layer takes them."""

import math
import os
import zlib
from collections.abc import Sequence

import h5py
import numpy as np

from caffelike.data.batches import Share, in_parallel
from caffelike.errors import error_context, require
from caffelike.formats import hdf5
from caffelike.formats.blobs import Array, Shape, describe
from caffelike.formats.schema import LayerState
from caffelike.randomness.libc import LibcRandom
from caffelike.randomness.stream import Order

# As in Caffe, a file is loaded whole when its turn comes, unless it has more values than this.
MOST_HELD_VALUES = 1 << 29
# Single rows come from all files at once, and each DataLoader worker holds its own.
MOST_HELD_FOR_ITEMS = 1 << 27
# Threads lose more on a smaller chunk than they gain.
_LEAST_CHUNK_BYTES = 1 << 15


class _Content:
    """What a file held when its turn came. A pickle leaves out the values, and reads them anew."""

    def __init__(self, path: str, names: Sequence[str], count: int) -> None:
        self.path, self.count, self._names, self._stamp = path, count, names, _stamp(path)
        self._arrays: list[Array] | None = []

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_arrays": None}

    def __deepcopy__(self, memo: object) -> "_Content":
        return self

    def load(self) -> None:
        with error_context(self.path), hdf5.opened(self.path) as file:
            datasets = [hdf5.numbers(file, name) for name in self._names]
            require(all(len(each) == self.count for each in datasets), "its rows have changed")
            fits = sum(dataset.size for dataset in datasets) <= MOST_HELD_VALUES
            self._arrays = list(map(read_floats, datasets)) if fits else []
            self._stamp = _stamp(self.path)

    def read(self, rows: Order) -> list[Array]:
        if self._arrays is None:
            self.load()
        if self._arrays:
            return [array[rows] for array in self._arrays]
        rising, back = np.unique(rows, return_inverse=True)  # As h5py demands.
        with error_context(self.path):
            require(
                _stamp(self.path) == self._stamp,
                "it has changed while it was read, and is too large to be held in memory; "
                f"split it into files of at most {MOST_HELD_VALUES} values",
            )
            with hdf5.opened(self.path) as file:
                return [file[name][rising][back].astype(np.float32) for name in self._names]


def _stamp(path: str) -> tuple[int, int, int]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


class Rows:
    def __init__(self, files: Sequence[str], datasets: Sequence[str]) -> None:
        self._files, self._datasets = files, list(datasets)
        self.row_shapes: list[Shape] = []
        # At the start. A file may be written anew before its turn.
        self.counts = [self._inspect(file).count for file in files]
        self._ends = np.cumsum(self.counts)
        self._for_items: dict[int, _Content] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_for_items": {}}

    def _inspect(self, file: str) -> _Content:
        with error_context(file):
            with hdf5.opened(file) as content:
                shapes: list[Shape] = [
                    hdf5.numbers(content, name).shape or () for name in self._datasets
                ]
            listed = ", ".join(map(describe, shapes))
            require(
                all(shape and shape[0] == shapes[0][0] > 0 for shape in shapes),
                f"its datasets need the same number of rows, and some, but are {listed}",
            )
            self.row_shapes = self.row_shapes or [shape[1:] for shape in shapes]
            require(
                [np.prod(shape[1:]) for shape in shapes] == list(map(np.prod, self.row_shapes)),
                f"its datasets are {listed}, so its rows differ from those of {self._files[0]}",
            )
            return _Content(file, self._datasets, shapes[0][0])

    def start(self, shuffler: LibcRandom | None) -> None:
        self._shuffler = shuffler
        self._file_order = self._shuffled(np.arange(len(self._files), dtype=np.uint32))
        self._file_index = self._row_index = 0
        self._enter_file()

    def _shuffled(self, order: Order) -> Order:
        return order if self._shuffler is None else self._shuffler.shuffled(order)

    def _enter_file(self) -> None:
        self._content = self._inspect(self._files[self._file_order[self._file_index]])
        self._content.load()  # Only now, when the last file's memory is free.
        self._row_order = self._shuffled(np.arange(self._content.count, dtype=np.uint32))

    def take(self, size: int, share: Share) -> list[Array]:
        pieces, count = [], size * share.ranks
        while count:
            rows = self._row_order[self._row_index : self._row_index + count]
            if len(own := rows[(share.rank + count) % share.ranks :: share.ranks]):
                pieces.append(self._read(self._content, own))
            count -= len(rows)
            self._row_index = (self._row_index + len(rows)) % len(self._row_order)
            if not self._row_index:
                self._next_file()
        if len(pieces) == 1:
            return pieces[0]
        return [np.concatenate(parts) for parts in zip(*pieces, strict=True)]

    def _next_file(self) -> None:
        """With Caffe's very shuffles, one of which is needless, so that the draws stay in step."""
        if len(self._files) > 1:
            self._file_index = (self._file_index + 1) % len(self._files)
            if not self._file_index:
                self._file_order = self._shuffled(self._file_order)
            self._enter_file()
        self._row_order = self._shuffled(self._row_order)

    def item(self, index: int) -> list[Array]:
        """A row, counted through the files as they are listed. The position stays."""
        number = int(np.searchsorted(self._ends, index, "right"))
        file, count = self._files[number], self.counts[number]
        content = self._for_items.get(number)
        if content is None:
            content = self._inspect(file)
            require(content.count == count, f"{file}: its rows have changed")
            if self._ends[-1] * sum(map(math.prod, self.row_shapes)) <= MOST_HELD_FOR_ITEMS:
                content.load()
            self._for_items[number] = content
        row = np.array([index - self._ends[number] + count], np.uint32)
        return [array[0, ...] for array in self._read(content, row)]

    def _read(self, content: _Content, rows: Order) -> list[Array]:
        shaped = zip(content.read(rows), self.row_shapes, strict=True)
        return [array.reshape(len(rows), *shape) for array, shape in shaped]

    def state(self) -> LayerState:
        orders = [] if self._shuffler is None else [self._file_order, self._row_order]
        return LayerState(
            indices=[self._file_index, self._row_index],
            orders=[order.astype("<u4").tobytes() for order in orders],
        )

    def restore(self, indices: Sequence[int], orders: Sequence[Order]) -> None:
        changed = "its files have changed"
        require(len(indices) == 2 and indices[0] < len(self._files), changed)
        require(len(orders) == (0 if self._shuffler is None else 2), changed)
        files = np.arange(len(self._files), dtype=np.uint32)
        require(not orders or np.array_equal(np.sort(orders[0]), files), changed)
        files = orders[0] if orders else files
        file = self._files[files[indices[0]]]
        content = self._content if file == self._content.path else self._inspect(file)
        rows = np.arange(content.count, dtype=np.uint32)
        require(not orders or np.array_equal(np.sort(orders[1]), rows), changed)
        require(indices[1] < len(rows), changed)
        if content is not self._content:
            self._content = content
            content.load()
        self._file_index, self._row_index = indices
        self._file_order, self._row_order = files, orders[1] if orders else rows


def read_floats(dataset: h5py.Dataset) -> Array:
    """Inflates gzip on all cores. HDF5 itself inflates one chunk after another."""
    if not _is_plain_gzip(dataset):
        return np.asarray(dataset, np.float32)
    values, kind, shape = np.empty(dataset.shape, np.float32), dataset.dtype, dataset.chunks

    def inflate(place: tuple[slice, ...]) -> None:
        is_stored, content = dataset.id.read_direct_chunk([axis.start for axis in place])
        chunk = np.frombuffer(content if is_stored else zlib.decompress(content), kind)
        values[place] = chunk.reshape(shape)[tuple(slice(x.stop - x.start) for x in place)]

    try:
        in_parallel(inflate, list(dataset.iter_chunks()))
    except (zlib.error, OSError, RuntimeError, ValueError):
        return np.asarray(dataset, np.float32)  # It fills unwritten chunks, and words the errors.
    return values


def _is_plain_gzip(dataset: h5py.Dataset) -> bool:
    return bool(
        dataset.compression == "gzip"
        and dataset.id.get_create_plist().get_nfilters() == 1
        and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
        and np.prod(dataset.chunks) * dataset.dtype.itemsize >= _LEAST_CHUNK_BYTES
    )
