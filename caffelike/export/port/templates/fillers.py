"""Fillers that nn.init has no equal of."""

import math

import torch
from torch import Tensor


def fan_of(weight: Tensor, mode: str) -> float:
    weight = torch.atleast_1d(weight)
    fan_in = weight.numel() / len(weight)
    fan_out = weight.numel() / math.prod(weight.shape[1:2])
    return {"FAN_IN": fan_in, "FAN_OUT": fan_out}.get(mode, (fan_in + fan_out) / 2)


def xavier_(weight: Tensor, mode: str = "FAN_IN") -> None:
    """Unlike torch's, Caffe's goes by the fan-in alone, unless told otherwise."""
    bound = math.sqrt(3 / fan_of(weight, mode))
    weight.uniform_(-bound, bound)


def msra_(weight: Tensor, mode: str = "FAN_IN") -> None:
    weight.normal_(0, math.sqrt(2 / fan_of(weight, mode)))


def sparse_normal_(weight: Tensor, mean: float, std: float, sparse: int) -> None:
    weight.normal_(mean, std).mul_(torch.rand_like(weight) < sparse / len(weight))


def positive_unitball_(weight: Tensor) -> None:
    weight = torch.atleast_1d(weight)
    rows = torch.rand(len(weight), weight[0].numel())
    weight.copy_((rows / rows.sum(1, keepdim=True)).reshape(weight.shape))


def bilinear_(weight: Tensor) -> None:
    size = weight.shape[-1]
    ramp = 1 - (torch.arange(size) - (size - 1) / 2).abs() / math.ceil(size / 2)
    weight.copy_(torch.outer(ramp, ramp))
