"""A Caffe log's lines, gathered into runs and rows."""

import re
import sys
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from caffelike.logs import echo
from caffelike.logs.cleaning import CleanBlocks
from caffelike.logs.displays import Row, Tabulator
from caffelike.logs.lines import (
    FIGURE,
    FROM_CAFFE,
    LINE,
    LOOKS_LIKE_EVIDENCE,
    Clock,
    Unread,
    number,
    text_of,
)
from caffelike.logs.parsed import Log, LoggedRun, LogTable

_YEAR = re.compile(rb"Log file created at: (\d{4})/|This is NVCaffe .{1,60} (\d{4})\n")
_MAY_END_IN_NUMBER = re.compile(rb"\] .*(?:Iteration|Train |Test | =)")
_ENDS_IN_NUMBER = re.compile(rb"(?: =|\d:) ([-+.\w]+)\Z")
_TIMED_PASS = re.compile(rb"Iteration: (\d{1,9}) forward-backward time: (\S+) ms")
_MEAN_TIME = re.compile(rb"(?:Average )?(.*\b(?:[Ff]orward|[Bb]ackward).*): (\S+) ms")
# Outputs follow their loss line at once. After so many seconds, lines are missing between them.
_LONGEST_DISPLAY = 120
_MOST_ROWS_WAITING = 1000
_NET_NUMBER = re.compile(r"#(\d{1,4})\)", re.ASCII)
_MOST_LAYERS, _MOST_TOPS = 100_000, 8


