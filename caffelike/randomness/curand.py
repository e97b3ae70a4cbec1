"""cuRAND's default generator, XORWOW, from which Caffe's GPU code draws. It runs on any device.

Word j of the stream comes from lane j % 4096, so each step of all the lanes makes a row of words.
A step is linear over GF(2) in the 160 bits of a lane's state. So a jump of any length is a linear
map too, which is written here as the states that it makes of the 160 states with one bit set.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from caffelike.devices import CPU, profile

_LANES = 4096
_LANE_DISTANCE = 67  # Neighbouring lanes are 2**67 steps apart.
_COUNTER_STEP = 362437
# A GPU would idle over one row at a time, so it works on many segments of the stream at once.
_SEGMENT_ROWS = 32
_SEGMENT_WORDS = _SEGMENT_ROWS * _LANES
_MAX_SEGMENTS = 128
# torch computes little in uint32. A word less this is an int32 that sorts as the word does.
_BIAS = 2**31


class CurandStream:
    """`seed` and `offset`, the number of words used, are all of its state."""

    def __init__(self, seed: int, offset: int = 0) -> None:
        self.seed, self.offset = seed % 2**32, offset  # Caffe's seed is an unsigned int.
        # The words that are made but not yet used, and the lanes' states after them.
        self._words: Any = ()
        self._lanes: Tensor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return CurandStream, (self.seed, self.offset)

    def keep_mask(self, count: int, ratio: float, device: torch.device) -> Tensor:
        """Which elements Dropout keeps. Caffe has the ratio in float32."""
        mask = torch.empty(count, dtype=torch.bool, device=device)
        threshold = min(int(ratio * 2**32), 2**32 - 1) - _BIAS
        for words, part in self._words_for(mask):
            part[:] = words > threshold
        return mask

    def uniform(self, count: int, device: torch.device) -> Tensor:
        """Values in (0, 1]."""
        drawn = torch.empty(count, dtype=torch.int64, device=device)
        for words, part in self._words_for(drawn):
            part[:] = words
        return drawn.add_(_BIAS).float().mul_(2**-32).add_(2**-33)

    def _words_for(self, result: Tensor) -> Iterator[tuple[Any, Any]]:
        """Successive parts of `result`, each with a biased word for every element."""
        if self._lanes is not None and self._lanes.device != result.device:
            self._words, self._lanes = (), None
        rest = _quickest(result)
        while len(rest):
            if not len(self._words):
                self._make_words(len(rest), result.device)
            count = min(len(rest), len(self._words))
            yield self._words[:count], rest[:count]
            self._words, rest = self._words[count:], rest[count:]
            self.offset += count

    def _make_words(self, wanted: int, device: torch.device) -> None:
        row, used = divmod(self.offset, _LANES)
        first_state, counter = _seeded(self.seed)
        lanes = _lanes_at(first_state, row).to(device) if self._lanes is None else self._lanes
        if profile(device).cache_bound:
            segments, starts = 1, lanes[:, None]
        else:
            # A short run is not made to pay for words that it will never use.
            segments = min((self.offset + wanted) // _SEGMENT_WORDS + 1, _MAX_SEGMENTS)
            starts = _look_up(_segment_tables(device)[..., : 5 * segments], lanes)
        rows = _step(starts.view(_LANES, segments, 5).permute(2, 1, 0), _SEGMENT_ROWS)
        self._lanes = rows[-5:, -1].T
        steps = torch.arange(row + 1, row + 1 + segments * _SEGMENT_ROWS, device=device)
        counters = (steps * _COUNTER_STEP + (counter - _BIAS)).int().view(segments, -1, 1)
        words = rows.new_empty(segments, _SEGMENT_ROWS, _LANES)
        torch.add(rows[5:].transpose(0, 1), counters, out=words)
        self._words = _quickest(words).reshape(-1)[used:]


def _quickest(tensor: Tensor) -> Any:
    """On a CPU, NumPy takes half of torch's time over rows this short, with the same operators."""
    return tensor.numpy() if profile(tensor).cache_bound else tensor


def _seeded(seed: int) -> tuple[list[int], int]:
    """The first lane's state, and the counter that is added to each word."""
    low, high = 1099087573 * (seed ^ 0xAAD26B49) % 2**32, 2591861531 * 0xF7DCEFDD % 2**32
    state = [123456789 + low, 362436069 ^ low, 521288629 + high, 88675123 ^ high, 5783321 + low]
    return state, 6615241 + low + high


def _step(state: Tensor, count: int) -> Tensor:
    """The five rows of `state`, and `count` more. Each new row makes a state with the last four."""
    result = state.new_empty(5 + count, *state.shape[1:])
    result[:5] = state
    rows = _quickest(result)
    last = rows[4]
    for start in range(0, count, 5):
        new = rows[start + 5 : start + 10]
        old = rows[start : start + len(new)]
        new[:] = old >> 2
        new &= 0x3FFFFFFF  # A signed shift brings in copies of the sign.
        new ^= old
        new ^= new << 1
        for row in new:
            row ^= last
            row ^= last << 4
            last = row
    return result


def _lanes_at(first_state: list[int], row: int) -> Tensor:
    lanes = torch.tensor([first_state], device=CPU).int()
    for power in range(row.bit_length()):
        if row >> power & 1:
            lanes = _jumped(lanes, power)
    return _spread(lanes, _LANE_DISTANCE, _LANES)


@cache
def _segment_tables(device: torch.device) -> Tensor:
    """The jumps to the start of every segment, side by side."""
    jumps = _spread(_one_bit_states(), _SEGMENT_ROWS.bit_length() - 1, 160 * _MAX_SEGMENTS)
    return _tables(jumps.view(-1, 160, 5).transpose(0, 1).flatten(1).to(device))


def _spread(states: Tensor, power: int, count: int) -> Tensor:
    """`states`, the same 2**power steps later, and so on, until there are `count`."""
    while len(states) < count:
        states, power = torch.cat([states, _jumped(states, power)]), power + 1
    return states


def _jumped(states: Tensor, power: int) -> Tensor:
    return _look_up(_tables(_jump(power)), states)


@cache
def _jump(power: int) -> Tensor:
    """The jump of 2**power steps."""
    if power == 0:
        return _step(_one_bit_states().T, 1)[1:].T
    return _jumped(_jump(power - 1), power - 1)


def _one_bit_states() -> Tensor:
    bits = 1 << torch.arange(32, device=CPU)
    return torch.kron(torch.eye(5, dtype=torch.int64, device=CPU), bits[:, None]).int()


def _tables(jump: Tensor) -> Tensor:
    """For each of a state's 20 bytes, what the jump makes of its 256 values."""
    tables = jump.new_zeros(20, 1, jump.shape[1])
    for bit in jump.reshape(20, 8, -1).split(1, dim=1):
        tables = torch.cat([tables, tables ^ bit], dim=1)
    return tables


def _look_up(tables: Tensor, states: Tensor) -> Tensor:
    result = states.new_zeros(len(states), tables.shape[2])
    state_bytes = states.contiguous().view(torch.uint8).T.int()
    for table, values in zip(tables, state_bytes, strict=True):
        result ^= table.index_select(0, values)
    return result
