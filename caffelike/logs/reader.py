"""The reader: a log's lines, gathered into runs and rows."""

import math
import os
import re
from collections.abc import Iterator

from caffelike.errors import blame, require
from caffelike.logs import echo, rates
from caffelike.logs.building import Building, net_number
from caffelike.logs.clock import Clock
from caffelike.logs.displays import Display, tabulate
from caffelike.logs.lines import (
    FROM_CAFFE,
    LINE,
    Blocks,
    ends_in_number,
    number,
    text_of,
)
from caffelike.logs.records import Log, Row, Run, Table, element_name

_YEAR = re.compile(rb"Log file created at: (\d{4})/|This is NVCaffe .{1,60} (\d{4})\n")
# Outputs follow their loss line at once. After so many seconds, lines are missing between them.
_LONGEST_DISPLAY = 120
_MOST_ROWS_WAITING = 1000


def read_log(path: str | os.PathLike[str]) -> Log:
    """Read the log of any Caffe, or of caffelike."""
    reader = Reader(path)
    train, test = zip(*reader, strict=True)
    with blame(reader.path):
        tables = Table.joined(train).with_full_names(), Table.joined(test).with_full_names()
    return Log(
        reader.path,
        reader.runs,
        *tables,
        reader.loss_weights,
        reader.ends_mid_line,
        reader.warnings,
    )


