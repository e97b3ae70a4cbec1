"""The GNU C library's rand(), with which Caffe shuffles HDF5 data. No seed reaches it."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from caffelike.errors import require
from caffelike.randomness.stream import Order

_LAG, _SHORT_LAG, _WARM_UP = 31, 3, 310


class LibcRandom:
    def __init__(self) -> None:
        words = [pow(16807, power, 2**31 - 1) for power in range(_LAG)]
        self._words = deque(words + words[:_SHORT_LAG], _LAG)
        self._draws(_WARM_UP)

    def _draws(self, count: int) -> Order:
        words = list(self._words)
        for _ in range(count):
            words.append((words[-_LAG] + words[-_SHORT_LAG]) & 0xFFFFFFFF)
        self._words.extend(words[-_LAG:])
        return np.array(words[_LAG:], np.uint32) >> np.uint32(1)

    def shuffled(self, order: Order) -> Order:
        """As std::random_shuffle does it."""
        items = order.tolist()
        others = self._draws(len(items) - 1) % np.arange(2, len(items) + 1)
        for index, other in enumerate(others.tolist(), start=1):
            items[index], items[other] = items[other], items[index]
        return np.array(items, np.uint32)

    def state(self) -> list[int]:
        return list(self._words)

    def restore(self, words: Sequence[int]) -> None:
        require(len(words) == _LAG, "its random state is damaged")
        self._words.extend(words)
