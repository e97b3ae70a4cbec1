"""A ready instance, with bare parameters in one layer, and branches run in another order."""

import torch
import torch.nn.functional as F
from torch import nn


class Fire(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.wide = nn.Conv2d(4, outputs, 3, padding=1)
        self.narrow = nn.Conv2d(4, outputs, 1)
        self.reduce = nn.Conv2d(inputs, 4, 1)

    def forward(self, x):
        x = self.reduce(x).clamp(min=0)
        b = self.wide(x)
        a = self.narrow(x)
        return F.relu(torch.cat([a, b], 1))


class Squeeze(nn.Module):
    def __init__(self):
        super().__init__()
        self.fires = nn.ModuleList([Fire(8, 8), Fire(16, 8), Fire(16, 12)])
        self.last = nn.Conv2d(24, 10, 1)
        self.w = nn.Parameter(torch.randn(8, 3, 3, 3))
        self.b = nn.Parameter(torch.zeros(8))

    def forward(self, image):
        x = F.conv2d(image, self.w, self.b, stride=2).relu()
        x = F.max_pool2d(x, 3, 2, ceil_mode=True)
        x = self.fires[1](self.fires[0](x))
        x = F.max_pool2d(F.pad(x, (0, 1, 0, 1)), 3, 2)
        x = F.dropout(self.fires[2](x), 0.5, self.training)
        x = F.adaptive_avg_pool2d(F.relu(self.last(x)), 1)
        return F.softmax(x.flatten(1), dim=1)


Net = Squeeze()
