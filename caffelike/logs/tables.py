"""Another program's run, from the columns of its table."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from caffelike.errors import InputError, require
from caffelike.logs import sheets
from caffelike.logs.blocks import chunks_of
from caffelike.logs.curves import ACCURACY
from caffelike.logs.lines import Unread
from caffelike.logs.records import Log, Outputs, Run, Table, empty_matrix
from caffelike.logs.sheets import Rows
from caffelike.logs.wording import brief

# The usual headings, in lower case and with _ between words. The first that a table has counts.
_USUAL = {
    "iteration": "numiters global_step trainer_global_step iteration iterations iter iters step "
    "steps it itr batch_idx batch",
    "epoch": "epoch epochs",
    "seconds": "seconds elapsed elapsed_time runtime wall_time walltime timestamp time",
    "rate": "learningrate learning_rate lr rate lr_sgd lr_adam lr_adamw lr_0 lr_pg0",
    "loss": "solver_loss loss loss_step batch_loss total_loss loss_total running_loss avg_loss "
    "mean_loss loss_epoch",
    "net": "testnet net",
    "phase": "phase split mode",
    "tag": "tag metric key name",
    "value": "value",
}
_ROLES = {name: role for role, names in _USUAL.items() for name in names.split()}
_PHASE = re.compile(
    r"(?:^|_)(?:(train|training)|(?:val|valid|validation|test|eval)(\d{0,3}))(?:_|$)"
)
_NO_TABLE = (
    "this is not a Caffe log, nor a table with rows under an iteration or epoch column "
    "(--column iteration=NAME names one). Caffe logs to stderr, so keep its output with 2>&1"
)

# Values by iteration, under their phase and name. The phase is a test net's number, or None.
_Series = dict[tuple[int | None, str], dict[int, float]]


@dataclass(frozen=True)
class Layout:
    """What a table's headings do not tell."""

    # Its own heading for a usual one.
    columns: Mapping[str, str] = field(default_factory=dict)
    epoch_size: float | None = None
    first_epoch: int | None = None

    def usual(self, heading: str) -> str:
        return next((usual for usual, own in self.columns.items() if own == heading), heading)


def is_tensorboard(path: str) -> bool:
    return os.path.isdir(path) or "tfevents" in os.path.basename(path)


@lru_cache(maxsize=1024)
def _meaning(heading: str) -> tuple[str | None, str]:
    """The phase that it names, as "train" or a test net's number; and the rest."""
    name = re.sub(r"(?<=[a-z])(?=Loss|Acc)", "_", heading.removeprefix("outputs/"))
    name = "_".join(dict.fromkeys(re.findall(r"[^\W_]+", re.sub(r"\(.*\)", "", name).lower())))
    if name in ("testnet", "train_net") or not (found := _PHASE.search(name)):
        return None, name
    return "train" if found[1] else found[2] or "0", _PHASE.sub("_", name).strip("_")


def read(path: str, content: bytes, layout: Layout) -> Log:
    unread = Unread()

    def is_header(cells: list[str]) -> bool:
        roles = (_ROLES.get(_meaning(layout.usual(cell))[1]) for cell in cells)
        return not {"iteration", "epoch"}.isdisjoint(roles)

    if is_tensorboard(path):
        rows = sheets.read_events(path, unread)
    else:
        rows = sheets.read_text(content, is_header, unread)
        stem, ending = os.path.splitext(path)
        if rows and ending == ".test":
            rows = [row | {"phase": "test"} for row in rows]
        elif rows and ending == ".train" and os.path.isfile(f"{stem}.test"):  # From parse-log.
            tests = sheets.read_text(b"".join(chunks_of(f"{stem}.test")), is_header, unread)
            rows += [row | {"phase": "test"} for row in tests]
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    own = _own_columns(headings, layout)
    if "tag" in own and "value" in own:  # A row for each value.
        rows = [row | {str(row.pop(own["tag"], "")): row.pop(own["value"], None)} for row in rows]
        headings = list(dict.fromkeys(heading for row in rows for heading in row))
        own = _own_columns(headings, layout)
    require("iteration" in own or "epoch" in own, _NO_TABLE)

    warnings: list[str] = []
    series = _gather(rows, own, layout, unread, warnings)
    require(
        any(_is_judged(name) for _, name in series),
        f"no column is known to hold a loss or an accuracy: {brief(', '.join(headings))}; "
        "name one, as in --column loss=NAME or --column val_acc=NAME",
    )
    reached = [at for values in series.values() for at in values]
    runs = [Run(first_iteration=min(reached), last_iteration=max(reached))]
    read_errors = unread.described("cells or rows that cannot be read")
    train, test = (_table(series, is_test) for is_test in (False, True))
    return Log(path, runs, train, test, {}, False, read_errors + warnings, read_errors, headings)


def _own_columns(headings: list[str], layout: Layout) -> dict[str, str]:
    """The heading for each role. One that the user names comes before the usual ones."""
    own: dict[str, str] = {}
    order = {name: place for place, name in enumerate(_ROLES)}
    named = {heading: _meaning(layout.usual(heading)) for heading in headings}
    for heading in sorted(
        (h for h, (phase, name) in named.items() if name in _ROLES and phase in (None, "train")),
        key=lambda h: (layout.usual(h) == h, order[named[h][1]], not named[h][0], len(h)),
    ):
        own.setdefault(_ROLES[named[heading][1]], heading)
    return own


def _is_judged(name: str) -> bool:
    return bool("loss" in name.lower() or ACCURACY.search(name))


