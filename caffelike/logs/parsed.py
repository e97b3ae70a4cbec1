"""What a log holds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from caffelike.errors import require
from caffelike.logs.echo import Echo

# Masked where the log has no such line, which is not the same as a logged nan.
Column = np.ma.MaskedArray[Any, np.dtype[np.float64]]
Integers = NDArray[np.int64]

_INTEGERS, FLOATS = ("run", "net", "iteration"), ("seconds", "rate", "loss")
_MOST_EMPTY_CELLS = 20_000_000


def empty_matrix(rows: int, columns: int, filled: int) -> Column:
    is_dense = rows * columns - filled < _MOST_EMPTY_CELLS
    require(is_dense, "its outputs change names too often to make a table")
    return np.ma.MaskedArray(np.full((rows, columns), np.nan), True)


@dataclass(frozen=True)
class LogTable:
    """One row for each display, or for each test of one net, in the log's order."""

    run: Integers  # An index into Log.runs.
    net: Integers  # The number of the test net.
    iteration: Integers
    seconds: Column
    rate: Column
    loss: Column  # The solver's own figure: all losses, weighted, over average_loss iterations.
    # The outputs are kept in one array, since a vector may make thousands of columns.
    names: list[str]
    matrix: Column

    def __len__(self) -> int:
        return len(self.iteration)

    @cached_property
    def outputs(self) -> dict[str, Column]:
        return dict(zip(self.names, self.matrix.T, strict=True))

    def outputs_under(self, names: list[str]) -> Column:
        """The matrix with a column for each of `names`, which include the table's own."""
        if names == self.names:
            return self.matrix
        places = {name: place for place, name in enumerate(names)}
        matrix = empty_matrix(len(self), len(names), self.matrix.size)
        matrix[:, [places[name] for name in self.names]] = self.matrix
        return matrix

    def take(self, rows: Any) -> Self:
        columns = {key: getattr(self, key)[rows] for key in (*_INTEGERS, *FLOATS, "matrix")}
        return replace(self, **columns)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Join the parts that a Reader yields."""
        columns: dict[str, Any] = {}
        for key in _INTEGERS:
            columns[key] = np.concatenate([getattr(part, key) for part in parts])
        for key in FLOATS:
            floats = [getattr(part, key) for part in parts]
            absent = np.concatenate(list(map(np.ma.getmaskarray, floats)))
            columns[key] = np.ma.MaskedArray(np.concatenate([x.data for x in floats]), absent)
        names = list(dict.fromkeys(name for part in parts for name in part.names))
        filled, start = sum(part.matrix.size for part in parts), 0
        matrix = empty_matrix(len(columns["run"]), len(names), filled)
        for part in parts:
            matrix[start : start + len(part)] = part.outputs_under(names)
            start += len(part)
        return cls(**columns, names=full_names(names), matrix=matrix)


def blob_of(output: str) -> str:
    """A vector has an output for each element, named `blob[0]`, `blob[1]` and so on."""
    return output.rpartition("[")[0] if output.endswith("]") else output


def full_names(names: Iterable[str]) -> list[str]:
    """A vector's first element looks like a scalar, until the second is read."""
    known = dict.fromkeys(names)
    return [f"{name}[0]" if f"{name}[1]" in known else name for name in known]


@dataclass(slots=True)
class LoggedRun:
    """One start of Caffe. A log has several if runs were appended to it."""

    command: Literal["train", "test", "time"] = "train"
    solver: Echo | None = None
    train_net: Echo | None = None
    test_nets: dict[int, Echo] = field(default_factory=dict)
    # The shapes of the train net's tops, by layer. Caffe logs these even with no echo.
    shapes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    has_every_shape: bool = False
    from_command_line: bool = False
    on_cpu: bool = False
    # Under --precision tf32 or bf16.
    is_rounded: bool = False
    # The GPUs or ranks that each take a batch. It is 0 if the log does not say.
    gpus: int = 0
    # NVCaffe divides the prototxt's batch among the GPUs, and logs the net with one share.
    divides_batch: bool = False
    has_other_ranks: bool = False
    # The seed that caffelike logged, where the solver sets none.
    picked_seed: int | None = None
    # The generator that caffelike said the masks come from.
    masks: str = ""
    finetuned_from: str = ""
    resumed_from: str = ""
    first_iteration: int | None = None
    last_iteration: int | None = None
    finished: bool = False
    failure: str = ""


@dataclass(frozen=True)
class Log:
    path: str
    runs: list[LoggedRun]
    train: LogTable
    test: LogTable
    # The weight of each output that is a loss.
    loss_weights: dict[str, float]
    # The file ends in a number with no line end, so digits may be missing.
    ends_mid_line: bool
    warnings: list[str]
    # The warnings about numbers that are there, but could not be read.
    read_errors: list[str] = field(default_factory=list)
    # The headings, if this is a table and not Caffe's own log.
    columns: list[str] = field(default_factory=list)

    def up_to_run(self, number: int) -> Self:
        """The log as it was when this run ended, with those that it resumes. Runs count from 1."""
        count = len(self.runs)
        require(1 <= number <= count, f"{self.path} has no run {number}; it holds {count}")
        train, test = (table.take(table.run < number) for table in (self.train, self.test))
        is_cut = self.ends_mid_line and number == count
        return replace(self, runs=self.runs[:number], train=train, test=test, ends_mid_line=is_cut)
