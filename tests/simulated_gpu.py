"""CPU tensors take the branches that are written for a GPU.

That shows faults in our own logic. It says nothing of CUDA's kernels, of races or of NCCL.
"""

import gc
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import _inductor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)
from torch.utils._pytree import tree_leaves, tree_map_only

from caffelike import devices
from caffelike.layers import arrays

aten = torch.ops.aten


def simulate(monkeypatch):
    monkeypatch.setitem(devices.PROFILES, "cpu", devices.PROFILES["cuda"])
    parse = devices.parse_device
    monkeypatch.setattr(
        devices, "parse_device", lambda name: parse("cpu" if "cuda" in str(name) else name)
    )
    monkeypatch.setattr(arrays, "on_host", torch.clone)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    monkeypatch.setattr(gc, "collect", lambda: 0)  # It would take most of the time.
    compile_ = _inductor.standalone_compile
    monkeypatch.setattr(
        _inductor, "standalone_compile", lambda *args, **kw: partial(launch, compile_(*args, **kw))
    )
    detector = SyncDetector()
    for name, stand_in in {
        "Stream": Stream,
        "current_stream": Stream,
        "stream": nullcontext,
        "set_device": lambda device: None,
        "synchronize": lambda device=None: None,
        "get_device_capability": lambda device=None: (9, 0),
        "graph_pool_handle": lambda: (0, 1),
        "CUDAGraph": Graph,
        "graph": lambda graph, **options: graph.capturing(),
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": detector.switch,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)


def launch(kernels, *tensors):
    """A real graph records compiled kernels like any others, but they pass the dispatcher by."""
    if not isinstance(graph := _get_current_dispatch_mode(), Graph):
        return kernels(*tensors)
    with _disable_current_modes():
        return graph.record(kernels, tensors, {})


class Stream:
    def __init__(self, device):
        self.device = device

    def record_event(self):
        return object()

    def wait_event(self, other):
        pass

    wait_stream = wait_event


def tensors_in(nested):
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def synchronizes(operation, args):
    """On a GPU, it would read a value back, or copy an array from the host."""
    if operation is aten.lift_fresh.default:
        return args[0].ndim > 0
    if operation.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operation.tags}
    )


class SyncDetector(TorchDispatchMode):
    def switch(self, mode):
        if mode:
            self.__enter__()
        else:
            self.__exit__(None, None, None)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if synchronizes(operation, args):
            raise RuntimeError("called a synchronizing CUDA operation")
        return operation(*args, **kwargs or {})


class Graph(TorchDispatchMode):
    """As on a GPU, capturing computes nothing, and a replay reuses the very same buffers."""

    @contextmanager
    def capturing(self):
        assert not gc.isenabled(), "freeing an old graph would abort the capture"
        self.calls, self.before = [], {}
        with self:
            yield
        for storage, content in self.before.values():
            storage.fill_(255) if content is None else storage.copy_(content)  # 255 gives NaN.

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not synchronizes(operation, args), f"{operation} cannot be captured"
        assert torch.Tag.nondeterministic_seeded not in operation.tags, f"{operation} draws"
        return self.record(operation, args, kwargs or {})

    def record(self, operation, args, kwargs):
        given = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        for tensor in tensors_in(given):
            if address(tensor) not in self.before:
                storage = tensor.untyped_storage()
                self.before[address(tensor)] = storage, storage.clone()
        result = operation(*args, **kwargs)
        made = {
            index: tensor.detach()
            for index, tensor in enumerate(tensors_in(result))
            if address(tensor) not in self.before
        }
        self.before |= {
            address(tensor): (tensor.untyped_storage(), None) for tensor in made.values()
        }
        if torch.Tag.inplace_view not in getattr(operation, "tags", ()):
            self.calls.append((operation, given, made))
        return result

    def replay(self):
        for operation, (args, kwargs), made in self.calls:
            results = tensors_in(operation(*args, **kwargs))
            for index, own in made.items():
                own.copy_(results[index])
