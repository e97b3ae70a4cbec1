"""Going round a list of items, perhaps in a new order each time."""

import numpy as np

from caffelike.data.batches import Position
from caffelike.errors import require
from caffelike.randomness.stream import RandomStream


def shuffled_start(count: int, seeds: RandomStream) -> Position:
    picker = seeds.spawn()
    return Position(order=picker.shuffled(np.arange(count, dtype=np.uint32)), picker=picker.state())


class Epochs:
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

    def take(self, count: int) -> list[int]:
        chosen = []
        for _ in range(count):
            chosen.append(int(self._order[self._index]))
            self._index = (self._index + 1) % self._count
            if self._shuffles and not self._index:
                self._order = self._stream.shuffled(self._order)
                self._picker = self._stream.state()
        return chosen
