"""Recording a function of tensors once, so that later calls skip Python and autograd."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from caffelike.devices import profile
from caffelike.errors import MachineError
from caffelike.runtime import is_traced

Function = Callable[..., Sequence[Tensor]]
# Takes a function, arguments like those to come, and all other tensors that it reads or changes.
Recorder = Callable[[Function, Sequence[Tensor], Sequence[Tensor]], Function]

_WARM_UP_RUNS = 3
# Beyond this many terms in a sum, or sums, a matrix product is quicker as a call of its own.
_MOST_TERMS, _MOST_SPELLED_OUT = 16, 1 << 17


@contextmanager
def preserved(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Recording runs the function, which must leave no trace."""
    copies = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.detach().copy_(copy)


def _short_product(left: Tensor, right: Tensor) -> Any:
    """Spelled out, the weight gradient of a small batch fuses with the update."""
    (rows, terms), columns = left.shape, right.shape[1]
    is_short = 0 < terms <= _MOST_TERMS and rows * columns <= _MOST_SPELLED_OUT
    if not (is_short and profile(left).cache_bound and left.dtype == torch.float32):
        return NotImplemented
    return reduce(add, (left[:, term, None] * right[term] for term in range(terms)))


def _trace(
    function: Function, arguments: Sequence[Tensor], state: Sequence[Tensor]
) -> torch.fx.GraphModule:
    """The operations that it comes to, its backward pass included, as one flat graph."""
    from torch.fx.experimental.proxy_tensor import make_fx

    # The function reaches its state by itself. As inputs, those tensors are not taken as constants.
    def with_state(*tensors: Tensor) -> tuple[Tensor, ...]:
        is_traced.set(True)
        return tuple(function(*tensors[: len(arguments)]))

    trace = make_fx(with_state, {torch.ops.aten.mm.default: _short_product})
    with preserved([*arguments, *state]):
        graph = copy_context().run(trace, *arguments, *state)
    graph.graph.eliminate_dead_code()
    for node in graph.graph.nodes:
        if node.target is torch.ops.aten.view.default:  # Inductor may choose other layouts.
            node.target = torch.ops.aten.reshape.default
        node.meta.clear()  # Each has a fake tensor of another mode, which Inductor refuses.
    graph.recompile()
    return graph


def compiled(function: Function, arguments: Sequence[Tensor], state: Sequence[Tensor]) -> Function:
    from torch import _inductor

    graph = _trace(function, arguments, state)
    given, held = ([tensor.detach() for tensor in group] for group in (arguments, state))
    # Checking fixed shapes again, and calling kernels from Python, each cost a tiny net a tenth.
    options = {"size_asserts": False, "cpp_wrapper": given[0].is_cpu}
    try:
        with torch.no_grad():
            result = _inductor.compile(graph, [*given, *held], options)
    except Exception as error:  # Inductor has many kinds, and no common base.
        raise MachineError(
            f"--compile failed, perhaps for lack of a C++ compiler: {error}"
        ) from None

    def replay(*new: Tensor) -> Sequence[Tensor]:
        # The kernels take the layout that they were compiled for on trust.
        laid_out = (
            tensor if tensor.stride() == own.stride() else own.copy_(tensor)
            for own, tensor in zip(given, new, strict=True)
        )
        results: Sequence[Tensor] = result(*laid_out, *held)
        return results

    return replay


def cuda_graph(
    function: Function, arguments: Sequence[Tensor], state: Sequence[Tensor]
) -> Function:
    """The arguments become the graph's own, and each call writes over the last one's results."""
    device = arguments[0].device
    main, side, graph = (
        torch.cuda.current_stream(device),
        torch.cuda.Stream(device),
        torch.cuda.CUDAGraph(),
    )
    for run in range(_WARM_UP_RUNS):
        with preserved([*arguments, *state]):
            side.wait_stream(main)
            with torch.cuda.stream(side):
                # The first run sets up libraries and compiled kernels, which may wait.
                is_pure = _never_waits(function, arguments) if run else bool(function(*arguments))
            main.wait_stream(side)
        if not is_pure:
            return function
    # The prefetch thread goes on copying meanwhile.
    with _collector_off(), torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        results = function(*arguments)

    def replay(*new: Tensor) -> Sequence[Tensor]:
        for own, given in zip(arguments, new, strict=True):
            if own is not given:
                own.copy_(given)
        graph.replay()
        return results

    return replay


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


def compiled_cuda_graph(
    function: Function, arguments: Sequence[Tensor], state: Sequence[Tensor]
) -> Function:
    return cuda_graph(compiled(function, arguments, state), arguments, state)
