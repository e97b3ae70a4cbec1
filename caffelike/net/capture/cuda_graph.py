"""The back end that replays a function's kernels as one CUDA graph."""

import gc
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

import torch
from torch import Tensor

from caffelike import glog
from caffelike.net.capture.backend import Function, preserved, replaying

_WARM_UP_RUNS = 3


def graphed(function: Function, arguments: Sequence[Tensor], state: Sequence[Tensor]) -> Function:
    side = _side_stream(arguments[0].device)
    for run in range(_WARM_UP_RUNS):
        with preserved([*arguments, *state]), _on(side):
            if not run:  # It sets up libraries and compiled kernels, which may wait.
                function(*arguments)
            elif not _never_waits(function, arguments):
                glog.note("A kernel of this net waits for the GPU, so it runs without a CUDA graph")
                return function
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    # The prefetch thread goes on copying meanwhile.
    capturing = torch.cuda.graph(graph, pool=pool, stream=side, capture_error_mode="thread_local")
    try:
        # If CUDA rejects the capture, `capturing` does not switch back to the main stream.
        with _collector_off(), _on(side), capturing:
            results = function(*arguments)
    except Exception:
        # torch 2.11 then goes on as if capturing, and frees no memory (pytorch pull 180395).
        with suppress(AttributeError, RuntimeError):
            torch._C._cuda_endAllocateToPool(side.device.index, pool)
        raise
    return replaying([graph.replay], arguments, results)


@contextmanager
def _on(side: torch.cuda.Stream) -> Iterator[None]:
    """Also after an error the main stream waits, or restoring the state would race with kernels."""
    main = torch.cuda.current_stream(side.device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since a backward pass runs on the stream of its forward pass."""
    return torch.cuda.Stream(device)


def _never_waits(function: Function, arguments: Sequence[Tensor]) -> bool:
    """Runs it. A graph cannot hold a read-back or a copy from the host's own memory."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        function(*arguments)
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return False
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return True


@contextmanager
def _collector_off() -> Iterator[None]:
    """Freeing an old graph would abort a capture (pytorch issue 161037)."""
    gc.collect()
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
