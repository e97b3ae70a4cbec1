"""Moving tensors into memory that an old Python can map too."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from caffelike.pycaffe.bridge import map_memory, unmap_memory

# Diffs, and the host's copies of a GPU's blobs, get new memory at every step.
_MOST_SPARE = 16
# With torch 2.11 a view is a copy that is kept level, as on a GPU.
_CAN_MOVE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


class Block(NamedTuple):
    """A part of the file. Each is mapped by itself, since `ulimit -v` forbids one huge mapping."""

    offset: int
    size: int


class SharedMemory:
    def __init__(self, file: int, on_free: Callable[[int], None]) -> None:
        self.file, self._on_free, self._end = file, on_free, 0
        self._blocks: dict[int, Block] = {}  # By address.
        self._spare: list[int] = []
        self._freed: list[int] = []  # The garbage collector adds to it at any time.

    def share(self, tensor: Tensor) -> Tensor:
        """All tensors over its storage move with it, also those that autograd has saved."""
        storage = tensor.untyped_storage()
        if not tensor.numel() or storage.data_ptr() in self._blocks:
            return tensor
        size = storage.nbytes() if _CAN_MOVE else tensor.nbytes
        buffer = (ctypes.c_char * size).from_address(address := self._allocate(size))
        weakref.finalize(buffer, self._freed.append, address)
        with torch.inference_mode(False):  # It outlives this pass.
            shared = torch.frombuffer(buffer, dtype=tensor.dtype)
        if not _CAN_MOVE:
            return shared.copy_(tensor)
        ctypes.memmove(address, storage.data_ptr(), size)
        storage._swap_data_ptr_(shared.untyped_storage())  # type: ignore[attr-defined]
        return tensor

    def place_of(self, tensor: Tensor) -> tuple[int, int, int]:
        """The offset and size of its block, and where in that it begins."""
        address = tensor.untyped_storage().data_ptr()
        return *self._blocks.get(address, (0, 0)), tensor.data_ptr() - address

    def _allocate(self, size: int) -> int:
        size += -size % mmap.PAGESIZE
        self.collect()
        for address in self._spare:
            if self._blocks[address].size == size:
                self._spare.remove(address)
                return address
        os.ftruncate(self.file, self._end + size)
        address = map_memory(self.file, self._end, size)
        self._blocks[address] = Block(self._end, size)
        self._end += size
        return address

    def collect(self, keeping: int = _MOST_SPARE) -> None:
        while self._freed:
            self._spare.append(self._freed.pop())
        while len(self._spare) > keeping:
            block = self._blocks.pop(address := self._spare.pop(0))
            with mmap.mmap(self.file, block.size, offset=block.offset) as pages:
                pages.madvise(mmap.MADV_REMOVE)
            unmap_memory(address, block.size)
            self._on_free(block.offset)

    def copy(self) -> int:
        """A new file for a fork, since shared memory is not copied on write."""
        self.collect(keeping=0)
        file = os.memfd_create("caffelike")
        os.ftruncate(file, self._end)
        for address, block in self._blocks.items():
            copy = map_memory(file, *block)
            ctypes.memmove(copy, address, block.size)
            unmap_memory(copy, block.size)
        return file

    def move_to(self, file: int) -> None:
        """At the same addresses, so that every tensor stays valid."""
        os.close(self.file)
        self.file = file
        for address, block in self._blocks.items():
            map_memory(file, *block, address)
