"""Watching the operations that torch dispatches. That is private to torch, and so may fail."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_}


def intercepting(handle: Callable[[Any, Any, Any], Any]) -> AbstractContextManager[Any]:
    """`handle` runs in each operation's place, and gets it with its args and kwargs."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Telling Dynamo to skip this means importing it, which takes a second.

        def __torch_dispatch__(
            self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return handle(operation, args, kwargs or {})

    return Mode()  # type: ignore[no-untyped-call]


def looks_at_values(operation: Any, args: Any) -> bool:
    """After such an operation, another pass may take another way, or have other shapes."""
    if operation.overloadpacket in _INDEXING:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    tags = operation.tags
    return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags


def map_tensors(function: Callable[[Tensor], Any], nested: Any) -> Any:
    if isinstance(nested, dict):
        return {key: map_tensors(function, item) for key, item in nested.items()}
    if isinstance(nested, list | tuple):
        items = [map_tensors(function, item) for item in nested]
        return items if isinstance(nested, list) else tuple(items)
    return function(nested) if isinstance(nested, Tensor) else nested


def tensors_in(nested: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, nested)
    return found
