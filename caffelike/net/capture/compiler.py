"""The back end that compiles a function's operations with Inductor."""

from collections.abc import Sequence
from contextvars import copy_context
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from caffelike.devices import profile
from caffelike.errors import MachineError
from caffelike.net.capture.backend import Function, preserved
from caffelike.runtime import is_traced

# Beyond this many terms in a sum, or sums, a matrix product is quicker as a call of its own.
_MOST_TERMS, _MOST_SPELLED_OUT = 16, 1 << 17


def _short_product(left: Tensor, right: Tensor) -> Any:
    """Spelled out, the weight gradient of a small batch fuses with the update."""
    (rows, terms), columns = left.shape, right.shape[1]
    is_short = 0 < terms <= _MOST_TERMS and rows * columns <= _MOST_SPELLED_OUT
    if not (is_short and profile(left).cache_bound and left.dtype == torch.float32):
        return NotImplemented
    return reduce(add, (left[:, term, None] * right[term] for term in range(terms)))


class _OneByOne(TorchFunctionMode):
    """Turns a `torch._foreach_*` call into an ordinary call for each tensor.

    On a GPU, Inductor fuses such a list into one kernel, even if one part reads another's result.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.__name__.startswith("_foreach_"):
            return func(*args, **kwargs or {})
        method = getattr(Tensor, func.__name__.removeprefix("_foreach_"))
        columns = [arg if isinstance(arg, list | tuple) else [arg] * len(args[0]) for arg in args]
        return [method(*row, **kwargs or {}) for row in zip(*columns, strict=True)]


def _trace(
    function: Function, arguments: Sequence[Tensor], state: Sequence[Tensor]
) -> torch.fx.GraphModule:
    """The operations that it comes to, its backward pass included, as one flat graph."""
    from torch.fx.experimental.proxy_tensor import make_fx

    # The function reaches its state by itself. As inputs, those tensors are not taken as constants.
    def with_state(*tensors: Tensor) -> tuple[Tensor, ...]:
        is_traced.set(True)
        with _OneByOne():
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
    given, held = ([tensor.detach() for tensor in group] for group in (arguments, state))
    # Checking fixed shapes again, and calling kernels from Python, each cost a tiny net a tenth.
    options: dict[str, Any] = {"size_asserts": False, "cpp_wrapper": given[0].is_cpu}
    # With its patterns, a product plus `alpha` times a tensor, as in weight decay, loses `alpha`.
    options["pattern_matcher"] = False
    options["triton.autotune_at_compile_time"] = None  # As by default: on the first real inputs.
    try:
        from torch import _inductor

        graph = _trace(function, arguments, state)
        with torch.no_grad():
            # Unlike `compile`, this call uses Inductor's cache of whole graphs.
            result = _inductor.standalone_compile(
                graph,
                [*given, *held],
                dynamic_shapes="from_example_inputs",
                options={"config_patches": options},
            )
    except Exception as error:  # Inductor has many kinds, and no common base.
        needed = "a C++ compiler" if given[0].is_cpu else "Triton and a C compiler"
        raise MachineError(f"--compile failed. It needs {needed}. torch said: {error!r}") from None

    def replay(*new: Tensor) -> Sequence[Tensor]:
        # The kernels take the layout that they were compiled for on trust.
        laid_out = (
            tensor if tensor.stride() == own.stride() else own.copy_(tensor)
            for own, tensor in zip(given, new, strict=True)
        )
        results: Sequence[Tensor] = result(*laid_out, *held)
        return results

    return replay
