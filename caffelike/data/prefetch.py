"""Reading batches ahead, on a thread."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Generic, TypeVar

from caffelike.data.batches import Batch, Position, Reader
from caffelike.errors import InputError

Sent = TypeVar("Sent")


class Prefetcher(Generic[Sent]):
    """Hands out a reader's batches in order, each with what `send` made of it on the thread.

    A fault is raised when its batch is due.
    """

    def __init__(
        self, reader: Reader, depth: int, start: Position, send: Callable[[Batch], Sent]
    ) -> None:
        self._reader, self._depth, self._send = reader, depth, send
        self._worker = ThreadPoolExecutor(1, "caffelike-prefetch")
        self._ahead: deque[Future[tuple[Batch, Sent]]] = deque()
        # Where the consumer stands; the reader runs ahead of it.
        self.position = start
        reader.seek(start)

    def seek(self, position: Position) -> None:
        wait(self._ahead)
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
