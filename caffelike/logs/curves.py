"""A log's rows as curves: one value for each iteration, along the runs that led to its end."""

import re
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from caffelike.logs.parsed import Column, Integers, Log, LogTable, blob_of

Floats = NDArray[np.float64]
Kind = Literal["loss", "accuracy", "rate", "other"]
Phase = Literal["train", "test", "batch"]

ACCURACY = re.compile(r"(?i)acc(?!um)|top[-_]?\d|detection_eval|(?<![a-z])(map|m?iou)(?![a-z])")


@dataclass(frozen=True)
class Curve:
    phase: Phase
    net: int
    name: str
    kind: Kind
    iteration: Integers
    seconds: Floats
    value: Floats

    @property
    def title(self) -> str:
        return self.title_for(self.name)

    def title_for(self, name: str) -> str:
        return f"{self.phase} #{self.net} {name}" if self.net else f"{self.phase} {name}"

    def __len__(self) -> int:
        return len(self.iteration)

    def finite(self) -> Self:
        kept = np.isfinite(self.value)
        columns = self.iteration[kept], self.seconds[kept], self.value[kept]
        return type(self)(self.phase, self.net, self.name, self.kind, *columns)


def lineage(log: Log) -> dict[int, range]:
    """The runs that the log's last iteration comes from, and the iterations that each gave.

    A run replaces all that earlier ones did from its first iteration on.
    """
    spans: dict[int, range] = {}
    trained = set(np.unique(log.train.run).tolist() or np.unique(log.test.run).tolist())
    end = np.iinfo(np.int64).max
    for index, run in reversed(list(enumerate(log.runs))):
        first, last = run.first_iteration or 0, run.last_iteration or 0
        if index in trained and first < end:
            spans[index], end = range(first, min(last + 1, end)), first
    return dict(reversed(spans.items()))


class Curves:
    def __init__(self, log: Log) -> None:
        self.log, self.spans = log, lineage(log)
        self._ends = np.zeros(len(log.runs), np.int64)
        self._ends[list(self.spans)] = [span.stop for span in self.spans.values()]
        first = min((span.start for span in self.spans.values()), default=0)
        self.extent = range(first, self._ends.max())
        # The last one that has rows. Others may follow it that failed before their first.
        self.run = log.runs[max(self.spans, default=-1)]
        train = log.train
        self.loss = self._curve(train, "train", 0, "loss", "loss", train.loss)
        if len(self.loss) and not self.loss.value.any():  # AMD's fork always displays 0.
            self.loss = self.unsmoothed_loss() or self.loss
        self.rate = self._curve(train, "train", 0, "rate", "rate", train.rate)
        if not len(self.rate):  # A table may give its rates in the rows of its tests.
            self.rate = self._curve(log.test, "train", 0, "rate", "rate", log.test.rate)
        # What `caffe test` and `caffe time` display are their batches.
        phase: Phase = "train" if self.run.command == "train" else "batch"
        self.train_outputs = self._outputs(train, phase, 0)
        self.tests = [
            curve
            for net in np.unique(log.test.net).tolist()
            for curve in self._outputs(log.test, "test", net)
        ]

    @property
    def average_loss(self) -> int | None:
        """None if the solver is not echoed."""
        return (self.run.solver.integer("average_loss") or 1) if self.run.solver else None

    @property
    def other_train_outputs(self) -> list[Curve]:
        """Without the net's loss if it has only one, since that is the solver's."""
        losses = [curve for curve in self.train_outputs if curve.kind == "loss"]
        is_repeated = len(losses) == 1 and len(self.loss)
        return [c for c in self.train_outputs if not (is_repeated and c.kind == "loss")]

    def reaches(self, at: Integers) -> NDArray[np.bool_]:
        """Which iterations lie between the log's first and last."""
        return np.asarray((at >= self.extent.start) & (at < self.extent.stop))

    def unsmoothed_loss(self) -> Curve:
        """The loss of the displayed batch alone, whatever average_loss is."""
        train, weights = self.log.train, self.log.loss_weights
        total = np.ma.MaskedArray(np.zeros(len(train)), True)
        for name, column in train.outputs.items():
            if weight := weights.get(blob_of(name)):
                with np.errstate(all="ignore"):
                    values = total.filled(0) + weight * column.filled(0)
                total = np.ma.MaskedArray(values, total.mask & np.ma.getmaskarray(column))
        return self._curve(train, "train", 0, "loss", "loss", total)

    def _outputs(self, table: LogTable, phase: Phase, net: int) -> list[Curve]:
        columns = dict(table.outputs)
        if table is self.log.test and "loss" not in columns:
            columns["loss"] = table.loss
        curves = (
            self._curve(table, phase, net, name, self._kind(name, table), column)
            for name, column in columns.items()
        )
        return list(filter(len, curves))

    def _kind(self, name: str, table: LogTable) -> Kind:
        if table.outputs.keys() == {"score_0", "score_1"}:  # 2014's Accuracy layer gave both.
            in_range = np.ma.all(np.ma.masked_invalid(table.outputs["score_0"]) <= 1)
            return "other" if not in_range else "accuracy" if name == "score_0" else "loss"
        if blob_of(name) != name:
            return "other"
        if name in self.log.loss_weights:
            return "loss"
        return (
            "accuracy" if ACCURACY.search(name) else "loss" if "loss" in name.lower() else "other"
        )

    def _curve(
        self, table: LogTable, phase: Phase, net: int, name: str, kind: Kind, column: Column
    ) -> Curve:
        present = ~np.ma.getmaskarray(column) & (table.net == net)
        rows = np.flatnonzero(present & (table.iteration < self._ends[table.run]))
        rows = rows[np.diff(table.iteration[rows], append=-1) != 0]  # The last of any repeats.
        values = table.iteration[rows], table.seconds[rows].filled(np.nan), column.data[rows]
        return Curve(phase, net, name, kind, *values)
