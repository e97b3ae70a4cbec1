"""Short names for a sweep's points, for folders, tables and legends."""

import os
import re
from collections.abc import Iterable, Sequence

from caffelike.experiments.sweep.grid import Point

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

    def describe(self, point: Point, axes: Iterable[str]) -> str:
        return ", ".join(
            self.value(point, axis) if axis in _NAMED_AXES else f"{axis} {point[axis]}"
            for axis in axes
            if point[axis] or axis != "filler"
        )

    def folder(self, point: Point) -> str:
        return "_".join(map(slug, self.describe(point, point).split(", ")))[:_LONGEST_FOLDER]


def slug(text: str) -> str:
    """A name that every file system and shell takes as it is."""
    return re.sub(r"[^a-z0-9._]+", "-", text.lower()).strip("-.") or "cell"


def short_paths(paths: list[str]) -> dict[str, str]:
    """Without the folders that all share at the start, and the parts that all share at the end."""
    parts = [os.path.splitext(path)[0].split(os.sep) for path in paths]
    for end in 0, -1:
        while all(len(path) > 1 and path[end] == parts[0][end] for path in parts):
            parts = [path[1:] if end == 0 else path[:-1] for path in parts]
    names = ["/".join(path) for path in parts]
    return dict(zip(paths, names if len(set(names)) == len(names) else paths, strict=True))
