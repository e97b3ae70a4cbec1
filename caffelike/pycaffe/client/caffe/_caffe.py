"""pycaffe's compiled module, as handles of the engine's objects."""

from __future__ import absolute_import

import weakref
from functools import partial

import numpy as np

from .bridge import Handle
from .layer import Layer
from .link import View, client, run
from .methods import NetMethods, SetOnce

TRAIN, TEST = 0, 1
BoolVec = DtypeVec = IntVec = LayerVec = NetVec = RawBlobVec = StringVec = list

_OLD_METHODS = ["set_device", "set_mode_cpu", "set_mode_gpu", "set_phase_test", "set_phase_train"]
for _name in _OLD_METHODS + [
    "has_nccl", "init_log", "layer_type_list", "log", "set_logging_disabled", "set_multiprocess",
    "set_random_seed", "set_solver_count", "set_solver_rank", "solver_count", "solver_rank",
]:  # fmt: skip
    globals()[_name] = partial(run, _name)


def _with(methods="", properties=""):
    """Give a class these members of the object that its `_handle` stands for."""

    def method(name):
        def forwarded(self, *arguments, **named):
            arguments = [getattr(each, "_handle", each) for each in arguments]
            return client.call("invoke", self._handle, name, arguments, named)

        return forwarded

    def getter(name):
        return property(lambda self: client.ask("get", self._handle, name))

    def decorate(kind):
        for name in methods.split():
            setattr(kind, name, method(name))
        for name in properties.split():
            setattr(kind, name, getter(name))
        return kind

    return decorate


class Blob(Handle):
    data = property(lambda self: self._view("data"))
    diff = property(lambda self: self._view("diff"))
    dims = property(lambda self: self._get("dims"))
    shape = property(lambda self: list(self.dims))
    count = property(lambda self: int(np.prod(self.dims)))
    num = property(lambda self: self._axis(0))
    channels = property(lambda self: self._axis(1))
    height = property(lambda self: self._axis(2))
    width = property(lambda self: self._axis(3))

    def _get(self, name):
        return client.cached((self.number, name), "get", self, name)

    def _axis(self, axis):
        """The engine says why a blob with more than four axes has none of these."""
        return (self.dims + (1, 1, 1, 1))[axis] if len(self.dims) <= 4 else self._get("num")

    def _view(self, part):
        return np.asarray(client.cached((self.number, part), "view", self, part))

    def reshape(self, *dims):
        if client.cache.get((self.number, "dims")) != dims:
            client.call("invoke", self, "reshape", dims)


@_with("add_blob append __delitem__")
class BlobVec(Handle):
    _handle = property(lambda self: self)

    def _items(self):
        return client.cached((self.number, "items"), "items", self)

    def __len__(self):
        return len(self._items())

    def __getitem__(self, place):
        return self._items()[place]

    def __setitem__(self, place, given):
        given = list(given) if isinstance(place, slice) else given
        client.call("invoke", self, "__setitem__", [place, given])

    def extend(self, blobs):
        self[len(self) :] = blobs


class BuiltInLayer(Handle, SetOnce):
    _read_only = ("type", "blobs")

    def __init__(self, kind, blobs):
        self.type, self.blobs = kind, blobs


class _Owner(object):
    """It owns its callbacks and arrays, since no collector could end a cycle through the engine."""

    def _add_callbacks(self, method, *callbacks):
        if isinstance(callbacks[0], NCCL):
            client.call("invoke", self._handle, method, [callbacks[0]._handle])
            return
        kept = [partial(each) for each in callbacks]
        vars(self).setdefault("_callbacks", []).extend(kept)
        client.call("add_callbacks", self._handle, method, list(map(weakref.ref, kept)))


@_with(
    "reshape _forward _backward clear_param_diffs share_with copy_from load_hdf5 save save_hdf5 "
    "_top_ids _bottom_ids _find",
    "_layer_names _blob_names",
)
class Net(NetMethods, _Owner):
    """Net(file, phase, level=0, stages=None, weights=None), or Net(file, weights, phase)."""

    def __init__(self, *arguments, **named):
        self._wrap(run("Net", *arguments, **named))

    def _wrap(self, handle):
        vars(self).update(client.ask("get_all", handle, NetMethods._read_only), _handle=handle)
        return self

    def set_input_arrays(self, data, labels):
        arrays = [np.ascontiguousarray(each, np.float32) for each in (data, labels)]
        shapes = [each.shape for each in arrays]
        arrays[1] = arrays[1].reshape(-1)
        client.call("set_input_arrays", self._handle, list(map(weakref.ref, arrays)), shapes)
        self._input_arrays = arrays

    _set_input_arrays = set_input_arrays


for _name in _OLD_METHODS:
    setattr(Net, _name, staticmethod(globals()[_name]))
for _name in ("before_forward", "after_forward", "before_backward", "after_backward"):
    setattr(Net, _name, lambda self, callback, name=_name: self._add_callbacks(name, callback))


class SolverParameter(object):
    def __init__(self, solver):
        vars(self)["_solver"] = solver

    def __getattr__(self, name):
        return getattr(client.ask("get", self._solver, "param"), name)

    def __setattr__(self, name, value):
        client.call("set_param", self._solver, name, value)


@_with("step solve apply_update snapshot restore share_weights", "iter lr")
class Solver(SetOnce, _Owner):
    _read_only = ("net", "test_nets", "param")

    def __init__(self, filename):
        self._wrap(run(self._type + "Solver", filename))

    def _wrap(self, handle):
        found = client.ask("get_all", handle, ["net", "test_nets"])
        self._handle, self.param = handle, SolverParameter(handle)
        self.net = Net.__new__(Net)._wrap(found["net"])
        self.test_nets = tuple(Net.__new__(Net)._wrap(each) for each in found["test_nets"])
        return self

    def add_callback(self, *callbacks):
        self._add_callbacks("add_callback", *callbacks)


class SGDSolver(Solver):
    _type = "SGD"


for _name in ("AdaDelta", "AdaGrad", "Adam", "Nesterov", "RMSProp"):
    globals()[_name + "Solver"] = type(_name + "Solver", (SGDSolver,), {"_type": _name})


def get_solver(filename):
    """A solver of the type that the file names."""
    handle = run("get_solver", filename)
    kind = globals()[client.ask("get", handle, "_type") + "Solver"]
    return kind.__new__(kind)._wrap(handle)


@_with("bcast")
class NCCL(object):
    new_uid = partial(run, "NCCL.new_uid")

    def __init__(self, solver, uid):
        self._handle = run("NCCL", solver._handle, uid)


@_with("start stop", "ms")
class Timer(object):
    def __init__(self):
        self._handle = run("Timer")
