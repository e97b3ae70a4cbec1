"""Inputs and weights on which a comparison of two nets says something: random, or recorded."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from caffelike.errors import InputError
from caffelike.export.axes import Axes, Shapes
from caffelike.export.baking import fitted
from caffelike.export.plan import Plan, measures_batches
from caffelike.export.project import Project
from caffelike.formats.blobs import Shape
from caffelike.formats.kinds import kind_of
from caffelike.graph.model import Step, Value
from caffelike.layers.recurrent import Recurrent
from caffelike.net.interpreter import Interpreter

Sample = dict[Value, Tensor]


def samples(
    axes: Axes, pixels: Collection[str] = (), *, unbroken: bool = False, seed: int = 0
) -> list[Sample]:
    """Inputs of two batch sizes, where the net takes two.

    Those named in `pixels` run from 0 to 255. With `unbroken`, flags such as `cont` are all 1.
    """
    plan, generator = axes.plan, torch.Generator().manual_seed(seed)
    # The statistics of one or two items are degenerate.
    least_batch = 3 if any(measures_batches(step.layer) for step in plan.steps) else 1
    return [
        draw_sample(plan, shapes, generator, pixels, unbroken=unbroken)
        for shapes in axes.examples(least_batch)
    ]


def recorded_samples(project: Project, axes: Axes) -> list[Sample]:
    """What a script gave the net. Items are left out or repeated to fill a fixed batch."""
    inputs, found = axes.plan.inputs, []
    for each in project.recording.passes if project.recording else ():
        arrays = [
            each.inputs.get(value.name, each.batch if len(inputs) == 1 else np.zeros(0))
            for value in inputs
        ]
        sample = {}
        for value, array in zip(inputs, arrays, strict=True):
            batch = value.shape if axes.dims(value)[:1] == value.shape[:1] else array.shape
            sample[value] = torch.tensor(np.resize(array, batch[:1] + array.shape[1:]))
        with suppress(InputError):  # It has another size than --shape fixes.
            axes.shapes_from({value: tuple(tensor.shape) for value, tensor in sample.items()})
            for value in (value for value in inputs if value.name in project.pixel_inputs):
                baked, x = project.pixel_inputs[value.name], sample[value].numpy()
                x /= fitted(np.atleast_1d(baked.factor), x.shape, "scale")
                x += fitted(baked.mean_values(), x.shape, "mean")
            found.append(sample)
    return found


def draw_sample(
    plan: Plan,
    shapes: Shapes,
    generator: torch.Generator,
    pixels: Collection[str] = (),
    *,
    unbroken: bool = False,
) -> Sample:
    """Standard normal values, but whole numbers where the net reads labels or indices."""
    positive = any(step.layer.needs_positive for step in plan.steps)

    def draw(value: Value, shape: Shape, limit: int | None) -> Tensor:
        if limit is not None:  # From 1, since some nets count from there and subtract it.
            least = int(limit > 2 or (unbroken and limit == 2))
            numbers = torch.randint(least, limit, shape, generator=generator).float()
            numbers.view(-1)[-1], numbers.view(-1)[0] = least, limit - 1
            return numbers
        if value.name in pixels or positive:
            return torch.rand(shape, generator=generator) * (255 if value.name in pixels else 1)
        return torch.randn(shape, generator=generator)

    limits = _limits(plan, shapes)
    drawn = {value: draw(value, shapes[value], limits.get(value)) for value in plan.inputs}
    for operation in plan.operations:
        bottoms = [] if operation.rereads else operation.bottoms
        if bottoms and bottoms[-1] in plan.inputs:
            placed = operation.step.layer.draw_last_bottom(generator, *(shapes[v] for v in bottoms))
            drawn |= {} if placed is None else {bottoms[-1]: placed}
    return drawn


def _limits(plan: Plan, shapes: Shapes) -> dict[Value, int]:
    """Follow each bottom of whole numbers back to the inputs that it is made of."""
    limits: dict[Value, int] = {}
    for step in reversed(plan.graph.steps):
        for value, limit in _demands(step, shapes, limits):
            limits[value] = min(limit, limits.get(value, limit))
    return limits


def _demands(step: Step, shapes: Shapes, limits: dict[Value, int]) -> Iterator[tuple[Value, int]]:
    rule = step.layer.indices(*(shapes[value] for value in step.bottoms))
    if rule and rule.row == 1:
        yield step.bottoms[rule.bottom], rule.count
    # An ArgMax's bottom holds scores, while a Threshold's holds numbers like its top's.
    picks = step.layer.chooses and shapes[step.tops[0]] != shapes[step.bottoms[0]]
    if not (step.layer.declared or picks):
        for index, top in enumerate(step.tops):
            sources = step.bottoms[index : index + 1] if len(step.tops) > 1 else step.bottoms
            if top in limits:
                yield from ((bottom, limits[top]) for bottom in sources or step.bottoms)


@torch.no_grad()
def randomise_weights(axes: Axes, sample: Sample) -> None:
    """Draw weights under which every blob is of about unit size, as in a trained net.

    Fillers will not do: the default is zero, and BatchNorm starts with no variance.
    """
    generator = torch.Generator().manual_seed(0)

    class Drawing(Interpreter):
        def call(self, step: Step, bottoms: Sequence[Tensor]) -> list[Tensor]:
            layer = step.layer
            blobs = [] if step.spec.blobs or kind_of(step.spec).is_plugin else step.blobs()
            mixes = bool(blobs) and hasattr(layer.param, "weight_filler")
            for blob in blobs:
                if mixes:
                    spread = blob[0].numel() ** -0.5 if blob.ndim > 1 else 0.1
                    blob.normal_(0, spread, generator=generator)
                else:
                    blob.uniform_(0.25, 1, generator=generator)
            if blobs and layer.has_statistics:
                size = _size(bottoms[0])
                blobs[0].sub_(0.6).mul_(size)
                blobs[1].mul_(size**2)
            tops = step.run(bottoms)
            if mixes and not isinstance(layer, Recurrent):
                size = _size(tops[0])
                for tensor in (*tops, *blobs):
                    tensor /= size
            return tops

    graph = axes.plan.graph
    Drawing(graph, {value.name: tensor for value, tensor in sample.items()}).run(graph.steps)


def _size(tensor: Tensor) -> float:
    return float(tensor.square().mean().sqrt().nan_to_num(1, 1)) or 1
