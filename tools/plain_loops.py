"""The benchmark's peer: each workload as a person would write it in PyTorch.

    python -m tools.plain_loops NAME BATCH ITERATIONS DEVICE stock|tuned

A stock loop has torch's defaults, which on a GPU include TF32 for convolutions. A tuned one adds
channels-last, cudnn.benchmark, TF32 for matrix products, a fused update and a CUDA graph. Both
test in float32, as caffelike does.
One batch lies ready on the device, so these loops pay nothing for data. They print lines like
Caffe's, from which the benchmark reads the times, and run until they are stopped.
"""

import sys
from datetime import datetime
from functools import partial
from itertools import count, pairwise

import torch
from torch import nn
from torch.nn import functional as F

AUTOENCODER = 784, 1000, 500, 250, 30, 250, 500, 1000, 784
# Timesteps, words and units.
LSTMS = {"lstm": (40, 64, 128), "lstm-1000": (20, 1000, 1000)}
# Channels, and how many convolutions.
VGG_STAGES = (64, 2), (128, 2), (256, 3), (512, 3), (512, 3)
# The channels of 1 x 1, before and after 3 x 3, before and after 5 x 5, and after pooling.
INCEPTIONS = {
    "3a": (64, 96, 128, 16, 32, 32),
    "3b": (128, 128, 192, 32, 96, 64),
    "4a": (192, 96, 208, 16, 48, 64),
    "4b": (160, 112, 224, 24, 64, 64),
    "4c": (128, 128, 256, 24, 64, 64),
    "4d": (112, 144, 288, 32, 64, 64),
    "4e": (256, 160, 320, 32, 128, 128),
    "5a": (256, 160, 320, 32, 128, 128),
    "5b": (384, 192, 384, 48, 128, 128),
}
# SqueezeNet 1.1's squeezed channels, and whether pooling comes first.
FIRES = (16, 1), (16, 0), (32, 1), (32, 0), (48, 1), (48, 0), (64, 0), (64, 0)
# MobileNet's channels and strides.
SEPARABLES = (
    (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1)
)  # fmt: skip


def stage(*shape, **options):
    return nn.Sequential(nn.Conv2d(*shape, **options), nn.ReLU(True))


def dense(inputs, outputs=4096, dropout=0.5):
    return nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU(True), nn.Dropout(dropout))


def shrink():
    return nn.MaxPool2d(3, 2, ceil_mode=True)


class Branches(nn.ModuleList):
    def forward(self, x):
        return torch.cat([branch(x) for branch in self], 1)


