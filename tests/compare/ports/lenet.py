"""Functional calls, as in PyTorch's MNIST example, and an SGD written out by hand."""

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc2 = nn.Linear(64, 10)
        self.fc1 = nn.Linear(256, 64)
        self.c1 = nn.Conv2d(1, 6, 5)
        self.c2 = nn.Conv2d(6, 16, 5)
        for m in self.children():
            nn.init.kaiming_uniform_(m.weight, nonlinearity="linear")
            nn.init.zeros_(m.bias)

    def forward(self, x):
        x = F.max_pool2d(self.c1(x), 2)
        x = F.max_pool2d(self.c2(x), 2)
        x = x.view(x.size(0), -1)
        x = F.relu(self.fc1(x))
        return self.fc2(x)


def loss(scores, target):
    return F.cross_entropy(scores, target)


class MomentumSGD(torch.optim.Optimizer):
    def __init__(self, params, lr, momentum, weight_decay):
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                v = self.state[p].setdefault("v", torch.zeros_like(p))
                v.mul_(group["momentum"]).add_(
                    p.grad + group["weight_decay"] * p, alpha=group["lr"]
                )
                p.sub_(v)


def make_optimizer(model):
    weights = [p for p in model.parameters() if p.dim() > 1]
    biases = [p for p in model.parameters() if p.dim() == 1]
    groups = [{"params": weights}, {"params": biases, "lr": 0.02, "weight_decay": 0}]
    opt = MomentumSGD(groups, lr=0.01, momentum=0.9, weight_decay=5e-4)
    return opt, torch.optim.lr_scheduler.StepLR(opt, 100, gamma=0.1)


def convert(blobs):
    state = {}
    for mine, theirs in [("c1", "conv1"), ("c2", "conv2"), ("fc1", "ip1"), ("fc2", "ip2")]:
        state[mine + ".weight"] = blobs[theirs][0]
        state[mine + ".bias"] = blobs[theirs][1]
    return state
