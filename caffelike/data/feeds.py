"""How batches of images reach the device, and what is left to do to them there."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from caffelike.data.batches import Batch, Position, Reader, Share
from caffelike.data.prefetch import Prefetcher
from caffelike.data.resident import Table
from caffelike.data.transform import Transform
from caffelike.devices import profile
from caffelike.randomness.stream import RandomStream

_VALUES_AT_ONCE = 1 << 18


class Feed(Protocol):
    @property
    def position(self) -> Position:
        """After the last batch that was taken."""

    def seek(self, position: Position) -> None: ...

    def take(self) -> tuple[Tensor, Tensor, int]:
        """Images, labels, and how often the end of the data was passed."""


class DeviceTransform:
    """`Transform`'s arithmetic on a batch of whole images, with the same result to the bit."""

    def __init__(self, transform: Transform, device: torch.device) -> None:
        self._crop, self._scale = transform.crop, float(transform.scale)
        mean = transform.channel_means if transform.mean_image is None else transform.mean_image
        self._mean = torch.tensor(mean).to(device) if mean.size else None

    def __call__(self, pixels: Tensor, placements: Tensor | None) -> Tensor:
        batch = pixels.to(torch.float32, copy=True)
        if self._mean is not None:
            batch -= self._mean
        if placements is not None:
            top, left, mirrored = placements.T[:, :, None]
            down, across = (
                torch.arange(self._crop or size, device=batch.device) for size in batch.shape[2:]
            )
            rows, columns = top + down, left + torch.where(mirrored > 0, across.flip(0), across)
            items = torch.arange(len(batch), device=batch.device)[:, None, None]
            batch = batch[items, :, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)
            batch = batch.contiguous()  # As `Transform` leaves it, so that sums run in its order.
        return batch if self._scale == 1 else batch.mul_(self._scale)


class StreamedFeed:
    """Reads ahead on a thread. For a GPU, that thread also copies, on a stream of its own."""

    def __init__(
        self,
        reader: Reader,
        transform: Transform,
        depth: int,
        start: Position,
        device: torch.device,
    ) -> None:
        self._device, self.taken = device, 0
        self._stream = torch.cuda.Stream(device) if profile(device).streams else None
        self._finish = DeviceTransform(transform, device)
        self._batches = Prefetcher(reader, depth, start, self._send)

    @property
    def position(self) -> Position:
        return self._batches.position

    def seek(self, position: Position) -> None:
        self._batches.seek(position)

    def read_ahead(self) -> None:
        self._batches.read_ahead()

    def _send(self, batch: Batch) -> tuple[list[Tensor], torch.cuda.Event | None]:
        arrays = [
            batch.images,
            batch.labels,
            *([] if batch.placements is None else [batch.placements]),
        ]
        tensors = list(map(torch.from_numpy, arrays))
        if self._stream is None:
            return tensors, None
        torch.cuda.set_device(
            self._device
        )  # A thread starts on GPU 0, and would take memory there.
        with torch.cuda.stream(self._stream):
            sent = [tensor.pin_memory().to(self._device, non_blocking=True) for tensor in tensors]
        return sent, self._stream.record_event()

    def take(self) -> tuple[Tensor, Tensor, int]:
        self.taken += 1
        batch, (tensors, arrival) = self._batches.take()
        if arrival is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(arrival)
            for tensor in tensors:
                tensor.record_stream(stream)
        images, labels, *placements = (tensor.to(self._device) for tensor in tensors)
        if batch.is_raw:
            images = self._finish(images, placements[0] if placements else None)
        return images, labels, batch.wraps


class ResidentFeed:
    """Takes batches from a whole database that lies on the device."""

    def __init__(
        self, table: Table, transform: Transform, size: int, share: Share, device: torch.device
    ) -> None:
        self._keys, self._transform, self._size, self._share = table.keys, transform, size, share
        self._images = torch.from_numpy(table.images).to(device)
        self._labels = torch.from_numpy(table.labels).to(device)
        self._finish = DeviceTransform(transform, device)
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
            drawn = torch.from_numpy(self._transform.placements(sizes, self._stream))
            placements = (drawn.pin_memory() if profile(device).streams else drawn).to(
                device, non_blocking=True
            )
        images, labels = self._finish(self._images[chosen], placements), self._labels[chosen]
        if batches == 1:
            return [(images, labels.clone())]
        # Not views: a product's last bit depends on its operands' alignment.
        split = torch.ops.aten.split_copy.Tensor
        return zip(split(images, size), split(labels, size), strict=True)
