"""What a CUDA graph is to a GPU, for small nets on the CPU: the same kernels, called from a list.

A small net spends its time in Python, in autograd and in making views. A tape leaves all three
out, and needs no compiler. Its results are the same to the bit.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from caffelike.net.capture.backend import Function, preserved, replaying
from caffelike.net.capture.operations import (
    aten,
    intercepting,
    looks_at_values,
    map_tensors,
    tensors_in,
)

# Common operations that torch.NAME(..., out=) or Tensor.NAME does alike, in half the time.
_BY_FUNCTION = {
    aten.mm.default, aten.addmm.default, aten.bmm.default, aten.sum.dim_IntList,
    aten._log_softmax.default, aten._log_softmax_backward_data.default,
    aten.gather.default, aten.scatter_add.default,
    aten.sigmoid.default, aten.tanh.default, aten.neg.default, aten.clamp.default,
    aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor,
}  # fmt: skip
_BY_METHOD = {
    aten.copy_.default, aten.add_.Tensor, aten.relu_.default,
    aten.clamp_.default, aten.clamp_min_.Tensor, aten.clamp_max_.Tensor,
}  # fmt: skip
_WITH_GRAD_INPUT = {
    aten.sigmoid_backward, aten.tanh_backward, aten.threshold_backward,
    aten.max_pool2d_with_indices_backward,
}  # fmt: skip
_COPYING = {aten._to_copy, aten.clone}
_READING_ONLY_SHAPES = {aten.ones_like, aten.zeros_like, aten.new_zeros, aten.new_full}
_ONLY_ALLOCATING = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}

Buffer = int  # Its address while capturing, when nothing is freed.


def _buffer(tensor: Tensor) -> Buffer:
    return tensor.untyped_storage().data_ptr()


def _buffers(nested: Any) -> set[Buffer]:
    return set(map(_buffer, tensors_in(nested))) - {0}


@dataclass(frozen=True)
class _Call:
    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def family(self) -> Any:
        return self.operation.overloadpacket

    @property
    def taken(self) -> set[Buffer]:
        return _buffers((self.args, self.kwargs))

    @property
    def made(self) -> set[Buffer]:
        """None by a view, which stays right for as long as it follows its buffer."""
        return _buffers(self.result) - self.taken

    @property
    def changed(self) -> set[Buffer]:
        if self.family is aten.native_batch_norm:  # Its schema does not tell of the statistics.
            return _buffers(self.args[3:5])
        parameters = self.operation._schema.arguments
        given = dict(zip((p.name for p in parameters), self.args, strict=False)) | self.kwargs
        written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
        return set() if torch.Tag.inplace_view in self.operation.tags else _buffers(written)

    def again(self, views: Mapping[Buffer, Sequence[Tensor]]) -> Callable[[], object]:
        name, args, kwargs = self.family.__name__, self.args, self.kwargs
        if self.operation in _BY_METHOD:
            return partial(getattr(Tensor, name), *args, **kwargs)
        if self.operation in _BY_FUNCTION:
            if self.family in (aten.mul, aten.div) and args[0].dtype == torch.float32:
                args = (args[0], _as_tensor(args[1]))  # Or each call would convert a number.
            return partial(getattr(torch, name), *args, **kwargs, out=self.result)
        if self.operation is aten.sum.default:
            return partial(torch.sum, args[0], None, **kwargs, out=self.result)
        if self.family in _WITH_GRAD_INPUT:
            return partial(self.family.grad_input, *args, **kwargs, grad_input=self.result)
        if self.family in _COPYING:
            return partial(self.result.copy_, args[0])
        anew = partial(self.operation, *args, **kwargs)
        return partial(_move_views, anew, self._followers(views)) if self.made else anew

    def _followers(self, views: Mapping[Buffer, Sequence[Tensor]]) -> list[tuple[Any, ...]]:
        return [
            (index, view, view.storage_offset(), view.shape, view.stride())
            for index, result in enumerate(_listed(self.result))
            if result is not None and _buffer(result) in self.made
            for view in views.get(_buffer(result), ())
        ]


def _as_tensor(operand: Tensor | float) -> Tensor:
    return operand if isinstance(operand, Tensor) else torch.tensor(operand, dtype=torch.float32)


def _listed(result: Any) -> Sequence[Any]:
    return (result,) if isinstance(result, Tensor) else result


def _move_views(anew: Callable[[], object], followers: Sequence[tuple[Any, ...]]) -> None:
    """Most operations make new buffers. Pointing their readers there costs less than a copy."""
    results = _listed(anew())
    for index, view, offset, shape, strides in followers:
        view.set_(results[index].untyped_storage(), offset, shape, strides)


def _needed(calls: list[_Call], results: Sequence[Tensor]) -> list[_Call]:
    """Without those whose buffers would come out the same on every pass."""
    spoiled = _buffers(results).union(*(call.changed for call in calls))
    constant: set[Buffer] = set()
    needed = []
    for call in calls:
        if call.family in _ONLY_ALLOCATING:
            continue
        varies = call.family not in _READING_ONLY_SHAPES and call.taken - constant
        if call.changed or call.made & spoiled or (call.made and varies):
            needed.append(call)
        else:
            constant |= call.made
    return needed


def taped(function: Function, arguments: Sequence[Tensor], state: Sequence[Tensor]) -> Function:
    calls: list[_Call] = []

    def note(operation: Any, args: Any, kwargs: Any) -> Any:
        # Aliases, since a tensor may be given another shape later.
        given = map_tensors(Tensor.detach, (args, kwargs))
        result = operation(*args, **kwargs)
        calls.append(_Call(operation, given[0], given[1], map_tensors(Tensor.detach, result)))
        return result

    with preserved(state), intercepting(note):
        results = function(*arguments)
    if any(looks_at_values(call.operation, call.args) for call in calls):
        return function
    calls = _needed(calls, results)
    views = defaultdict(list)
    for tensor in tensors_in([results, [(call.args, call.kwargs) for call in calls]]):
        views[_buffer(tensor)].append(tensor)
    replay = replaying([call.again(views) for call in calls], arguments, results)
    with preserved([*arguments, *state]):
        replay(*arguments)  # A call that torch has changed fails now, and not in training.
    return replay
