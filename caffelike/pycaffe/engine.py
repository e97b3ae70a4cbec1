"""Our end of the connection to an old Python: its nets, solvers and blobs, and its layers."""

import builtins
import io
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe
from operator import attrgetter
from types import TracebackType
from typing import Any, NoReturn

import torch
from torch import Tensor

from caffelike import errors, pycaffe
from caffelike.formats import schema
from caffelike.formats.blobs import Array, Shape
from caffelike.layers import exclusive
from caffelike.layers.arrays import ArrayBlob, BlobVec
from caffelike.pycaffe import bridge, support
from caffelike.pycaffe.bridge import Handle
from caffelike.pycaffe.layer import Layer
from caffelike.pycaffe.net import BuiltInLayer, Net
from caffelike.pycaffe.sharing import SharedMemory

_SECONDS_BETWEEN_CHECKS = 0.05
# The engine of the script that is being served. Its Python layers run in its own process.
serving: list["Engine"] = []
_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


@dataclass(eq=False)
class _View:
    """The blob's memory counts as viewed for as long as the other end has a handle of this."""

    array: Array
    introduction: tuple[object, ...]


class Engine(bridge.Connection):
    is_patient = False  # A layer may hang.

    def __init__(self, pipe: Connection, memory: int) -> None:
        super().__init__(pipe)
        notes = self.notes
        self.memory = SharedMemory(memory, lambda offset: notes.append(("unmap", offset)))
        self._fork_pipe: tuple[Connection, Connection] | None = None
        self._is_fork, self._checked = False, 0.0
        _engines.add(self)

    def serve(self) -> None:
        """The script writes our log, since it may have led its stderr elsewhere."""
        exclusive.SIGNAL_SOURCES.append(self._check)
        serving.append(self)
        try:
            with redirect_stderr(_Log(self)):
                super().serve()
        finally:
            exclusive.SIGNAL_SOURCES.remove(self._check)
            serving.remove(self)
            self.close()

    def _check(self) -> Callable[[], object] | None:
        """In a long call: deliver the log, and learn of signals, or of the script's death."""
        if time.monotonic() - self._checked < _SECONDS_BETWEEN_CHECKS:
            return None
        self._checked = time.monotonic()
        return partial(self.call, "give_way") if self.ask("has_signals") else None

    def close(self) -> None:
        if self._is_fork:
            os._exit(0)  # What is further up the stack belongs to the parent.
        if self.is_open:
            os.close(self.memory.file)
        super().close()

    def lost(self) -> Exception:
        return errors.MachineError("the old Python that runs this code has ended")

    def raise_error(self, origin: Any, kinds: list[str], text: str, frames: Any) -> NoReturn:
        if isinstance(origin, bridge.Raised):
            raise origin.error
        known = (vars(builtins).get(name, object) for name in kinds)
        base = next((each for each in known if issubclass(each, BaseException)), Exception)
        members = {"__module__": "builtins", "__str__": lambda _: text, "remote_origin": origin}
        trace = None  # It is built of frames that have the other end's files and lines.
        for file, line, name in reversed(frames):
            if not file.startswith(os.path.dirname(__file__)):
                place = compile("here()", file, "eval").replace(co_name=name)
                trace = TracebackType(trace, eval(place, {"here": sys._getframe}), -1, line)
        plain = Exception if issubclass(base, SyntaxError | UnicodeError) else base
        code = int(text) if text.isdecimal() else text or None  # Of a SystemExit.
        raise type(kinds[0], (plain,), members)(code).with_traceback(trace)

    def send(self, kind: int, content: Any) -> None:
        if kind != bridge.QUESTION:
            self._checked = time.monotonic()
        if self.is_open:
            self.memory.collect()
        super().send(kind, content)
        if self.descriptors:
            self._fork()

    def prepare_fork(self) -> None:
        """The reply takes a socket and a copy of the memory to the other end, for its child."""
        self._fork_pipe = Pipe()
        self.descriptors = [self._fork_pipe[1].fileno(), self.memory.copy()]

    def _fork(self) -> None:
        """Right after that reply, so that both children start from the same messages."""
        (_, memory), self.descriptors = self.descriptors, []
        assert self._fork_pipe
        ours, theirs = self._fork_pipe
        theirs.close()
        child = -1
        with suppress(OSError):  # Then only the script's child finds its engine gone.
            child = os.fork()
        if child:
            ours.close()
            os.close(memory)
            threading.Thread(target=_reap, args=[child], daemon=True).start()
        else:
            bridge.ignore_signals()
            self.pipe.close()
            self.pipe, self.pid, self._is_fork = ours, os.getpid(), True
            self.memory.move_to(memory)
        self._fork_pipe = None

    def pack(self, value: Any) -> Any:
        kind = type(value)
        if kind is _View:
            return self.lend(value, (b"plain", value.introduction))
        if kind is BuiltInLayer:
            return self.lend(value, self.pack(["BuiltInLayer", value.type, value.blobs]))
        if kind is BlobVec or isinstance(value, ArrayBlob):
            return self.lend(value, self.pack(["BlobVec" if kind is BlobVec else "Blob"]))
        return super().pack(value.handle if kind is RemoteLayer else value)

    def message_class(self, name: str) -> Any:
        return support.message_class(schema.superset.FindMessageTypeByName(name))

    def make_layer(self, module: str, name: str, spec: Any) -> Layer:
        made = self.call("make_layer", module, name, spec, blobs := BlobVec())
        if isinstance(made, str):
            raise errors.InputError(made)
        return RemoteLayer(made, blobs)

    # The other end calls the rest.

    def run(self, name: str, arguments: Sequence[Any], named: dict[str, Any]) -> Any:
        return attrgetter(name)(pycaffe)(*arguments, **named)

    def get(self, owner: object, name: str) -> Any:
        return getattr(owner, name)

    def get_all(self, owner: object, names: Iterable[str]) -> dict[str, Any]:
        return {name: getattr(owner, name) for name in names}

    def set_param(self, solver: Any, name: str, value: object) -> None:
        setattr(solver.param, name, value)

    def items(self, blobs: BlobVec) -> list[ArrayBlob]:
        return list(blobs)

    def view(self, blob: ArrayBlob, part: str) -> _View:
        store = blob.data_store if part == "data" else blob.diff_store
        array = store.array(self.memory.share)
        place = self.memory.place_of(array.base)  # type: ignore[arg-type]
        return _View(array, ("View", id(blob), part, blob.dims, array.dtype.str, *place))

    def add_callbacks(self, owner: object, method: str, callbacks: Iterable[Handle]) -> None:
        getattr(owner, method)(*(partial(self.call, "call_back", each) for each in callbacks))

    def set_input_arrays(self, net: Net, arrays: Sequence[Handle], shapes: list[Shape]) -> None:
        layer = net.memory_data()
        layer.feed(*(torch.zeros(()).expand(shape) for shape in shapes))
        pairs = zip(arrays, layer.arrays, strict=True)
        layer.arrays = [_Rows(handle, like.shape) for handle, like in pairs]  # type: ignore[misc]


