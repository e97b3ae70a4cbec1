"""A log written out again: as tables, and as the prototxt files that it echoes."""

import csv
import io
import json
import os
import pickle
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import IO, Any

import numpy as np
from google.protobuf.text_encoding import CEscape

from caffelike.errors import error_context
from caffelike.logs.echo import Echo
from caffelike.logs.parsed import Log, LoggedRun, LogTable, full_names
from caffelike.tables import csv_cell, json_number

Files = dict[str, Iterable[bytes | memoryview]]

_FIRST_COLUMNS = ("NumIters", "Seconds", "LearningRate")
_NET_FIELDS = re.compile(r'^(?=(?:net|train_net|test_net): ")', re.MULTILINE)


@dataclass
class Spool:
    """A table kept in a scratch file, since its columns are known only when the log ends."""

    file: IO[bytes]
    parts: int = 0
    names: dict[str, None] = field(default_factory=dict)
    has_several_nets: bool = False
    has_loss: bool = False
    # Whether the solver's loss says more than the output named loss: it may be smoothed, or a sum.
    loss_stands_apart: bool = False

    def add(self, part: LogTable) -> None:
        if not len(part):
            return
        with error_context("the folder for temporary files"):
            pickle.dump(part, self.file)
        self.parts += 1
        self.names |= dict.fromkeys(part.names)
        self.has_several_nets |= bool(part.net.any())
        self.has_loss |= bool(part.loss.count())
        if "loss" in part.names:
            output = part.matrix[:, part.names.index("loss")]
            # Caffe's running mean drifts by some millionths, even over a window of one.
            close = np.isclose(part.loss.data, output.data, 1e-4, 1e-4, equal_nan=True)
            self.loss_stands_apart |= not (close | part.loss.mask | output.mask).all()

    def __iter__(self) -> Iterator[LogTable]:
        self.file.seek(0)
        return (pickle.load(self.file) for _ in range(self.parts))


def csv_chunks(table: Spool, delimiter: str) -> Iterator[bytes]:
    """The columns of parse_log.py, and after them what it would lose."""
    adds_loss = table.has_loss and ("loss" not in table.names or table.loss_stands_apart)
    last: dict[str, str] = {}  # Headings, by their field of a LogTable.
    if adds_loss:
        last["loss"] = "SolverLoss" if "loss" in table.names else "loss"
    if table.has_several_nets:
        last["net"] = "TestNet"
    taken = [*_FIRST_COLUMNS, *last.values()]
    names = [f"{x}_" if x in taken else x for x in map(csv_cell, full_names(table.names))]
    header = io.StringIO()
    csv.writer(header, delimiter=delimiter).writerow([*_FIRST_COLUMNS, *names, *last.values()])
    yield header.getvalue().encode()
    for part in table:
        outputs = part.outputs_under(list(table.names))
        if "loss" in table.names and not adds_loss:  # The last display has no outputs.
            loss = outputs[:, list(table.names).index("loss")]
            gaps = np.ma.getmaskarray(loss)
            loss[gaps] = part.loss[gaps]
        columns = [part.iteration, part.seconds, part.rate, outputs]
        columns += [getattr(part, name) for name in last]
        yield _csv_rows(columns, delimiter).encode()


def _csv_rows(columns: list[Any], delimiter: str) -> str:
    """By one formatting of all the numbers, which is several times faster than the csv module."""
    values = np.column_stack([np.ma.getdata(column) for column in columns])
    absent = np.column_stack([np.ma.getmaskarray(column) for column in columns])
    forms = np.array(["%d", "%.6f", *["%.10g"] * (values.shape[1] - 2)], object)

    @cache
    def row(gaps: bytes) -> str:
        cells = np.where(np.frombuffer(gaps, bool), "%.0s", forms)
        return delimiter.replace("%", "%%").join(cells.tolist()) + "\r\n"

    patterns = absent.view(f"V{values.shape[1]}").ravel().tolist()
    return "".join(map(row, patterns)) % tuple(values.ravel().tolist())


