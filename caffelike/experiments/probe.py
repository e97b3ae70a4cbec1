"""A net made ready to be looked into on one batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from caffelike import glog
from caffelike.errors import error_context, require
from caffelike.export.plan import is_affine_part, make_plan
from caffelike.export.samples import draw_sample
from caffelike.formats.schema import PHASES, LayerParameter, NetState
from caffelike.graph.backward import force_backward, require_trainable
from caffelike.graph.build import build_graph
from caffelike.graph.loader import read_net
from caffelike.graph.model import Graph, Step
from caffelike.layers.indices import Indices
from caffelike.net.module import Net
from caffelike.paths import Paths
from caffelike.randomness.generators import Randomness
from caffelike.solvers.memory import require_room

_BATCHED_BLOCKS = ("data_param", "image_data_param", "window_data_param", "hdf5_data_param")


@dataclass(frozen=True)
class Probe:
    net: Net
    randomness: Randomness
    # Random values for the blobs that a caller would have to give.
    inputs: dict[str, Tensor]

    @property
    def steps(self) -> list[Step]:
        """Without those that have no top: HDF5Output would write its file."""
        return [step for step in self.net.graph.steps if step.tops]

    def ensure_backward(self) -> None:
        """A deploy net has no loss, so Caffe would run none of it backward."""
        if not any(step.runs_backward for step in self.net.graph.steps):
            force_backward(self.net.graph)


class _HostRandomness(Randomness):
    """Draws on the CPU, so that a seed gives the same masks on every device."""

    def fill_uniform(self, tensor: Tensor) -> Tensor:
        return tensor.copy_(super().fill_uniform(torch.empty(tensor.shape)))


def load_probe(
    model: str,
    weights: str | None,
    *,
    phase: str,
    stages: Sequence[str],
    level: int | None,
    batch_size: int | None,
    seed: int,
    paths: Paths,
    device: torch.device,
    dtype: torch.dtype,
) -> Probe:
    source = paths.mapped(model)
    state = NetState(phase=PHASES[phase], level=level, stage=stages)
    definition = read_net(source, state, paths, "give --model its net")
    if batch_size:
        resized = [_set_batch_size(layer, batch_size) for layer in definition.net.layer]
        require(any(resized), f"{source}: --batch-size finds no data or Input layer in it")
    graph = build_graph(definition)
    require_trainable(graph)
    require_room(graph, 2, device)
    randomness = _HostRandomness(seed, replay_dropout=True)
    net = Net(graph, randomness, device)
    if weights:
        with error_context("--weights"):
            found = paths.find(weights)
        net.load_weights(found)
    inputs = {k: v.to(device, dtype) for k, v in _random_inputs(graph, seed).items()}
    if inputs:
        glog.warn(f"{source} has no data for {', '.join(inputs)}, so random values stand in")
    return Probe(net.to(dtype), randomness, inputs)


def _set_batch_size(layer: LayerParameter, size: int) -> bool:
    blocks = [name for name in (*_BATCHED_BLOCKS, "memory_data_param") if layer.HasField(name)]
    for name in blocks:
        getattr(layer, name).batch_size = size
    shapes = [shape for shape in layer.input_param.shape if shape.dim]
    for shape in shapes:
        shape.dim[0] = size
    return bool(blocks or shapes)


def is_index(step: Step, bottom: int) -> bool:
    """Whether a bottom holds labels, indices or flags."""
    rule = _indices(step)
    return (rule and rule.bottom) == bottom or (bottom > 0 and not step.layer.has_gradient(bottom))


def _indices(step: Step) -> Indices | None:
    return step.layer.indices(*(bottom.shape for bottom in step.bottoms))


def _random_inputs(graph: Graph, seed: int) -> dict[str, Tensor]:
    feeds = [step for step in graph.steps if step.spec.type in ("Input", "MemoryData")]
    plan = make_plan(graph, feeds, [], is_affine_part)
    shapes = {top: top.shape for step in graph.steps for top in step.tops}
    drawn = draw_sample(plan, shapes, torch.Generator().manual_seed(seed % 2**63))
    return {value.name: tensor for value, tensor in drawn.items()}
