"""Two Sequentials with in-place ReLUs, as in torchvision, and an Adam written out by hand."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, num_classes=10):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 8, kernel_size=7, stride=2),
            nn.ReLU(inplace=True),  # 1
            nn.LocalResponseNorm(5, alpha=1e-4, beta=0.75),  # 1
            nn.MaxPool2d(kernel_size=3, stride=2),  # 1
            nn.Conv2d(8, 16, kernel_size=5, padding=2, groups=2),
            nn.ReLU(inplace=True),  # 2
            nn.LocalResponseNorm(5, alpha=1e-4, beta=0.75),  # 2
            nn.MaxPool2d(kernel_size=3, stride=2),  # 2
            nn.Conv2d(16, 16, kernel_size=3, padding=1),  # 3
            nn.ReLU(inplace=True),  # 3
            nn.Conv2d(16, 16, kernel_size=3, padding=1),  # 4
            nn.ReLU(inplace=True),  # 4
            nn.MaxPool2d(kernel_size=3, stride=2),  # 5
        )
        self.classifier = nn.Sequential(
            nn.Linear(16 * 3 * 3, 48),
            nn.ReLU(inplace=True),  # 6
            nn.Dropout(),
            nn.Linear(48, 48),
            nn.ReLU(inplace=True),  # 7
            nn.Dropout(0.3),
            nn.Linear(48, num_classes),
        )
        for m in self.modules():
            if isinstance(m, nn.Conv2d | nn.Linear):
                bound = (3 / m.weight[0].numel()) ** 0.5
                m.weight.data.uniform_(-bound, bound)
                m.bias.data.zero_()

    def forward(self, x):
        x = self.features(x)
        x = torch.flatten(x, 1)
        return self.classifier(x)


loss = nn.CrossEntropyLoss()


class Adam(torch.optim.Optimizer):
    def __init__(self, params, lr, eps):
        super().__init__(params, {"lr": lr, "eps": eps})
        self.t = 0

    @torch.no_grad()
    def step(self):
        self.t += 1
        for group in self.param_groups:
            rate = group["lr"] * (1 - 0.999**self.t) ** 0.5 / (1 - 0.9**self.t)
            for p in group["params"]:
                m = self.state[p].setdefault("m", torch.zeros_like(p))
                v = self.state[p].setdefault("v", torch.zeros_like(p))
                m.lerp_(p.grad, 0.1)
                v.lerp_(p.grad**2, 0.001)
                p -= rate * m / (v.sqrt() + group["eps"])


def make_optimizer(model):
    named = list(model.named_parameters())
    groups = [
        {"params": [p for name, p in named if name.endswith("weight")]},
        {"params": [p for name, p in named if name.endswith("bias")], "lr": 2e-3},
    ]
    return Adam(groups, lr=1e-3, eps=1e-8)
