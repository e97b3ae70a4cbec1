"""Another program's run, from the headings and columns of its table."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress, pairwise
from typing import Any, NamedTuple

import numpy as np

from caffelike.errors import InputError, require
from caffelike.logs import sheets
from caffelike.logs.cleaning import chunks_of
from caffelike.logs.curves import ACCURACY
from caffelike.logs.lines import Unread
from caffelike.logs.parsed import Log, LoggedRun, LogTable, empty_matrix
from caffelike.logs.sheets import Rows
from caffelike.tables import brief

# The usual headings, in lower case and with _ between words. The first that a table has counts.
_USUAL = {
    "iteration": "num_iters numiters global_step trainer_global_step iteration iterations iter "
    "iters step steps it itr batch_idx batch",
    "epoch": "epoch epochs",
    "seconds": "seconds elapsed elapsed_time runtime wall_time walltime timestamp time",
    "rate": "learning_rate learningrate lr rate lr_sgd lr_adam lr_adamw lr_0 lr_pg0",
    "loss": "solver_loss loss loss_step batch_loss total_loss loss_total running_loss avg_loss "
    "mean_loss loss_epoch",
    "net": "testnet net",
    "phase": "phase split mode stage set subset",
    "tag": "tag metric key name",
    "value": "value",
}
ROLES = {name: role for role, names in _USUAL.items() for name in names.split()}
# SSD's detection_eval is the name of an output.
_PHASE = re.compile(
    r"(?:^|_)(?:(?P<train>train|training)|(?:(?P<val>val|valid|validate|validation|dev)"
    r"|test|testing|(?<!detection_)eval|evaluation)(?P<net>\d{0,3}))(?:_|$)"
)
_JOINED_WORDS = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z])|(?i:(?<=[a-z]{3})(?=loss|acc))")
# In the JSON of parse-log.
OUTPUTS = "outputs/"
_UNIT_OF_TIME = re.compile(r"\((?:s|secs?|seconds)\)")
_NO_TABLE = (
    "this is not a Caffe log, nor a table with rows under an iteration or epoch column "
    "(--column iteration=NAME names one). Caffe logs to stderr, so keep its output with 2>&1"
)


class Meaning(NamedTuple):
    # train, val or test; empty if the heading does not say.
    phase: str
    net: int
    name: str


# Within < and >, so that no output can take their place.
_SECONDS, _RATE, _LOSS = (Meaning("train", 0, f"<{role}>") for role in ("seconds", "rate", "loss"))

# Values by iteration.
_Series = dict[Meaning, dict[int, float]]


@lru_cache(maxsize=1024)
def meaning(heading: str) -> Meaning:
    if heading == "TestNet":  # parse-log's own.
        return Meaning("", 0, "net")
    text = _UNIT_OF_TIME.sub("", _JOINED_WORDS.sub("_", heading.removeprefix(OUTPUTS)).lower())
    name = "_".join(dict.fromkeys(re.findall(r"[^\W_]+", text)))
    if name == "train_net" or not (found := _PHASE.search(name)):
        return Meaning("", 0, name)
    phase = "train" if found["train"] else "val" if found["val"] else "test"
    return Meaning(phase, int(found["net"] or 0), _PHASE.sub("_", name).strip("_"))


def listed(rows: Rows) -> list[str]:
    return list(dict.fromkeys(heading for row in rows for heading in row))


def renamed(rows: Rows, columns: Mapping[str, str]) -> Rows:
    """Under the usual headings that the user gave, in place of any that meant the same."""
    present = listed(rows)
    given = {own: usual for usual, own in columns.items() if own in present}
    taken = set(map(meaning, given.values()))
    names = {heading: heading for heading in present if meaning(heading) not in taken} | given
    return [{names[key]: cell for key, cell in row.items() if key in names} for row in rows]


def by_role(rows: Rows, columns: Mapping[str, str]) -> dict[str, str]:
    """The user's choice comes first. Of two that mean the same, the emptier one is a summary."""
    filled = Counter(heading for row in rows for heading, cell in row.items() if cell is not None)

    def precedence(heading: str) -> tuple[int, ...]:
        phase, _, name = meaning(heading)
        place = list(ROLES).index(name)
        return heading not in columns, place, -filled[heading], not phase, len(heading)

    own = [heading for heading in listed(rows) if meaning(heading).phase in ("", "train")]
    own = [heading for heading in own if not heading.startswith(OUTPUTS)]
    roles: dict[str, str] = {}
    for heading in sorted((h for h in own if meaning(h).name in ROLES), key=precedence):
        roles.setdefault(ROLES[meaning(heading).name], heading)
    if len(losses := [heading for heading in own if "loss" in meaning(heading).name]) == 1:
        roles.setdefault("loss", losses[0])
    return roles


@dataclass(frozen=True)
class Layout:
    """What a table's headings do not tell."""

    # Its own heading for a usual one.
    columns: Mapping[str, str] = field(default_factory=dict)
    epoch_size: float | None = None
    first_epoch: int | None = None


def is_tensorboard(path: str) -> bool:
    return os.path.isdir(path) or "tfevents" in os.path.basename(path)


