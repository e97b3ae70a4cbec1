"""A sweep's results: a row for each cell, a summary over the seeds, and the curves."""

import os
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from caffelike.errors import InputError
from caffelike.experiments.sweep.grid import SEED_AXES, Labels, Point, slug
from caffelike.experiments.sweep.store import LOG_FILE, Job, Outcome
from caffelike.logs.curves import Curves
from caffelike.logs.parsed import FLOATS, Log, LoggedRun, LogTable, blob_of
from caffelike.logs.plot import plot_logs, rendered
from caffelike.logs.reading import read_log
from caffelike.names import Names
from caffelike.tables import aligned, as_csv, printable

# What Markdown or HTML could take for markup, or for the start of a link.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$!#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


@dataclass
class SeedGroup:
    """The cells that differ only in their seed."""

    point: Point
    jobs: list[Job]
    outcomes: list[Outcome]

    def values(self, output: str) -> list[float]:
        found = (outcome.outputs.get(output) for outcome in self.outcomes)
        return [value for value in found if value is not None]

    def remark(self) -> str:
        statuses = [outcome.status for outcome in self.outcomes]
        if len(statuses) == 1:
            return "" if statuses == ["finished"] else statuses[0]
        return ", ".join(
            f"{statuses.count(status)} of {len(statuses)} {status}"
            for status in dict.fromkeys(statuses)
            if status != "finished"
        )


class Results:
    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs, self.outcomes = jobs, [Outcome.read(job.folder) for job in jobs]
        self.labels = Labels([job.point for job in jobs])
        self.outputs = list(dict.fromkeys(n for outcome in self.outcomes for n in outcome.outputs))
        groups: dict[tuple[str, ...], SeedGroup] = {}
        for job, outcome in zip(jobs, self.outcomes, strict=True):
            point = {axis: value for axis, value in job.point.items() if axis not in SEED_AXES}
            group = groups.setdefault(tuple(point.values()), SeedGroup(point, [], []))
            group.jobs.append(job)
            group.outcomes.append(outcome)
        self.groups = list(groups.values())
        # The axes that tell the groups apart.
        self.axes = [axis for axis in self.labels.varying if axis not in SEED_AXES] or ["solver"]

    def as_csv(self) -> bytes:
        rows = [list(map(Names().claim, [*self.jobs[0].point, *self.outputs, "status", "folder"]))]
        for job, outcome in zip(self.jobs, self.outcomes, strict=True):
            values = [outcome.outputs.get(name, "") for name in self.outputs]
            numbers = [
                "nan" if v is None else v if isinstance(v, str) else f"{v:g}" for v in values
            ]
            rows.append([*job.point.values(), *numbers, outcome.status, job.name])
        return as_csv(rows)

    def summary(self) -> list[list[tuple[str, bool]]]:
        """A heading, and a row for each group. Each entry says whether it is its column's best."""
        columns = [
            _plain([axis, *(self.labels.value(group.point, axis) for group in self.groups)])
            for axis in self.axes
        ]
        scalars = [name for name in self.outputs if blob_of(name) == name]
        columns += map(self._column, scalars)
        if any(remarks := [group.remark() for group in self.groups]):
            columns.append(_plain(["status", *remarks]))
        return [list(row) for row in zip(*columns, strict=True)]

    def _column(self, output: str) -> list[tuple[str, bool]]:
        """A group that lacks a seed cannot be the best: its mean leaves the bad runs out."""
        sign = next((o.signs[output] for o in self.outcomes if output in o.signs), 0)
        scores = [
            sign * statistics.fmean(values) if len(values) == len(group.jobs) else None
            for group in self.groups
            for values in [group.values(output)]
        ]
        ranked = [score for score in scores if score is not None]
        best = max(ranked) if sign and ranked and len(scores) > 1 else float("nan")
        cells = (_mean_and_spread(group.values(output)) for group in self.groups)
        return [(output, False), *zip(cells, (score == best for score in scores), strict=True)]


def _plain(texts: Iterable[str]) -> list[tuple[str, bool]]:
    return [(text, False) for text in texts]


