"""LeNet, the 784-60-10 perceptron, and AlexNet."""

from typing import Any

from caffelike.experiments.zoo.design import (
    IMAGENET,
    MNIST,
    Design,
    Fields,
    ZooModel,
    cuts,
    schedule,
)
from caffelike.experiments.zoo.stack import Stack

ACTIVATIONS = {"relu": "ReLU", "tanh": "TanH", "sigmoid": "Sigmoid"}
_FAST_BIAS: list[Fields] = [{}, {"lr_mult": 2}]
_MOMENTUM: Fields = {"type": "SGD", "momentum": 0.9, "weight_decay": 0.0005}


def _activate(net: Stack, design: Design, blob: str) -> str:
    return net.in_place(ACTIVATIONS[str(design.activation)], blob)


def _lenet(net: Stack, design: Design) -> str:
    blob = "data"
    for number, outputs in enumerate([20, 50], start=1):
        blob = net.convolution(f"conv{number}", blob, net.width(outputs), 5, 1, 0, _FAST_BIAS)
        blob = net.max_pool(f"pool{number}", blob, 2)
    blob = _activate(net, design, net.dense("hidden", blob, net.width(500), _FAST_BIAS))
    return net.dense("scores", blob, design.classes, _FAST_BIAS)


LENET = ZooModel(
    "LeNet",
    Design(**MNIST, filler="xavier", batch_size=64, activation="relu"),
    _lenet,
    {**_MOMENTUM, "base_lr": 0.01, "lr_policy": "inv", "gamma": 0.0001, "power": 0.75}
    | {**schedule(10_000, 500, 5000)},
)


def _perceptron(net: Stack, design: Design) -> str:
    blob = _activate(net, design, net.dense("hidden", "data", net.width(60)))
    return net.dense("scores", blob, design.classes)


# 50 epochs of 50,000 images, with a test after each.
_EPOCHS = {"base_lr": 0.5, "lr_policy": "fixed", **schedule(250_000, 5000, 50_000, display=1000)}
_PERCEPTRON_RULES: dict[str, Fields] = {
    "sgd": {"type": "SGD"},
    "momentum": {"type": "SGD", "momentum": 0.5},
    "nesterov": {"type": "Nesterov", "momentum": 0.5},
    "adagrad": {"type": "AdaGrad"},
    "adadelta": {"type": "AdaDelta", "momentum": 0.5},
    "rmsprop": {"type": "RMSProp", "rms_decay": 0.9},
    "adam": {"type": "Adam", "momentum": 0.5, "momentum2": 0.555},
}
PERCEPTRON = ZooModel(
    "Perceptron",
    Design(
        **{**MNIST, "scale": 1 / 255},
        filler="xavier",
        batch_size=10,
        activation="sigmoid",
        cost="softmax",
    ),
    _perceptron,
    {"type": "SGD", **_EPOCHS, "average_loss": 1000},
    {name: {**rule, **_EPOCHS, "average_loss": 1000} for name, rule in _PERCEPTRON_RULES.items()},
)


def _alexnet(net: Stack, design: Design) -> str:
    lifted: dict[str, Any] = {"bias_filler": {"value": design.bias}} if design.bias else {}
    halved = {"group": 2, **lifted}
    # The paper's alpha of 0.0001 multiplies the sum of five squares, and Caffe's their mean.
    lrn = {"local_size": 5, "alpha": 0.0005, "beta": 0.75, "k": 2}
    blob = _activate(net, design, net.convolution("conv1", "data", net.width(96), 11, 4, 0))
    blob = net.max_pool("pool1", net.add("LRN", "norm1", [blob], lrn_param=lrn), 3)
    blob = _activate(net, design, net.convolution("conv2", blob, net.width(256), 5, **halved))
    blob = net.max_pool("pool2", net.add("LRN", "norm2", [blob], lrn_param=lrn), 3)
    blob = _activate(net, design, net.convolution("conv3", blob, net.width(384), 3))
    blob = _activate(net, design, net.convolution("conv4", blob, net.width(384), 3, **halved))
    blob = _activate(net, design, net.convolution("conv5", blob, net.width(256), 3, **halved))
    blob = net.max_pool("pool5", blob, 3)
    for name in "fc6", "fc7":
        blob = _activate(net, design, net.dense(name, blob, net.width(4096), **lifted))
        blob = net.dropout(blob, design.dropout or 0)
    return net.dense("fc8", blob, design.classes)


ALEXNET = ZooModel(
    "AlexNet",
    Design(
        **IMAGENET,
        input_size=(3, 227, 227),
        filler="gaussian:std=0.01",
        batch_size=128,
        activation="relu",
        bias=1,
        dropout=0.5,
    ),
    _alexnet,
    {
        **_MOMENTUM,
        **cuts(0.01, 0.1, 250_000, 500_000, 750_000),
        **schedule(900_000, 10_000, 50_000),
    },
)