def read_table(path: str, content: bytes, layout: Layout) -> Log:
    unread, warnings = Unread(), list[str]()
    rows = _rows(path, content, layout, unread)
    found = listed(rows)
    rows = renamed(rows, layout.columns)
    roles = by_role(rows, layout.columns)
    if "tag" in roles and "value" in roles:  # A row for each value.
        for row in rows:
            row[str(row.pop(roles["tag"], ""))] = row.pop(roles["value"], None)
        found = list(dict.fromkeys(found + listed(rows)))
        rows = renamed(rows, layout.columns)
        roles = by_role(rows, layout.columns)
    require("iteration" in roles or "epoch" in roles, _NO_TABLE)

    iterations = _iterations(rows, roles, layout)
    points = _points(rows, iterations, roles, unread)
    series = {key: _latest(key, pairs, warnings) for key, pairs in points.items()}
    require(
        any(_is_loss_or_accuracy(key.name) for key in series),
        f"no column is known to hold a loss or an accuracy: {brief(', '.join(found))}; "
        "name one, as in --column loss=NAME or --column val_acc=NAME",
    )
    for key in [key for key in series if key.phase == "test" and _is_loss_or_accuracy(key.name)]:
        if key._replace(phase="val") in series:
            series[key._replace(net=key.net + 1)] = series.pop(key)
            warnings.append(f"it has both a val and a test {key.name}; the latter is test net #1")
    read_errors = unread.described("cells or rows that cannot be read")
    if _LOSS in series:
        read_errors += _lost_losses(rows, iterations, roles, list(series[_LOSS]))
    else:
        warnings.append("no column is known to be the train loss; --column loss=NAME names one")
    reached = [at for values in series.values() for at in values]
    runs = [LoggedRun(first_iteration=min(reached), last_iteration=max(reached))]
    seconds = _elapsed(series.pop(_SECONDS, {}))
    train = _table({key: x for key, x in series.items() if key.phase == "train"}, seconds)
    test = _table({key: x for key, x in series.items() if key.phase != "train"}, seconds)
    return Log(path, runs, train, test, {}, False, read_errors + warnings, read_errors, found)


def _rows(path: str, content: bytes, layout: Layout, unread: Unread) -> Rows:
    usual = {own: name for name, own in layout.columns.items()}

    def is_header(cells: Iterable[str]) -> bool:
        roles = (ROLES.get(meaning(usual.get(cell, cell)).name) for cell in cells)
        return not {"iteration", "epoch"}.isdisjoint(roles)

    if is_tensorboard(path):
        return sheets.read_events(path, unread)
    rows, tests = sheets.read_text(content, is_header, unread), []
    stem, ending = os.path.splitext(path)  # Those of parse-log.
    if ending == ".test":
        rows, tests = [], rows
    elif rows and ending == ".train" and os.path.isfile(f"{stem}.test"):
        tests = sheets.read_text(b"".join(chunks_of(f"{stem}.test")), is_header, unread)
    return rows + [row | {"phase": "test"} for row in tests]


def _is_loss_or_accuracy(name: str) -> bool:
    is_old = name in ("score_0", "score_1")  # The accuracy and the loss of 2014.
    return bool("loss" in name.lower() or ACCURACY.search(name) or is_old)


def _phase_of(row: dict[str, Any], roles: dict[str, str]) -> tuple[str, int]:
    phase, net, _ = meaning(str(row.get(roles.get("phase", ""))))
    if phase in ("", "train"):
        return "train", 0
    given = row.get(roles.get("net", ""))
    return phase, int(given) if isinstance(given, int | float) and 0 <= given < 1000 else net


def _points(
    rows: Rows, iterations: list[int | None], roles: dict[str, str], unread: Unread
) -> dict[Meaning, list[tuple[int, float]]]:
    points = defaultdict(list)
    for row, at in zip(rows, iterations, strict=True):
        for key, cell in _cells(row, roles):
            is_number = isinstance(cell, int | float) and not 1e308 < abs(cell) < math.inf
            if is_number and at is not None:
                points[key].append((at, float(cell)))
            elif key.name == _RATE.name or _is_loss_or_accuracy(key.name):
                unread.add(", ".join(f"{name}: {x}" for name, x in row.items() if x is not None))
    return points


def _cells(row: dict[str, Any], roles: dict[str, str]) -> Iterator[tuple[Meaning, Any]]:
    role_of = {heading: role for role, heading in roles.items()}
    row_phase = _phase_of(row, roles)
    for heading, cell in row.items():
        key, role = meaning(heading), role_of.get(heading)
        if cell is None or role in ("iteration", "epoch", "net", "phase") or key.name == "run":
            continue
        if not key.phase:
            key = Meaning(*row_phase, heading.removeprefix(OUTPUTS))
        if role == "seconds":
            yield _SECONDS, cell
        elif role == "rate" or (role == "loss" and key.phase == "train"):
            yield key._replace(name=f"<{role}>"), cell
        elif ROLES.get(meaning(heading).name) not in ("iteration", "epoch", "seconds"):
            yield key, cell


