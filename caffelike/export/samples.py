"""Random inputs and weights on which a comparison of two nets says something."""

from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor

from caffelike.export.axes import Axes, Shapes
from caffelike.export.fork_samples import placed_inputs
from caffelike.export.plan import Plan, measures_batches
from caffelike.export.registry import kind_of
from caffelike.formats.blobs import Shape
from caffelike.graph.model import Step, Value
from caffelike.layers.classifying import Classifying
from caffelike.layers.normalization import BatchNorm
from caffelike.layers.recurrent import Recurrent

Sample = dict[Value, Tensor]

# Bottoms that hold whole numbers: by layer type, from the bottoms' shapes, each one's limit.
WHOLE_NUMBERS: dict[str, Callable[[Step, list[Shape]], dict[int, int]]] = {
    "Embed": lambda step, shapes: {0: step.layer.param.input_dim},
    "BatchReindex": lambda step, shapes: {1: shapes[0][0]},
    "Filter": lambda step, shapes: {len(shapes) - 1: 2},
    "LSTM": lambda step, shapes: {1: 2},
    "RNN": lambda step, shapes: {1: 2},
    "LSTMUnit": lambda step, shapes: {2: 2},
    "ContrastiveLoss": lambda step, shapes: {2: 2},
    "CenterLoss": lambda step, shapes: {1: step.layer.param.num_output},
}


def samples(axes: Axes, pixels: Collection[str] = (), *, unbroken: bool = False) -> list[Sample]:
    """Inputs of two batch sizes, where the net takes two.

    Those named in `pixels` run from 0 to 255. With `unbroken`, flags such as `cont` are all 1.
    """
    plan, generator = axes.plan, torch.Generator().manual_seed(0)
    positive = any(map(_needs_positive, plan.steps))

    def draw(value: Value, shape: Shape, limit: int | None) -> Tensor:
        if limit is not None:  # From 1, since some nets count from there and subtract it.
            least = int(limit > 2 or (unbroken and limit == 2))
            numbers = torch.randint(least, limit, shape, generator=generator).float()
            numbers.view(-1)[-1], numbers.view(-1)[0] = least, limit - 1
            return numbers
        if value.name in pixels or positive:
            return torch.rand(shape, generator=generator) * (255 if value.name in pixels else 1)
        return torch.randn(shape, generator=generator)

    # The statistics of one or two items are degenerate.
    least_batch = 3 if any(measures_batches(step.layer) for step in plan.steps) else 1
    drawn = []
    for shapes in axes.examples(least_batch):
        limits = _limits(plan, shapes)
        drawn.append({v: draw(v, shapes[v], limits.get(v)) for v in plan.inputs})
        drawn[-1] |= placed_inputs(plan, shapes, generator)
    return drawn


def _needs_positive(step: Step) -> bool:
    return bool(step.spec.type == "Log" or step.spec.power_param.power % 1)


def _limits(plan: Plan, shapes: Shapes) -> dict[Value, int]:
    """Follow each bottom of whole numbers back to the inputs that it is made of."""
    limits: dict[Value, int] = {}
    for step in reversed(plan.graph.steps):
        for value, limit in _demands(step, shapes, limits):
            limits[value] = min(limit, limits.get(value, limit))
    return limits


def _demands(step: Step, shapes: Shapes, limits: dict[Value, int]) -> Iterator[tuple[Value, int]]:
    given = [shapes[value] for value in step.bottoms]
    if isinstance(step.layer, Classifying):
        yield step.bottoms[1], step.layer.class_axis(given[0])[1]
    elif (kind := kind_of(step.layer)) in WHOLE_NUMBERS:
        for index, limit in WHOLE_NUMBERS[kind](step, given).items():
            yield step.bottoms[index], limit
    if not step.layer.declared and step.spec.type != "ArgMax":
        for index, top in enumerate(step.tops):
            sources = step.bottoms[index : index + 1] if step.tops[1:] else step.bottoms
            if top in limits:
                yield from ((bottom, limits[top]) for bottom in sources or step.bottoms)


@torch.no_grad()
def randomise_weights(axes: Axes, sample: Sample) -> None:
    """Draw weights under which every blob is of about unit size, as in a trained net.

    Fillers will not do: the default is zero, and BatchNorm starts with no variance.
    """
    generator, live = torch.Generator().manual_seed(0), dict(sample)
    for step in axes.plan.graph.steps:
        if step.tops and step.tops[0] in sample:
            continue
        layer, bottoms = step.layer, [live.pop(value) for value in step.bottoms]
        layer.top_shapes(*(tuple(bottom.shape) for bottom in bottoms))
        blobs = [] if step.spec.blobs else layer.blobs()
        mixes = bool(blobs) and hasattr(layer.param, "weight_filler")
        for blob in blobs:
            if mixes:
                spread = blob[0].numel() ** -0.5 if blob.ndim > 1 else 0.1
                blob.normal_(0, spread, generator=generator)
            else:
                blob.uniform_(0.25, 1, generator=generator)
        if blobs and isinstance(layer, BatchNorm):
            size = _size(bottoms[0])
            blobs[0].sub_(0.6).mul_(size)
            blobs[1].mul_(size**2)
        tops = layer.run(bottoms)
        if mixes and not isinstance(layer, Recurrent):
            size = _size(tops[0])
            for tensor in (*tops, *blobs):
                tensor /= size
        live.update(zip(step.tops, tops, strict=True))
    axes.reset_layers()


def _size(tensor: Tensor) -> float:
    return float(tensor.square().mean().sqrt().nan_to_num(1, 1)) or 1