def lenet(channels=1, side=28):
    return (channels, side, side), nn.Sequential(
        nn.Conv2d(channels, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(50 * (side // 4 - 3) ** 2, 500), nn.ReLU(True), nn.Linear(500, 10),
    )  # fmt: skip


def perceptron():
    layers = nn.Flatten(), nn.Linear(784, 60), nn.Sigmoid(), nn.Linear(60, 10)
    return (1, 28, 28), nn.Sequential(*layers)


def cifar10_quick():
    average = partial(nn.AvgPool2d, 3, 2, ceil_mode=True)
    return (3, 32, 32), nn.Sequential(
        nn.Conv2d(3, 32, 5, 1, 2), shrink(), nn.ReLU(True), stage(32, 32, 5, 1, 2), average(),
        stage(32, 64, 5, 1, 2), average(), nn.Flatten(), nn.Linear(1024, 64), nn.Linear(64, 10),
    )  # fmt: skip


def alexnet():
    return (3, 227, 227), nn.Sequential(
        stage(3, 96, 11, 4), nn.LocalResponseNorm(5), shrink(),
        stage(96, 256, 5, 1, 2, groups=2), nn.LocalResponseNorm(5), shrink(),
        stage(256, 384, 3, 1, 1), stage(384, 384, 3, 1, 1, groups=2),
        stage(384, 256, 3, 1, 1, groups=2), shrink(),
        nn.Flatten(), dense(9216), dense(4096), nn.Linear(4096, 1000),
    )  # fmt: skip


def vgg():
    layers, inputs = [], 3
    for width, depth in VGG_STAGES:
        layers += [stage(width if index else inputs, width, 3, 1, 1) for index in range(depth)]
        layers.append(nn.MaxPool2d(2))
        inputs = width
    layers += [nn.Flatten(), dense(512 * 7 * 7), dense(4096), nn.Linear(4096, 1000)]
    return (3, 224, 224), nn.Sequential(*layers)


def inception(inputs, direct, before_3, after_3, before_5, after_5, pooled):
    return Branches([
        stage(inputs, direct, 1),
        stage(inputs, before_3, 1) + stage(before_3, after_3, 3, 1, 1),
        stage(inputs, before_5, 1) + stage(before_5, after_5, 5, 1, 2),
        nn.Sequential(nn.MaxPool2d(3, 1, 1), stage(inputs, pooled, 1)),
    ])  # fmt: skip


class GoogLeNet(nn.Module):
    """Three parts in a row, each with a classifier."""

    def __init__(self):
        super().__init__()
        self.parts, self.heads, inputs = nn.ModuleList(), nn.ModuleList(), 192
        part = nn.Sequential(
            stage(3, 64, 7, 2, 3), shrink(), nn.LocalResponseNorm(5),
            stage(64, 64, 1), stage(64, 192, 3, 1, 1), nn.LocalResponseNorm(5),
        )  # fmt: skip
        for name, widths in INCEPTIONS.items():
            if name.endswith("a"):
                part.append(shrink())
            part.append(inception(inputs, *widths))
            inputs = sum(widths[::2]) + widths[-1]
            if name in ("4a", "4d"):
                side = nn.AvgPool2d(5, 3), stage(inputs, 128, 1), nn.Flatten()
                self.heads.append(nn.Sequential(*side, dense(2048, 1024), nn.Linear(1024, 1000)))
                self.parts.append(part)
                part = nn.Sequential()
        self.parts.append(part)
        self.heads.append(nn.Sequential(*head(inputs, 1000)).insert(2, nn.Dropout(0.4)))

    def forward(self, x):
        return [head(x := part(x)) for part, head in zip(self.parts, self.heads, strict=True)]


def three_losses(scores, labels):
    first, second, last = (F.cross_entropy(each, labels) for each in scores)
    return 0.3 * (first + second) + last


def squeezenet():
    layers, inputs = [stage(3, 64, 3, 2)], 64
    for width, pools_first in FIRES:
        if pools_first:
            layers.append(shrink())
        halves = [stage(width, 4 * width, 1), stage(width, 4 * width, 3, 1, 1)]
        layers += [stage(inputs, width, 1), Branches(halves)]
        inputs = 8 * width
    layers += [nn.Dropout(), stage(inputs, 1000, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return (3, 227, 227), nn.Sequential(*layers)


def convolution(inputs, outputs, kernel, stride=1, groups=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


def activation(channels):
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(True))


def head(channels, classes):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]


def mobilenet():
    layers, inputs = [convolution(3, 32, 3, 2), activation(32)], 32
    for width, stride in SEPARABLES:
        layers += [convolution(inputs, inputs, 3, stride, groups=inputs), activation(inputs)]
        layers += [convolution(inputs, width, 1), activation(width)]
        inputs = width
    return (3, 224, 224), nn.Sequential(*layers, *head(inputs, 1000))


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


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride, *branch):
        super().__init__()
        self.branch, self.skip = nn.Sequential(*branch, nn.BatchNorm2d(outputs)), nn.Sequential()
        if inputs != outputs:
            self.skip.extend([convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)])

    def forward(self, x):
        return F.relu(self.skip(x) + self.branch(x), inplace=True)


def resnet_50():
    layers, inputs = [convolution(3, 64, 7, 2), activation(64), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            stride = 2 if width > 64 and not block else 1
            branch = [convolution(inputs, width, 1, stride), activation(width)]
            branch += [convolution(width, width, 3), activation(width)]
            branch.append(convolution(width, 4 * width, 1))
            layers.append(Residual(inputs, 4 * width, stride, *branch))
            inputs = 4 * width
    return (3, 224, 224), nn.Sequential(*layers, *head(inputs, 1000))


def resnet_56():
    layers = [convolution(3, 16, 3), activation(16)]
    for inputs, width in pairwise([16] * 10 + [32] * 9 + [64] * 9):
        stride = width // inputs
        first = convolution(inputs, width, 3, stride), activation(width)
        layers.append(Residual(inputs, width, stride, *first, convolution(width, width, 3)))
    return (3, 32, 32), nn.Sequential(*layers, *head(64, 10))


class LanguageModel(nn.Module):
    """torch's LSTM cannot reset a stream in mid-sequence, so this does less than Caffe's."""

    def __init__(self, words, width):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(words, width), nn.LSTM(width, width)
        self.scores = nn.Linear(width, words)

    def forward(self, words):
        return self.scores(self.lstm(self.embed(words))[0]).flatten(0, 1)


def language_model(steps, words, width):
    return (steps,), LanguageModel(words, width)


def autoencoder():
    layers = []
    for inputs, outputs in pairwise(AUTOENCODER):
        layers += [nn.Linear(inputs, outputs), nn.Sigmoid()]
    return (784,), nn.Sequential(*layers[:-1])


MODELS = {
    "lenet": lenet,
    "perceptron": perceptron,
    "cifar10-quick": cifar10_quick,
    "resnet-56": resnet_56,
    "wrn-16-4": wrn,
    "alexnet": alexnet,
    "googlenet": lambda: ((3, 224, 224), GoogLeNet()),
    "vgg-16": vgg,
    "resnet-50": resnet_50,
    "squeezenet": squeezenet,
    "mobilenet": mobilenet,
    **{name: partial(language_model, *sizes) for name, sizes in LSTMS.items()},
    "autoencoder": autoencoder,
    "jpegs": lambda: lenet(3, 32),
}


def say(text):
    print(f"I{datetime.now():%m%d %H:%M:%S.%f} 0 plain_loops.py:0] {text}", file=sys.stderr)


def graphed(function):
    """The function as a CUDA graph. It must first have run on a stream of its own."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        result = function()

    def replay():
        graph.replay()
        return result

    return replay


def main(name, batch, iterations, device, style):
    with torch.device(device):
        shape, model = MODELS[name]()
    inputs = torch.rand(batch, *shape, device=device)
    targets = torch.randint(10, (batch,), device=device)
    criterion = three_losses if name == "googlenet" else F.cross_entropy
    is_graphed = style == "tuned" and inputs.is_cuda
    optimizer = partial(torch.optim.SGD, momentum=0.9)
    if name in LSTMS:
        inputs = torch.randint(LSTMS[name][1], (*shape, batch), device=device)
        targets = inputs.flatten().roll(1)
    elif name == "autoencoder":
        targets, criterion = inputs, F.binary_cross_entropy_with_logits
        optimizer = partial(torch.optim.Adam, capturable=is_graphed)
    if style == "tuned":
        torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
        optimizer = partial(optimizer, fused=True)
        if inputs.dim() == 4:
            model.to(memory_format=torch.channels_last)
            inputs = inputs.to(memory_format=torch.channels_last)
    optimizer = optimizer(model.parameters(), 1e-4, weight_decay=5e-4)

    def learn():
        optimizer.zero_grad()
        loss = criterion(model(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss.detach()

    @torch.no_grad()
    def score():
        with torch.backends.cudnn.flags(True, style == "tuned", allow_tf32=False):
            torch.backends.cuda.matmul.allow_tf32 = False
            loss = criterion(model(inputs), targets)
        torch.backends.cuda.matmul.allow_tf32 = style == "tuned"
        return loss

    say("Solver scaffolding done.")
    if is_graphed:
        learn = graphed(learn)
        model.eval()
        score = graphed(score)
    for iteration in count():
        if iteration % (2 * iterations) == 0:
            model.eval()
            next(model.parameters()).sum().item()  # Waits for the last update.
            say("Testing net (#0)")
            say(f"Test net output #0: loss = {sum(score() for _ in range(iterations)).item()}")
            model.train()
        loss = learn()
        if iteration % iterations == 0:
            say(f"Iteration {iteration} (plain), loss = {loss.item()}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:])
