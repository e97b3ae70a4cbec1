"""Keeping a script's other threads and signal handlers out of a pass.

Real pycaffe holds Python's own lock during a call, so they run only between calls and within
Python layers. Ours must do the same, since a blob may be out of date in the middle of a pass.
"""

import os
import signal
import threading
import time

# `signal.getsignal` makes an enum of each answer, which would take longer than a small net's pass.
from _signal import getsignal  # type: ignore[import-not-found]
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import compress
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]
_SIGNALS = sorted(map(int, signal.valid_signals()))
# For a script in another process. Each gives what runs its handlers, if any of them waits.
SIGNAL_SOURCES: list[Callable[[], Callable[[], object] | None]] = []


class _FairLock:
    """A loop of passes would take a plain lock again before a waiting thread has woken."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting: set[int] = set()

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            self._waiting.add(threading.get_ident())
            try:
                self._lock.acquire()
            finally:
                self._waiting.discard(threading.get_ident())

    def __exit__(self, *error: object) -> None:
        self._lock.release()
        if self._waiting and not _thread.entered:
            time.sleep(1e-4)

    def forget_other_threads(self) -> None:
        self._waiting.clear()
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


class _Thread(threading.local):
    def __init__(self) -> None:
        # What ends this thread's exclusive use of the blobs.
        self.entered: ExitStack | None = None
        self.put_off: dict[int, Callable[[], object]] = {}


# One for all nets, since they share weights and the random stream.
lock, _thread = _FairLock(), _Thread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lock.forget_other_threads)


@contextmanager
def exclusive() -> Iterator[None]:
    """Other threads wait for the blobs, and signal handlers run at the end. Ctrl-C acts at once."""
    if _thread.entered:
        yield
        return
    try:
        _enter()
        yield
    finally:
        _leave()


@contextmanager
def giving_way() -> Iterator[None]:
    """Around the user's code, which may wait for a thread or a signal."""
    if not _thread.entered:
        yield
        return
    try:
        _leave()
        yield
    finally:
        _enter()


def has_signals() -> bool:
    """Whether a handler waits to be run."""
    for source in SIGNAL_SOURCES:
        if handler := source():
            _thread.put_off[0] = handler
    return bool(_thread.put_off)


def _enter() -> None:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in compress(_SIGNALS, map(callable, map(getsignal, _SIGNALS))):
                handler = getsignal(number)
                if not (handler is signal.default_int_handler or hasattr(handler, "acts_at_once")):
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, partial(_put_off, handler))
        stack.enter_context(lock)
        _thread.entered = stack.pop_all()


def _leave() -> None:
    stack, _thread.entered = _thread.entered, None
    if stack:
        stack.close()
    while _thread.put_off:
        _thread.put_off.popitem()[1]()


def _put_off(handler: _Handler, number: int, frame: FrameType | None) -> None:
    if _thread.entered:
        _thread.put_off[number] = partial(handler, number, frame)
    else:
        handler(number, frame)
