"""Batches from a database of Datum records."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from caffelike.data import datum
from caffelike.data.transform import Transform
from caffelike.errors import InputError, require
from caffelike.formats.blobs import Array, Shape, describe
from caffelike.formats.schema import RandomState
from caffelike.randomness.stream import RandomStream

if TYPE_CHECKING:
    from caffelike.data.lmdb import Database, Record


@dataclass(frozen=True)
class Position:
    """All that decides the next batch."""

    key: bytes
    random: RandomState | None


@dataclass(frozen=True)
class Batch:
    images: Array
    labels: Array
    wraps: int
    following: Position


class BatchReader:
    def __init__(self, database: "Database", transform: Transform, size: int) -> None:
        self.database, self.transform, self.size = database, transform, size
        self._key = b""
        self._stream = RandomStream(0)

    def first_shape(self) -> Shape:
        images, _ = self._decode(self.database.read(b"", 1)[0])
        return (self.size, *self.transform.output_shape(images[0].shape))

    def seek(self, position: Position) -> None:
        self._key = position.key
        if position.random is not None:
            self._stream.restore(position.random)

    def read(self) -> Batch:
        records, self._key, wraps = self.database.read(self._key, self.size)
        images, labels = self._decode(records)
        pixels = self.transform(images, self._stream)
        random = self._stream.state() if self.transform.draws_per_image else None
        return Batch(pixels, np.array(labels, np.float32), wraps, Position(self._key, random))

    def _decode(self, records: list["Record"]) -> tuple[list[datum.Image], list[int]]:
        """Sizes may differ from batch to batch, and within one if the crop evens them out."""
        images: list[datum.Image] = []
        labels = []
        for key, record in records:
            try:
                image, label = datum.decode(record)
                if not images:
                    batch_shape = self.transform.output_shape(image.shape)
                elif image.shape != images[0].shape:
                    require(
                        self.transform.output_shape(image.shape) == batch_shape,
                        f"it is {describe(image.shape)}, but its batch is {describe(batch_shape)}",
                    )
            except InputError as error:
                name = key.decode(errors="backslashreplace")
                raise InputError(f"{self.database.path}, record {name!r}: {error}") from None
            images.append(image)
            labels.append(label)
        return images, labels
