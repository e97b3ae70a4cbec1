"""HDF5Data and HDF5Output."""

import os
import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from caffelike import glog
from caffelike.data import lists
from caffelike.errors import MachineError, error_context, require
from caffelike.files import is_own, is_plain, note_own, set_aside
from caffelike.formats.blobs import Array, Shape, describe
from caffelike.formats.schema import LayerState
from caffelike.layers.base import Impure, four_axes
from caffelike.layers.sources import DataLayer, PortedDataset
from caffelike.randomness.generators import Randomness
from caffelike.randomness.stream import stored_orders


class HDF5Data(DataLayer):
    """Each top is the dataset of its name."""

    opens_data = True

    def configure(self) -> None:
        require(self.param.batch_size > 0, "hdf5_data_param.batch_size must be positive")
        require(not self.spec.HasField("transform_param"), "HDF5Data takes no transform_param")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        from caffelike.data.hdf5_rows import Rows

        with error_context("hdf5_data_param.source"):
            source = self.paths.find(self.param.source)
        glog.say("hdf5_data_layer.cpp:80", f"Loading list of HDF5 filenames from: {source}")
        names = lists.read_text(source).split()
        glog.say("hdf5_data_layer.cpp:94", f"Number of HDF5 files: {len(names)}")
        with error_context(source):
            files = self.paths.find_all(names, os.path.dirname(source))
        self.rows = Rows(files, self.spec.top)
        return [(self.param.batch_size, *shape) for shape in self.rows.row_shapes]

    def __len__(self) -> int:
        return sum(self.rows.counts)

    record_count = __len__

    def item(self, index: int) -> list[Array]:
        return self.rows.item(index)

    def start(self, randomness: Randomness, device: torch.device) -> None:
        super().start(randomness, device)
        self.rows.start(randomness.libc if self.param.shuffle else None)

    def forward(self) -> list[Tensor]:
        return [self.place(rows) for rows in self.rows.take(self.param.batch_size, self.share)]

    def ported(self) -> PortedDataset:
        options = {"datasets": list(self.spec.top), "shuffle": self.param.shuffle or None}
        return PortedDataset("HDF5Dataset", options, listed=lambda at: lists.read_text(at).split())

    def state_in(self, module: Any) -> LayerState:
        state = self.rows.state()
        state.source = self.param.source
        return state

    def restore_in(self, module: Any, state: LayerState) -> None:
        self.rows.restore(state.indices, stored_orders(state))


class HDF5Output(Impure):
    """Appends each batch to the datasets `data` and `label`. Caffe stops at the second."""

    bottom_count, top_count = (2, 2), (0, 0)

    def configure(self) -> None:
        require(self.param.file_name, "hdf5_output_param.file_name is missing")
        self.path = self.paths.output(self.param.file_name)
        self._file: Any = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy begins a file of its own, as a second net does."""
        return super().__getstate__() | {"_file": None}  # type: ignore[no-untyped-call, no-any-return]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        self.shapes = [four_axes(shape) for shape in bottoms]
        require(self.shapes[0][0] == self.shapes[1][0], "the batch sizes differ")
        return []

    def start(self, randomness: Randomness, device: torch.device) -> None:
        require(
            randomness.ranks == 1 or not self.training, "HDF5Output cannot train on several ranks"
        )

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        glog.say("hdf5_output_layer.cpp:32", f"Saving HDF5 file {self.path}")
        try:
            self._file = self._file or self._create()
            for name, shape, tensor in zip(("data", "label"), self.shapes, bottoms, strict=True):
                self._append(name, tensor.detach().reshape(shape))
            self._file.flush()
            note_own(self.path)
        except (OSError, RuntimeError) as error:
            raise MachineError(f"cannot write {self.path}: {error}") from None
        glog.say("hdf5_output_layer.cpp:37", f"Successfully saved {self.shapes[0][0]} rows")
        return []

    def _create(self) -> Any:
        import h5py

        if not (is_own(self.path) and is_plain(self.path)):  # Another net may still have it open.
            set_aside(self.path)
        file = h5py.File(self.path, "w", locking=False)
        weakref.finalize(self, self._close, file, self.path)
        return file

    @staticmethod
    def _close(file: Any, path: str) -> None:
        """Closing changes the file, which is still this process's own."""
        with suppress(OSError, RuntimeError):
            was_own = is_own(path)
            file.close()
            if was_own:
                note_own(path)

    def _append(self, name: str, batch: Tensor) -> None:
        item = tuple(batch.shape[1:])
        if name not in self._file:
            self._file.create_dataset(name, (0, *item), "f4", maxshape=(None, *item))
        dataset = self._file[name]
        require(
            dataset.shape[1:] == item,
            f"an item is now {describe(item)}, but was {describe(dataset.shape[1:])}",
        )
        start = len(dataset)
        dataset.resize(start + len(batch), axis=0)
        dataset[start:] = batch.float().cpu().numpy()
