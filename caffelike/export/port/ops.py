"""An Op as source text."""

import inspect
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from caffelike.export.port.syntax import Source, literal
from caffelike.layers.op import Op

# People call these as functions, which take the same arguments.
_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    nn.ELU: F.elu,
    nn.LeakyReLU: F.leaky_relu,
    nn.ReLU: F.relu,
    nn.ReLU6: F.relu6,
    nn.Sigmoid: torch.sigmoid,
    nn.SiLU: F.silu,
    nn.Softmax: F.softmax,
    nn.Softplus: F.softplus,
    nn.Tanh: torch.tanh,
}
_OPERATORS: dict[Callable[..., Any], str] = {operator.add: " + ", operator.mul: " * "}


def is_held(op: Op) -> bool:
    """Whether the port's net holds a module for it."""
    return op.is_module and op.target not in _FUNCTIONS


def source_of(op: Op, bottoms: Sequence[str] = ()) -> Source:
    """A constructor, or a call of a function on `bottoms`. Default arguments are left out."""
    target = _FUNCTIONS.get(op.target, op.target)
    if target is operator.add and len(bottoms) > 3:  # Only a call can be wrapped.
        return Source(f"sum([{', '.join(bottoms)}])")
    if target in _OPERATORS:
        return Source(_OPERATORS[target].join(bottoms))
    name, inputs = _name_of(target), list(bottoms)
    if getattr(Tensor, target.__name__, None) is target:
        name = f"{inputs.pop(0)}.{target.__name__}"
    elif target is torch.cat:
        inputs = [f"[{', '.join(inputs)}]"]
    options = {key: _value(value) for key, value in op.kwargs.items()}
    named = [f"{key}={text}" for key, text in options.items() if text != _default(target, key)]
    return Source(f"{name}({', '.join([*inputs, *map(_value, op.args), *named])})")


def _name_of(target: Callable[..., Any]) -> str:
    for prefix, home in ("nn", nn), ("torch", torch), ("F", F):
        if getattr(home, target.__name__, None) is target:
            return f"{prefix}.{target.__name__}"
    return target.__name__  # One of caffelike.nn, of which the port gets a copy.


def _value(value: Any) -> str:
    if isinstance(value, Op):
        return source_of(value)
    if isinstance(value, Tensor):
        return f"torch.tensor({literal(value.tolist())})"
    return literal(value)


def _default(target: Callable[..., Any], key: str) -> str | None:
    with suppress(ValueError, KeyError):  # torch's built-in functions have no signature.
        return literal(inspect.signature(target).parameters[key].default)
    return None
