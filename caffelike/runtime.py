"""The machine that a run happens on: its precision, threads and memory."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from caffelike.errors import InputError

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
def cudnn_benchmark() -> Iterator[None]:
    """Let cuDNN choose by timing. torch keeps the choice for each shape, also after this ends."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def is_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic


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


def flushes_denormals() -> bool:
    """torch has no getter."""
    return sys.float_info.min / 2 == 0


@contextmanager
def flushing_denormals(on: bool = True) -> Iterator[None]:
    """Fading momentum ends up in denormals, which are many times slower.

    The setting is the calling thread's, and threads that start meanwhile inherit it.
    """
    before = flushes_denormals()
    torch.set_flush_denormal(on)
    try:
        yield
    finally:
        torch.set_flush_denormal(before)


# A forked child would wait for good for its parent's OpenMP threads. Once they are ended, each
# process starts its own when it needs them.
if os.name == "posix" and (_pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
    _OMP_PAUSE_SOFT = 1
    os.register_at_fork(before=partial(_pause, _OMP_PAUSE_SOFT))
