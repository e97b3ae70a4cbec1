"""What a log holds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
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

_MOST_EMPTY_CELLS = 20_000_000


class OutputColumns(Mapping[str, Column]):
    """Columns that are kept in one array, since a vector output may make thousands."""

    def __init__(self, names: list[str], values: Column) -> None:
        self.names, self.matrix = names, values

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    def __getitem__(self, name: str) -> Column:
        column: Column = self.matrix[:, self._places[name]]
        return column

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def stacked(cls, parts: Sequence[Mapping[str, Column]], names: list[str]) -> Self:
        """The rows of all, under `names`. Each part is an OutputColumns."""
        arrays = [part for part in parts if isinstance(part, OutputColumns)]
        if len(arrays) == 1 and arrays[0].names == names:
            return cls(names, arrays[0].matrix)
        rows, filled = sum(len(x.matrix) for x in arrays), sum(x.matrix.size for x in arrays)
        whole, start = cls(names, empty_matrix(rows, len(names), filled)), 0
        for part in arrays:
            places = list(map(whole._places.__getitem__, part.names))
            whole.matrix[start : start + len(part.matrix), places] = part.matrix
            start += len(part.matrix)
        return whole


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
    outputs: Mapping[str, Column]

    def __len__(self) -> int:
        return len(self.iteration)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Join the parts that a Reader yields."""
        run, net, iteration, seconds, rate, loss = (
            (np.ma if key in ("seconds", "rate", "loss") else np).concatenate(
                [getattr(part, key) for part in parts]
            )
            for key in ("run", "net", "iteration", "seconds", "rate", "loss")
        )
        seconds.mask, rate.mask, loss.mask = map(np.ma.getmaskarray, (seconds, rate, loss))
        names = list(dict.fromkeys(name for part in parts for name in part.outputs))
        outputs = OutputColumns.stacked([part.outputs for part in parts], names)
        named = dict(zip(full_names(names), outputs.matrix.T, strict=True))
        return cls(run, net, iteration, seconds, rate, loss, named)

    def first_rows(self, count: int) -> Self:
        columns = {name: x[:count] for name, x in vars(self).items() if name != "outputs"}
        return type(self)(**columns, outputs={name: x[:count] for name, x in self.outputs.items()})

    def output(self, name: str) -> Column:
        """All masked, if there is no such output."""
        return self.outputs.get(name, np.ma.MaskedArray(np.full(len(self), np.nan), True))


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
        train, test = (x.first_rows(int((x.run < number).sum())) for x in (self.train, self.test))
        is_cut = self.ends_mid_line and number == count
        return replace(self, runs=self.runs[:number], train=train, test=test, ends_mid_line=is_cut)
