"""Short names for a sweep's points, for folders, tables and legends."""

import re
from collections.abc import Iterable, Sequence

from caffelike.experiments.sweep.grid import Point
from caffelike.tables import short_paths

_PATH_AXES = ("solver", "net")
_NAMED_AXES = (*_PATH_AXES, "filler")
_LONGEST_FOLDER = 100


class Labels:
    def __init__(self, points: Sequence[Point]) -> None:
        values = {axis: list(dict.fromkeys(point[axis] for point in points)) for axis in points[0]}
        self.varying = [axis for axis in values if len(values[axis]) > 1]
        self._short = {axis: short_paths(values[axis]) for axis in _PATH_AXES if axis in values}

    def value(self, point: Point, axis: str) -> str:
        return self._short[axis][point[axis]] if axis in self._short else point[axis]

    def words(self, point: Point, axes: Iterable[str]) -> list[str]:
        return [
            self.value(point, axis) if axis in _NAMED_AXES else f"{axis} {point[axis]}"
            for axis in axes
            if point[axis] or axis != "filler"
        ]

    def folder(self, point: Point) -> str:
        return "_".join(map(slug, self.words(point, point)))[:_LONGEST_FOLDER]


def slug(text: str) -> str:
    """A name that every file system and shell takes as it is."""
    return re.sub(r"[^a-z0-9._]+", "-", text.lower()).strip("-.") or "cell"
