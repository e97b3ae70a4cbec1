"""A net made ready to be looked into on one batch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from caffelike import glog
from caffelike.errors import require
from caffelike.export.plan import is_affine_part, make_plan
from caffelike.export.samples import draw_sample
from caffelike.formats.kinds import kind_of
from caffelike.formats.schema import LayerParameter
from caffelike.graph.backward import force_backward, require_trainable
from caffelike.graph.build import build_graph
from caffelike.graph.model import Graph, Step
from caffelike.net.module import Net
from caffelike.net_source import NetSource
from caffelike.randomness.generators import Randomness
from caffelike.solvers.memory import require_room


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


def load_probe(
    source: NetSource,
    device: torch.device,
    phase: str,
    batch_size: int | None,
    seed: int,
    *,
    double: bool = False,
) -> Probe:
    definition = source.read(phase, "give --model its net")
    dtype, file = torch.float64 if double else torch.float32, definition.source
    if batch_size:
        resized = [_set_batch_size(layer, batch_size) for layer in definition.net.layer]
        require(any(resized), f"{file}: --batch-size finds no data or Input layer that it can set")
    graph = build_graph(definition)
    require_trainable(graph)
    require_room(graph, 2, device)
    randomness = Randomness(seed)
    net = Net(graph, randomness, device)
    if found := source.find_weights():
        net.load_weights(found)
    inputs = {k: v.to(device, dtype) for k, v in _random_inputs(graph, seed).items()}
    if inputs:
        glog.warn(f"{file} has no data for {', '.join(inputs)}, so random values stand in")
    return Probe(net.to(dtype), randomness, inputs)


def _set_batch_size(layer: LayerParameter, size: int) -> bool:
    # A plug-in may read the block of the type that it replaces, so every block is looked at.
    blocks = [block for _, block in layer.ListFields() if hasattr(block, "batch_size")]
    blocks = blocks if kind_of(layer).is_data else []
    for block in blocks:
        block.batch_size = size
    shapes = [shape for shape in layer.input_param.shape if shape.dim]
    for shape in shapes:
        shape.dim[0] = size
    return bool(blocks or shapes)


def is_index(step: Step, bottom: int) -> bool:
    """Whether a bottom holds labels, indices or flags."""
    rule = step.layer.indices(*(value.shape for value in step.bottoms))
    return (rule and rule.bottom) == bottom or (bottom > 0 and not step.layer.has_gradient(bottom))


def _random_inputs(graph: Graph, seed: int) -> dict[str, Tensor]:
    feeds = [step for step in graph.steps if kind_of(step.spec).is_fed]
    plan = make_plan(graph, feeds, [], is_affine_part)
    shapes = {top: top.shape for step in graph.steps for top in step.tops}
    drawn = draw_sample(plan, shapes, torch.Generator().manual_seed(seed % 2**63))
    return {value.name: tensor for value, tensor in drawn.items()}
