"""How batches of images reach the device, and what is left to do to them there."""

import os
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import partial
from threading import Event
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from caffelike.data import Image, datum
from caffelike.data.batches import Batch, Position, Reader, Share
from caffelike.data.database import Database, backends_of, record_groups
from caffelike.data.groups import decoded_groups
from caffelike.data.transform import Transform
from caffelike.devices import profile
from caffelike.errors import InputError
from caffelike.formats.blobs import Shape
from caffelike.randomness.stream import RandomStream

_VALUES_AT_ONCE = 1 << 18
# Of a database that is to be resident, so much is loaded beside each batch.
_BYTES_PER_PIECE = 1 << 21
# The rest of a card's free memory is left to the nets, which may not have reached their peak.
_RESIDENT_SHARE = 0.25
_streamed_feeds: WeakSet["StreamedFeed"] = WeakSet()


class DeviceTransform:
    """`Transform`'s arithmetic on a batch of raw images, with the same result to the bit."""

    def __init__(self, transform: Transform, device: torch.device) -> None:
        self._crop, self._scale = transform.crop, float(transform.scale)
        mean = transform.channel_means if transform.mean_image is None else transform.mean_image
        self._mean = torch.tensor(mean).to(device) if mean.size else None
        self._is_mean_image = transform.mean_image is not None

    def __call__(self, pixels: Tensor, placements: Tensor | None) -> Tensor:
        if self._is_mean_image:  # It is cropped and mirrored with the image.
            batch = self._place(self._centre(pixels), placements)
        else:  # Bytes are cheaper to move than floats.
            batch = self._centre(self._place(pixels, placements))
        return batch if self._scale == 1 else batch.mul_(self._scale)

    def _centre(self, pixels: Tensor) -> Tensor:
        if self._mean is None:
            return pixels.to(torch.float32, copy=True)
        return pixels - self._mean  # It converts the bytes in the same pass.

    def _place(self, batch: Tensor, placements: Tensor | None) -> Tensor:
        if placements is None:
            return batch
        count, channels, height, width = batch.shape
        top, left, mirrored = placements.T[:, :, None, None, None]
        across = torch.arange(self._crop or width, device=batch.device)
        if 0 < self._crop < height:
            batch = batch.gather(2, (top + across[:, None]).expand(count, channels, -1, width))
        columns = left + torch.where(mirrored > 0, across.flip(0), across)
        return batch.gather(3, columns.expand(*batch.shape[:3], -1))


class Table(NamedTuple):
    """A whole database, decoded, on the device."""

    keys: list[bytes]
    images: Tensor
    labels: Tensor


def load_table(
    database: Database, colour: bool | None, device: torch.device
) -> Iterator[Table | None]:
    """Gives None after each piece, and at last the table, if it fits and its images are alike.

    Errors are left to the reader, which reports them when their batch is due.
    """
    most_bytes = profile(device).resident_bytes
    if device.type == "cuda":
        most_bytes = int(torch.cuda.mem_get_info(device)[0] * _RESIDENT_SHARE)
    if database.opened.size > 2 * most_bytes:  # A database's pages are at least about half full.
        return
    with suppress(InputError, torch.OutOfMemoryError):
        first, _ = datum.decode(database.read(b"", 1)[0][0], database.path, colour)
        per_piece, count = _BYTES_PER_PIECE // first.nbytes + 1, 0
        if "leveldb" in backends_of(database.path):  # It can only be counted by reading it.
            for records in record_groups(database):
                count += len(records)
                if count % per_piece < len(records):
                    yield None
        if (count := count or len(database)) * first.nbytes > most_bytes:
            return
        empty = partial(torch.empty, device=device)
        pixels = empty(count, *first.shape, dtype=getattr(torch, first.dtype.name))
        table = Table([], pixels, empty(count, dtype=torch.float32))
        for records, images, labels in decoded_groups(database, colour):
            if images.dtype != first.dtype:
                return
            rows = slice(len(table.keys), len(table.keys) + len(records))
            if profile(device).streams:
                table.images[rows] = _send(np.array(images), device)
                table.labels[rows] = _send(np.array(labels, np.float32), device)
            else:  # Torch's copy would start a second set of threads, beside the net's.
                table.images.numpy()[rows], table.labels.numpy()[rows] = images, labels
            table.keys.extend(key for key, _ in records)
            if rows.stop % per_piece < len(records):
                yield None
        yield table


def _allocate(device: torch.device, shape: Shape, dtype: np.dtype[Any]) -> Image:
    """Torch reuses pinned memory, but only once the copy from it has finished."""
    if not profile(device).streams:
        return np.empty(shape, dtype)
    is_cuda = device.type == "cuda"
    return torch.empty(shape, dtype=getattr(torch, dtype.name), pin_memory=is_cuda).numpy()


def _send(array: Image, device: torch.device) -> Tensor:
    # Torch knows of a copy from its pinned memory by the tensor that owns the memory.
    tensor = array.base if isinstance(array.base, Tensor) else torch.from_numpy(array)
    tensor = tensor.pin_memory() if profile(device).streams else tensor
    return tensor.to(device, non_blocking=True)


