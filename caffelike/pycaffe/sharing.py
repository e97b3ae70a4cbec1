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

    def share(self, tensor: Tensor) -> None:
        """All tensors over the same storage move with it, also those that autograd has saved."""
        storage = tensor.untyped_storage()
        if storage.nbytes() and storage.data_ptr() not in self._blocks:
            address = self._allocate(storage.nbytes())
            buffer = (ctypes.c_char * storage.nbytes()).from_address(address)
            weakref.finalize(buffer, self._freed.append, address)
            shared = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
            ctypes.memmove(address, storage.data_ptr(), storage.nbytes())
            storage._swap_data_ptr_(shared)  # type: ignore[attr-defined]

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
