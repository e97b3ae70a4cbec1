"""Caffe's random stream, where each number decides how many follow."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelike.formats.blobs import Array
from caffelike.formats.schema import RandomState
from caffelike.randomness.libc import LibcRandom
from caffelike.randomness.stream import RandomStream

f32 = np.float32
Places = NDArray[np.int64]
_UNIT, _INFINITY = f32(2**-32), f32(np.inf)
# So many words at a block's end are only for numbers that begin before them.
_MARGIN = 256
_FIRST_BLOCK, _LARGEST_BLOCK = 1 << 11, 1 << 14


class Draws:
    """It holds a block of the stream's `words`, of which the one at `place` comes next."""

    def __init__(self, stream: RandomStream) -> None:
        self._stream, self.libc = RandomStream(0), LibcRandom()
        self.restore(stream.state())

    def _take_block(self, size: int) -> None:
        self._start = self._stream.position
        self.words, self.place = self._stream.raw(size), 0
        self.tables: dict[object, Any] = {}  # What callers have worked out from these words.

    def _rewind(self) -> RandomStream:
        self._stream.position = self._start
        self._stream.raw(self.place)
        return self._stream

    @property
    def end(self) -> int:
        return len(self.words) - _MARGIN

    def refill(self) -> None:
        if self.place >= self.end:
            self._rewind()
            self._take_block(min(2 * len(self.words), _LARGEST_BLOCK))

    def _word(self) -> int:
        self.refill()
        self.place += 1
        return int(self.words[self.place - 1])

    def below(self, count: int) -> int:
        return self._word() % count

    def uniform(self, low: float | f32 = 0, high: float | f32 = 1) -> f32:
        while True:
            value, is_rejected = _attempt(f32(self._word()), f32(low), f32(high))
            if not is_rejected:
                return f32(value)

    def uniform_at(self, places: Places, low: Any, high: Any) -> tuple[Array, Places]:
        """What `uniform` would give at each of these places, and where it would leave off."""
        low, high, _ = np.broadcast_arrays(f32(low), f32(high), places)
        values, places, left = np.empty(len(places), f32), places.copy(), np.arange(len(places))
        while len(left):
            words = self.words[places[left]].astype(f32)
            values[left], is_rejected = _attempt(words, low[left], high[left])
            places[left] += 1
            left = left[is_rejected]
        return values, places

    def state(self) -> RandomState:
        state = self._rewind().state()
        state.libc_words.extend(self.libc.state())
        return state

    def restore(self, state: RandomState) -> None:
        self._stream.restore(state)
        self._take_block(_FIRST_BLOCK)
        if state.libc_words:
            self.libc.restore(state.libc_words)


def _attempt(words: Any, low: Any, high: Any) -> tuple[Any, Any]:
    """As in `RandomStream.uniform`: values, and which of them are drawn again."""
    is_zero = (low == 0) & (high == 0)
    values = words * _UNIT * ((np.nextafter(high, _INFINITY) - low) * ~is_zero) + low
    return values, (values > high) | (is_zero & (words > 2**31))
