"""A sweep's results: a row for each cell, a summary over the seeds, and the curves."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

import numpy as np

from caffelike.errors import InputError
from caffelike.experiments.sweep.grid import SEED_AXES, Labels, slug
from caffelike.experiments.sweep.store import LOG_FILE, Job
from caffelike.logs.curves import Curves
from caffelike.logs.parsed import FLOATS, Log, LoggedRun, LogTable, blob_of
from caffelike.logs.plot import plot_logs, rendered
from caffelike.logs.reading import read_log
from caffelike.names import Names
from caffelike.tables import aligned, as_csv, printable

# What Markdown or HTML could take for markup, or for the start of a link.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$!#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
# The cells that differ only in their seed.
Group = list[Job]


class Results:
    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs, self.labels = jobs, Labels([job.point for job in jobs])
        self.outputs = list(dict.fromkeys(name for job in jobs for name in job.outcome.outputs))
        # The axes that tell the groups apart.
        self.axes = [axis for axis in self.labels.varying if axis not in SEED_AXES] or ["solver"]
        groups: dict[tuple[str, ...], Group] = {}
        for job in jobs:
            groups.setdefault(tuple(job.point[axis] for axis in self.axes), []).append(job)
        self.groups = list(groups.values())

    def as_csv(self) -> bytes:
        rows = [list(map(Names().claim, [*self.jobs[0].point, *self.outputs, "status", "folder"]))]
        for job in self.jobs:
            texts = {k: "nan" if v is None else f"{v:g}" for k, v in job.outcome.outputs.items()}
            numbers = [texts.get(name, "") for name in self.outputs]
            rows.append([*job.point.values(), *numbers, job.outcome.status, job.name])
        return as_csv(rows)

    def as_text(self) -> str:
        rows = self.summary("{} *", str)
        return "\n".join(aligned(rows, "<" * len(rows[0])))

    def summary(self, best: str, quote: Callable[[str], str]) -> list[tuple[str, ...]]:
        """A heading, and a row for each group. The best of a column takes the format `best`."""
        columns = [
            [quote(axis), *(quote(self.labels.value(jobs[0].point, axis)) for jobs in self.groups)]
            for axis in self.axes
        ]
        columns += [[quote(x), *self._column(x, best)] for x in self.outputs if blob_of(x) == x]
        if any(remarks := list(map(_remark, self.groups))):
            columns.append(["status", *map(quote, remarks)])
        return list(zip(*columns, strict=True))

    def _column(self, output: str, best: str) -> Iterator[str]:
        """A group that lacks a seed cannot be the best: its mean leaves the bad runs out."""
        sign = next(filter(None, (job.outcome.signs.get(output) for job in self.jobs)), 0)
        found = [[job.outcome.outputs.get(output) for job in group] for group in self.groups]
        known = [[value for value in values if value is not None] for values in found]
        scores = [sign * fmean(x) if len(x) == len(self.groups[0]) else None for x in known]
        highest = max((score for score in scores if score is not None), default=0)
        for values, score in zip(known, scores, strict=True):
            text = _mean_and_spread(values)
            yield best.format(text) if sign and len(scores) > 1 and score == highest else text


def _remark(group: Group) -> str:
    counts = Counter(job.outcome.status for job in group)
    del counts["finished"]
    form = "{0}" if len(group) == 1 else "{1} of {2} {0}"
    return ", ".join(form.format(status, count, len(group)) for status, count in counts.items())


def _mean_and_spread(values: list[float]) -> str:
    if not values:
        return "-"
    mean = fmean(values)
    form = ".4f" if mean == 0 or 0.01 <= abs(mean) < 1e4 else ".3e"
    return f"{mean:{form}}" + (f" ± {stdev(values):{form}}" if len(values) > 1 else "")


def report_files(results: Results) -> dict[str, bytes]:
    rows, seeds = results.summary("**{}**", _literal), len(results.groups[0])
    rows.insert(1, ("---",) * len(rows[0]))
    spread = f", as the mean ± the standard deviation over {seeds} seeds" if seeds > 1 else ""
    lines = ["# Sweep", "", f"The last test's outputs{spread}. The best of a column is bold.", ""]
    lines += [*(f"| {' | '.join(row)} |" for row in rows), ""]
    for job in results.jobs:
        if message := job.outcome.message:
            lines += [f"Run {_literal(f'{job.name} {job.outcome.status}: {message}')}", ""]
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
    for filler in dict.fromkeys(job.point["filler"] for job in results.jobs):
        logs, labels = [], []
        for group in results.groups:
            if group[0].point["filler"] == filler and (log := _log_of(group)):
                label = ", ".join(results.labels.words(group[0].point, axes))
                logs.append(log)
                labels.append(f"{label} ({remark})" if (remark := _remark(group)) else label)
        if logs:
            yield filler, rendered(plot_logs(logs, labels, title=filler, underlay=False), dpi=90)


def _log_of(group: Group) -> Log | None:
    """The mean of its finished seeds' logs, or else as much as the first seed has."""
    jobs = [job for job in group if job.outcome.status == "finished"] or group[:1]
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
