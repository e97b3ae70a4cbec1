"""Rows whose numbers are still text, turned into columns many at a time."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, count
from typing import Any

import numpy as np

from caffelike.logs.lines import Unread, number, text_of
from caffelike.logs.parsed import Column, LogTable, empty_matrix

# Each line of a row's outputs gives one match: the number, name, value and loss weight.
_OUTPUT = re.compile(
    rb"\n[^\]]*+\] ++(?:T\w++ (?:net output|score) #([0-9]++): |Batch [0-9]++, |)"
    rb"(?:(\S++(?: (?!= )\S++)*+) = |)(\S*+)(?: \(\* (\S++)|)"
)


@dataclass(slots=True)
class Row:
    """A display or test to which more may be added. A finished one may be a tuple of these."""

    run: int = 0
    net: int = 0
    iteration: int | None = None
    seconds: float | None = None
    rate: bytes | float | None = None
    loss: bytes | None = None
    # The lines of its outputs, each after a line end.
    outputs: bytearray = field(default_factory=bytearray)
    awaits_rate: bool = False

    def __iter__(self) -> Iterator[Any]:
        own = self.run, self.net, self.iteration, self.seconds, self.rate, self.loss
        return iter((*own, bytes(self.outputs)))


def _transposed(rows: Sequence[Iterable[Any]], width: int) -> list[list[Any]]:
    """zip(*rows) would make an iterator for each row, and keep the garbage collector busy."""
    cells = list(chain.from_iterable(rows))
    return [cells[place::width] for place in range(width)]


class Tabulator:
    def __init__(self, unread: Unread) -> None:
        self.unread = unread
        self.weights: dict[bytes, bytes] = {}
        # Outputs whose iteration line is missing.
        self.strays = 0

    def table(self, rows: Sequence[Iterable[Any]]) -> LogTable:
        run, net, iteration, *floats, lines = _transposed(rows, 7)
        integers = np.array(run, np.int64), np.array(net, np.int64), np.array(iteration, np.int64)
        seconds, rate, loss = map(self._column, floats)
        return LogTable(*integers, seconds, rate, loss, *self._outputs(lines))

    def _column(self, values: Sequence[Any]) -> Column:
        """From numbers, their text, and None for those that are missing."""
        try:
            array = np.array(values, np.float64)  # None becomes nan.
        except ValueError:
            values = [self._number(x) if isinstance(x, bytes) else x for x in values]
            array = np.array(values, np.float64)
        absent = np.isnan(array)
        absent[absent] = [values[index] is None for index in np.flatnonzero(absent).tolist()]
        return np.ma.MaskedArray(array, absent)

    def _number(self, text: bytes) -> float | None:
        # A crash cuts the line as the file's end would, and glog's report of it begins with stars.
        if (value := number(text)) is None and b"***" not in text:
            self.unread.add(text)
        return value

    def _outputs(self, lines: Sequence[bytes]) -> tuple[list[str], Column]:
        if not (found := _OUTPUT.findall(b"".join(lines))):
            return [], empty_matrix(len(lines), 0, 0)
        printed, names, values, weights = _transposed(found, 4)
        self.weights.update(compress(zip(names, weights, strict=True), weights))
        counts = [text.count(b"\n") for text in lines]
        if sum(counts) != len(found):  # A print that begins with I was taken for part of a prefix.
            counts = [len(_OUTPUT.findall(text)) for text in lines]
        row = np.repeat(np.arange(len(lines)), counts)
        position = np.arange(len(row))
        index = position if b"" in printed else np.fromiter(map(int, printed), np.int64, len(row))
        # Where lines are missing, the outputs of a later display follow, and count from less.
        order = row << 32 | index
        kept = order > np.maximum.accumulate(np.append(-1, order[:-1]))
        self.strays += int((~kept).sum())

        # Caffe prints each element of a vector under the same name.
        numbers: dict[bytes, int] = defaultdict(count().__next__, {b"": -1})
        name = np.fromiter(map(numbers.__getitem__, names), np.int64, len(row))
        begins = (np.diff(row, prepend=-1) != 0) | (np.diff(name, prepend=-2) != 0)
        element = index - np.where(name < 0, 0, index[np.maximum.accumulate(position * begins)])
        keys, first, column = np.unique((name << 32 | element)[kept], True, True)
        by_place = np.argsort(first)
        matrix = empty_matrix(len(lines), len(keys), len(row))
        matrix[row[kept], np.argsort(by_place)[column]] = self._column(values)[kept]
        texts = {number: text_of(text) for text, number in numbers.items()}
        for text in texts.values():
            if "\ufffd" in text or " (* " in text:
                self.unread.add(text)
        headings = [
            f"score_{at}" if named < 0 else f"{texts[named]}[{at}]" if at else texts[named]
            for named, at in zip(*np.array(np.divmod(keys[by_place], 2**32)).tolist(), strict=True)
        ]
        return headings, matrix