class StreamedFeed:
    """Reads ahead on two threads in turn. For a GPU, they also copy, on a stream of their own.

    An error is raised when its batch is due.
    """

    def __init__(
        self,
        reader: Reader,
        transform: Transform,
        share: Share,
        depth: int,
        start: Position,
        device: torch.device,
    ) -> None:
        self._reader, self._depth, self._device, self.taken = reader, depth, device, 0
        self._stream = torch.cuda.Stream(device) if profile(device).streams else None
        self._finish = DeviceTransform(transform, device)
        self._ahead: deque[Future[tuple[Batch, list[Tensor], torch.cuda.Event | None]]] = deque()
        # Where the net stands; the reader runs ahead of it.
        self.position = start
        # One step of `loading` is taken beside each batch, and the last gives `table`.
        self.loading: Iterator[Table | None] = iter(())
        self.table: Table | None = None
        reader.prepare(share, partial(_allocate, device) if profile(device).raw_batches else None)
        reader.seek(start)
        self.start_worker()
        _streamed_feeds.add(self)

    def start_worker(self) -> None:
        self._worker = ThreadPoolExecutor(2, "caffelike-prefetch")
        self._was_read: Event | None = None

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
            before, self._was_read = self._was_read, Event()
            self._ahead.append(self._worker.submit(self._fetch, before, self._was_read))

    def _fetch(
        self, before: Event | None, was_read: Event
    ) -> tuple[Batch, list[Tensor], torch.cuda.Event | None]:
        with ExitStack() as stack:
            stack.callback(was_read.set)  # Also after an error.
            if self._stream is not None:
                # A thread starts on GPU 0, and would take memory there.
                torch.cuda.set_device(self._device)
                stack.enter_context(torch.cuda.stream(self._stream))
            if before:
                before.wait()
            self.table = self.table or next(self.loading, None)
            batch = self._reader.read()
            if callable(batch):
                was_read.set()
                batch = batch()
            arrays = batch.images, batch.labels, batch.placements
            tensors = [_send(array, self._device) for array in arrays if array is not None]
            return batch, tensors, None if self._stream is None else self._stream.record_event()

    def take(self) -> tuple[Tensor, Tensor, int]:
        """Images, labels, and how often the end of the data was passed."""
        self.taken += 1
        self.read_ahead()
        batch, tensors, arrival = self._ahead.popleft().result()
        self.position = batch.following
        if arrival is not None:
            self._receive(tensors, arrival)
        images, labels, *placements = tensors
        if batch.is_raw:
            images = self._finish(images, placements[0] if placements else None)
        return images, labels, batch.wraps

    def hand_over(self, table: Table) -> Table:
        """Stop reading, and make the loaded table ready for the net's stream."""
        self.seek(self.position)
        if self._stream is not None:
            self._receive([table.images, table.labels], self._stream.record_event())
        return table

    def _receive(self, tensors: list[Tensor], arrival: torch.cuda.Event) -> None:
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(arrival)
        for tensor in tensors:
            tensor.record_stream(stream)


class ResidentFeed:
    """Takes batches from a whole database that lies on the device."""

    def __init__(self, table: Table, transform: Transform, size: int, share: Share) -> None:
        self._keys, self._images, self._labels = table
        self._transform, self._size, self._share = transform, size, share
        self._finish = DeviceTransform(transform, table.images.device)
        self._index, self._stream = 0, RandomStream(0)
        self._ready: deque[tuple[Tensor, Tensor]] = deque()

    @property
    def position(self) -> Position:
        random = self._stream.state() if self._transform.is_random else None
        return Position(self._keys[self._index], transform=random)

    def seek(self, position: Position) -> None:
        self._index = bisect_left(self._keys, position.key) % len(self._keys)
        self._ready.clear()
        if position.transform is not None:
            self._stream.restore(position.transform)

    def take(self) -> tuple[Tensor, Tensor, int]:
        if not self._ready:
            self._ready.extend(self._next_batches())
        wraps, self._index = divmod(self._index + self._size * self._share.ranks, len(self._keys))
        return *self._ready.popleft(), wraps

    def _next_batches(self) -> Iterable[tuple[Tensor, Tensor]]:
        """Small batches are made several at a time, unless `position` must follow their draws."""
        (rank, ranks), device, size = self._share, self._images.device, self._size
        is_placed = self._transform.crop or self._transform.mirror
        batches = 1 if is_placed else max(1, _VALUES_AT_ONCE // (size * self._images[0].numel()))
        first, end = self._index + rank, self._index + batches * size * ranks
        chosen: slice | Tensor = slice(first, end, ranks)
        if end > len(self._keys):
            chosen = torch.arange(first, end, ranks, device=device) % len(self._keys)
        placements = None
        if is_placed:
            sizes = np.broadcast_to(self._images.shape[2:], (size, 2))
            placements = _send(self._transform.placements(sizes, self._stream), device)
        images, labels = self._finish(self._images[chosen], placements), self._labels[chosen]
        if batches == 1:
            return [(images, labels.clone())]
        # Not views: a product's last bit depends on its operands' alignment.
        split = torch.ops.aten.split_copy.Tensor
        return zip(split(images, size), split(labels, size), strict=True)


Feed = StreamedFeed | ResidentFeed


def _wait_for_all() -> None:
    """A forked DataLoader worker would find a busy thread's locks held for good, OpenCV's too."""
    for feed in list(_streamed_feeds):
        wait(feed._ahead)


def _start_workers() -> None:
    """A fork leaves the threads behind."""
    for feed in _streamed_feeds:
        feed.start_worker()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_all, after_in_child=_start_workers)
