"""Residual nets and their plain twins (He et al., 2016), and wide residual nets."""

from collections.abc import Sequence
from functools import partial

from caffelike.errors import require
from caffelike.experiments.zoo.design import (
    CIFAR,
    IMAGENET,
    Design,
    Fields,
    ZooModel,
    cuts,
    schedule,
)
from caffelike.experiments.zoo.stack import Stack

# The blocks in each stage. From 50 layers on, they are bottlenecks.
IMAGENET_STAGES = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
_MOMENTUM: Fields = {"type": "SGD", "momentum": 0.9, "weight_decay": 0.0001}


def _convolve(net: Stack, name: str, bottom: str, width: int, kernel: int, stride: int = 1) -> str:
    return net.convolution(name, bottom, width, kernel, stride, bias_term=False)


def _stem(net: Stack, design: Design, width: int) -> str:
    if design.stem == "cifar":
        return net.in_place("ReLU", net.normalise(_convolve(net, "conv1", "data", width, 3)))
    blob = net.normalise(_convolve(net, "conv1", "data", width, 7, 2))
    return net.max_pool("pool1", net.in_place("ReLU", blob), 3)


def _padded(net: Stack, name: str, blob: str, inputs: int, outputs: int, stride: int) -> str:
    """Shortcut A. Pooling with kernel 1 and stride 2 would round the size up."""
    if stride > 1:
        blob = net.convolution(
            f"{name}_subsample",
            blob,
            inputs,
            1,
            stride,
            param=[{"lr_mult": 0, "decay_mult": 0}],
            group=inputs,
            bias_term=False,
            weight_filler={"type": "constant", "value": 1},
        )
    zeros = net.add("Power", f"{name}_zeros", [blob], power_param={"scale": 0})
    return net.add("Concat", f"{name}_padded", [blob, *[zeros] * (outputs // inputs - 1)])


def _resnet(stages: Sequence[int], first: int, bottleneck: bool, net: Stack, design: Design) -> str:
    """Without a shortcut option, the plain twin."""
    inputs = first = net.width(first)
    blob = _stem(net, design, first)
    for stage, blocks in enumerate(stages):
        width = first * 2**stage
        shapes = [(width, 1), (width, 3), (4 * width, 1)] if bottleneck else [(width, 3)] * 2
        outputs = shapes[-1][0]
        for block in range(blocks):
            name, skip = f"block{stage + 1}_{block + 1}", blob
            stride = 2 if stage and not block else 1
            for letter, shape in zip("abc", shapes, strict=False):
                blob = blob if letter == "a" else net.in_place("ReLU", blob)
                step = stride if letter == "a" else 1
                blob = net.normalise(_convolve(net, name + letter, blob, *shape, step))
            if design.shortcut == "C" or (design.shortcut == "B" and outputs != inputs):
                skip = net.normalise(_convolve(net, f"{name}_project", skip, outputs, 1, stride))
            elif design.shortcut == "A" and outputs != inputs:
                skip = _padded(net, name, skip, inputs, outputs, stride)
            if design.shortcut:
                blob = net.add("Eltwise", name, [skip, blob])
            blob, inputs = net.in_place("ReLU", blob), outputs
    return net.dense("scores", net.global_average("average", blob), design.classes)


def imagenet_resnet(depth: int, plain: bool) -> ZooModel:
    """The paper's batch of 256 is eight passes of 32, each with BatchNorm statistics of its own."""
    return ZooModel(
        f"{'Plain' if plain else 'ResNet'}-{depth}",
        Design(
            **IMAGENET,
            input_size=(3, 224, 224),
            filler="msra",
            batch_size=32,
            shortcut=None if plain else "B",
            stem="imagenet",
        ),
        partial(_resnet, IMAGENET_STAGES[depth], 64, depth >= 50),
        {**_MOMENTUM, "iter_size": 8}
        | {**cuts(0.1, 0.1, 150_000, 300_000, 450_000), **schedule(600_000, 5000, 25_000)},
    )


def cifar_resnet(depth: int, plain: bool) -> ZooModel:
    require(
        depth >= 8 and depth % 6 == 2,
        "the depth must be 18, 34, 50, 101 or 152 for ImageNet, or 6n + 2 for CIFAR (20, 56, ...)",
    )
    return ZooModel(
        f"CIFAR-{'Plain' if plain else 'ResNet'}-{depth}",
        Design(
            **CIFAR, filler="msra", batch_size=128, shortcut=None if plain else "A", stem="cifar"
        ),
        partial(_resnet, [depth // 6] * 3, 16, False),
        {**_MOMENTUM, **cuts(0.1, 0.1, 32_000, 48_000), **schedule(64_000, 1000, 8000)},
    )


def _wrn(blocks: int, factor: int, net: Stack, design: Design) -> str:
    """BatchNorm and ReLU come before each convolution, so nothing lies on the shortcuts."""

    def activate(bottom: str, top: str = "") -> str:
        return net.in_place("ReLU", net.normalise(bottom, top))

    inputs = first = net.width(16)
    if design.stem == "cifar":
        blob = _convolve(net, "conv1", "data", first, 3)
    else:
        blob = _stem(net, design, first)
    for stage in range(3):
        width = first * factor * 2**stage
        for block in range(blocks):
            name, stride = f"block{stage + 1}_{block + 1}", 2 if stage and not block else 1
            entry = activate(blob, f"{name}_in")
            branch = activate(_convolve(net, f"{name}a", entry, width, 3, stride))
            branch = _convolve(net, f"{name}b", net.dropout(branch, design.dropout or 0), width, 3)
            if width != inputs:
                blob = _convolve(net, f"{name}_project", entry, width, 1, stride)
            blob, inputs = net.add("Eltwise", name, [blob, branch]), width
    blob = net.global_average("average", activate(blob, "last"))
    return net.dense("scores", blob, design.classes)


_DECAY = {"weight_decay": 0.0005}
_FIXED = {"lr_policy": "fixed"}
_STEPS = {"lr_policy": "step", "gamma": 0.94, "stepsize": 10_000, "average_loss": 1000}
_INVERSE = {"lr_policy": "inv", "gamma": 0.0001, "power": 0.75}
# Park and Kim's comparison of initialisations and update rules (2018).
_WRN_RULES: dict[str, Fields] = {
    "SGD": {"base_lr": 0.001, "momentum": 0.9, **_DECAY, **_INVERSE},
    "AdaGrad": {"base_lr": 0.01, **_DECAY, **_FIXED},
    "RMSProp": {"base_lr": 0.01, "rms_decay": 0.9, "delta": 1.0, **_DECAY, **_STEPS},
    "AdaDelta": {"base_lr": 1.0, "momentum": 0.99, "delta": 1e-8, **_DECAY, **_FIXED},
    "Nesterov": {"base_lr": 0.01, "momentum": 0.9, **_DECAY, **_STEPS},
    "Adam": {"base_lr": 0.001, "momentum": 0.9, "momentum2": 0.99, **_FIXED},
}


def wrn(depth: int, factor: int) -> ZooModel:
    require(depth >= 10 and depth % 6 == 4, "the depth must be 6n + 4 (10, 16, 22, 28, ...)")
    require(factor > 0, "the width must be positive")
    return ZooModel(
        f"WRN-{depth}-{factor}",
        Design(**CIFAR, filler="msra", batch_size=128, dropout=0, stem="cifar"),
        partial(_wrn, depth // 6, factor),
        {"type": "Nesterov", "momentum": 0.9, **_DECAY}
        | {**cuts(0.1, 0.2, 23_400, 46_800, 62_400), **schedule(78_000, 1000, 13_000)},
        {
            kind.lower(): {"type": kind, **rule, **schedule(50_000, 500, 10_000)}
            for kind, rule in _WRN_RULES.items()
        },
    )