def json_chunks(log: Log, train: Spool, test: Spool) -> Iterator[bytes]:
    runs = [_run_as_json(run) for run in log.runs]
    head = {"log": log.path, "warnings": log.warnings, "runs": runs}
    yield json.dumps(head).removesuffix("}").encode()
    for key, table in ("train", train), ("test", test):
        yield f',\n"{key}": ['.encode()
        names = dict(zip(table.names, full_names(table.names), strict=True))
        for count, part in enumerate(table):
            rows = ",\n".join(map(json.dumps, _rows(part, names, with_net=table is test)))
            yield (",\n" if count else "\n").encode() + rows.encode()
        yield b"]"
    yield b"}\n"


def _run_as_json(run: LoggedRun) -> dict[str, Any]:
    plain = ("command", "first_iteration", "last_iteration", "finetuned_from", "resumed_from")
    return {name: getattr(run, name) for name in (*plain, "finished", "failure")} | {
        "solver": run.solver and run.solver.text,
        "train_net": run.train_net and run.train_net.text,
        "test_nets": {number: net.text for number, net in run.test_nets.items()},
    }


def _rows(part: LogTable, names: dict[str, str], with_net: bool) -> Iterator[dict[str, Any]]:
    keys = ("run", *(["net"] if with_net else []), "iteration", "seconds", "rate", "loss")
    own = {key: getattr(part, key) for key in keys} | {"seconds": part.seconds.round(6)}
    headings = [names[name] for name in part.names]
    columns = [map(json_number, column.tolist()) for column in own.values()]
    for *values, cells in zip(*columns, part.matrix.tolist(), strict=True):
        named = zip(headings, map(json_number, cells), strict=True)
        present = {name: cell for name, cell in named if cell is not None}
        yield dict(zip(keys, values, strict=True), outputs=present)


def prototxt_files(runs: list[LoggedRun], stem: str) -> tuple[Files, list[str]]:
    """The files of each different set-up, and warnings about what they lack."""
    set_ups: dict[object, tuple[int, LoggedRun]] = {}
    for number, run in enumerate(runs, 1):
        if run.solver or run.train_net:
            set_ups.setdefault((run.solver, run.train_net, *run.test_nets.values()), (number, run))
    echoes: dict[str, Echo] = {}
    for number, run in set_ups.values():
        echoes |= _echoes_by_path(run, f"{stem}.run{number}" if len(set_ups) > 1 else stem)
    notice = "# The log has only the beginning of this file.\n"
    files: Files = {
        path: [(echo.text if echo.is_whole else notice + echo.text).encode()]
        for path, echo in echoes.items()
    }
    return files, [
        f"{path} is incomplete: the log is cut or damaged there, or glog cut it at 30,000 bytes"
        for path, echo in echoes.items()
        if not echo.is_whole
    ]


def _echoes_by_path(run: LoggedRun, stem: str) -> dict[str, Echo]:
    nets = {f"{stem}.train.prototxt": run.train_net} if run.train_net else {}
    nets |= {f"{stem}.test{number}.prototxt": net for number, net in sorted(run.test_nets.items())}
    if not run.solver:
        return nets
    text = run.solver.text
    has_every_net = run.train_net and len(run.test_nets) == len(re.findall("(?m)^test_iter:", text))
    if has_every_net and "net_param {" not in text:
        # The files that it names may be lost, so it gets the recovered ones.
        fields = ["train_net", *["test_net"] * len(run.test_nets)]
        paths = (CEscape(os.fsencode(path), as_utf8=False) for path in nets)
        named = map('{}: "{}"\n'.format, fields, paths)
        text = "".join(named) + _NET_FIELDS.sub("# ", text)
    return nets | {f"{stem}.solver.prototxt": Echo(text, run.solver.is_whole)}
