"""A function that returns one Sequential, with a module of its own for the LRN."""

from collections import OrderedDict

import torch.nn.functional as F
from torch import nn


class SpatialLRN(nn.Module):
    def forward(self, x):
        div = F.avg_pool2d(x.pow(2), 3, stride=1, padding=1)
        return x / div.mul(0.05).add(1.0).pow(0.75)


def Net():  # noqa: N802
    layers = OrderedDict()
    layers["a"] = nn.Conv2d(3, 8, 5, padding=2)
    layers["a_act"] = nn.ReLU()  # The same before the pooling as after it.
    layers["a_pool"] = nn.MaxPool2d(3, 2, ceil_mode=True)
    layers["a_norm"] = SpatialLRN()
    layers["b"] = nn.Conv2d(8, 8, 5, padding=2)
    layers["b_act"] = nn.LeakyReLU(0.1, inplace=True)
    layers["b_pool"] = nn.AvgPool2d(3, 2, ceil_mode=True)
    layers["c"] = nn.Conv2d(8, 16, 5, padding="same")
    layers["c_act"] = nn.ReLU()
    layers["c_pool"] = nn.AvgPool2d(3, 1, 1)
    layers["flat"] = nn.Flatten()
    layers["out"] = nn.Linear(16 * 8 * 8, 10)
    layers["prob"] = nn.Softmax(dim=1)
    return nn.Sequential(layers)
