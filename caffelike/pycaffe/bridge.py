"""Calls between two Pythons over one socket. Both ends run this file, one of them perhaps in 2.7.

The ends take turns: a call is answered by its result, its error, or a call back. Plain values are
copied. Any other object stays where it is, and the other end gets a `Handle` of it.
"""

from __future__ import absolute_import

import ctypes
import errno
import fcntl
import marshal
import mmap
import os
import sys
import threading
import traceback
import weakref
from collections import OrderedDict, deque
from itertools import compress
from multiprocessing import reduction

import numpy as np
from google.protobuf.message import Message

MYPY = False
if MYPY:
    import signal
    from collections.abc import Callable, Sequence
    from typing import Any
else:
    # Python 3 makes an enum of each answer, which would take longer than a call.
    signal = __import__("signal" if bytes is str else "_signal")

CALL, QUESTION, _RESULT, _ERROR = range(4)
_IS_2 = sys.version_info[0] == 2
_STRAYS = "strict" if _IS_2 else "surrogateescape"
_PLAIN = {type(None), bool, int, type(2**64), float} | ({str} if _IS_2 else set())
_TEXT = (str, type(b"".decode()))
_SIGNALS = range(1, signal.NSIG)
USERS_SIGNALS = [
    getattr(signal, "SIG" + name) for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2")
]
# Scripts set these after we have started, and before their `import caffe`.
_VARIABLES = (b"GLOG_minloglevel", b"CUDA_VISIBLE_DEVICES", b"CUDA_DEVICE_ORDER")


class Handle(object):
    """An object of the other end, which keeps it for as long as this one lives."""

    connection = number = None  # type: Any

    def __reduce_ex__(self, protocol):
        # type: (object) -> Any
        raise TypeError("what lives in another process cannot be copied or pickled")


class _Reference(weakref.ref):  # type: ignore[type-arg]
    """It counts how often its handle has arrived, since a release can cross the next loan."""

    number = arrivals = 0


class _Signals(object):
    """Puts the handlers off, since one could raise in mid-message, or make a call of its own."""

    def __init__(self, is_patient):
        # type: (bool) -> None
        self._is_patient = is_patient
        self._handlers = {}  # type: dict[int, Any]
        self.pending = {}  # type: dict[int, Any]

    def hold(self):
        # type: () -> None
        for number in compress(_SIGNALS, map(callable, map(signal.getsignal, _SIGNALS))):
            handler = signal.getsignal(number)
            if handler != self._note and not hasattr(handler, "acts_at_once"):
                self._handlers[number] = handler  # First, since the signal may come at once.
                try:
                    signal.signal(number, self._note)
                except ValueError:  # Handlers run only in the main thread, and this is another.
                    self._handlers.clear()
                    return

    def _note(self, number, frame):
        # type: (int, Any) -> None
        if number in self.pending and not self._is_patient:
            self._handlers[number](number, frame)
        self.pending[number] = self._handlers[number], frame

    def release(self):
        # type: () -> None
        # Ctrl-C's is the last, so that it cannot raise before the others are back.
        for number in sorted(self._handlers, reverse=True):
            signal.signal(number, self._handlers[number])
        self._handlers.clear()
        if self.pending:
            number, (handler, frame) = self.pending.popitem()
            try:
                handler(number, frame)
            finally:
                self.release()