class Reader:
    """Yields the train and test tables in parts, and keeps none, so a log may be of any size."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self.runs = [Run()]
        self._building = Building(self.runs[0])
        self.ends_mid_line = False
        self._blocks = Blocks(self.path)
        self._clock, self._stamp, self._minute = Clock(), b"", 0.0
        self._weights: dict[bytes, bytes] = {}
        self._rows: dict[bytes, list[Row]] = {b"Train": [], b"Test": []}
        self._displays: list[Display] = []
        self._in_series = False
        self._strays = 0
        self._seconds_so_far = 0.0
        self._reset()

    def _reset(self) -> None:
        """Forget all that belongs to one run."""
        self._start: float | None = None
        self._iteration = -1
        self._printed_rate: list[rates.Printed] = []
        self._without_rate: list[Row] = []
        # The row that outputs go to, and the number and names of those that went there.
        self._row: Row = {}
        self._phase = b""
        self._output = -1
        self._names: dict[bytes, int] = {}

    @property
    def loss_weights(self) -> dict[str, float]:
        return {text_of(name): number(weight) or 0 for name, weight in self._weights.items()}

    @property
    def warnings(self) -> list[str]:
        found = {
            "its last line has no end, so the last number may be cut short": self.ends_mid_line,
            "it mixes several ranks; the first is read": self._blocks.has_other_ranks,
            f"{self._strays} outputs with no iteration line are left out": self._strays,
        }
        return [text for text, applies in found.items() if applies]

    def __iter__(self) -> Iterator[tuple[Table, Table]]:
        from_caffe = False
        with blame(self.path):
            for block in self._blocks:
                if not self._stamp and (year := _YEAR.search(block, 0, 4096)):
                    self._clock.year = int(year[1] or year[2])
                from_caffe = from_caffe or bool(FROM_CAFFE.search(block))
                self._scan(block)
                self.ends_mid_line = ends_in_number(block)
                yield self._finished_rows()
            self._end_run()
            require(
                from_caffe or any(run.first_iteration is not None for run in self.runs),
                "this is not a Caffe log: no line is like "
                "'I0102 15:04:05.000000  1234 solver.cpp:218] ...'. Caffe logs to stderr, so "
                "keep its output with 2>&1",
            )
            yield self._finished_rows()

    def _scan(self, block: bytes) -> None:
        lines = LINE.findall(block)
        for line in lines:
            (
                stamp, second, at, rate, old_stamp, old_second, old_loss, loss, outputs, its_rate,
                test, phase, index, name, value, weight, event, other,
            ) = line  # fmt: skip
            if old_loss:
                stamp, second, loss, its_rate = old_stamp, old_second, old_loss, rate
            if stamp != self._stamp:
                self._stamp, self._minute = stamp, self._clock.advance_to(stamp)
                self._close_stale_row()
            if its_rate:
                # Most of a long log is series of whole displays, so these do the least here.
                iteration = int(at)
                if not (self._in_series and iteration > self._iteration):
                    self._begin_series(iteration, second, its_rate)
                self._iteration = iteration
                run, minute = len(self.runs) - 1, self._minute - (self._start or 0)
                self._displays.append((run, iteration, minute, second, its_rate, loss, outputs))
                continue
            self._end_series()
            if phase:
                self._add_output(phase, int(index), name or b"score_" + index, value, second)
                if weight:
                    self._weights[name] = weight
            elif loss:
                self._open_row(b"Train", int(at), second)["loss"] = loss
            elif rate:
                self._add_rate(int(at), number(rate), second)
            elif test:
                self._open_row(b"Test", int(at), second)["net"] = net_number(text_of(test))
            elif stamp.startswith(b"F"):
                self.runs[-1].failure = text_of(event or other).strip()
            elif event:
                self._take_event(event, second, self._blocks.at_end and line is lines[-1])
        self._end_series()

    def _begin_series(self, iteration: int, second: bytes, rate: bytes) -> None:
        self._end_series()
        self._reach(iteration, second)
        self._add_rate(iteration, number(rate), second)
        self._row, self._phase, self._in_series = {}, b"", True

    def _end_series(self) -> None:
        if self._in_series:
            _, iteration, minute, second, printed, *_ = self._displays[-1]
            self.runs[-1].last_iteration, self._in_series = iteration, False
            self._seconds_so_far = minute + float(second)
            self._printed_rate = [] if (rate := number(printed)) is None else [(iteration, rate)]

    def _open_row(self, phase: bytes, iteration: int, second: bytes) -> Row:
        if iteration != self._iteration or "iteration" not in self._row:
            self._reach(iteration, second)
        row: Row = {"run": len(self.runs) - 1, "iteration": iteration, "seconds": self._now(second)}
        self._row, self._phase, self._output = row, phase, -1
        self._rows[phase].append(row)
        self._without_rate.append(row)
        return row

    def _reach(self, iteration: int, second: bytes, by_rate: bool = False) -> None:
        if self._row and "iteration" not in self._row:
            self._adopt_outputs(iteration, second, by_rate)
        if iteration < self._iteration:
            self._next_run()
        run = self.runs[-1]
        if run.first_iteration is None:
            run.first_iteration = iteration
            start = self._minute + float(second) if self._start is None else self._start
            # A resumed run's time follows that of the run before, without the pause.
            self._start = start - (self._seconds_so_far if iteration else 0)
        self._iteration = run.last_iteration = iteration

    def _now(self, second: bytes) -> float:
        self._seconds_so_far = self._minute + float(second) - (self._start or 0)
        return self._seconds_so_far

    def _add_output(
        self, phase: bytes, index: int, name: bytes, value: bytes, second: bytes
    ) -> None:
        if phase != self._phase or index <= self._output:
            self._drop_stray_row()
            self._row, self._phase, self._output = {}, phase, -1
        elif self._output < 0 and phase == b"Test":
            self._row["seconds"] = self._now(second)  # When the test ended, as in parse_log.py.
        if self._output < 0:
            self._names = {}
        self._row[element_name(name, self._names)] = value
        self._output = index

    def _close_stale_row(self) -> None:
        age = self._minute - (self._start or 0) - self._row.get("seconds", math.inf)
        if self._phase == b"Train" and age > _LONGEST_DISPLAY:
            self._row, self._phase = {}, b""

    def _adopt_outputs(self, iteration: int, second: bytes, by_rate: bool) -> None:
        """Where a log is cut, outputs lose the line above them, but the next may tell as much.

        A display ends in its rate, and a test is followed by the display of its iteration.
        """
        outputs, self._row = self._row, {}
        if by_rate or self._phase == b"Test":
            self._open_row(self._phase, iteration, second).update(outputs)
        else:
            self._strays += len(outputs)

    def _drop_stray_row(self) -> None:
        self._strays += len(self._row) * ("iteration" not in self._row)

    def _add_rate(self, iteration: int, rate: float | None, second: bytes) -> None:
        if rate is None:
            return
        if iteration != self._iteration or "iteration" not in self._row:
            self._reach(iteration, second, by_rate=True)
        printed = [(iteration, rate)]
        for row in self._without_rate:
            if row["iteration"] == iteration:
                row["rate"] = rate
            else:
                self._infer_rate(row, self._printed_rate + printed)
        self._without_rate.clear()
        self._printed_rate = printed

    def _infer_rate(self, row: Row, around: list[rates.Printed]) -> None:
        row["rate"] = rates.rate_at(row["iteration"], self.runs[-1].solver, around)

    def _stop_waiting_for_rate(self) -> None:
        for row in self._without_rate:
            self._infer_rate(row, self._printed_rate)
        self._without_rate.clear()

    def _finished_rows(self) -> tuple[Table, Table]:
        if len(self._without_rate) > _MOST_ROWS_WAITING:
            self._stop_waiting_for_rate()
        train, test = map(self._take_finished, self._rows.values())
        displays, self._displays = tabulate(self._displays, self._weights), []
        return (
            Table.joined([*displays, Table.from_rows(train)]).in_order(),
            # A test that was announced and never ended has no row.
            Table.from_rows(list(filter(_has_values, test))),
        )

    def _take_finished(self, rows: list[Row]) -> list[Row]:
        end = len(rows)
        while end and (rows[end - 1] is self._row or "rate" not in rows[end - 1]):
            end -= 1
        finished, rows[:] = rows[:end], rows[end:]
        return finished

    def _end_run(self) -> None:
        self._stop_waiting_for_rate()
        self._drop_stray_row()
        self._reset()

    def _next_run(self) -> Run:
        self._end_run()
        self.runs.append(Run())
        self._building = Building(self.runs[-1])
        return self.runs[-1]

    def _run_being_set_up(self) -> Run:
        run = self.runs[-1]
        return self._next_run() if run.first_iteration is not None or run.failure else run

    def _take_event(self, event: bytes, second: bytes, ends_file: bool) -> None:
        run, text = self.runs[-1], text_of(event[:4096]).strip()
        match text.split(None, 3):
            case ["Initializing", "solver", *_]:
                run = self._next_run() if run.solver else self._run_being_set_up()
                run.solver = echo.recover(event, ends_file)
            case ["Initializing", *_]:
                self._building.take_echo(echo.recover(event, ends_file))
            case ["Creating", "training", *_]:
                self._run_being_set_up()
                self._building.take_line(text)
            case ["Solving", *_] if self._run_being_set_up() and self._start is None:
                self._start = self._minute + float(second)
            case ["Resuming" | "Restoring", *_]:
                self._run_being_set_up().resumed_from = text.partition(" from ")[2]
            case ["Finetuning", *_]:
                self._run_being_set_up().finetuned_from = text.partition(" from ")[2]
            case ["Using", *_]:
                self._run_being_set_up().gpus = text.count(",") + 1
            case ["Starting", "Optimization"]:
                self._run_being_set_up().from_command_line = True
            case ["Optimization", "Done." | "Done", *_]:
                run.finished = True
            case ["Test", "loss:", value] if self._phase == b"Test":
                self._row["loss"] = value.encode()
            case _:
                self._building.take_line(text)


def _has_values(row: Row) -> bool:
    return "loss" in row or any(type(key) is bytes for key in row)
