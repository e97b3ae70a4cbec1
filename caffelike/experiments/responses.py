"""The mean and standard deviation of each layer's response and gradient on a batch."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from caffelike.errors import did_you_mean, require
from caffelike.experiments.probe import Probe
from caffelike.formats.blobs import Shape
from caffelike.logs.plot import plot_text
from caffelike.net.interpreter import Stepwise

_MOST_NAMED_TICKS = 40
_PANELS = {
    "std": "response: standard deviation",
    "mean": "response: mean",
    "gradient_std": "gradient: standard deviation",
    "gradient_mean": "gradient: mean",
}


class Response(NamedTuple):
    """A top as its own layer leaves it, before any later in-place layer."""

    layer: str
    type: str
    top: str
    shape: Shape
    mean: float
    std: float
    # Of the loss's gradient for the top. None where Caffe's backward pass does not go.
    gradient_mean: float | None
    gradient_std: float | None


def measure(probe: Probe, types: Collection[str] = ()) -> list[Response]:
    """Of the layers of these `types`, or of all but Splits."""
    present = {step.spec.type for step in probe.steps}
    for kind in types:
        source = probe.net.graph.source
        require(kind in present, f"{source} has no {kind} layer{did_you_mean(kind, present)}")
    walk = Stepwise(probe.net.graph, probe.inputs)
    walk.run(probe.steps)
    probe.net.verify()
    for step in reversed(probe.steps):
        walk.backward(step)
    responses = []
    for step in probe.steps:
        kind = step.spec.type
        for top in step.tops if kind in (types or present - {"Split"}) else []:
            tensor, gradient = walk.tensors[top], walk.gradients.get(top)
            if top.loss_weight:
                gradient = top.loss_weight + (torch.zeros(()) if gradient is None else gradient)
            moments = *_moments(tensor), *((None, None) if gradient is None else _moments(gradient))
            responses.append(Response(step.name, kind, top.name, tuple(tensor.shape), *moments))
    return responses


def _moments(tensor: Tensor) -> tuple[float, float]:
    values = tensor.detach().double()
    mean = values.mean()
    return mean.item(), (values - mean).square().mean().sqrt().item()


def plot_responses(nets: Mapping[str, Sequence[Response]]) -> Figure:
    """A line for each net, over those of its tops that have more than one value for an item."""
    shown = {
        label: [row for row in rows if len(row.shape) > 1] or rows for label, rows in nets.items()
    }
    figure = Figure(figsize=(11, 6.5), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True)
    for axes, (field, title) in zip(panels.flat, _PANELS.items(), strict=True):
        lines = [np.array([getattr(row, field) for row in rows], float) for rows in shown.values()]
        for line in lines:
            axes.plot(np.arange(len(line)) + 1, line, marker="o", markersize=3, linewidth=1.2)
        values = np.concatenate(lines)
        positive = values[np.isfinite(values) & (values > 0)]
        if field.endswith("std") and len(positive) and positive.max() > 20 * positive.min():
            axes.set_yscale("log", nonpositive="mask")
        axes.set_title(title)
        axes.grid(alpha=0.3)
    first, *others = ([plot_text(row.layer, 24) for row in rows] for rows in shown.values())
    for axes in panels[1]:
        if len(first) <= _MOST_NAMED_TICKS and all(names == first for names in others):
            axes.set_xticks(range(1, len(first) + 1), first, rotation=90, fontsize=8)
        else:
            axes.set_xlabel("layer")
    labels = [plot_text(label, 60) for label in shown]
    figure.legend(panels[0, 0].lines, labels, loc="outside lower center", ncols=4, frameon=False)
    return figure
