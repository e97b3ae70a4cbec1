"""Python 2's `random` had today's generator, but made integers of its floats."""

from collections.abc import MutableSequence, Sequence
from typing import Any


def _below(method: Any, count: int) -> int:
    generator = method.__self__
    return int(generator.random() * count) if count < 2**53 else int(generator.randrange(count))


def randrange(method: Any, start: Any, stop: Any = None, step: Any = 1) -> int:
    bounds = (0, start, step) if stop is None else (start, stop, step)
    if any(each != int(each) for each in bounds):
        raise ValueError("non-integer arg for randrange()")
    first, end, stride = map(int, bounds)
    count = -((first - end) // stride)
    if count <= 0:
        raise ValueError(f"empty range for randrange() ({first},{end}, {end - first})")
    return first + stride * _below(method, count)


def randint(method: Any, a: Any, b: Any) -> int:
    return randrange(method, a, b + 1)


def choice(method: Any, seq: Sequence[Any]) -> Any:
    return seq[_below(method, len(seq))]


def shuffle(method: Any, x: MutableSequence[Any], random: Any = None) -> None:
    for last in range(len(x) - 1, 0, -1):
        other = int((random or method.__self__.random)() * (last + 1))
        x[last], x[other] = x[other], x[last]


def sample(method: Any, population: Any, k: int) -> list[Any]:
    count = len(population)
    if not 0 <= k <= count:
        raise ValueError("sample larger than population")
    # The size of a set of k decided between drawing from a shrinking pool and drawing again.
    set_size = 21 + (4 ** (((3 * k - 1).bit_length() + 1) // 2) if k > 5 else 0)
    if count <= set_size or hasattr(population, "keys"):
        pool, drawn = list(population), []
        for left in range(count, count - k, -1):
            place = _below(method, left)
            drawn.append(pool[place])
            pool[place] = pool[left - 1]
        return drawn
    places: dict[int, None] = {}
    while len(places) < k:
        places[_below(method, count)] = None
    pool = population if hasattr(population, "__getitem__") else list(population)
    return [pool[place] for place in places]