class Connection(object):
    """The other end calls a subclass's methods by their names."""

    # Otherwise a signal that comes twice acts at once, and an exception of its ends the connection.
    is_patient = True

    def __init__(self, pipe):
        # type: (Any) -> None
        """`pipe` is an end of a `multiprocessing.Pipe`."""
        self.pipe, self.pid, self.is_open = pipe, os.getpid(), True
        # Calls that need no answer. They go with the next message, and any thread may add one.
        self.notes = deque()  # type: deque[tuple[Any, ...]]
        # These go with the next message.
        self.descriptors = []  # type: list[int]
        self.messages, self.has_hung_up = 0, False
        self._lock = threading.Lock()
        self._turn, self._depth = threading.Condition(self._lock), 0
        self._lent = {}  # type: dict[int, list[Any]]
        self._handles = {}  # type: dict[int, _Reference]
        self._dead = []  # type: list[_Reference]
        self._surroundings = []  # type: list[Any]

    def call(self, *request):
        # type: (*Any) -> Any
        """The name of a method of the other end, and its arguments."""
        return self.alone(self.exchange, CALL, request)

    def ask(self, *request):
        # type: (*Any) -> Any
        """A call that changes nothing. The other end lets no thread or handler in meanwhile."""
        return self.alone(self.exchange, QUESTION, request)

    def serve(self):
        # type: () -> None
        """Answer calls until the other end has gone."""
        try:
            self.alone(self.exchange, None, None)
        except Exception:
            if not self.has_hung_up:
                raise

    def alone(self, action, *arguments):
        # type: (Callable[..., Any], *Any) -> Any
        if self.pid != os.getpid():
            raise RuntimeError("a forked process cannot reach its parent's other Python")
        signals = _Signals(self.is_patient)
        try:
            signals.hold()
            with self._lock:
                self.signals = signals
                return action(*arguments)
        finally:
            signals.release()

    def exchange(self, kind, content):
        # type: (int | None, Any) -> Any
        if not self.is_open:
            raise self.lost()
        self._depth += 1
        try:
            if kind is not None:
                self.send(kind, content)
            kind, content = self._receive()
            while kind in (CALL, QUESTION):
                kind, content = self._answer(kind, content)
                self.send(kind, content)
                del content  # It may be an object that the next message releases.
                kind, content = self._receive()
        except BaseException as error:
            self.close()
            self.has_hung_up = isinstance(error, (EOFError, EnvironmentError))
            if not self.has_hung_up:
                raise
        finally:
            self._depth -= 1
            if self._depth:
                self._turn.notify_all()
        if not self.is_open:
            raise self.lost()
        if kind == _ERROR:
            self.raise_error(*content)
        return content

    def _answer(self, kind, request):
        # type: (int, Sequence[Any]) -> tuple[int, Any]
        """The user's code may wait for a thread or a signal that makes calls of its own."""
        signals, depth = self.signals, self._depth
        if kind == CALL:
            self._lock.release()
        try:
            if kind == CALL:
                signals.release()
            answer = _RESULT, getattr(self, request[0])(*request[1:])
            signals.hold()
        except:  # noqa: E722  In Python 2, an instance of any old-style class can be raised.
            signals.hold()
            answer = _ERROR, _describe(*sys.exc_info())
        if kind == CALL:
            self._lock.acquire()
            while self._depth > depth:  # The other end is busy with another thread's call.
                self._turn.wait()
            self.signals = signals
        return answer

    def raise_error(self, origin, kinds, text, frames):
        # type: (Any, list[str], str, list[tuple[str, int, str]]) -> None
        raise NotImplementedError

    def lost(self):
        # type: () -> Exception
        """What a call raises once the other end has gone."""
        raise NotImplementedError

    def close(self):
        # type: () -> None
        if self.is_open:
            self.is_open = False
            self.pipe.close()
            self._lent.clear()

    def send(self, kind, content):
        # type: (int, Any) -> None
        if not self.is_open:  # A call further in has found that out.
            raise EOFError
        packed = self.pack(content)
        surroundings = _surroundings() if kind == CALL else self._surroundings
        if surroundings != self._surroundings:
            self._surroundings = surroundings
            self.notes.append(("follow", surroundings))
        notes, released = [], []
        while self.notes:
            notes.append(self.pack(list(self.notes.popleft())))
        while self._dead:
            dead = self._dead.pop()
            released.append((dead.number, dead.arrivals))
            if self._handles.get(dead.number) is dead:
                del self._handles[dead.number]
        self.messages += 1
        write(self.pipe, (kind, packed, notes, released), self.descriptors)

    def _receive(self):
        # type: () -> tuple[int, Any]
        (kind, packed, notes, released), self.received = read(self.pipe)
        content = self.unpack(packed)
        for note in map(self.unpack, notes):
            getattr(self, note[0])(*note[1:])
        for number, arrivals in released:  # Last, since the rest of the message may name them.
            self._lent[number][1] -= arrivals
            if not self._lent[number][1]:
                del self._lent[number]
        return kind, content

    def follow(self, surroundings):
        # type: (list[Any]) -> None
        if surroundings[0] and os.path.isdir(surroundings[0]):
            os.chdir(surroundings[0])
        for name, value in zip(_VARIABLES, surroundings[1:]):
            if value is not None:
                os.environ[name.decode()] = value
        self._surroundings = _surroundings()

    def pack(self, value):
        # type: (Any) -> Any
        """Text travels as bytes, and a tuple holds the name of a form and its content."""
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is list or kind is tuple:
            items = [item if type(item) in _PLAIN else self.pack(item) for item in value]
            return items if kind is list else (b"tuple", items)
        if isinstance(value, Handle):
            return b"yours", value.number
        if isinstance(value, _TEXT):
            return bytes(value) if isinstance(value, bytes) else value.encode("utf-8", _STRAYS)
        if isinstance(value, (bytes, bytearray)):
            return b"plain", bytes(value)
        if isinstance(value, dict):
            return b"dict", self.pack(list(map(list, value.items())))
        if kind is slice:
            return b"slice", self.pack([value.start, value.stop, value.step])
        if isinstance(value, (np.generic, np.ndarray)) and value.size == 1:
            return self.pack(value.item())
        if isinstance(value, Message):
            name = self.pack(value.DESCRIPTOR.full_name)
            return b"message", (name, value.SerializePartialToString())
        if isinstance(value, int):
            return int(value)
        if hasattr(kind, "__fspath__"):
            return self.pack(value.__fspath__())
        return self.lend(value, None)

    def lend(self, value, introduction):
        # type: (Any, Any) -> Any
        """The other end's `new_handle` gets the introduction, which is packed already."""
        loan = self._lent.setdefault(id(value), [value, 0])
        loan[1] += 1
        return b"mine", (id(value), introduction)

    def unpack(self, value):
        # type: (Any) -> Any
        kind = type(value)
        if kind is list:
            return [item if type(item) in _PLAIN else self.unpack(item) for item in value]
        if kind is not tuple:
            return value.decode("utf-8", _STRAYS) if kind is bytes and not _IS_2 else value
        form, content = value
        if form == b"yours":
            return self._lent[content][0]
        if form == b"mine":
            return self._handle(content[0], self.unpack(content[1]))
        if form == b"message":
            return self.message_class(self.unpack(content[0])).FromString(content[1])
        return content if form == b"plain" else _FORMS[form](self.unpack(content))

    def _handle(self, number, introduction):
        # type: (int, Any) -> Handle
        reference = self._handles.get(number)
        handle = reference and reference()  # type: Any
        if reference is None or handle is None:
            handle = self.new_handle(introduction)
            handle.connection, handle.number = self, number
            reference = self._handles[number] = _Reference(handle, self._dead.append)
            reference.number = number
        reference.arrivals += 1
        return handle  # type: ignore[no-any-return]

    def new_handle(self, introduction):
        # type: (Any) -> Handle
        return Handle()

    def message_class(self, name):
        # type: (str) -> Any
        raise NotImplementedError

    def invoke(self, owner, name, arguments=(), named=()):
        # type: (Any, str, Sequence[Any], Any) -> Any
        return getattr(owner, name)(*arguments, **dict(named))


