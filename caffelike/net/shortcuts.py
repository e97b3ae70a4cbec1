"""Faster ways to the same numbers, for passes whose inner blobs nobody looks at.

A shortcut takes the place of one step's layer. Where two steps are done as one, the first hands
its bottom on unchanged.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from caffelike.graph.model import Graph, Step, Value
from caffelike.layers.activations import Dropout, ReLU
from caffelike.layers.combining import Concat, Eltwise, Split
from caffelike.layers.convolution import Convolution, Deconvolution
from caffelike.layers.dense import InnerProduct, Scale
from caffelike.layers.normalization import BatchNorm
from caffelike.layers.pooling import Pooling
from caffelike.net import winograd

Shortcut = Callable[[Sequence[Tensor]], list[Tensor]]

# Their tops are new tensors, which their own backward pass does not need.
_FRESH = (Convolution, Deconvolution, InnerProduct, BatchNorm, Scale)
_IN_BFLOAT16 = (*_FRESH, ReLU, Dropout, Pooling, Eltwise, Concat, Split)


def find_shortcuts(graph: Graph, *, bfloat16: bool = False) -> dict[Step, Shortcut]:
    shortcuts: dict[Step, Shortcut] = {}
    for writer, reader in _neighbours(graph):
        first, second = writer.layer, reader.layer
        if type(first) is BatchNorm and type(second) is Scale and _scales_channels(reader):
            shortcuts |= {writer: list, reader: partial(_normalise_and_scale, first, second)}
        elif _is_plain_relu(writer) and _is_max_pooling(reader):
            shortcuts |= {writer: list, reader: partial(_pool_then_rectify, reader)}
        elif _is_plain_relu(reader) and (isinstance(first, _FRESH) or _is_sum(writer)):
            shortcuts[reader] = _rectify_in_place
    for step in filter(lambda step: step.runs_backward and graph.is_train, graph.steps):
        layer = step.layer
        is_plain = not bfloat16 and _is_ordinary(step, graph)
        if is_plain and type(layer) is Convolution and winograd.suits(layer, step):
            shortcuts[step] = partial(winograd.convolve, layer)
    if bfloat16:
        for step in filter(lambda step: step.bottoms, graph.steps):
            shortcuts[step] = partial(_in_precision, step, shortcuts.get(step, step.layer.run))
    return shortcuts


def _is_ordinary(step: Step, graph: Graph) -> bool:
    """No in-place layer changes what it reads."""
    buffers = (value.buffer for value in (*step.bottoms, *step.tops))
    return step not in graph.overwrites.gradients and graph.overwrites.buffers.isdisjoint(buffers)


def _neighbours(graph: Graph) -> Iterator[tuple[Step, Step]]:
    """Steps whose one top goes to nothing but the other's one bottom."""
    writers: dict[Value, Step] = {step.tops[0]: step for step in graph.steps if len(step.tops) == 1}
    for step in graph.steps:
        if len(step.bottoms) == 1 and not (step.spec.propagate_down or step.bottoms[0].loss_weight):
            writer = writers.get(step.bottoms[0])
            if writer and _is_ordinary(writer, graph) and _is_ordinary(step, graph):
                yield writer, step


def _scales_channels(step: Step) -> bool:
    shape = step.bottoms[0].shape
    return len(shape) > 1 and step.layer.param.axis % len(shape) == step.layer.param.num_axes == 1


def _is_plain_relu(step: Step) -> bool:
    return type(step.layer) is ReLU and not step.layer.param.negative_slope


def _is_max_pooling(step: Step) -> bool:
    param = step.spec.pooling_param
    return type(step.layer) is Pooling and param.pool == param.MAX and len(step.tops) == 1


def _is_sum(step: Step) -> bool:
    param = step.spec.eltwise_param
    return type(step.layer) is Eltwise and param.operation == param.SUM


def _normalise_and_scale(norm: BatchNorm, scale: Scale, bottoms: Sequence[Tensor]) -> list[Tensor]:
    return [norm.forward(bottoms[0], *scale.blobs())]


def _pool_then_rectify(pooling: Step, bottoms: Sequence[Tensor]) -> list[Tensor]:
    return [pooling.layer.run(bottoms)[0].relu()]


def _rectify_in_place(bottoms: Sequence[Tensor]) -> list[Tensor]:
    return [bottoms[0].relu_()]


def _in_precision(step: Step, run: Shortcut, bottoms: Sequence[Tensor]) -> list[Tensor]:
    """Products are taken in bfloat16. Losses and the rarer layers stay in float32."""
    if isinstance(step.layer, _IN_BFLOAT16) and not (
        isinstance(step.layer, Pooling) and step.tops[1:]
    ):
        with torch.autocast(bottoms[0].device.type, torch.bfloat16, cache_enabled=False):
            return run(bottoms)
    return run([bottom.float() for bottom in bottoms])
