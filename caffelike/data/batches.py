"""Batches of labelled images, and how a database of Datum records gives them."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from typing import Protocol, TypeVar

import numpy as np

from caffelike.data import datum
from caffelike.data.database import Database, Record
from caffelike.data.transform import Transform
from caffelike.errors import InputError, require
from caffelike.formats.blobs import Array, Shape, describe
from caffelike.formats.schema import RandomState
from caffelike.randomness.stream import Order, RandomStream

Item = TypeVar("Item")
Result = TypeVar("Result")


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
    images: Array
    labels: Array
    following: Position
    wraps: int = 0


class Reader(Protocol):
    def seek(self, position: Position) -> None: ...

    def read(self) -> Batch: ...


def in_parallel(decode: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """OpenCV lets other threads run while it decodes."""
    return list(_decoders(os.getpid()).map(decode, items))


@cache
def _decoders(process: int) -> ThreadPoolExecutor:
    """A forked process needs threads of its own."""
    return ThreadPoolExecutor(min(16, os.cpu_count() or 1), "caffelike-decode")


class Collator:
    """Transforms images into a batch, with a random stream of its own."""

    def __init__(self, transform: Transform) -> None:
        self.transform = transform
        self._stream = RandomStream(0)

    def state(self) -> RandomState | None:
        return self._stream.state() if self.transform.is_random else None

    def restore(self, state: RandomState | None) -> None:
        if state is not None:
            self._stream.restore(state)

    def shape(self, images: Sequence[datum.Image], name_of: Callable[[int], str]) -> Shape:
        """Sizes may differ from batch to batch, and within one if the crop evens them out."""
        index = 0
        try:
            shape = self.transform.output_shape(images[0].shape)
            for index, image in enumerate(images):  # noqa: B007
                if image.shape != images[0].shape:
                    require(
                        self.transform.output_shape(image.shape) == shape,
                        f"it is {describe(image.shape)}, but its batch is {describe(shape)}",
                    )
        except InputError as error:
            raise InputError(f"{name_of(index)}: {error}") from None
        return shape

    def __call__(self, images: Sequence[datum.Image], name_of: Callable[[int], str]) -> Array:
        self.shape(images, name_of)
        return self.transform(images, self._stream)


class DatabaseReader:
    def __init__(self, database: Database, transform: Transform, size: int) -> None:
        self.database, self.size = database, size
        self._collator = Collator(transform)
        self._key = b""
        [self._first] = database.read(b"", 1)[0]
        self.is_encoded = datum.is_encoded(self._first[1])

    def item_shape(self) -> Shape:
        image, _ = self._decode(self._first)
        return self._collator.shape([image], lambda _: self._name(self._first[0]))

    def seek(self, position: Position) -> None:
        self._key = position.key
        self._collator.restore(position.transform)

    def take(self) -> tuple[list[Record], Position, int]:
        """The next records, the position after them, and how often the end was passed."""
        records, self._key, wraps = self.database.read(self._key, self.size)
        return records, Position(self._key), wraps

    def read(self) -> Batch:
        records, position, wraps = self.take()
        decoded = (
            in_parallel(self._decode, records) if self.is_encoded else map(self._decode, records)
        )
        images, labels = zip(*decoded, strict=True)
        pixels = self._collator(images, lambda index: self._name(records[index][0]))
        following = replace(position, transform=self._collator.state())
        return Batch(pixels, np.array(labels, np.float32), following, wraps)

    def _decode(self, record: Record) -> tuple[datum.Image, int]:
        return datum.decode(record, self.database.path, self._collator.transform.colour)

    def _name(self, key: bytes) -> str:
        return datum.describe_record(self.database.path, key)