class Raised(object):
    def __init__(self, error, trace):
        # type: (BaseException, Any) -> None
        self.error, self.trace = error, trace


def _describe(kind, error, trace):
    # type: (Any, Any, Any) -> tuple[Any, ...]
    """An error that only passes through goes home as the very object that was raised."""
    frames = [tuple(frame)[:3] for frame in traceback.extract_tb(trace)]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        frames.append((error.filename, error.lineno, "<module>"))
    kinds = [each.__name__ for each in getattr(kind, "__mro__", [kind])]
    text = "".join(traceback.format_exception_only(kind, error)).partition(kinds[0] + ": ")[2]
    return getattr(error, "remote_origin", None) or Raised(error, trace), kinds, text[:-1], frames


_FORMS = {b"tuple": tuple, b"dict": OrderedDict, b"slice": lambda parts: slice(*parts)}  # type: Any


def _surroundings():
    # type: () -> list[Any]
    try:
        folder = os.getcwd()
    except OSError:  # It has been deleted.
        folder = ""
    values = map(libc.getenv, _VARIABLES)  # os.environ is slow to find that one is not set.
    return [folder] + [None if value is None else value.decode("latin-1") for value in values]


def ignore_signals():
    # type: () -> None
    """For an engine that is there for one script only, and ends with it."""
    for number in USERS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def write(pipe, message, descriptors):
    # type: (Any, Any, Sequence[int]) -> None
    pipe.send_bytes(marshal.dumps((message, len(descriptors)), 0))
    for each in descriptors:
        _pass_descriptor(reduction.send_handle, pipe, each, None)


def read(pipe):
    # type: (Any) -> tuple[Any, list[int]]
    message, count = marshal.loads(pipe.recv_bytes())
    return message, [_pass_descriptor(_receive_descriptor, pipe) for _ in range(count)]


def _receive_descriptor(pipe):
    # type: (Any) -> int
    if not _IS_2:
        pipe.poll(None)  # Or the script's default timeout for sockets would limit the wait.
    return reduction.recv_handle(pipe)


def _pass_descriptor(action, pipe, *arguments):
    # type: (Callable[..., Any], Any, *Any) -> Any
    while True:
        try:
            return action(pipe, *arguments)
        except OSError as error:
            if error.errno != errno.EINTR:  # Python 2 gives up when a signal comes.
                raise
        finally:
            fcntl.fcntl(pipe, fcntl.F_SETFL, 0)  # A default timeout for sockets has unblocked it.


def map_memory(memory, offset, size, address=None):
    # type: (int, int, int, int | None) -> int
    """At `address`, in place of what is there. Python's mmap would keep a descriptor for each."""
    flags = mmap.MAP_SHARED | (_MAP_FIXED if address else 0)
    found = libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, memory, offset)
    if found == -1:
        raise MemoryError("{} bytes of blobs cannot be shared".format(size))
    return int(found)


def unmap_memory(address, size):
    # type: (int, int) -> None
    libc.munmap(address, size)


_MAP_FIXED, libc = 0x10, ctypes.CDLL(None)
libc.getenv.restype = ctypes.c_char_p
libc.mmap.restype = ctypes.c_long
libc.mmap.argtypes = [ctypes.c_void_p] + [ctypes.c_long] * 5
libc.munmap.argtypes = [ctypes.c_long] * 2
