"""Reading batches ahead, on a thread."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from caffelike.data.batches import Batch, Position, Reader
from caffelike.errors import InputError

Sent = TypeVar("Sent")
_prefetchers: WeakSet["Prefetcher[Any]"] = WeakSet()


class Prefetcher(Generic[Sent]):
    """Hands out a reader's batches in order, each with what `send` made of it on the thread.

    An error is raised when its batch is due.
    """

    def __init__(
        self, reader: Reader, depth: int, start: Position, send: Callable[[Batch], Sent]
    ) -> None:
        self._reader, self._depth, self._send = reader, depth, send
        self.start_worker()
        self._ahead: deque[Future[tuple[Batch, Sent]]] = deque()
        # Where the consumer stands; the reader runs ahead of it.
        self.position = start
        reader.seek(start)
        _prefetchers.add(self)

    def start_worker(self) -> None:
        self._worker = ThreadPoolExecutor(1, "caffelike-prefetch")

    def wait(self) -> None:
        wait(self._ahead)

    def seek(self, position: Position) -> None:
        self.wait()
        self._ahead.clear()
        try:
            self._reader.seek(position)
            self.position = position
        except InputError:
            self._reader.seek(self.position)
            raise

    def read_ahead(self) -> None:
        while len(self._ahead) < self._depth:
            self._ahead.append(self._worker.submit(self._fetch))

    def take(self) -> tuple[Batch, Sent]:
        self.read_ahead()
        batch, sent = self._ahead.popleft().result()
        self.position = batch.following
        return batch, sent

    def _fetch(self) -> tuple[Batch, Sent]:
        batch = self._reader.read()
        return batch, self._send(batch)


def _wait_for_all() -> None:
    """A forked DataLoader worker would find a busy thread's locks held for good, OpenCV's too."""
    for prefetcher in list(_prefetchers):
        prefetcher.wait()


def _start_workers() -> None:
    """A fork leaves the threads behind."""
    for prefetcher in _prefetchers:
        prefetcher.start_worker()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_all, after_in_child=_start_workers)
