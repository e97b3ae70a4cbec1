"""Faster ways to the same numbers, for passes whose modules and inner blobs nobody looks at.

A fusion takes the place of one step's module. Where two steps are done as one, the first hands
its bottom on unchanged.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from caffelike.graph.model import Graph, Step, Value
from caffelike.layers.activations import ReLU
from caffelike.layers.convolution import Convolution, channels_last
from caffelike.layers.dense import Scale
from caffelike.layers.normalization import BatchNorm
from caffelike.layers.pooling import Pooling
from caffelike.layers.recurrent import LSTM
from caffelike.net import lstm, winograd

Fusion = Callable[[Sequence[Tensor]], list[Tensor]]


def find_fusions(
    graph: Graph, *, with_winograd: bool = False, kept: Collection[Value] = ()
) -> dict[Step, Fusion]:
    """No fusion skips or writes over the `kept` values."""
    fusions: dict[Step, Fusion] = {}
    for writer, reader in _neighbours(graph):
        if writer.tops[0] in kept:
            continue
        if type(writer.layer) is BatchNorm and is_affine_pair(writer, reader):
            fusions |= {writer: list, reader: partial(_normalise_and_scale, writer, reader)}
        elif _is_plain_relu(writer) and _is_max_pooling(reader):
            fusions |= {writer: list, reader: partial(_pool_then_rectify, reader)}
        elif _is_plain_relu(reader) and writer.layer.has_spare_top:
            fusions[reader] = _rectify_in_place
    for step in graph.steps:
        layer, learns = step.layer, step.runs_backward and graph.is_train
        if type(step.module) is nn.Conv2d and isinstance(layer, Convolution):
            if layer.skips_pixels and is_ordinary(step, graph):
                fusions[step] = partial(_skip_then_convolve, step)
            elif (
                with_winograd
                and learns
                and is_ordinary(step, graph)
                and winograd.suits(layer, step)
            ):
                fusions[step] = partial(winograd.convolve, step)
        elif type(layer) is LSTM and is_ordinary(step, graph):
            fusions[step] = partial(lstm.run, step)
    return fusions


def is_affine_pair(first: Step, second: Step) -> bool:
    """Outside Caffe, a BatchNorm and the Scale after it are one layer."""
    return (
        isinstance(first.layer, BatchNorm)
        and isinstance(second.layer, Scale)
        and second.layer.scales_channels(second.bottoms[0].shape)
    )


def is_ordinary(step: Step, graph: Graph) -> bool:
    """It sees its weights as they are, and no in-place layer changes what it reads."""
    buffers = (value.buffer for value in (*step.bottoms, *step.tops))
    if step.has_views:
        return False
    return step not in graph.overwrites.gradients and graph.overwrites.buffers.isdisjoint(buffers)


def _neighbours(graph: Graph) -> Iterator[tuple[Step, Step]]:
    """Steps whose one top goes to nothing but the other's one bottom."""
    writers: dict[Value, Step] = {step.tops[0]: step for step in graph.steps if len(step.tops) == 1}
    for step in graph.steps:
        if len(step.bottoms) == 1 and not (step.spec.propagate_down or step.bottoms[0].loss_weight):
            writer = writers.get(step.bottoms[0])
            if writer and is_ordinary(writer, graph) and is_ordinary(step, graph):
                yield writer, step


def _is_plain_relu(step: Step) -> bool:
    return type(step.layer) is ReLU and not step.layer.param.negative_slope


def _is_max_pooling(step: Step) -> bool:
    param = step.spec.pooling_param
    return type(step.layer) is Pooling and param.pool == param.MAX and len(step.tops) == 1


def _normalise_and_scale(norm: Step, scale: Step, bottoms: Sequence[Tensor]) -> list[Tensor]:
    return [norm.module.forward(bottoms[0], *scale.blobs())]


def _pool_then_rectify(pooling: Step, bottoms: Sequence[Tensor]) -> list[Tensor]:
    return [pooling.module.forward(bottoms[0]).relu()]


def _rectify_in_place(bottoms: Sequence[Tensor]) -> list[Tensor]:
    return [bottoms[0].relu_()]


def _skip_then_convolve(step: Step, bottoms: Sequence[Tensor]) -> list[Tensor]:
    conv: Any = step.module
    x = channels_last(bottoms[0][:, :, :: conv.stride[0], :: conv.stride[1]])
    return [F.conv2d(x, conv.weight, conv.bias, groups=conv.groups)]


def in_bfloat16(
    step: Step, run: Callable[[Step, Sequence[Tensor]], list[Tensor]], bottoms: Sequence[Tensor]
) -> list[Tensor]:
    if step.layer.suits_bfloat16:
        with torch.autocast(bottoms[0].device.type, torch.bfloat16, cache_enabled=False):
            return run(step, bottoms)
    return run(step, [bottom.float() for bottom in bottoms])
