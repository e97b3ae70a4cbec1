"""A sweep's axes, and the solver, nets and short name of each of its points."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

from caffelike.check.inspection import build_without_user_code
from caffelike.errors import error_context, require
from caffelike.experiments.notation import parse_filler
from caffelike.formats import prototxt
from caffelike.formats.kinds import block_of, kind_of
from caffelike.formats.schema import FillerParameter, NetParameter, SolverParameter, copy_of
from caffelike.graph.backward import require_trainable
from caffelike.graph.build import build_graph
from caffelike.graph.loader import NetDefinition
from caffelike.layers.readers import require_one_label_map
from caffelike.net.weights import pair_layers
from caffelike.paths import Paths
from caffelike.solvers.definition import SolverDefinition, read_solver
from caffelike.tables import short_paths

# A value for each axis.
Point = dict[str, str]
Pairs = Sequence[tuple[str, str]]

SEED_AXES = ("seed", "random_seed")
NET_FIELDS = ("net", "net_param", "train_net", "train_net_param", "test_net", "test_net_param")
MOST_CELLS = 10_000
_PATH_AXES = ("solver", "net")
_NAMED_AXES = (*_PATH_AXES, "filler")
_LONGEST_FOLDER = 100


@dataclass(frozen=True)
class Setup:
    """What one cell trains. The nets are upgraded, and the train net comes first."""

    point: Point
    solver: SolverParameter
    nets: list[NetDefinition]
    weight_files: list[str]
    # The nets as the first release filled them, from which a fingerprint starts.
    first_nets: list[NetParameter]


def points_of(
    solvers: Sequence[str],
    fillers: Sequence[str] = (),
    nets: Sequence[str] = (),
    varied: Sequence[tuple[str, Sequence[str]]] = (),
    seeds: Sequence[int] = (),
) -> list[Point]:
    """Without `fillers`, that axis has one empty value, which leaves the nets' own."""
    axes = [
        ("solver", [os.path.normpath(path) for path in solvers]),
        ("filler", fillers or [""]),
        ("net", [os.path.normpath(path) for path in nets]),
        *varied,
        ("seed", list(map(str, seeds))),
    ]
    axes = [(name, values) for name, values in axes if values]
    for name, values in axes:
        require(len(set(values)) == len(values), f"a value of {name} is given twice")
    count = math.prod(len(values) for _, values in axes)
    require(count <= MOST_CELLS, f"the sweep has {count} runs, past the limit of {MOST_CELLS}")
    names = [name for name, _ in axes]
    fields = [_field(name) for name in names]
    for field in fields:
        require(fields.count(field) == 1, f"{field} is varied twice")
    return [dict(zip(names, row, strict=True)) for row in product(*(row for _, row in axes))]


def _field(axis: str) -> str:
    return "random_seed" if axis == "seed" else axis


class Planner:
    """Finds the errors of every cell before the first one trains."""

    def __init__(self, overrides: Pairs, paths: Paths, *, dry_run: bool = False) -> None:
        self._dry_run = dry_run
        self._overrides, self._paths = overrides, paths
        self._parsed = cache(prototxt.read)
        self._checked: set[bytes] = set()

    def set_up(self, point: Point) -> Setup:
        source = self._paths.mapped(point["solver"])
        solver = read_solver(source, self._fields(point))
        definition = SolverDefinition(
            solver, source, self._paths, lambda *key: copy_of(self._parsed(*key))
        )
        definition.check()
        require(solver.HasField("max_iter"), f"{source}: max_iter is missing")
        nets = [definition.train_net(), *map(definition.test_net, range(len(solver.test_iter)))]
        first_nets = [copy_of(entry.net) for entry in nets]
        if point["filler"]:
            filler = parse_filler(point["filler"])
            for net in first_nets:
                replace_fillers(net, filler, spared="convolution3d_param")
            replaced = [replace_fillers(entry.net, filler) for entry in nets]
            require(replaced[0], f"{nets[0].source}: --filler finds no weights to fill in it")
        self._check(nets)
        return Setup(point, solver, nets, definition.weight_files(), first_nets)

    def _fields(self, point: Point) -> Pairs:
        varied = {_field(k): value for k, value in point.items() if k not in ("solver", "filler")}
        for name, _ in self._overrides:
            require(name not in varied, f"{name} is both set and varied")
        fields = [*self._overrides, *varied.items()]
        require(
            "snapshot_prefix" not in dict(fields),
            "a sweep takes no snapshot_prefix: snapshots go into each run's folder",
        )
        if "net" not in dict(fields):
            return fields
        with error_context("--net"):
            # Not from beside the solver, where a namesake of a mistyped path may lie.
            self._paths.find(dict(fields)["net"])
        return [*((name, "") for name in NET_FIELDS), *fields]

    def _check(self, nets: list[NetDefinition]) -> None:
        key = b"\0".join(
            os.fsencode(source) + net.SerializePartialToString() + state.SerializeToString()
            for net, state, source, *_ in nets
        )
        if key not in self._checked:
            build = build_without_user_code if self._dry_run else build_graph
            train, *tests = map(build, nets)
            require_trainable(train)
            for test in tests:
                if not (self._dry_run and train.user_code_steps + test.user_code_steps):
                    pair_layers(train, test)
            require_one_label_map(step.layer for graph in (train, *tests) for step in graph.steps)
            self._checked.add(key)


def replace_fillers(net: NetParameter, filler: FillerParameter, spared: str = "") -> int:
    """Return how many were replaced."""
    layers = filter(_starts_afresh, net.layer)
    blocks = [block_of(layer) for layer in layers if kind_of(layer).block != spared]
    for block in blocks:
        block.weight_filler.CopyFrom(filler)
    return len(blocks)


def _starts_afresh(layer: Any) -> bool:
    """Frozen and bilinear weights are part of a net's design, as in ResNet's shortcut A."""
    return (
        kind_of(layer).is_filled
        and not layer.blobs
        and all(weights.lr_mult for weights in layer.param[:1])
        and block_of(layer).weight_filler.type != "bilinear"
    )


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
