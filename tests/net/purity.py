"""Finding out whether a layer can be captured, by watching a copy of its module.

A replay repeats torch's operations and nothing else. So a layer is pure if it runs the same ones
on every pass, and changes nothing but its parameters and buffers.
"""

import io
import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from caffelike.graph.model import Step
from caffelike.layers.dropout import SeededDropout
from caffelike.layers.indices import IndexGuard
from caffelike.net.capture.operations import aten, intercepting, looks_at_values, map_tensors
from caffelike.net.interpreter import Interpreter
from caffelike.net.module import Net
from caffelike.randomness.generators import Randomness

_LEAVING_TORCH = {"numpy", "tolist", "cpu", "__array__", "__dlpack__", "__repr__"}


class _ImpurityError(Exception):
    """Says what a layer does that a replay would not."""


def impurity(net, step, randomness):
    """What the layer does that a replay would not, or None."""
    try:
        with _without_draws(randomness, net.placement.device):
            if _try_out(net, step) != _try_out(net, step):
                raise _ImpurityError("its operations differ from pass to pass")
    except _ImpurityError as error:
        return f"needs Python on every pass: {error}"
    return None


def _try_out(net: Net, step: Step) -> list[str]:
    """The operations of a forward and a backward pass, on bottoms of ones."""
    calls = []

    def watch(operation: Any, args: Any, kwargs: Any) -> Any:
        if looks_at_values(operation, args):
            raise _ImpurityError("it looks at values")
        if torch.Tag.nondeterministic_seeded in operation.tags:
            raise _ImpurityError("it draws random numbers")
        if operation is aten.lift_fresh.default:  # torch also wraps plain numbers so.
            if args[0].ndim:
                raise _ImpurityError("it takes values from the host")
            calls.append(repr(args[0].item()))
        calls.append(repr((operation, map_tensors(Tensor.size, (args, kwargs)))))
        return operation(*args, **kwargs)

    learns = net.graph.is_train and step.runs_backward
    bottoms = [
        net.placement.new_ones(value.shape).requires_grad_(learns and wanted)
        for value, wanted in zip(step.bottoms, step.propagates, strict=True)
    ]
    with _stand_in(step) as module, torch.set_grad_enabled(learns):
        step.guard.is_captured = True
        if isinstance(module, SeededDropout):
            module.next_mask = None  # As a pass leaves it.
        leaves, before = [*bottoms, *step.learners()], _Attributes(module)
        if isinstance(module, SeededDropout) and module.training:
            module.next_mask = torch.ones_like(bottoms[0], dtype=torch.bool)
        with intercepting(watch), _StayingInTorch():
            tops = Interpreter(net.graph, {}).run_step(step, bottoms)
            _differentiate(*([t for t in group if t.requires_grad] for group in (tops, leaves)))
        if _Attributes(module).pickled != before.pickled:
            raise _ImpurityError("it changes its own attributes")
    return calls


def _differentiate(tops: list[Tensor], leaves: list[Tensor]) -> None:
    if tops and leaves:
        # Given tensors, `grad` would switch a TorchFunctionMode off for the backward pass.
        # Given the tops' gradients, it would take a second to import SymPy.
        sums = [get_gradient_edge(top.sum()) for top in tops]
        torch.autograd.grad(sums, list(map(get_gradient_edge, leaves)), allow_unused=True)


class _StayingInTorch(TorchFunctionMode):
    """These ways out dispatch no operation."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") in _LEAVING_TORCH:
            raise _ImpurityError("it takes values out of torch")
        return function(*args, **kwargs or {})


class _Attributes(pickle.Pickler):
    """All that a module holds, at any depth, but for the values of its parameters and buffers."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(file := io.BytesIO())
        self._state = set(map(id, [*module.parameters(), *module.buffers()]))
        self._alive: list[object] = []  # Or a new object might get an old one's id.
        self.dump(module)
        self.pickled = file.getvalue()

    def persistent_id(self, item: object) -> object:
        if not isinstance(item, Tensor | FunctionType | type):
            return None
        self._alive.append(item)
        if isinstance(item, Tensor) and id(item) not in self._state:
            return id(item), item.tolist()
        return id(item)


@contextmanager
def _without_draws(randomness: Randomness, device: torch.device) -> Iterator[None]:
    """Draws from the run's generators, Python's or NumPy's are taken back."""

    def states() -> tuple[Any, ...]:
        return randomness.state(), random.getstate(), pickle.dumps(np.random.get_state())

    before = states()
    try:
        yield
    finally:
        if states() != before:
            randomness.restore(before[0], device)
            random.setstate(before[1])
            np.random.set_state(pickle.loads(before[2]))
            raise _ImpurityError("it draws random numbers")


@contextmanager
def _stand_in(step):
    """For a while the step runs a copy of its module, and so leaves no trace."""
    own = step._layers, step._built, step.guard
    step._built, step.guard = deepcopy(step.module), IndexGuard()
    step._layers = nn.ModuleDict({step._key: step._built})
    try:
        yield step._built
    finally:
        step._layers, step._built, step.guard = own
