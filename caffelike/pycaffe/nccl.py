"""`caffe.NCCL`, with which the solvers of a script's processes train one net."""

import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from caffelike.devices import CPU
from caffelike.errors import require
from caffelike.layers.arrays import ArrayBlob
from caffelike.pycaffe import process
from caffelike.solvers.distributed import ProcessGroup

if TYPE_CHECKING:
    from caffelike.pycaffe.solver import Solver

# Each holds the file through which the ranks of one uid meet, until this process ends.
_folders: list[TemporaryDirectory[str]] = []


class NCCL:
    def __init__(self, solver: "Solver", uid: str | bytes) -> None:
        rank, count = process.solver_rank(), process.solver_count()
        require(0 <= rank < count, f"the solver's rank is {rank}, but solver_count is {count}")
        blobs = (blob for layer in solver.net.params.values() for blob in layer)
        # Blobs with one param name have the same memory.
        self._blobs = list({blob.diff_store: blob for blob in blobs}.values())
        self._device = device = process.state.device
        self._group = ProcessGroup.meeting_at(os.fsdecode(uid), rank, count, device)
        if len(set(self._group.gather(device))) < count:
            self._device = CPU  # The NCCL library needs a GPU for each rank.
        if "OMP_NUM_THREADS" not in os.environ and count > 1:
            torch.set_num_threads(max(1, (os.cpu_count() or 1) // count))

    @staticmethod
    def new_uid() -> bytes:
        _folders.append(TemporaryDirectory(prefix="caffelike-"))
        return Path(_folders[-1].name, "store").as_uri().encode()

    def bcast(self) -> None:
        """Give every rank the weights of rank 0."""
        self._exchange(ArrayBlob.read_data, self._group.first, ArrayBlob.write_data)

    def average_diffs(self) -> None:
        self._exchange(ArrayBlob.read_diff, self._group.mean, ArrayBlob.write_diff)

    def _exchange(
        self,
        read: Callable[[ArrayBlob], Tensor],
        combine: Callable[[Tensor], Tensor],
        write: Callable[[ArrayBlob, Tensor], None],
    ) -> None:
        if self._group.size > 1 and self._blobs:
            flat = torch.cat([read(blob).flatten().to(self._device) for blob in self._blobs])
            parts = combine(flat).split([blob.count for blob in self._blobs])
            for blob, part in zip(self._blobs, parts, strict=True):
                write(blob, part.view(blob.dims))