def _mean_and_spread(values: list[float]) -> str:
    if not values:
        return "-"
    mean = statistics.fmean(values)
    form = ".4f" if mean == 0 or 0.01 <= abs(mean) < 1e4 else ".3e"
    return f"{mean:{form}}" + (f" ± {statistics.stdev(values):{form}}" if len(values) > 1 else "")


def as_text(results: Results) -> str:
    rows = [[text + " *" * best for text, best in row] for row in results.summary()]
    return "\n".join(aligned(rows, "<" * len(rows[0])))


def report_files(results: Results) -> dict[str, bytes]:
    rows = [
        [f"**{_literal(text)}**" if best else _literal(text) for text, best in row]
        for row in results.summary()
    ]
    rows.insert(1, ["---"] * len(rows[0]))
    seeds = len(results.groups[0].jobs)
    spread = f", as the mean ± the standard deviation over {seeds} seeds" if seeds > 1 else ""
    lines = ["# Sweep", "", f"The last test's outputs{spread}. The best of a column is bold.", ""]
    lines += [*(f"| {' | '.join(row)} |" for row in rows), ""]
    for job, outcome in zip(results.jobs, results.outcomes, strict=True):
        if outcome.message:
            lines += [f"Run {_literal(f'{job.name} {outcome.status}: {outcome.message}')}", ""]
    files, names = {}, Names()
    for filler, picture in _pictures(results):
        name = names.claim(f"curves-{slug(filler)[:100]}" if filler else "curves")
        files[f"{name}.png"] = picture
        lines += [f"## Curves{f' with {_literal(filler)}' if filler else ''}", ""]
        if seeds > 1:
            lines += ["Each is the mean over the seeds that finished.", ""]
        lines += [f"![Losses and accuracies]({name}.png)", ""]
    return files | {"report.md": "\n".join(lines).encode()}


def _literal(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def _pictures(results: Results) -> Iterator[tuple[str, bytes]]:
    axes = [axis for axis in results.axes if axis != "filler"] or ["solver"]
    for filler in dict.fromkeys(group.point["filler"] for group in results.groups):
        logs, labels = [], []
        for group in results.groups:
            if group.point["filler"] == filler and (log := _log_of(group)):
                remark = f" ({group.remark()})" if group.remark() else ""
                logs.append(log)
                labels.append(", ".join(results.labels.words(group.point, axes)) + remark)
        if logs:
            yield filler, rendered(plot_logs(logs, labels, title=filler, underlay=False), dpi=90)


def _log_of(group: SeedGroup) -> Log | None:
    """The mean of its finished seeds' logs, or else as much as the first seed has."""
    pairs = zip(group.jobs, group.outcomes, strict=True)
    jobs = [job for job, outcome in pairs if outcome.status == "finished"] or group.jobs[:1]
    try:
        logs = [read_log(os.path.join(job.folder, LOG_FILE)) for job in jobs]
    except InputError:  # It has not begun, or its log was removed.
        return None
    log = logs[0]
    if len(logs) > 1:
        train, test = _mean([log.train for log in logs]), _mean([log.test for log in logs])
        last = max(run.last_iteration or 0 for run in log.runs)
        runs = [LoggedRun(first_iteration=0, last_iteration=last)]
        log = replace(log, runs=runs, train=train, test=test)
    curves = Curves(log)
    return log if len(curves.loss) or curves.tests else None


def _mean(tables: Sequence[LogTable]) -> LogTable:
    """Over the iterations that all have. Where a resumed run repeats one, its last row counts."""
    rows = [
        {key: row for row, key in enumerate(zip(t.iteration.tolist(), t.net.tolist(), strict=True))}
        for t in tables
    ]
    keys = sorted(set(rows[0]).intersection(*rows))
    shared = [table.take([at[key] for key in keys]) for table, at in zip(tables, rows, strict=True)]
    names = list(dict.fromkeys(name for table in shared for name in table.names))
    sums: dict[str, Any] = {key: sum(getattr(table, key) for table in shared) for key in FLOATS}
    sums["matrix"] = sum(table.outputs_under(names) for table in shared)
    means = {key: total / len(shared) for key, total in sums.items()}
    return replace(shared[0], run=np.zeros(len(keys), np.int64), names=names, **means)
