"""The back end that replays a function's kernels as one CUDA graph."""

import gc
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from caffelike import glog
from caffelike.net.capture.backend import Function, preserved, replaying

_WARM_UP_RUNS = 3


def graphed(function: Function, arguments: Sequence[Tensor], state: Sequence[Tensor]) -> Function:
    device = arguments[0].device
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    graph = torch.cuda.CUDAGraph()
    for run in range(_WARM_UP_RUNS):
        with preserved([*arguments, *state]):
            side.wait_stream(main)
            with torch.cuda.stream(side):
                # The first run sets up libraries and compiled kernels, which may wait.
                is_pure = _never_waits(function, arguments) if run else bool(function(*arguments))
            main.wait_stream(side)
        if not is_pure:
            glog.note("A kernel of this net waits for the GPU, so it runs without a CUDA graph")
            return function
    # The prefetch thread goes on copying meanwhile.
    with _collector_off(), torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        results = function(*arguments)
    return replaying([graph.replay], arguments, results)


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
