"""A sweep's report: its table, and the curves under each filler."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from caffelike.errors import InputError
from caffelike.experiments.sweep.labels import slug
from caffelike.experiments.sweep.outcome import LOG_FILE
from caffelike.experiments.sweep.results import Group, Results
from caffelike.logs.curves import Curves
from caffelike.logs.plot import plot_logs, rendered
from caffelike.logs.reader import read_log
from caffelike.logs.records import Column, Log, Run, Table
from caffelike.logs.wording import printable
from caffelike.names import Names
from caffelike.tables import aligned

# What Markdown or HTML could take for markup, or for the start of a link.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$!#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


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


def _log_of(group: Group) -> Log | None:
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
        runs = [Run(first_iteration=0, last_iteration=last)]
        log = replace(log, runs=runs, train=train, test=test)
    curves = Curves(log)
    return log if len(curves.loss) or curves.tests else None


def _mean(tables: Sequence[Table]) -> Table:
    """Over the iterations that all have. Where a resumed run repeats one, its last row counts."""
    rows = [
        {key: row for row, key in enumerate(zip(t.iteration.tolist(), t.net.tolist(), strict=True))}
        for t in tables
    ]
    keys = sorted(set(rows[0]).intersection(*rows))

    def mean(columns: Sequence[Column]) -> Column:
        picked = [c[[at[key] for key in keys]] for c, at in zip(columns, rows, strict=True)]
        return np.ma.MaskedArray(sum(picked[1:], picked[0]) / len(picked))

    iteration, net = np.array(keys, np.int64).reshape(-1, 2).T
    own = {name: mean([getattr(t, name) for t in tables]) for name in ("seconds", "rate", "loss")}
    outputs = {name: mean([table.output(name) for table in tables]) for name in tables[0].outputs}
    return Table(np.zeros_like(net), net, iteration, outputs=outputs, **own)
