"""Whole displays, which are most of a long log, turned into columns many at a time."""

import re
from collections.abc import Sequence

import numpy as np

from caffelike.logs.lines import text_of
from caffelike.logs.records import Table, element_name, to_column

# The run and iteration; the time as its minute's start and the seconds since; the rate, the loss,
# and the lines of the outputs.
Display = tuple[int, int, float, bytes, bytes, bytes, bytes]

_OUTPUT = re.compile(rb"output \#([0-9]++: .*?) = (\S++).*+")
_WEIGHT = re.compile(rb"output \#[0-9]++: (.*?) = \S++ \(\* (\S++)")


def tabulate(displays: Sequence[Display], loss_weights: dict[bytes, bytes]) -> list[Table]:
    """One table, or several if the outputs change. The weights met are added to `loss_weights`."""
    if not displays:
        return []
    run, iteration, minute, second, rate, loss, lines = zip(*displays, strict=True)
    found = _OUTPUT.findall(b"".join(lines))
    labels, values = zip(*found, strict=True) if found else ((), ())
    width = len(_OUTPUT.findall(lines[0]))
    if labels != labels[:width] * len(displays):
        half = len(displays) // 2
        return tabulate(displays[:half], loss_weights) + tabulate(displays[half:], loss_weights)
    loss_weights.update(_WEIGHT.findall(lines[0]))
    seen: dict[bytes, int] = {}
    outputs = {
        text_of(element_name(label.partition(b" ")[2], seen)): to_column(values[index::width])
        for index, label in enumerate(labels[:width])
    }
    integers = np.array(run), np.zeros(len(run), np.int64), np.array(iteration)
    seconds = to_column(minute) + to_column(second)
    return [Table(*integers, seconds, to_column(rate), to_column(loss), outputs)]