class LogScanner:
    """Yields the train and test tables of each block.

    The batches of `caffe test` and the passes of `caffe time` are displays, and their means a test.
    """

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.runs = [LoggedRun()]
        self.from_caffe = False
        self._net_init = _NetInit(self.runs[0])
        self._ends_mid_line = self._has_trained = self._skips_scores = False
        self._blocks = CleanBlocks(chunks)
        self._clock, self._stamp, self._minute = Clock(), b"", 0.0
        self._rows: dict[bytes, list[Any]] = {b"Train": [], b"Test": []}
        self._unread = Unread()
        self._tabulator = Tabulator(self._unread)
        self._in_series = False
        self._seconds_so_far = 0.0
        self._reset()

    def _reset(self) -> None:
        """Forget all that belongs to one run."""
        self._start: float | None = None
        self._iteration = -1
        self._printed_rate: list[echo.PrintedRate] = []
        self._without_rate: list[Row] = []
        # The row that outputs go to, and how many it has. It has no iteration if its line is lost.
        self._row, self._phase, self._count = Row(), b"", 0

    def __iter__(self) -> Iterator[tuple[LogTable, LogTable]]:
        for block in self._blocks:
            if not self._stamp and (year := _YEAR.search(block, 0, 4096)):
                self._clock.year = int(year[1] or year[2])
            self.from_caffe = self.from_caffe or bool(FROM_CAFFE.search(block))
            self._scan(self._without_cut_line(block) if self._blocks.at_end else block)
            self.from_caffe = self.from_caffe or any(
                run.first_iteration is not None or run.solver for run in self.runs
            )
            yield self._finished_rows()
        self._end_run()
        yield self._finished_rows()

    def summary(self, path: str) -> Log:
        """With no rows."""
        read_errors = self._unread.described("lines that look like a display, but cannot be read")
        writers = self._blocks.writers
        prints = writers.prints.described(
            "displays without glog's prefix, taken for a script's own"
        )
        # A script's prints only repeat the log, unless they go on where that ends.
        if writers.last_printed_iteration > max(run.last_iteration or 0 for run in self.runs):
            read_errors, prints = read_errors + prints, []
        strays, has_ranks = self._tabulator.strays, bool(writers.left_out)
        found = {
            "its last line has no end, so the last number may be cut short": self._ends_mid_line,
            "it mixes several ranks or jobs; the first is read": has_ranks,
            f"{strays} outputs with no iteration line are left out": strays,
            "caffe test or caffe time follows the training, and is left out": self._skips_scores,
        }
        warnings = [*read_errors, *prints, *(text for text, applies in found.items() if applies)]
        for run in self.runs:
            run.has_other_ranks |= has_ranks
            echoes = filter(None, (run.solver, run.train_net, *run.test_nets.values()))
            warnings += [
                f"a logged solver or net is damaged at {x.damage[:200]!r}"
                for x in echoes
                if x.damage
            ]
        weights = {text_of(name): number(x) or 0 for name, x in self._tabulator.weights.items()}
        rows = self._tabulator.table([])
        return Log(path, self.runs, rows, rows, weights, self._ends_mid_line, warnings, read_errors)

    def _without_cut_line(self, block: bytes) -> bytes:
        """A log that is still being written may end anywhere, and that is no damage."""
        start = block.rfind(b"\n") + 1
        last = block[start : start + 1000]
        if _MAY_END_IN_NUMBER.search(last):
            found = _ENDS_IN_NUMBER.search(last)
            self._ends_mid_line = not last.rstrip().endswith(b"loss)")
            if self._ends_mid_line and not (found and number(found[1]) is not None):
                return block[:start]
        return block

    def _scan(self, block: bytes) -> None:
        lines, displays = LINE.findall(block), self._rows[b"Train"]
        run, minute = 0, 0.0
        for line in lines:
            (
                stamp, second, at, loss, outputs, rate, old_rate, old_stamp, old_second, old_loss,
                rest, listed, kind, event, other,
            ) = line  # fmt: skip
            if old_loss:
                stamp, second, loss, rate = old_stamp, old_second, old_loss, old_rate
            if stamp != self._stamp:
                self._stamp, self._minute = stamp, self._clock.advance_to(stamp)
                minute = self._minute - (self._start or 0)
            if rate:
                # Most of a long log is series of whole displays, so these do the least here.
                iteration = int(at)
                if not (self._in_series and iteration > self._iteration):
                    self._begin_series(iteration, second, rate)
                    run, minute = len(self.runs) - 1, self._minute - (self._start or 0)
                self._iteration = iteration
                displays.append((run, 0, iteration, minute + float(second), rate, loss, outputs))
                continue
            self._end_series()
            if stamp.startswith(b"F"):
                self.runs[-1].failure = text_of(event or other or rest).strip()
            elif rest:
                self._take_figures(at, rest, second)
            elif listed:
                self._take_outputs(kind, listed, second)
            elif event:
                ends_file = self._blocks.at_end and line is lines[-1]
                self._take_event(event, second, ends_file)
            else:
                self._take_other(other, second)
        self._end_series()

    def _begin_series(self, iteration: int, second: bytes, rate: bytes) -> None:
        self._end_series()
        self._reach(iteration, second)
        self._add_rate(iteration, float(rate), second)
        self._in_series = self._has_trained = True

    def _end_series(self) -> None:
        """The last display stays open, since another thread's rate may precede its outputs."""
        if self._in_series:
            *own, outputs = self._rows[b"Train"][-1]
            self._row = self._rows[b"Train"][-1] = Row(*own)
            self._row.outputs += outputs
            self._phase, self._count, self._in_series = b"Train", outputs.count(b"\n"), False
            self.runs[-1].last_iteration, self._seconds_so_far, rate = own[2:5]
            self._printed_rate = [(self._iteration, float(rate))]

    def _take_figures(self, at: bytes, rest: bytes, second: bytes) -> None:
        """From a line that begins with an iteration."""
        figures, iteration = dict(reversed(FIGURE.findall(rest))), int(at)
        rate = number(figures.get(b"lr", b""))
        if b"loss" in figures:
            self._has_trained = True
            self._open_row(b"Train", iteration, second).loss = figures[b"loss"]
        elif b"Testing net" in rest:
            self._open_row(b"Test", iteration, second).net = _net_number(text_of(rest))
        elif not figures:
            self._take_other(b"Iteration " + at + rest, second)
        if rate is not None:
            self._add_rate(iteration, rate, second)
        elif b"lr" in figures:
            self._unread.add(b"Iteration " + at + rest)

    def _take_outputs(self, kind: bytes, listed: bytes, second: bytes) -> None:
        word, detail = kind.split(None, 1)
        if word == b"Batch":
            if self._is_running("test"):
                self._add_to_row(b"Train", int(detail.rstrip(b", ")), listed, second)
            return
        age = self._minute - (self._start or 0) - (self._row.seconds or 0)
        is_stale = word == b"Train" and self._row.iteration is not None and age > _LONGEST_DISPLAY
        first = int(listed[len(kind) : listed.index(b":")])
        if word != self._phase or first < self._count or is_stale:
            self._drop_stray_row()
            self._row, self._phase, self._count = Row(), word, 0
        elif word == b"Test" and not self._count:
            self._row.seconds = self._now(second)  # When the test ended, as in parse_log.py.
        self._row.outputs += b"\n] " + listed
        self._count = first + listed.count(b"\n") + 1

    def _take_other(self, text: bytes, second: bytes) -> None:
        command = self.runs[-1].command
        if command == "test" and b" = " in text:
            self._add_to_row(b"Test", None, text, second)
        elif command == "time" and (found := _TIMED_PASS.match(text)):
            self._add_to_row(b"Train", int(found[1]), b"forward-backward = " + found[2], second)
        elif command == "time" and (found := _MEAN_TIME.match(text)):
            self._add_to_row(b"Test", None, b" ".join([*found[1].split(), b"=", found[2]]), second)
        elif LOOKS_LIKE_EVIDENCE.search(text[:1000]):
            self._unread.add(text)

    def _is_running(self, command: Literal["test", "time"]) -> bool:
        """Not after a training, whose rows these would be taken to replace."""
        self._skips_scores |= self._has_trained
        if not self._has_trained:
            self.runs[-1].command = command
        return not self._has_trained

    def _add_to_row(self, phase: bytes, batch: int | None, outputs: bytes, second: bytes) -> None:
        """The means have no number, and come after the last batch."""
        if phase != self._phase or batch not in (None, self._row.iteration):
            done = max(self._iteration + (self.runs[-1].command == "test"), 0)
            self._open_row(phase, done if batch is None else batch, second)
        self._row.outputs += outputs and b"\n] " + outputs

    def _open_row(self, phase: bytes, iteration: int, second: bytes) -> Row:
        self._reach(iteration, second)
        row = Row(len(self.runs) - 1, 0, iteration, self._now(second), awaits_rate=True)
        self._row, self._phase, self._count = row, phase, 0
        self._rows[phase].append(row)
        self._without_rate.append(row)
        return row

    def _reach(self, iteration: int, second: bytes) -> None:
        if self._phase == b"Test":
            self._adopt_outputs(iteration, second)
        self._drop_stray_row()
        if iteration < self._iteration:
            command = self.runs[-1].command
            self._next_run().command = command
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

    def _adopt_outputs(self, iteration: int, second: bytes) -> None:
        """Where a log is cut, outputs lose the line above them, but the next may tell as much.

        A display ends in its rate, and a test is followed by the display of its iteration.
        """
        if self._row.iteration is None and self._row.outputs:
            outputs, count, self._row = self._row.outputs, self._count, Row()
            self._open_row(self._phase, iteration, second).outputs = outputs
            self._count = count

    def _drop_stray_row(self) -> None:
        if self._row.iteration is None:
            self._drop_outputs()

    def _drop_outputs(self) -> None:
        self._tabulator.strays += self._row.outputs.count(b"\n")
        self._row.outputs.clear()

    def _add_rate(self, iteration: int, rate: float, second: bytes) -> None:
        """Other threads print it too, early or late, so it does not say where the run stands."""
        if self._blocks.writers.lacks_times and self._lost_its_end(iteration):
            # No time tells whether the outputs above are of that display or of this rate's.
            self._drop_outputs()
        self._adopt_outputs(iteration, second)
        around = [*self._printed_rate, (iteration, rate)]
        self._give_rates(around, until=iteration)
        self._printed_rate = [max(around, key=lambda printed: printed[0])]

    def _lost_its_end(self, iteration: int) -> bool:
        """Whether the rate of `iteration` follows a display that never got its own."""
        own = self._row.iteration
        is_earlier = self._phase == b"Train" and own is not None and own < iteration
        return is_earlier and own not in dict(self._printed_rate)

    def _give_rates(self, around: list[echo.PrintedRate], until: float = np.inf) -> None:
        for row in self._without_rate:
            if row.iteration is not None and row.iteration <= until:
                row.rate = echo.rate_at(row.iteration, self.runs[-1].solver, around)
                row.awaits_rate = False
        self._without_rate = [row for row in self._without_rate if row.awaits_rate]

    def _finished_rows(self) -> tuple[LogTable, LogTable]:
        if len(self._without_rate) > _MOST_ROWS_WAITING or self.runs[-1].command != "train":
            self._give_rates(self._printed_rate)
        displays, tests = map(self._take_finished, self._rows.values())
        # A test that was announced and never ended has no row.
        tests = [row for row in tests if row.loss or row.outputs]
        train, test = map(self._tabulator.table, (displays, tests))
        if self._blocks.writers.lacks_times:
            train.seconds.mask = test.seconds.mask = True
        return train, test

    def _take_finished(self, rows: list[Any]) -> list[Any]:
        end = len(rows)
        while end and (rows[end - 1] is self._row or getattr(rows[end - 1], "awaits_rate", False)):
            end -= 1
        finished, rows[:] = rows[:end], rows[end:]
        return finished

    def _end_run(self) -> None:
        self._give_rates(self._printed_rate)
        self._drop_stray_row()
        self._reset()

    def _next_run(self) -> LoggedRun:
        self._end_run()
        self.runs.append(LoggedRun())
        self._net_init = _NetInit(self.runs[-1])
        return self.runs[-1]

    def _run_being_set_up(self) -> LoggedRun:
        run = self.runs[-1]
        return self._next_run() if run.first_iteration is not None or run.failure else run

    def _take_event(self, event: bytes, second: bytes, ends_file: bool) -> None:
        run, text = self.runs[-1], text_of(event[:4096]).strip()
        match text.split(None, 3):
            case ["Initializing", "solver", *_]:
                run = self._next_run() if run.solver else self._run_being_set_up()
                run.solver = echo.recover(event, ends_file)
            case ["Initializing", *_]:
                self._net_init.take_echo(echo.recover(event, ends_file))
            case ["Creating", "training", *_]:
                self._run_being_set_up()
                self._net_init.take_line(text)
            case ["Solving", *_] if self._run_being_set_up() and self._start is None:
                self._start = self._minute + float(second)
            case ["Resuming" | "Restoring", *_]:
                self._run_being_set_up().resumed_from = text.partition(" from ")[2]
            case ["Finetuning", *_]:
                self._run_being_set_up().finetuned_from = text.partition(" from ")[2]
            case ["Use", device, *_]:
                run = self._run_being_set_up()
                run.on_cpu, run.gpus = device.startswith("CPU"), 1
            case ["This", "is", "NVCaffe", *_]:
                self._run_being_set_up().divides_batch = True
            case ["Using", *_]:
                self._run_being_set_up().gpus = text.count(",") + 1
            case ["Training", "on", count, ranks] if ranks.startswith("ranks"):
                run.has_other_ranks = True
                run.gpus = int(count) if re.fullmatch("[0-9]{1,9}", count) else 0
            case ["Computing", *_]:
                run.is_rounded = True
            case ["No", *_] if seed := re.search(r"random_seed=([0-9]{1,19})", text):
                run.picked_seed = int(seed[1])
            case ["Masks", *_] if generator := re.search(r"the (\w+) generator", text):
                run.masks = generator[1]
            case ["Starting", "Optimization"]:
                self._run_being_set_up().from_command_line = True
            case ["Optimization", *_]:
                run.finished = True
            case ["Test", "loss:", value] if self._phase == b"Test":
                self._row.loss = value.encode()
            case ["Running" | "Testing" as verb, "for", _, "iterations."]:
                self._run_being_set_up()
                self._is_running("test" if verb == "Running" else "time")
            case ["Loss:", value] if not run.solver and self._is_running("test"):
                self._add_to_row(b"Test", None, b"", second)
                self._row.loss = value.encode()
            case _:
                self._net_init.take_line(text)


