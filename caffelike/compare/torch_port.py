"""Following a module's pass, call by call."""

import inspect
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from caffelike import glog
from caffelike.compare.trace import MIXING, Call, Edits, Trace, Weight, leaves
from caffelike.errors import InputError, error_context, require
from caffelike.export.agreement import forget_state
from caffelike.layers.user_code import user_code
from caffelike.net.checkpoints import read_state_dict
from caffelike.tables import brief

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
# Of the functions that are written in C++, and so have no signature.
_ARGUMENTS = {
    "conv": "input weight bias stride padding dilation groups",
    "conv_transpose": "input weight bias stride padding",
    "linear": "input weight bias",
    "addmm": "bias input weight",
    "matmul": "input weight",
    "mm": "input weight",
    "embedding": "weight input",
    "batch_norm": "input weight bias running_mean running_var training momentum eps cudnn_enabled",
    "prelu": "input weight",
    "dropout": "input p training",
}


class TorchPort:
    def __init__(self, module: nn.Module) -> None:
        require(
            not any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()),
            "the calls inside TorchScript cannot be followed; give the module as it was before "
            "scripting, or an ONNX file of it",
        )
        self.module: nn.Module = getattr(module, "_orig_mod", module)  # Inside torch.compile.
        if isinstance(self.module, nn.DataParallel):
            self.module = self.module.module
        self.dtype = next((x.dtype for x in module.parameters() if x.is_floating_point()), None)
        self.device = next((x.device for x in module.parameters()), None)
        self.input_names = list(inspect.signature(self.module.forward).parameters)

    def trace(
        self, inputs: Sequence[Tensor], edits: Edits, through: Callable[..., Any] | None = None
    ) -> Trace:
        """`through` is called in the module's place.

        In training mode Dropout is recorded but not done, as its masks cannot be Caffe's.
        """
        given = [x.to(self.device, self.dtype, copy=True) for x in inputs]
        if any(map(nn.parameter.is_lazy, self.module.parameters())):
            with suppress(Exception):  # The traced pass will meet it again.
                self.module(*(x.clone() for x in given))
        forget_state(self.module)
        recorder = _Recorder(self.module, given, edits)
        trace = recorder.trace
        try:
            # torch's warnings would name our own line as the caller.
            with user_code("the port"), warnings.catch_warnings(action="ignore"), recorder:
                trace.result = (through or self.module)(*given)
        except Exception as error:
            trace.error = error
        trace.returned = [recorder.call_of(x) for x in _tensors(trace.result)]
        return trace

    def load(self, state: Mapping[str, Tensor] | str | os.PathLike[str]) -> None:
        with error_context("state" if isinstance(state, Mapping) else os.fspath(state)):
            given = state if isinstance(state, Mapping) else read_state_dict(os.fspath(state))
            try:
                missing, unused = self.module.load_state_dict(given, strict=False)
            except RuntimeError as error:
                raise InputError(" ".join(str(error).split())) from None
            missing = [key for key in missing if not key.endswith("num_batches_tracked")]
            require(not missing, f"it lacks {brief(', '.join(missing))}")
            if unused:
                glog.warn(f"The port has no place for {brief(', '.join(unused))}")

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """The module gets its weights, buffers, gradients, modes and recurrent state back."""
        tensors = chain(self.module.parameters(), self.module.buffers())
        known = (x for x in tensors if not nn.parameter.is_lazy(x))
        saved = [(x, x.detach().clone(), x.grad, x.requires_grad) for x in known]
        modes = {part: part.training for part in self.module.modules()}
        buffers = {part: dict(part._buffers) for part in modes}  # A pass may assign new ones.
        carried = {part: copy(part.carried) for part in modes if "carried" in vars(part)}
        try:
            yield
        finally:
            for tensor, values, gradient, learns in saved:
                tensor.detach().copy_(values)
                tensor.requires_grad_(learns).grad = gradient
            for part, mode in modes.items():
                part.training = mode
                part._buffers.update(buffers[part])
            for part, state in carried.items():
                part.carried = state


