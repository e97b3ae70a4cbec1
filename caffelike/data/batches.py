"""Batches of labelled images, and how a database of Datum records gives them."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from caffelike.data import Image, Record, datum
from caffelike.data.database import Database
from caffelike.data.transform import Transform, channel_advice
from caffelike.errors import InputError, require
from caffelike.formats.blobs import Array, Shape, describe
from caffelike.formats.schema import RandomState
from caffelike.randomness.stream import Order, RandomStream

Item = TypeVar("Item")
Result = TypeVar("Result")
# Gives the memory for a batch of raw images, as `np.empty` does.
Allocator = Callable[[Shape, np.dtype[Any]], Image]

_THREADS = min(16, os.cpu_count() or 1)
_BYTES_PER_COPY = 1 << 22  # Less is not worth another thread.


class Share(NamedTuple):
    """A reader takes every `ranks`-th record, from number `rank` on."""

    rank: int = 0
    ranks: int = 1


@dataclass(frozen=True)
class Position:
    """All that decides the next batch. Each kind of reader uses some of it."""

    key: bytes = b""
    index: int = 0
    order: Order | None = None
    # The streams that crop and mirror, and that pick or shuffle.
    transform: RandomState | None = None
    picker: RandomState | None = None


@dataclass(frozen=True)
class Batch:
    images: Image
    labels: Array
    following: Position
    wraps: int = 0
    # Raw images are still to be transformed, with their placements if they have any.
    is_raw: bool = False
    placements: NDArray[np.int64] | None = None


class Reader(Protocol):
    def prepare(self, share: Share, allocate_raw: Allocator | None) -> None:
        """With `allocate_raw`, the transform is left to the device wherever that can do it."""

    def seek(self, position: Position) -> None: ...

    def read(self) -> Batch | Callable[[], Batch]:
        """The batch, or a function that finishes it while the next one is being read."""

    def __len__(self) -> int: ...

    def item(self, index: int, stream: RandomStream) -> tuple[Array, float]:
        """One image, transformed with draws from `stream`, and its label. The position stays."""


def shuffled_start(count: int, seeds: RandomStream) -> Position:
    picker = seeds.spawn()
    return Position(order=picker.shuffled(np.arange(count, dtype=np.uint32)), picker=picker.state())


class Epochs:
    """Goes round a list of items, perhaps in a new order each time."""

    def __init__(self, count: int, shuffles: bool) -> None:
        self._count, self._shuffles = count, shuffles
        self._stream = RandomStream(0)
        self.seek(Position())

    @property
    def position(self) -> Position:
        order = self._order if self._shuffles else None
        return Position(index=self._index, order=order, picker=self._picker)

    def seek(self, position: Position) -> None:
        order = np.arange(self._count, dtype=np.uint32)
        if position.order is not None:
            require(np.array_equal(np.sort(position.order), order), "the list has changed")
            order = position.order
        require(position.index < len(order), "the list has changed")
        self._index, self._order, self._picker = position.index, order, position.picker
        if position.picker is not None:
            self._stream.restore(position.picker)

    def take(self, count: int, share: Share) -> list[int]:
        chosen = []
        for _ in range(count * share.ranks):
            chosen.append(int(self._order[self._index]))
            self._index = (self._index + 1) % self._count
            if self._shuffles and not self._index:
                self._order = self._stream.shuffled(self._order)
                self._picker = self._stream.state()
        return chosen[share.rank :: share.ranks]


def in_parallel(decode: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """OpenCV lets other threads run while it decodes."""
    size = len(items) // (4 * _THREADS) + 1  # Handing over a task costs as much as a small image.
    tasks = (map(decode, items[start : start + size]) for start in range(0, len(items), size))
    futures = [_decoders(os.getpid()).submit(list, task) for task in tasks]
    try:
        return [result for future in futures for result in future.result()]
    finally:  # After an error, no task may go on reading memory that the caller gives up.
        wait([future for future in futures if not future.cancel()])


@cache
def _decoders(process: int) -> ThreadPoolExecutor:
    """A forked process needs threads of its own."""
    return ThreadPoolExecutor(_THREADS, "caffelike-decode")


class Collator:
    """Transforms images into a batch, with a random stream of its own."""

    def __init__(self, transform: Transform) -> None:
        self.transform, self._stream = transform, RandomStream(0)
        self.allocate_raw: Allocator | None = None

    def state(self) -> RandomState | None:
        return self._stream.state() if self.transform.is_random else None

    def restore(self, state: RandomState | None) -> None:
        if state is not None:
            self._stream.restore(state)

    def shape(self, images: Sequence[Image], name_of: Callable[[int], str]) -> Shape:
        """Sizes may differ from batch to batch, and within one if the crop evens them out."""
        index = 0
        try:
            shape = self.transform.output_shape(images[0].shape)
            for index, image in enumerate(images):  # noqa: B007
                if image.shape != images[0].shape:
                    require(
                        self.transform.output_shape(image.shape) == shape,
                        f"it is {describe(image.shape)}, but its batch is {describe(shape)}"
                        + channel_advice(len(image), len(images[0])),
                    )
        except InputError as error:
            raise InputError(f"{name_of(index)}: {error}") from None
        return shape

    def one(self, image: Image, name: str, stream: RandomStream) -> Array:
        self.shape([image], lambda _: name)
        result: Array = self.transform([image], stream)[0]
        return result

    def __call__(
        self,
        images: Sequence[Image],
        labels: Sequence[float] | Array,
        name_of: Callable[[int], str],
        position: Position,
        wraps: int = 0,
    ) -> Batch:
        self.shape(images, name_of)
        allocate, placements = self.allocate_raw if self.transform.is_plain else None, None
        if allocate:
            images, placements = self._placed(images)
        pixels = _stack(images, allocate) if allocate else self.transform(images, self._stream)
        following = replace(position, transform=self.state())
        is_raw = allocate is not None
        return Batch(pixels, np.array(labels, np.float32), following, wraps, is_raw, placements)

    def _placed(self, images: Sequence[Image]) -> tuple[Sequence[Image], NDArray[np.int64] | None]:
        """Images are cropped before they are copied, unless a mean image needs them whole."""
        transform, crop = self.transform, self.transform.crop
        if not (crop or transform.mirror):
            return images, None
        placements = transform.placements(np.array([i.shape[1:] for i in images]), self._stream)
        if crop and transform.mean_image is None:
            images = [
                image[:, top : top + crop, left : left + crop]
                for image, (top, left, _) in zip(images, placements.tolist(), strict=True)
            ]
            placements[:, :2] = 0
            return images, placements if transform.mirror else None
        return images, placements


def _stack(images: Sequence[Image], allocate: Allocator) -> Image:
    """NumPy lets other threads run while it copies."""
    batch = allocate((len(images), *images[0].shape), np.result_type(*{i.dtype for i in images}))
    size = _BYTES_PER_COPY // batch[0].nbytes + 1

    def copy(start: int) -> None:
        for index, image in enumerate(images[start : start + size], start):
            batch[index] = image

    if len(starts := range(0, len(images), size)) > 1:
        in_parallel(copy, starts)
    else:
        copy(0)
    return batch


class DatabaseReader:
    def __init__(self, database: Database, transform: Transform, size: int) -> None:
        self.database, self.size = database, size
        self._collator = Collator(transform)
        self._key, self.share = b"", Share()
        [self._first] = database.read(b"", 1)[0]
        self.is_encoded = datum.is_encoded(self._first[1])

    def item_shape(self) -> Shape:
        image, _ = self._decode(self._first)
        return self._collator.shape([image], lambda _: self._name(self._first[0]))

    def prepare(self, share: Share, allocate_raw: Allocator | None) -> None:
        self.share, self._collator.allocate_raw = share, allocate_raw

    def seek(self, position: Position) -> None:
        self._key = position.key
        self._collator.restore(position.transform)

    def take(self) -> tuple[list[Record], Position, int]:
        """The next records, the position after them, and how often the end was passed."""
        records, self._key, wraps = self.database.read(self._key, self.size, *self.share)
        return records, Position(self._key), wraps

    def read(self) -> Batch | Callable[[], Batch]:
        # A copy of each record takes little time beside decoding or transforming it.
        is_viewed = self._collator.allocate_raw and not self.is_encoded
        with self.database.viewing() if is_viewed else nullcontext():
            records, position, wraps = self.take()
            each = in_parallel if self.is_encoded else map
            images, labels = zip(*each(self._decode, records), strict=True)
            return self._collator(
                images, labels, lambda at: self._name(records[at][0]), position, wraps
            )

    def __len__(self) -> int:
        return len(self.database.keys)

    def item(self, index: int, stream: RandomStream) -> tuple[Array, float]:
        image, label = self._decode(record := self.database[index])
        return self._collator.one(image, self._name(record[0]), stream), label

    def _decode(self, record: Record) -> tuple[Image, int]:
        return datum.decode(record, self.database.path, self._collator.transform.colour)

    def _name(self, key: bytes) -> str:
        return datum.describe_record(self.database.path, key)
