"""What a log holds."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from caffelike.errors import require
from caffelike.logs.echo import Echo
from caffelike.logs.lines import number, text_of

# Masked where the log has no such line, which is not the same as a logged nan.
Column = np.ma.MaskedArray[Any, np.dtype[np.float64]]
Integers = NDArray[np.int64]
# A row in the making: a Table's own fields under str keys, and outputs under bytes. Numbers
# stay as printed until a whole column can be converted at once.
Row = dict[str | bytes, Any]

_INTEGER_FIELDS = ("run", "net", "iteration")
_FLOAT_FIELDS = ("seconds", "rate", "loss")
_MOST_EMPTY_CELLS = 20_000_000


@dataclass(frozen=True)
class Table:
    """One row for each display, or for each test of one net, in the log's order."""

    run: Integers  # An index into Log.runs.
    net: Integers  # The number of the test net.
    iteration: Integers
    seconds: Column
    rate: Column
    loss: Column  # The solver's own figure: all losses, weighted, over average_loss iterations.
    outputs: dict[str, Column]

    def __len__(self) -> int:
        return len(self.iteration)

    @classmethod
    def from_rows(cls, rows: Sequence[Row]) -> Self:
        names = [key for key in dict.fromkeys(chain.from_iterable(rows)) if type(key) is bytes]
        _require_dense(len(names) * len(rows) - sum(map(len, rows)))
        run, net, iteration = (
            np.array([row.get(key, 0) for row in rows], np.int64) for key in _INTEGER_FIELDS
        )
        seconds, rate, loss = (_column(rows, key) for key in _FLOAT_FIELDS)
        outputs = {text_of(name): _column(rows, name) for name in names}
        return cls(run, net, iteration, seconds, rate, loss, outputs)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        names = dict.fromkeys(name for part in parts for name in part.outputs)
        _require_dense(sum(len(part) * (len(names) - len(part.outputs)) for part in parts))
        run, net, iteration = (
            np.concatenate([getattr(part, key) for part in parts]) for key in _INTEGER_FIELDS
        )
        seconds, rate, loss = (_joined(getattr(p, key) for p in parts) for key in _FLOAT_FIELDS)
        outputs, start = {name: _absent(len(run)) for name in names}, 0
        for part in parts:
            for name, column in part.outputs.items():
                outputs[name][start : start + len(part)] = column
            start += len(part)
        return cls(run, net, iteration, seconds, rate, loss, outputs)

    def in_order(self) -> Self:
        """By run and iteration, which is the order of a log."""
        order = np.lexsort((self.iteration, self.run))
        columns = {key: getattr(self, key)[order] for key in (*_INTEGER_FIELDS, *_FLOAT_FIELDS)}
        return replace(self, **columns, outputs={n: c[order] for n, c in self.outputs.items()})

    def with_full_names(self) -> Self:
        columns = self.outputs.values()
        return replace(self, outputs=dict(zip(full_names(self.outputs), columns, strict=True)))

    def output(self, name: str) -> Column:
        """All masked, if there is no such output."""
        return self.outputs[name] if name in self.outputs else _absent(len(self))


def element_name(name: bytes, seen: dict[bytes, int]) -> bytes:
    """Caffe prints each element of a vector under the same name. `seen` counts those of a row."""
    index = seen[name] = seen.get(name, -1) + 1
    return b"%s[%d]" % (name, index) if index else name


def full_names(names: Collection[str]) -> list[str]:
    """A vector's first element looks like a scalar, until the second is read."""
    return [f"{name}[0]" if f"{name}[1]" in names else name for name in names]


def _column(rows: Sequence[Row], key: str | bytes) -> Column:
    return to_column([row.get(key) for row in rows])


def to_column(values: Sequence[Any]) -> Column:
    """From numbers, their text, and None for those that are missing."""
    try:
        array = np.array(values, np.float64)  # None becomes nan.
    except ValueError:
        values = [None if value is None else number(value) for value in values]
        array = np.array(values, np.float64)
    absent = np.isnan(array)
    absent[absent] = [values[index] is None for index in np.flatnonzero(absent).tolist()]
    return np.ma.MaskedArray(array, absent)


def _absent(length: int) -> Column:
    return np.ma.MaskedArray(np.full(length, np.nan), True)


def _joined(columns: Iterable[Column]) -> Column:
    data, absent = zip(*((part.data, np.ma.getmaskarray(part)) for part in columns), strict=True)
    return np.ma.MaskedArray(np.concatenate(data), np.concatenate(absent))


def _require_dense(empty_cells: int) -> None:
    require(empty_cells < _MOST_EMPTY_CELLS, "its outputs change names too often to make a table")


@dataclass(slots=True)
class Run:
    """One start of Caffe. A log has several if runs were appended to it."""

    solver: Echo | None = None
    train_net: Echo | None = None
    test_nets: dict[int, Echo] = field(default_factory=dict)
    # The shapes of the train net's tops, by layer. Caffe logs these even with no echo.
    shapes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    from_command_line: bool = False
    gpus: int = 0
    finetuned_from: str = ""
    resumed_from: str = ""
    first_iteration: int | None = None
    last_iteration: int | None = None
    finished: bool = False
    failure: str = ""


@dataclass(frozen=True)
class Log:
    path: str
    runs: list[Run]
    train: Table
    test: Table
    # The weight of each output that is a loss.
    loss_weights: dict[str, float]
    # The file ends in a number with no line end, so digits may be missing.
    ends_mid_line: bool
    warnings: list[str]