@dataclass
class _Rows:
    """An array of the script's. Each batch is fetched anew, since the script may write into it."""

    array: Handle
    shape: Shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Tensor:
        content = bytearray(self.array.connection.ask("rows", self.array, rows))
        return torch.frombuffer(content, dtype=torch.float32).view(-1, *self.shape[1:])


class RemoteLayer(Layer):
    """Stands for the user's layer in the old Python. A call takes along the views that it needs."""

    def __init__(self, handle: Handle, blobs: BlobVec) -> None:
        self.handle, self._caffe_blobs = handle, blobs
        self._given: dict[str, object] = {}

    def _set_phase(self, phase: int) -> None:
        self.handle.connection.notes.append(("invoke", self.handle, "_set_phase", [phase]))

    def _visit(self, method: str, part: str, *arguments: list[Any]) -> None:
        engine, blobs = self.handle.connection, dict.fromkeys([*arguments[0], *arguments[-1]])
        if part:
            engine.notes.append(("keep", *(engine.view(blob, part) for blob in blobs)))
        # The other end keeps each method's arguments, since they are nearly always the same.
        is_new = self._given.get(method) != arguments
        self._given[method] = arguments
        engine.call("visit", self.handle, method, arguments if is_new else None)

    def setup(self, bottom: list[ArrayBlob], top: list[ArrayBlob]) -> None:
        self.handle.connection.call(
            "invoke", self.handle, "__setattr__", ["param_str", self.param_str]
        )
        self._visit("setup", "", bottom, top)

    def reshape(self, bottom: list[ArrayBlob], top: list[ArrayBlob]) -> None:
        self._visit("reshape", "", bottom, top)

    def _reshape_and_forward(self, bottom: list[ArrayBlob], top: list[ArrayBlob]) -> None:
        self._visit("_reshape_and_forward", "data", bottom, top)

    def backward(self, top: list[ArrayBlob], wanted: list[bool], bottom: list[ArrayBlob]) -> None:
        self._visit("backward", "diff", top, wanted, bottom)


class _Log(io.TextIOBase):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def write(self, text: str) -> int:
        self._engine.notes.append(("log", text.encode(errors="backslashreplace")))
        self._engine._checked = -math.inf
        return len(text)


def _reap(child: int) -> None:
    with suppress(ChildProcessError):
        if child > 0:
            os.waitpid(child, 0)


def _let_go_in_fork() -> None:
    """Or a worker would outlive its host for as long as the host's fork lives."""
    for engine in _engines:
        if engine._fork_pipe is None:
            engine._is_fork = False
            engine.close()


os.register_at_fork(after_in_child=_let_go_in_fork)