def _gather(
    rows: Rows, own: dict[str, str], layout: Layout, unread: Unread, warnings: list[str]
) -> _Series:
    points = defaultdict(list)
    for row, at in zip(rows, _iterations(rows, own, layout), strict=True):
        for key, cell in _cells(row, own, layout):
            if (
                at is not None
                and isinstance(cell, int | float)
                and not 1e308 < abs(cell) < math.inf
            ):
                points[key].append((at, float(cell)))
            elif key[1] == "<rate>" or _is_judged(key[1]):
                unread.add(", ".join(f"{name}: {x}" for name, x in row.items() if x is not None))
    series: _Series = {}
    for key, listed in points.items():
        # pandas fills the rows between two tests with nan.
        if key != (None, "<loss>") and any(
            x[1] != x[1] and y[1] == y[1] for x, y in pairwise(listed)
        ):
            listed = [point for point in listed if not math.isnan(point[1])]
        if len(dict(listed)) == len(listed) or key[1] == "<seconds>":
            listed.sort(key=lambda point: point[0])
        values = series[key] = {}
        for at, value in listed:
            if values and at < next(reversed(values)) and key[1] == "<loss>":
                warnings.append(f"it goes back to iteration {at}; the later rows count")
            while values and next(reversed(values)) >= at:
                values.popitem()
            values[at] = value
    return series


def _cells(
    row: dict[str, Any], own: dict[str, str], layout: Layout
) -> Iterator[tuple[tuple[int | None, str], Any]]:
    """A table's own fields are named within < and >, so that no output can take their place."""
    roles = {heading: role for role, heading in own.items()}
    row_phase, net = (
        _meaning(str(row.get(own.get("phase", "phase"))))[0],
        row.get(own.get("net", "")),
    )
    if row_phase == "0" and isinstance(net, int | float) and 0 <= net < 1000:
        row_phase = str(int(net))
    for heading, cell in row.items():
        usual, role = layout.usual(heading), roles.get(heading)
        phase, name = _meaning(usual)
        if cell is None or role in ("iteration", "epoch", "net", "phase") or name == "run":
            continue
        number = None if (phase or row_phase) in (None, "train") else int(phase or row_phase or 0)
        if role in ("seconds", "rate") or (role == "loss" and number is None):
            yield (None if role == "seconds" else number, f"<{role}>"), cell
        elif _ROLES.get(name) not in ("iteration", "epoch", "seconds"):
            yield (number, name if phase else usual.removeprefix("outputs/")), cell


def _iterations(rows: Rows, own: dict[str, str], layout: Layout) -> list[int | None]:
    def numbers(role: str) -> list[float | None]:
        cells = (row.get(own.get(role, "")) for row in rows)
        return [x if isinstance(x, int | float) and 0 <= x < 1e15 else None for x in cells]

    steps, epochs = numbers("iteration"), numbers("epoch")
    known = [(e, s) for e, s in zip(epochs, steps, strict=True) if e is not None and s is not None]
    restarts = any(b[0] > a[0] and b[1] < a[1] for a, b in pairwise(known))
    if "iteration" in own and not restarts:
        if broken := [step for step in steps if step and step % 1]:
            raise InputError(f"{broken[0]:g} in the column {own['iteration']!r} is no iteration")
        return [None if step is None else int(step) for step in steps]
    if layout.epoch_size is None:
        raise InputError("it counts in epochs; give the iterations in one with --epoch-size")
    first = layout.first_epoch
    counted = [epoch for epoch in epochs if epoch is not None]
    if first is None and restarts:
        first = min(int(min(counted)), 1)
    require(
        first is not None or 0 not in counted or any(epoch % 1 for epoch in counted),
        "give --first-epoch 0 if epoch 0 is the first one trained, or 1 if it is the start",
    )
    # A row stands at the end of its epoch, unless a step says where within it.
    done = [None if e is None else e - (1 if first is None else first) for e in epochs]
    within = [layout.epoch_size if step is None else step for step in steps]
    return [
        None if epoch is None else max(round(epoch * layout.epoch_size + step), 0)
        for epoch, step in zip(done, within, strict=True)
    ]


def _table(series: _Series, is_test: bool) -> Table:
    chosen = {key: values for key, values in series.items() if (key[0] is not None) == is_test}
    chosen.pop((None, "<seconds>"), None)
    keys = sorted({(at, net or 0) for (net, _), values in chosen.items() for at in values})
    rows = {key: row for row, key in enumerate(keys)}
    names = list(dict.fromkeys(["<seconds>", "<rate>", "<loss>", *(name for _, name in chosen)]))
    matrix = empty_matrix(len(keys), len(names), sum(map(len, chosen.values())))
    for (number, name), values in chosen.items():
        is_percent = "loss" not in name and ACCURACY.search(name) and max(values.values()) > 1
        places = [rows[at, number or 0] for at in values]
        matrix[places, names.index(name)] = np.array([*values.values()]) / (
            100 if is_percent else 1
        )
    times = series.get((None, "<seconds>"), {})
    start = min(times.values(), default=0)
    start = start if start > 1e9 else 0  # A clock's time, or the time elapsed.
    for row, (at, _) in enumerate(keys):
        matrix[row, 0] = times[at] - start if at in times else np.ma.masked
    iteration, net = np.array(keys, np.int64).reshape(-1, 2).T
    seconds, rate, loss = matrix.T[:3]
    outputs = Outputs(names[3:], matrix[:, 3:])
    return Table(np.zeros_like(net), net, iteration, seconds, rate, loss, outputs)
