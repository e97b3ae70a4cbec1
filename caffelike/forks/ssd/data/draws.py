"""Caffe's random stream, one number at a time."""

import random

import numpy as np

from caffelike.formats.schema import RandomState
from caffelike.randomness.libc import LibcRandom
from caffelike.randomness.stream import RandomStream

f32 = np.float32
_UNIT, _INFINITY = f32(2**-32), f32(np.inf)


class Draws:
    """Python's generator is MT19937 too, and for single numbers far faster than NumPy's.

    An image takes hundreds of them, and each decides how many follow.
    """

    def __init__(self, stream: RandomStream) -> None:
        self._generator, self.libc = random.Random(), LibcRandom()
        self.restore(stream.state())

    def below(self, count: int) -> int:
        return self._generator.getrandbits(32) % count

    def uniform(self, low: float | f32 = 0, high: float | f32 = 1) -> f32:
        """As `RandomStream.uniform`."""
        start, stop, draw = f32(low), f32(high), self._generator.getrandbits
        if not (start or stop):
            while f32(draw(32)) > 2**31:
                pass
            return start
        span = np.nextafter(stop, _INFINITY) - start
        while (value := f32(draw(32)) * _UNIT * span + start) > stop:
            pass
        return f32(value)

    def state(self) -> RandomState:
        *words, position = self._generator.getstate()[1]
        return RandomState(words=words, position=position, libc_words=self.libc.state())

    def restore(self, state: RandomState) -> None:
        RandomStream(0).restore(state)  # It refuses a damaged one.
        self._generator.setstate((3, (*state.words, state.position), None))
        if state.libc_words:
            self.libc.restore(state.libc_words)
