"""Caffe's ways of updating, where torch's differ."""

import math
from typing import Any

import torch
from torch import nn


class CaffeSGD(torch.optim.Optimizer):
    """Unlike in torch, the rate is inside the velocity, so a cut acts gradually."""

    def __init__(self, groups: Any, momentum: float, nesterov: bool = False):
        super().__init__(groups, {"momentum": momentum, "nesterov": nesterov})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["velocity"] = torch.zeros_like(weight)
                move = group["lr"] * (weight.grad + group["weight_decay"] * weight)
                velocity = state["velocity"].mul_(group["momentum"]).add_(move)
                if group["nesterov"]:
                    weight.sub_(move + group["momentum"] * velocity)
                else:
                    weight.sub_(velocity)


class CaffeAdam(torch.optim.Optimizer):
    """Unlike in torch, eps joins the root before that is corrected for bias."""

    def __init__(self, groups: Any, betas: tuple[float, float], eps: float):
        super().__init__(groups, {"betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            first, second = group["betas"]
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    zeros = torch.zeros_like(weight)
                    state.update(step=0, mean=zeros, square=zeros.clone())
                state["step"] = step = state["step"] + 1
                gradient = weight.grad + group["weight_decay"] * weight
                mean = state["mean"].lerp_(gradient, 1 - first)
                square = state["square"].lerp_(gradient * gradient, 1 - second)
                rate = group["lr"] * math.sqrt(1 - second**step) / (1 - first**step)
                weight.addcdiv_(mean, square.sqrt() + group["eps"], value=-rate)


def average_as_caffe(net: nn.Module) -> None:
    """Make the running statistics weighted means of the batches' from the first on.

    torch's start from made-up values, which fade only slowly at so low a momentum.
    """

    def hook(norm: Any, inputs: Any) -> None:
        if norm.training:
            batches = int(norm.num_batches_tracked) + 1
            norm.momentum = momenta[norm] / (1 - (1 - momenta[norm]) ** batches)

    momenta: dict[nn.Module, float] = {}
    for module in net.modules():
        if momentum := getattr(module, "momentum", None):
            momenta[module] = momentum
            module.register_forward_pre_hook(hook)
