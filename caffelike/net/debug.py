"""Passes that log the mean magnitude of every blob, for `debug_info`."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from caffelike import glog
from caffelike.graph.model import Step
from caffelike.net.interpreter import Outputs, Stepwise
from caffelike.net.module import Net
from caffelike.net.weights import tensor_of


def run(net: Net, inputs: Mapping[str, Tensor], *, backward: bool = False) -> Outputs:
    walk = Stepwise(net.graph, inputs, _show_forward)
    walk.run(net.graph.steps)
    if backward:
        _backward(walk)
    return walk.outputs(net.placement)


def _show_forward(step: Step, tops: list[Tensor]) -> None:
    for top, tensor in zip(step.tops, tops, strict=True):
        _say(591, "Forward", step, f"top blob {top.name} data", tensor)
    for index, blob in enumerate(step.blobs()):
        name = step.spec.param[index].name if index < len(step.spec.param) else ""
        _say(603, "Forward", step, f"param blob {name or index} data", blob)


def _backward(walk: Stepwise) -> None:
    graph = walk.graph
    for step in filter(lambda step: step.runs_backward, reversed(graph.steps)):
        walk.backward(step)
        for bottom in filter(walk.gradients.__contains__, step.bottoms):
            _say(619, "Backward", step, f"bottom blob {bottom.name} diff", walk.gradients[bottom])
        for index, blob in enumerate(step.layer.declared):
            stated = step.spec.param[: step.layer.stated_params]
            if index >= len(stated) or stated[index].lr_mult or graph.force_backward:
                gradient = step.parameter(blob).grad
                _say(630, "Backward", step, f"param blob {index} diff", gradient)
    weights = [tensor_of(entry) for entry in graph.parameters]
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    l1, l2 = (f"({_norm(weights, order):g}, {_norm(gradients, order):g})" for order in (1, 2))
    text = f"    [Backward] All net params (data, diff): L1 norm = {l1}; L2 norm = {l2}"
    glog.say("net.cpp:719", text, level=logging.ERROR)


def _say(line: int, direction: str, step: Step, what: str, tensor: Tensor | None) -> None:
    mean = 0 if tensor is None else tensor.detach().abs().mean().item()
    glog.say(f"net.cpp:{line}", f"    [{direction}] Layer {step.name}, {what}: {mean:g}")


def _norm(tensors: list[Tensor] | list[torch.nn.Parameter], order: int) -> float:
    total: float = sum(tensor.detach().double().abs().pow(order).sum().item() for tensor in tensors)
    return float(total ** (1 / order))
