"""As in torchvision: one ReLU module for each block, `+=`, and the shortcut after the branch."""

import torch
from torch import nn


def norm(planes):
    return nn.BatchNorm2d(planes, eps=1e-3)


class BasicBlock(nn.Module):
    def __init__(self, inplanes, planes, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inplanes, planes, 3, stride, 1, bias=False)
        self.bn1 = norm(planes)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(planes, planes, 3, 1, 1, bias=False)
        self.bn2 = norm(planes)
        self.downsample = None
        if stride != 1:
            projection = nn.Conv2d(inplanes, planes, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, norm(planes))

    def forward(self, x):
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1, bias=False)
        self.bn = norm(8)
        self.maxpool = nn.MaxPool2d(3, 2, ceil_mode=True)
        self.layer1 = nn.Sequential(BasicBlock(8, 8, 1), BasicBlock(8, 8, 1))
        self.layer2 = nn.Sequential(BasicBlock(8, 16, 2))
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        x = self.maxpool(torch.relu_(self.bn(self.stem(x))))
        x = self.layer2(self.layer1(x))
        return self.head(x.mean((2, 3)))


def convert(blobs):
    pairs = [("stem", "bn", "conv1")]
    pairs.append(("layer2.0.downsample.0", "layer2.0.downsample.1", "res3a_branch1"))
    for mine, theirs in [("layer1.0", "res2a"), ("layer1.1", "res2b"), ("layer2.0", "res3a")]:
        pairs.append((mine + ".conv1", mine + ".bn1", theirs + "_a"))
        pairs.append((mine + ".conv2", mine + ".bn2", theirs + "_b"))
    state = {"head.weight": blobs["fc"][0], "head.bias": blobs["fc"][1]}
    for conv, bn, theirs in pairs:
        mean, var, factor = blobs["bn_" + theirs]
        state[conv + ".weight"] = blobs[theirs][0]
        state[bn + ".running_mean"], state[bn + ".running_var"] = mean / factor, var / factor
        state[bn + ".weight"], state[bn + ".bias"] = blobs["scale_" + theirs]
    return state