def _latest(key: Meaning, points: list[tuple[int, float]], warnings: list[str]) -> dict[int, float]:
    """One value for each iteration, in order. A run that starts again replaces what followed."""
    numbers = [point for point in points if not math.isnan(point[1])]
    # pandas fills with nan the rows between two tests, and the loss in a test's own row.
    if key != _LOSS and any(math.isnan(a[1]) > math.isnan(b[1]) for a, b in pairwise(points)):
        points = numbers
    known = dict(numbers)
    points = [(at, value) for at, value in points if not (math.isnan(value) and at in known)]
    repeats = [a[0] for a, b in pairwise(numbers) if a[0] == b[0] and a[1] != b[1]]
    if _is_loss_or_accuracy(key.name) and len(repeats) > len(known) / 2:
        name = "loss" if key == _LOSS else key.name
        raise InputError(
            f"it has several values of {key.phase} {name} at iteration "
            f"{repeats[0]}; keep the rows of one run or rank, or give --column iteration=NAME "
            "or --column phase=NAME"
        )
    steps_back = sum(b[0] < a[0] for a, b in pairwise(points))
    is_unordered = steps_back > max(1, len(points) // 20) or points[-1][0] < points[0][0]
    if key == _SECONDS or (is_unordered and len(dict(points)) == len(points)):
        points.sort(key=lambda point: point[0])
    values: dict[int, float] = {}
    for at, value in points:
        if key == _LOSS and values and at < next(reversed(values)):
            warnings.append(f"it goes back to iteration {at}; the later rows count")
        while values and next(reversed(values)) >= at:
            values.popitem()
        values[at] = value
    return values


def _lost_losses(
    rows: Rows, iterations: list[int | None], roles: dict[str, str], known: list[int]
) -> Iterator[str]:
    """Rows that go on to the end without a loss, for longer than any did before."""
    widest = max((b - a for a, b in pairwise(known)), default=math.inf)
    for row, at in reversed(list(zip(rows, iterations, strict=True))):
        if at is not None and roles["loss"] in row and _phase_of(row, roles)[0] == "train":
            if at - known[-1] > widest:
                yield f"the loss is empty after iteration {known[-1]}, as pandas and JSON save nan"
            return


def _iterations(rows: Rows, roles: dict[str, str], layout: Layout) -> list[int | None]:
    def numbers(role: str) -> list[float | None]:
        cells = (row.get(roles.get(role, "")) for row in rows)
        return [x if isinstance(x, int | float) and 0 <= x < 1e15 else None for x in cells]

    steps, epochs = numbers("iteration"), numbers("epoch")
    trains = [_phase_of(row, roles)[0] == "train" for row in rows]
    known = [
        (epoch, step)
        for epoch, step in compress(zip(epochs, steps, strict=True), trains)
        if epoch is not None and step is not None
    ]
    restarts = any(b[0] > a[0] and b[1] < a[1] for a, b in pairwise(known))
    # A step that never changes is a size, as under the heading batch.
    is_size = len(set(steps)) == 1 < len(set(epochs))
    if "iteration" in roles and not (restarts or is_size):
        if broken := [step for step in steps if step and step % 1]:
            raise InputError(
                f"{broken[0]:g} in the column {roles['iteration']!r} is not an iteration number"
            )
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
    iterations: list[int | None] = []
    trained = 0.0
    for epoch, step, is_train in zip(epochs, steps, trains, strict=True):
        trained = step if is_train and step is not None else trained
        if step is None or is_size or step < trained:  # A test may count its own batches.
            step = layout.epoch_size
        done = None if epoch is None else epoch - (1 if first is None else first)
        iterations.append(None if done is None else max(round(done * layout.epoch_size + step), 0))
    return iterations


def _elapsed(times: dict[int, float]) -> dict[int, float]:
    """From a clock's time, in seconds or milliseconds, or from the time elapsed."""
    if sum(b < a for a, b in pairwise(times.values())) > max(1, len(times) // 4):
        return {}  # It is the time that each step took.
    start = min(times.values(), default=0)
    if start < 1e9:
        return times
    return {at: (time - start) / (1000 if start > 1e11 else 1) for at, time in times.items()}


def _table(series: _Series, seconds: dict[int, float]) -> LogTable:
    keys = sorted({(at, key.net) for key, values in series.items() for at in values})
    rows = {key: row for row, key in enumerate(keys)}
    names = list(dict.fromkeys(key.name for key in (_SECONDS, _RATE, _LOSS, *series)))
    matrix = empty_matrix(len(keys), len(names), sum(map(len, series.values())))
    for (_, number, name), values in series.items():
        column = np.array([*values.values()])
        if "loss" not in name and ACCURACY.search(name) and (column > 1).any():
            column /= 100
        matrix[[rows[at, number] for at in values], names.index(name)] = column
    matrix[:, 0] = np.ma.masked_invalid([seconds.get(at, np.nan) for at, _ in keys])
    iteration, net = np.array(keys, np.int64).reshape(-1, 2).T
    times, rate, loss = matrix.T[:3]
    return LogTable(np.zeros_like(net), net, iteration, times, rate, loss, names[3:], matrix[:, 3:])
