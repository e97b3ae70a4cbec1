"""The old Python's end of the connection to the engine, where the nets and solvers are."""

from __future__ import absolute_import

import atexit
import fcntl
import json
import os
import select
import signal
import subprocess
import sys
import threading
from functools import partial
from importlib import import_module
from multiprocessing import Pipe

import sitecustomize

from . import bridge

_builtins = import_module(int.__module__)
_GRACE_SECONDS = 5


class InputError(Exception):
    """A file, setting or blob is wrong, or asks for something unsupported."""

    __module__ = "caffelike"


class View(bridge.Handle):
    """The base of the arrays over a blob, so it lives for as long as any of them."""

    def __init__(self, blob, part, dims, dtype, offset, size, start):
        """`blob` is the number of the blob's handle."""
        address = client.address_of(offset, size) + start if size else id(self)
        self.__array_interface__ = {"shape": dims, "typestr": str(dtype), "data": (address, False)}
        client.cache[blob, part], client.cache[blob, "dims"] = self, dims


class Client(bridge.Connection):
    def __init__(self, pipe):
        bridge.Connection.__init__(self, pipe)
        self.schema, [self._memory] = bridge.read(pipe)
        _close_on_exec(pipe, self._memory)
        # The engine's answers, which hold until it does anything else.
        self.cache = {}
        self._mapped = {}

    def send(self, kind, content):
        if kind != bridge.QUESTION:
            self.cache.clear()
        bridge.Connection.send(self, kind, content)

    def cached(self, key, *question):
        found = self.cache.get(key)
        return self.alone(self._fetch, key, question) if found is None else found

    def _fetch(self, key, question):
        found = self.cache[key] = self.exchange(bridge.QUESTION, question)
        return found

    def lost(self):
        return RuntimeError("the caffelike process that held the nets has ended")

    def raise_error(self, origin, kinds, text, frames):
        if isinstance(origin, bridge.Raised):
            _raise(origin.error, origin.trace)
        known = [
            InputError if name == "InputError" else vars(_builtins).get(name) for name in kinds
        ]
        bases = tuple(kind for kind in known if kind and not issubclass(kind, UnicodeError))
        members = {"__module__": "caffelike", "__str__": lambda _: text}
        if "Exception" not in kinds:  # A host's Ctrl-C or exit, which goes back to it.
            members["remote_origin"] = origin
        raise type(kinds[0], bases, members)(text)

    def new_handle(self, introduction):
        if introduction is None:
            return bridge.Handle()
        return getattr(sys.modules["caffe._caffe"], introduction[0])(*introduction[1:])

    def message_class(self, name):
        return getattr(import_module("caffe.proto.caffe_pb2"), name.partition(".")[2])

    def address_of(self, offset, size):
        if offset not in self._mapped:
            self._mapped[offset] = bridge.map_memory(self._memory, offset, size), size
        return self._mapped[offset][0]

    def fork(self):
        """The engine forks too, and the two children get a socket and memory of their own."""
        self.exchange(bridge.CALL, ["prepare_fork"])
        descriptors, parents = self.received, list(self.signals.pending)
        try:
            child = _fork()
            if not child:
                for new, old in zip(descriptors, [self.pipe.fileno(), self._memory]):
                    os.dup2(new, old)
                _close_on_exec(self.pipe, self._memory)
                self.pid = os.getpid()
                for number in parents:
                    del self.signals.pending[number]
                for offset, (address, size) in self._mapped.items():
                    bridge.map_memory(self._memory, offset, size, address)
            return child
        finally:
            for each in descriptors:
                os.close(each)

    # The engine calls the rest.

    def unmap(self, offset):
        if offset in self._mapped:
            bridge.unmap_memory(*self._mapped.pop(offset))

    def keep(self, *views):
        """They have put themselves into the cache."""

    def log(self, text):
        try:
            os.write(2, text)
        except OSError:  # A closed terminal or pipe must not end the training.
            return

    def has_signals(self):
        """Ctrl-C acts now, and other handlers when the blobs are whole."""
        pending = self.signals.pending
        if pending.get(signal.SIGINT, [None])[0] is signal.default_int_handler:
            del pending[signal.SIGINT]
            raise KeyboardInterrupt
        return bool(pending)

    def give_way(self):
        """Handlers run at the start of every call."""

    def call_back(self, reference, *arguments):
        reference()(*arguments)

    def rows(self, reference, rows):
        return bytearray(reference()[rows].tobytes())

    def make_layer(self, *arguments):
        """Or say why there is none, so that the engine refuses the net with no traceback."""
        try:
            return sys.modules["caffe.layer"].instantiate(*arguments)
        except InputError as error:
            return str(error)

    def visit(self, layer, method, arguments):
        given = vars(layer).setdefault("_caffe_given", {})
        given[method] = arguments or given[method]
        getattr(layer, method)(*map(list, given[method]))


def run(name, *arguments, **named):
    """Call a function or a class of caffelike.pycaffe."""
    return client.call("run", name, arguments, named)


def _raise(error, trace):
    if hasattr(error, "with_traceback"):
        raise error.with_traceback(trace)
    exec("raise error, None, trace")


def _close_on_exec(*descriptors):
    for each in descriptors:
        fcntl.fcntl(each, fcntl.F_SETFD, fcntl.FD_CLOEXEC)


def _connect():
    """To the engine that has started this very process, or else to a new one."""
    ours, theirs = Pipe()
    if sitecustomize.INHERITED.get(os.getpid()):
        return type(ours)(int(sitecustomize.INHERITED[os.getpid()]))
    command = json.loads(os.environ["CAFFELIKE_ENGINE"])
    engine, pid = subprocess.Popen(command, stdin=theirs, stdout=2, close_fds=True), os.getpid()
    atexit.register(lambda: pid == os.getpid() and (engine.kill(), engine.wait()))
    theirs.close()
    return ours


def _fork():
    """The child does not ignore what a worker does, however soon a signal is sent to it."""
    mask = bridge.libc.sigblock(sum(1 << (number - 1) for number in _ignored))
    try:
        child = _plain_fork()
        while _ignored and not child:
            signal.signal(*_ignored.popitem())
        return child
    finally:
        bridge.libc.sigsetmask(mask)


def _fork_with_engine():
    # Python 2's subprocess forks only to run another program.
    is_alone = sys._getframe(1).f_globals.get("__name__") == "subprocess" or not client.is_open
    return _fork() if is_alone or client.pid != os.getpid() else client.alone(client.fork)


def work():
    """Run a host's Python layers. A signal is for the host, which may want to finish its step."""

    def ignore(number, frame):
        """Unlike SIG_IGN, this is not handed down to other programs."""

    def end_with_host():
        """Also if a layer hangs. It uses no globals, which Python 2 clears as it exits."""
        poll.poll()
        alarm()

    poll, alarm = select.poll(), partial(signal.alarm, _GRACE_SECONDS)
    poll.register(client.pipe, select.POLLHUP)
    ignore.acts_at_once = True
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        _ignored[number] = signal.signal(number, ignore)
        signal.siginterrupt(number, False)
    watcher = threading.Thread(target=end_with_host)
    watcher.daemon = True
    watcher.start()
    del sys.path[0]  # As under Caffe, the working folder is not searched.
    client.serve()


_ignored = {}
client = Client(_connect())
_plain_fork, os.fork = os.fork, _fork_with_engine
