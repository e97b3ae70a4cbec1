"""Batches from a list of image files, as the ImageData layer makes them."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from caffelike.data import images
from caffelike.data.batches import Batch, Collator, Position, in_parallel
from caffelike.data.transform import Transform
from caffelike.errors import require
from caffelike.formats.blobs import Shape
from caffelike.formats.schema import ImageDataParameter
from caffelike.randomness.stream import RandomStream


class ListReader:
    def __init__(
        self,
        files: Sequence[str],
        labels: Sequence[int],
        param: ImageDataParameter,
        transform: Transform,
    ) -> None:
        self.files, self._labels = files, np.array(labels, np.float32)
        self._size, self._shuffles = param.batch_size, param.shuffle
        size = param.new_height, param.new_width
        self._load = partial(images.read, colour=param.is_color, size=size)
        self._collator = Collator(transform)
        self._stream = RandomStream(0)
        self.seek(Position())

    def item_shape(self) -> Shape:
        return self._collator.shape([self._load(self.files[0])], self.files.__getitem__)

    def seek(self, position: Position) -> None:
        order = np.arange(len(self.files), dtype=np.uint32)
        if position.order is not None:
            require(np.array_equal(np.sort(position.order), order), "the list has changed")
            order = position.order
        require(position.index < len(order), "the list has changed")
        self._index, self._order, self._picker = position.index, order, position.picker
        self._collator.restore(position.transform)
        if position.picker is not None:
            self._stream.restore(position.picker)

    def read(self) -> Batch:
        chosen = [self._next() for _ in range(self._size)]
        files = [self.files[index] for index in chosen]
        pixels = self._collator(in_parallel(self._load, files), files.__getitem__)
        order = self._order if self._shuffles else None
        following = Position(b"", self._index, order, self._collator.state(), self._picker)
        return Batch(pixels, self._labels[chosen], following)

    def _next(self) -> int:
        chosen = int(self._order[self._index])
        self._index = (self._index + 1) % len(self._order)
        if self._shuffles and not self._index:
            self._order = self._stream.shuffled(self._order)
            self._picker = self._stream.state()
        return chosen
