"""The benchmark's peer: each workload as a person would write it in PyTorch.

    python -m tools.plain_loops NAME BATCH ITERATIONS DEVICE PRECISION

One batch lies ready on the device, so these loops pay nothing for data. They print lines like
Caffe's, from which the benchmark reads the times.
"""

import sys
from datetime import datetime
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F


def lenet(channels=1, side=28):
    return (channels, side, side), nn.Sequential(
        nn.Conv2d(channels, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(50 * (side // 4 - 3) ** 2, 500), nn.ReLU(True), nn.Linear(500, 10),
    )  # fmt: skip


def perceptron():
    layers = nn.Flatten(), nn.Linear(784, 60), nn.Sigmoid(), nn.Linear(60, 10)
    return (1, 28, 28), nn.Sequential(*layers)


def alexnet():
    def stage(*shape, **options):
        return [nn.Conv2d(*shape, **options), nn.ReLU(True)]

    def shrink():
        return [nn.LocalResponseNorm(5), nn.MaxPool2d(3, 2)]

    def dense(inputs):
        return [nn.Linear(inputs, 4096), nn.ReLU(True), nn.Dropout()]

    return (3, 227, 227), nn.Sequential(
        *stage(3, 96, 11, 4), *shrink(), *stage(96, 256, 5, 1, 2, groups=2), *shrink(),
        *stage(256, 384, 3, 1, 1), *stage(384, 384, 3, 1, 1, groups=2),
        *stage(384, 256, 3, 1, 1, groups=2), nn.MaxPool2d(3, 2),
        nn.Flatten(), *dense(9216), *dense(4096), nn.Linear(4096, 1000),
    )  # fmt: skip


def convolution(inputs, outputs, kernel, stride=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


def activation(channels):
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(True))


def head(channels, classes):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]


class WideBlock(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.entry = activation(inputs)
        self.branch = nn.Sequential(
            convolution(inputs, width, 3, stride), activation(width), convolution(width, width, 3)
        )
        self.project = convolution(inputs, width, 1, stride) if inputs != width else None

    def forward(self, x):
        entry = self.entry(x)
        return (self.project(entry) if self.project else x) + self.branch(entry)


def wrn():
    blocks = []
    for inputs, width, stride in (16, 64, 1), (64, 128, 2), (128, 256, 2):
        blocks += [WideBlock(inputs, width, stride), WideBlock(width, width, 1)]
    layers = convolution(3, 16, 3), *blocks, activation(256), *head(256, 10)
    return (3, 32, 32), nn.Sequential(*layers)


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.branch = nn.Sequential(
            convolution(inputs, width, 1, stride), activation(width),
            convolution(width, width, 3), activation(width),
            convolution(width, 4 * width, 1), nn.BatchNorm2d(4 * width),
        )  # fmt: skip
        self.skip = nn.Sequential()
        if inputs != 4 * width:
            self.skip.extend([convolution(inputs, 4 * width, 1, stride), nn.BatchNorm2d(4 * width)])

    def forward(self, x):
        return F.relu(self.skip(x) + self.branch(x), inplace=True)


def resnet():
    layers, inputs = [convolution(3, 64, 7, 2), activation(64), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, 2 if width > 64 and not block else 1))
            inputs = 4 * width
    return (3, 224, 224), nn.Sequential(*layers, *head(inputs, 1000))


class LanguageModel(nn.Module):
    """torch's LSTM cannot reset a stream in mid-sequence, so this does less than Caffe's."""

    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(64, 128), nn.LSTM(128, 128, batch_first=True)
        self.scores = nn.Linear(128, 64)

    def forward(self, words):
        return self.scores(self.lstm(self.embed(words))[0]).mT


def autoencoder():
    layers = []
    for inputs, outputs in pairwise((784, 1000, 500, 250, 30, 250, 500, 1000, 784)):
        layers += [nn.Linear(inputs, outputs), nn.Sigmoid()]
    return (784,), nn.Sequential(*layers[:-1])


MODELS = {
    "lenet": lenet,
    "perceptron": perceptron,
    "alexnet": alexnet,
    "wrn-16-4": wrn,
    "resnet-50": resnet,
    "lstm": lambda: ((40,), LanguageModel()),
    "autoencoder": autoencoder,
    "jpegs": lambda: lenet(3, 32),
}


def say(text):
    print(f"I{datetime.now():%m%d %H:%M:%S.%f} 0 plain_loops.py:0] {text}", file=sys.stderr)


def main(name, batch, iterations, device, precision):
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    shape, model = MODELS[name]()
    model.to(device)
    inputs = torch.rand(batch, *shape, device=device)
    targets, criterion = torch.randint(10, (batch,), device=device), F.cross_entropy
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, weight_decay=5e-4)
    if name == "lstm":
        inputs, targets = torch.randint(64, (2, batch, *shape), device=device)
    elif name == "autoencoder":
        targets, criterion = inputs, F.binary_cross_entropy_with_logits
        optimizer = torch.optim.Adam(model.parameters(), 1e-4, weight_decay=5e-4)

    def loss_of_batch():
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=precision == "bf16"):
            return criterion(model(inputs), targets)

    @torch.no_grad()
    def test():
        model.eval()
        next(model.parameters()).sum().item()  # Waits for the last update.
        say("Testing net (#0)")
        say(f"Test net output #0: loss = {sum(loss_of_batch() for _ in range(iterations)).item()}")
        model.train()

    test()
    for iteration in range(2 * iterations + 1):
        optimizer.zero_grad()
        loss = loss_of_batch()
        loss.backward()
        if iteration % iterations == 0:
            say(f"Iteration {iteration} (plain), loss = {loss.item()}")
        optimizer.step()
    test()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:])
