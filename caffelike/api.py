"""The library's entry points."""

import os
from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist

from caffelike.devices import demand_device, preferred_device
from caffelike.errors import error_context, require
from caffelike.export.net import Net
from caffelike.formats.recognition import choosing_dialect
from caffelike.graph.backward import require_trainable
from caffelike.graph.model import Graph
from caffelike.layers.plugin import register_layer
from caffelike.layers.plugin_data import register_transform
from caffelike.net_source import NetSource, Shapes, shapes_by_name
from caffelike.paths import Paths
from caffelike.randomness.generators import Randomness, RepeatableRandomness, TorchRandomness
from caffelike.runtime import true_float32
from caffelike.solvers.definition import SolverDefinition, prepare_update_settings, read_solver
from caffelike.solvers.loop import Solver
from caffelike.solvers.optim import CaffeScheduler, SolverOptimizer
from caffelike.solvers.options import ExecutionOptions
from caffelike.solvers.plugins import register_filler, register_lr_policy

__all__ = [
    "Net",
    "Solver",
    "load_net",
    "load_optimizer",
    "load_solver",
    "register_filler",
    "register_layer",
    "register_lr_policy",
    "register_transform",
    "true_float32",
]

FilePath = str | os.PathLike[str]


def load_net(
    path: FilePath,
    phase: str = "TEST",
    *,
    weights: FilePath | None = None,
    shape: Shapes | None = None,
    level: int | None = None,
    stages: Iterable[str] = (),
    seed: int | None = None,
    device: str | torch.device = "cpu",
    path_map: Mapping[str, str] | None = None,
    dialect: str | None = None,
) -> Net:
    """Build a net file as a module. With a solver's `seed`, the fillers give its first weights.

    Without a `seed`, the net draws from torch's generator, as any module does.
    With `shape`, no data is opened, and the data layers' tops become the net's inputs.
    A .caffemodel gives its own weights, and in TEST its deploy net.
    """
    with choosing_dialect(dialect):
        graph = load_graph(path, phase, level, stages, path_map, shape)
    randomness = TorchRandomness() if seed is None else RepeatableRandomness(seed)
    if dist.is_available() and dist.is_initialized():  # Or all ranks would read the same records.
        randomness.rank, randomness.ranks = dist.get_rank(), dist.get_world_size()
    net = build_net(graph, randomness, demand_device(device), weights, is_seeded=seed is not None)
    randomness.part_from_other_ranks()
    return net


def build_net(
    graph: Graph,
    randomness: Randomness,
    device: torch.device,
    weights: FilePath | None,
    *,
    is_seeded: bool,
) -> Net:
    """A seeded net fills even the blobs that it then loads, so that its draws stay Caffe's."""
    if graph.is_train:
        require_trainable(graph)
    if weights is None and graph.definition.is_model:
        weights = graph.source
    if weights is not None and not is_seeded:
        return Net(graph, randomness, device, os.fspath(weights))
    net = Net(graph, randomness, device)
    if weights is not None:
        net.load_weights(weights)
    return net


def load_graph(
    path: FilePath,
    phase: str,
    level: int | None = None,
    stages: Iterable[str] = (),
    path_map: Mapping[str, str] | None = None,
    shape: Shapes | None = None,
) -> Graph:
    paths, shapes = Paths(path_map or {}), shapes_by_name(shape)
    source = NetSource(os.fspath(path), None, paths, list(stages), level, shapes, maps_model=False)
    return source.graph(phase, opens_data=shape is None)


def load_solver(
    path: FilePath,
    overrides: Mapping[str, object] | None = None,
    *,
    device: str | torch.device | None = None,
    path_map: Mapping[str, str] | None = None,
    replay_dropout: bool | None = None,
    overwrite: bool = False,
    pca_noise: FilePath | None = None,
    precision: str | None = None,
    compile: bool = False,
    cuda_graph: bool = False,
    dialect: str | None = None,
) -> Solver:
    """Set up the run that a solver file describes, with `overrides` for some of its fields."""
    source = os.fspath(path)
    settings = read_solver(source, _as_text(overrides))
    chosen = preferred_device(settings)[0] if device is None else demand_device(device)
    definition = SolverDefinition(settings, source, Paths(path_map or {}))
    with choosing_dialect(dialect):
        return Solver(
            definition,
            chosen,
            replay_dropout=replay_dropout,
            overwrite=overwrite,
            pca_noise=pca_noise,
            execution=ExecutionOptions(precision, compile, cuda_graph),
            net_type=Net,
        )


def load_optimizer(
    path: FilePath, net: Net, overrides: Mapping[str, object] | None = None
) -> tuple[SolverOptimizer, CaffeScheduler]:
    """A solver file's update rule and rate policy, for `net`'s parameters."""
    source = os.fspath(path)
    settings = read_solver(source, _as_text(overrides))
    with error_context(source):
        prepare_update_settings(settings)
    require([*net.parameters()], f"{net.graph.source}: the net has no parameters to optimise")
    optimizer = SolverOptimizer(settings, net.graph)
    return optimizer, CaffeScheduler(settings, optimizer)


def _as_text(overrides: Mapping[str, object] | None) -> list[tuple[str, str]]:
    return [
        (name, "" if item is None else str(item))
        for name, value in (overrides or {}).items()
        for item in ((value or [None]) if isinstance(value, list | tuple) else [value])
    ]
