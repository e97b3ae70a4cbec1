"""The machine that a run happens on: its precision, random sources and memory."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from caffelike.devices import profile
from caffelike.errors import InputError
from caffelike.formats.schema import RandomState
from caffelike.randomness.libc import LibcRandom
from caffelike.randomness.stream import RandomStream

# While a pass is traced for the compiler, which would take minutes over loops on parts of a batch.
is_traced = ContextVar("is_traced", default=False)


def true_float32() -> AbstractContextManager[None]:
    """Switch TF32 off for a while. torch uses it for CUDA convolutions unless told not to."""
    return float32_as("ieee")


@contextmanager
def float32_as(precision: str) -> Iterator[None]:
    """How a GPU multiplies float32: "ieee" or "tf32"."""
    cudnn: Any = torch.backends.cudnn
    backends = [cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul]

    def set_all(precisions: list[str]) -> None:
        # With the older switch at odds with these, cudnn.flags() would raise in users' code.
        cudnn.allow_tf32 = precisions[0] == "tf32"
        for backend, each in zip(backends, precisions, strict=True):
            backend.fp32_precision = each

    before = [backend.fp32_precision for backend in backends]
    set_all([precision] * len(backends))
    try:
        yield
    finally:
        set_all(before)


@contextmanager
def deterministic() -> Iterator[None]:
    """Make torch use kernels that repeat themselves to the bit. On the CPU, ours always do."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        yield
    except RuntimeError as error:
        if "deterministic" not in str(error):
            raise
        raise InputError(f"--deterministic: {str(error).partition(', but')[0]}") from None
    finally:
        torch.use_deterministic_algorithms(False)


@contextmanager
def tuned_process() -> Iterator[None]:
    """Settings that reach the whole process, and so are for commands, not for the library."""
    if platform.libc_ver()[0] == "glibc":
        # Keep freed buffers in the heap: getting them back costs a page fault per 4 kB.
        trim_threshold, most_mappings, largest_unmerged = -1, -4, 1
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, -1)
        mallopt(most_mappings, 0)
        # Aligning leaves crumbs beside each buffer. Unmerged, they keep free buffers apart.
        mallopt(largest_unmerged, 0)
    threads = torch.get_num_threads()  # A tiny net gives up all but one.
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def flushing_denormals(on: bool = True) -> Iterator[None]:
    """Fading momentum ends up in denormals, which are many times slower.

    The setting is the calling thread's, and threads that start meanwhile inherit it.
    """
    before = sys.float_info.min / 2 == 0  # torch has no getter.
    torch.set_flush_denormal(on)
    try:
        yield
    finally:
        torch.set_flush_denormal(before)


class Randomness:
    """The random sources that all nets of a run share."""

    def __init__(
        self, seed: int, replay_dropout: bool | None = None, rank: int = 0, ranks: int = 1
    ) -> None:
        self.seed, self.rank, self.ranks = seed, rank, ranks
        self.stream = RandomStream(seed)
        self.libc = LibcRandom()
        self._replay_dropout = replay_dropout
        self._generator: torch.Generator | None = None

    def part_from_other_ranks(self) -> None:
        """Up to here all ranks have drawn alike: the same weights, and the same orders."""
        if self.rank:
            self.stream.reseed(int(self.stream.raw(1)[0]) + self.rank)
            self._generator = None

    def keep_mask(self, shape: Sequence[int], device: torch.device, probability: float) -> Tensor:
        """Caffe's own Dropout mask on the CPU; elsewhere, by default, one drawn on the device."""
        replays = self._replay_dropout
        if profile(device).replays_dropout if replays is None else replays:
            mask = self.stream.bernoulli(math.prod(shape), probability)
            return torch.from_numpy(mask).view(shape).to(device, non_blocking=True)
        drawn = torch.empty(shape, dtype=torch.bool, device=device)
        return drawn.bernoulli_(probability, generator=self._generator_on(device))

    def fill_uniform(self, tensor: Tensor) -> Tensor:
        return tensor.uniform_(generator=self._generator_on(tensor.device))

    def fill_normal(self, tensor: Tensor) -> Tensor:
        return tensor.normal_(generator=self._generator_on(tensor.device))

    def _generator_on(self, device: torch.device) -> torch.Generator | None:
        if device.type != "meta" and (self._generator is None or self._generator.device != device):
            self._generator = torch.Generator(device).manual_seed((self.seed + self.rank) % 2**63)
        return self._generator

    def state(self) -> RandomState:
        state = self.stream.state()
        state.libc_words.extend(self.libc.state())
        if self._generator is not None:
            state.device_generator = self._generator.get_state().numpy().tobytes()
        return state

    def restore(self, state: RandomState, device: torch.device) -> None:
        self.stream.restore(state)
        self.libc.restore(state.libc_words or LibcRandom().state())
        self._generator = None
        if state.device_generator and (generator := self._generator_on(device)):
            # It does not fit if it comes from another kind of device.
            with suppress(RuntimeError):
                generator.set_state(torch.tensor(list(state.device_generator), dtype=torch.uint8))