def _net_number(text: str) -> int:
    """Until 2014 there was one test net, and it had no number."""
    found = _NET_NUMBER.search(text)
    return int(found[1]) if found else 0


class _NetInit:
    """Reads the lines that Caffe logs while it builds a run's nets."""

    def __init__(self, run: LoggedRun) -> None:
        self.run = run
        self._announced: int | str | None = None
        self._in_train_net = self._has_inner_net = False
        self._layer: str | None = None

    def take_line(self, text: str) -> None:
        shapes = self.run.shapes
        match text.split(None, 2):
            case ["Creating", "training", *_]:
                self._announced, self._in_train_net = "train", not shapes
            case ["Creating", "test" | "testing", *_]:
                self._announced, self._in_train_net = _net_number(text), False
            case ["Creating", "Layer", name] if name in shapes:
                self._in_train_net = False  # The log is cut, and goes on within a test net.
            case ["Creating", "Layer", name] if self._in_train_net and len(shapes) < _MOST_LAYERS:
                self._layer = sys.intern(name)  # Appended runs repeat them.
                shapes[self._layer] = ()
            case ["Top", "shape:", shape] if self._in_train_net and self._layer is not None:
                shapes[self._layer] = (*shapes[self._layer], sys.intern(shape))[:_MOST_TOPS]
            case ["Network", *_]:
                # The inner net of a recurrent layer ends first.
                self.run.has_every_shape |= self._in_train_net and not self._has_inner_net
                self._in_train_net = False

    def take_echo(self, net: echo.Echo | None) -> None:
        """A net that no line announced is a layer's inner net, or a net with no solver."""
        run, place, self._announced = self.run, self._announced, None
        self._has_inner_net |= place is None and self._in_train_net
        if net and place is None and run.solver and run.train_net and "phase: TEST" in net.text:
            # Or the line that announced it is lost.
            is_awaited = len(run.test_nets) < run.solver.text.count("test_iter:")
            place = len(run.test_nets) if is_awaited else None
        if net and isinstance(place, int):
            run.test_nets[place] = net
        elif net and (place or not run.train_net):
            run.train_net = net
