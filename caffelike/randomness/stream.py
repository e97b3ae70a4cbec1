"""Caffe's generator, MT19937, and the distributions that it draws from it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelike.errors import require
from caffelike.formats.blobs import Array
from caffelike.formats.schema import LayerState, RandomState
from caffelike.randomness import ziggurat

# A permutation.
Order = NDArray[np.uint32]

_CHUNK = 1 << 17  # Keeps the temporaries of a large fill in the cache.
_DRAWS_AT_ONCE = 1 << 11  # A rejected draw spoils the work on those after it.
_STATE_WORDS = 624


class RandomStream:
    def __init__(self, seed: int) -> None:
        # RandomState has the classic seeding, and NumPy guarantees its output for good.
        self._generator = np.random.RandomState(seed % 2**32)

    def raw(self, count: int) -> NDArray[np.uint32]:
        return self._generator.randint(0, 2**32, count, np.uint32)

    def spawn(self, rank: int = 0) -> "RandomStream":
        return RandomStream(int(self.raw(1)[0]) + rank)

    def reseed(self, seed: int) -> None:
        self._generator.seed(seed % 2**32)

    def shuffled(self, order: Order) -> Order:
        """Caffe swaps each item, from the last to the second, with one that is not behind it."""
        partners, last = np.zeros(len(order), np.int64), len(order) - 1
        draws = self.raw(0)
        while last > 0:
            draws = draws if len(draws) else self.raw(min(last, _DRAWS_AT_ONCE))
            places = np.arange(last, last - len(draws), -1)
            others = draws // (2**32 // (places + 1))
            good = int(np.append(others > places, True).argmax())  # The next is drawn again.
            partners[places[:good]] = others[:good]
            draws, last = draws[good + 1 :], last - good
        return order[_after_swaps(partners)]

    def uniform(self, count: int, low: float, high: float) -> Array:
        """Values in [low, high], both ends included."""
        start, stop = np.float32(low), np.float32(high)
        span = np.nextafter(stop, np.float32(np.inf)) - start

        def attempt(size: int) -> Array:
            fractions = self.raw(size).astype(np.float32) * np.float32(2**-32)
            if low == high == 0:
                # The span is a denormal, which this process may flush to zero. In Caffe the upper
                # half of the draws round up to it, and are drawn again.
                return np.zeros(np.count_nonzero(fractions <= 0.5), np.float32)
            values = fractions * span + start
            return np.compress(values <= stop, values)

        return _collect(count, attempt)

    def normal(self, count: int, mean: float, std: float) -> Array:
        def attempt(size: int) -> Array:
            draws = self.raw(size)
            before_lookahead = self._generator.get_state()
            values, used = ziggurat.normals(np.concatenate([draws, self.raw(ziggurat.LOOKAHEAD)]))
            self._generator.set_state(before_lookahead)
            self.raw(used - size)
            return values * np.float32(std) + np.float32(mean)

        return _collect(count, attempt)

    def bernoulli(self, count: int, probability: float | np.float32) -> NDArray[np.bool_]:
        """Compared in the precision of `probability`: Dropout's is double, a filler's single."""
        if probability == 0:
            return np.zeros(count, bool)
        if isinstance(probability, np.float32):
            return self.raw(count).astype(np.float32) <= probability * np.float32(2**32)
        return self.raw(count) <= int(probability * (2**32 - 1))

    @property
    def position(self) -> Any:
        """NumPy's own form of the state."""
        return self._generator.get_state()

    @position.setter
    def position(self, position: Any) -> None:
        self._generator.set_state(position)

    def state(self) -> RandomState:
        inner = self._generator.get_state(legacy=False)["state"]
        return RandomState(words=inner["key"].tolist(), position=inner["pos"])

    def restore(self, state: RandomState) -> None:
        require(
            len(state.words) == _STATE_WORDS >= state.position and any(state.words),
            "its random state is damaged",
        )
        words = np.array(state.words, np.uint32)
        self._generator.set_state(("MT19937", words, state.position, 0, 0.0))


def _after_swaps(partners: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where each item was before all swaps. A loop would take seconds for millions of them.

    A place keeps what its partner held: the partner's own item, or whatever the latest earlier
    swap with that partner brought there.
    """
    origins = np.arange(len(partners))
    partners, places = np.divmod(np.sort(partners << 32 | origins), 1 << 32)
    is_shared = partners[1:] == partners[:-1]
    # What each place holds when its turn comes, by following the swaps that led there.
    is_latest = np.append(True, ~is_shared | (places == partners)[:-1])[: len(places)]
    origins[partners[is_latest]] = places[is_latest]
    while not np.array_equal(origins, further := origins[origins]):
        origins = further
    partners[:-1][is_shared] = origins[places[1:][is_shared]]
    origins[places] = partners
    return origins


def stored_orders(state: LayerState) -> list[Order]:
    return [np.frombuffer(order, "<u4", len(order) // 4) for order in state.orders]


def _collect(count: int, attempt: Callable[[int], Array]) -> Array:
    """Gather values from attempts, which may yield fewer than asked, without drawing too many."""
    result, done = np.empty(count, np.float32), 0
    while done < count:
        values = attempt(min(count - done, _CHUNK))
        result[done : done + len(values)] = values
        done += len(values)
    return result
