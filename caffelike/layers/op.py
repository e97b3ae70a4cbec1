"""A layer's torch form. The same Op is built into the module that trains, and printed by a port."""

from collections.abc import Callable, Sequence
from inspect import ismethoddescriptor
from typing import Any, Self

import torch
from torch import Tensor, nn


class Op:
    """A module's class with its constructor's arguments, or a function with the arguments that
    follow the bottoms. The target is torch's own, or from `caffelike.nn`."""

    def __init__(self, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.target, self.args, self.kwargs = target, args, kwargs
        self.before: Op | None = None

    def after(self, method: "Op") -> Self:
        """The bottom goes through a method of Tensor first, also if a user replaces the module."""
        self.before = method
        return self

    @property
    def is_module(self) -> bool:
        return isinstance(self.target, type)

    def build(self) -> nn.Module:
        args = [arg.build() if isinstance(arg, Op) else arg for arg in self.args]
        if not self.is_module:
            return Function(self.target, *args, **self.kwargs)
        module: nn.Module = self.target(*args, **self.kwargs)
        return module


class Function(nn.Module):
    """A function as a module, so that hooks and replacing work on every layer."""

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.function, self.args = function, args
        # torch 2.11 can compile a method of Tensor only if it is called by name.
        self._method = function.__name__ if ismethoddescriptor(function) else ""
        self.kwargs = {name: v for name, v in kwargs.items() if not isinstance(v, Tensor)}
        for name in kwargs.keys() - self.kwargs.keys():
            self.register_buffer(name, kwargs[name], persistent=False)

    def forward(self, *bottoms: Tensor) -> Any:
        if self._method:
            return getattr(bottoms[0], self._method)(*self.args, **self.kwargs)
        inputs = [bottoms] if self.function is torch.cat else bottoms
        return self.function(*inputs, *self.args, **self.kwargs, **self._buffers)

    def extra_repr(self) -> str:
        named = (f"{name}={value!r}" for name, value in self.kwargs.items())
        return ", ".join([self.function.__name__, *map(repr, self.args), *named])


def one_or_all(sizes: Sequence[int]) -> int | tuple[int, ...]:
    return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)


def is_tracing() -> bool:
    """Whether torch.compile, export, jit or func looks on. They get plain torch calls."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return True
    return torch._C._are_functorch_transforms_active()
