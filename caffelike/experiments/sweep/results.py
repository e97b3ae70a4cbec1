"""A sweep's results: a row for each cell, and a summary over its seeds."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from caffelike.experiments.sweep.grid import SEED_AXES, Point
from caffelike.experiments.sweep.labels import Labels
from caffelike.experiments.sweep.outcome import Outcome
from caffelike.experiments.sweep.store import Job
from caffelike.logs.records import blob_of
from caffelike.names import Names
from caffelike.tables import as_csv


@dataclass
class Group:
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
        groups: dict[tuple[str, ...], Group] = {}
        for job, outcome in zip(jobs, self.outcomes, strict=True):
            point = {axis: value for axis, value in job.point.items() if axis not in SEED_AXES}
            group = groups.setdefault(tuple(point.values()), Group(point, [], []))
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
