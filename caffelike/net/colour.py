"""Switching PCA colour noise on in a net's image sources."""

from caffelike.errors import InputError
from caffelike.graph.model import Graph
from caffelike.layers.readers import Prefetching
from caffelike.randomness.colour import read_axes


def add_colour_noise(graph: Graph, path: str) -> None:
    """To the first layer that reads images with as many channels: others may hold targets."""
    axes = read_axes(path)
    for step in graph.steps:
        if isinstance(step.layer, Prefetching) and step.tops[0].shape[1] == len(axes):
            step.layer.shift_colours(axes)
            return
    raise InputError(f"{path}: no layer of {graph.source} reads images of {len(axes)} channels")
