"""Writing Python. A user's text enters code only through `identifier` and `literal`."""

import inspect
import keyword
import math
import operator
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from caffelike.layers.op import Op

_LONGEST_NAME = 48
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


class Source(str):
    """Text that is code already."""


def identifier(name: str, stand_in: str, reserved: Collection[str]) -> str:
    """Letters, digits and underscores, with a letter first. Not yet distinct from others."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    word = re.sub(r"\W+", "_", plain).strip("_")[:_LONGEST_NAME]
    if not word[:1].isalpha():
        word = f"{stand_in}_{word}".rstrip("_")
    return word + "_" if keyword.iskeyword(word) or word in reserved else word


def literal(value: Any, *, exact: bool = False) -> str:
    """Unless `exact`, a float gets the fewest digits of the same float32, as in the prototxt."""
    inner = partial(literal, exact=exact)
    match value:
        case Source():
            return str(value)
        case float() if not math.isfinite(value):
            return f'float("{value}")'
        case float():
            return repr(value) if exact else repr(float(str(np.float32(value)))).removesuffix(".0")
        case tuple():
            return f"({', '.join(map(inner, value))}{',' * (len(value) == 1)})"
        case list():
            return f"[{', '.join(map(inner, value))}]"
        case dict():
            return f"{{{', '.join(f'{inner(k)}: {inner(v)}' for k, v in value.items())}}}"
    return ascii(value)


def call(function: str, *arguments: Any, **options: tuple[Any, Any]) -> Source:
    """Each option is a value and its default, and is left out if the two are equal."""
    named = [f"{name}={literal(v)}" for name, (v, default) in options.items() if v != default]
    return Source(f"{function}({', '.join([*map(literal, arguments), *named])})")


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def is_held(op: Op) -> bool:
    """Whether the port's net holds a module for it."""
    return op.is_module and op.target not in _FUNCTIONS


def source_of(op: Op, bottoms: Sequence[str] = ()) -> Source:
    """A constructor, or a call of a function on `bottoms`. Default arguments are left out."""
    target = _FUNCTIONS.get(op.target, op.target)
    if target in _OPERATORS:
        return Source(_OPERATORS[target].join(bottoms))
    name, inputs = _name_of(target), list(bottoms)
    if getattr(Tensor, target.__name__, None) is target:
        name = f"{inputs.pop(0)}.{target.__name__}"
    elif target is torch.cat:
        inputs = [f"[{', '.join(inputs)}]"]
    options = {key: v for key, v in op.kwargs.items() if literal(v) != _default(target, key)}
    named = [f"{key}={argument(value)}" for key, value in options.items()]
    return Source(f"{name}({', '.join([*inputs, *map(argument, op.args), *named])})")


def _name_of(target: Callable[..., Any]) -> str:
    for prefix, home in ("nn", nn), ("torch", torch), ("F", F):
        if getattr(home, target.__name__, None) is target:
            return f"{prefix}.{target.__name__}"
    return target.__name__  # One of caffelike.nn, of which the port gets a copy.


def argument(value: Any) -> Source:
    if isinstance(value, Op):
        return source_of(value)
    if isinstance(value, Tensor):
        return Source(f"torch.tensor({literal(value.tolist())})")
    text = literal(value)
    is_whole = isinstance(value, float) and text.lstrip("-").isdecimal()
    return Source(f"{text}.0" if is_whole else text)  # TorchScript takes no int for a float.


def _default(target: Callable[..., Any], key: str) -> str | None:
    with suppress(ValueError, KeyError):  # torch's built-in functions have no signature.
        return literal(inspect.signature(target).parameters[key].default)
    return None