class _Recorder(TorchFunctionMode):
    def __init__(self, module: nn.Module, inputs: Sequence[Tensor], edits: Edits) -> None:
        super().__init__()
        self._edits = edits
        self.trace, self._is_training = Trace(), module.training
        self._names = {id(part): name for name, part in module.named_modules()}
        stored = chain(module.named_parameters(), module.named_buffers())
        self._stored = {_memory(x): {name: x} for name, x in stored if x.is_floating_point()}
        self._stored.pop(0, None)
        # For each living tensor, the call that wrote it last, or the weights that it is made of.
        self._calls: Any = WeakIdKeyDictionary()
        self._derived: Any = WeakIdKeyDictionary()
        for tensor in inputs:
            self._add(Call("input", [], tensor, place="the input"))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = re.sub(r"(?<=conv)\dd$|(?<=transpose)\dd$", "", func.__name__.strip("_"))
        if self._is_training and "dropout" in name and args:
            result = args[0]
        elif self._is_training and name == "batch_norm":  # Each pass needs the same statistics.
            result = func(**_bind(func, name, args, kwargs) | {"momentum": 0.0})
        else:
            result = func(*args, **kwargs)
        outputs = _tensors(args[0] if name == "setitem" else result)
        calls, position = self.trace.calls, len(self.trace.calls)
        if outputs:
            self._record(name, _bind(func, name, args, kwargs), outputs)
        if position in self._edits and position < len(calls) and isinstance(result, Tensor):
            call = calls[position]
            call.output = self._edits[position](call)
            edited = call.output.to(result, copy=True, memory_format=torch.contiguous_format)
            is_in_place = any(result is x for x in args)
            result = result.copy_(edited) if is_in_place else edited
            self._calls[result] = call
        return result

    def _record(self, name: str, arguments: dict[str, Any], outputs: list[Tensor]) -> None:
        given = [(key, x) for key, value in arguments.items() for x in _tensors(value)]
        weights = {key: weight for key, x in given if (weight := self._weight(x))}
        inputs = [self._calls[x] for _, x in given if x in self._calls]
        if name in MIXING and not inputs and "input" in arguments.keys() - weights.keys():
            inputs = [self.call_of(arguments["input"])]
        if not inputs:
            sources = {key: x for weight in weights.values() for key, x in weight.sources.items()}
            self._derived.update((x, sources) for x in outputs)
            return
        settings = {key: value for key, value in arguments.items() if not _tensors(value)}
        place = self._place(name)
        for tensor in outputs:
            if _memory(tensor) not in self._stored:  # As from weight.expand_as(x).
                call = self._add(Call(name, inputs, tensor, weights, settings, place))
                if tensor._base is not None and tensor is given[0][1]:  # In place, on a slice.
                    whole = [self._calls[tensor._base]] if tensor._base in self._calls else []
                    self._add(Call("copy", [*whole, call], tensor._base, place=place))

    def _add(self, call: Call) -> Call:
        self._calls[call.output] = call
        self._derived.pop(call.output, None)
        call.output = _snapshot(call.output)
        self.trace.calls.append(call)
        return call

    def call_of(self, tensor: Tensor) -> Call:
        """The call that gave the values which the tensor holds now."""
        call: Call | None = self._calls.get(tensor)
        if call is None:  # It has been through NumPy.
            return self._add(Call("tensor", self.trace.calls[-1:], tensor, place="a tensor"))
        now = _snapshot(tensor)
        if now.shape == call.output.shape and now.allclose(call.output, 0, 0, equal_nan=True):
            return call
        place = f"an edit through .data, a view or NumPy, after {call.place}"
        return self._add(Call("edit", [call], tensor, place=place))

    def _weight(self, tensor: Tensor) -> Weight | None:
        if sources := self._stored.get(_memory(tensor)):
            return Weight(tensor.detach(), sources)
        sources = self._derived.get(tensor)
        return Weight(tensor.detach(), sources, is_view=False) if sources else None

    def _place(self, name: str) -> str:
        """The innermost module that is running, and the innermost line of the user's."""
        frame: Any = sys._getframe()
        what, line = "", ""
        while frame and not (what and line) and frame.f_code is not TorchPort.trace.__code__:
            path, owner = frame.f_code.co_filename, frame.f_locals.get("self")
            is_users = not path.startswith((_OURS, _TORCH))
            if not what and id(owner) in self._names:
                label = self._names[id(owner)]
                if is_users or line:
                    what = f"{name} in {label}" if label else name
                else:
                    what = f"{label}: {type(owner).__name__}({owner.extra_repr()})".lstrip(": ")
            if is_users and not line:
                line = f", at {path.removeprefix(os.getcwd() + os.sep)}:{frame.f_lineno}"
            frame = frame.f_back
        return (what or name) + line


def _bind(func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    if inspect.isfunction(func) and name != "matmul":
        names = list(func.__code__.co_varnames[: func.__code__.co_argcount])
    else:
        names = _ARGUMENTS.get(name, "").split()
    names += map(str, range(len(names), len(args)))
    return dict(zip(names, args, strict=False)) | kwargs


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in leaves(tree) if isinstance(x, Tensor) and x.is_floating_point()]


def _snapshot(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float32, copy=True)


def _memory(tensor: Tensor) -> int:
    return 0 if nn.parameter.is_lazy(tensor) else tensor.untyped_storage().data_ptr()
