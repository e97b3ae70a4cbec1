"""Reading batches ahead, on a thread."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait

from caffelike.data.batches import Batch, Position, Reader
from caffelike.errors import InputError


class Prefetcher:
    """Hands out a reader's batches in order. A fault is raised when its batch is due."""

    def __init__(self, reader: Reader, depth: int, start: Position) -> None:
        self._reader, self._depth = reader, depth
        self._worker = ThreadPoolExecutor(1, "caffelike-prefetch")
        self._ahead: deque[Future[Batch]] = deque()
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

    def take(self) -> Batch:
        while len(self._ahead) < self._depth:
            self._ahead.append(self._worker.submit(self._reader.read))
        batch = self._ahead.popleft().result()
        self.position = batch.following
        return batch
