"""The parity suite holds the values to Caffe's; these hold the vectorised code to itself."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caffelike.randomness import ziggurat
from caffelike.randomness.stream import RandomStream


def test_the_generator_is_mt19937():
    # The check value that the C++ standard gives for std::mt19937.
    assert RandomStream(5489).raw(10000)[-1] == 4123659995


@given(st.integers(0, 2**32 - 1), st.lists(st.integers(1, 400), min_size=2, max_size=6))
def test_normals_do_not_depend_on_how_they_are_asked_for(seed, sizes):
    whole, pieces = RandomStream(seed), RandomStream(seed)
    expected = whole.normal(sum(sizes), 0, 1)
    assert np.array_equal(np.concatenate([pieces.normal(size, 0, 1) for size in sizes]), expected)
    assert pieces.raw(1) == whole.raw(1)


def test_a_fraction_that_rounds_to_one_is_drawn_again():
    in_top_strip, rounds_to_one, tiny = 0x010000FF, 2**32 - 1, 1
    draws = np.array(
        [in_top_strip, rounds_to_one, tiny] + [0] * (ziggurat.LOOKAHEAD - 2), np.uint32
    )
    values, used = ziggurat.normals(draws)
    assert (len(values), used) == (1, 3)


@pytest.mark.parametrize("count", [0, 1, 2, 3, 17, 200_000])  # The last has rejected draws.
def test_a_shuffle_is_its_swaps(count):
    ours, plain = RandomStream(count), RandomStream(count)
    items, last = list(range(count)), count - 1
    while last > 0:
        for draw in plain.raw(last).tolist():
            if (other := draw // (2**32 // (last + 1))) <= last:
                items[last], items[other] = items[other], items[last]
                last -= 1
    assert ours.shuffled(np.arange(count, dtype=np.uint32)).tolist() == items
    assert ours.raw(1) == plain.raw(1)
