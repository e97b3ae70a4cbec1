"""What a user can choose about a model, and what a family of models must say about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from caffelike.experiments.zoo.stack import Stack
from caffelike.formats.blobs import Shape

Fields = Mapping[str, Any]


@dataclass(frozen=True)
class Design:
    """A family's published values. None marks a choice that it does not offer."""

    classes: int
    input_size: Shape
    filler: str
    batch_size: int
    test_batch_size: int
    train: str
    test: str
    # Of the test source if it is there, and else of the published set.
    test_images: int
    backend: str = "lmdb"
    mean: str = ""
    scale: float = 1
    mirror: bool = False
    crop: bool = False
    # What images from a list are resized to before they are cropped.
    resize: Shape = ()
    width_scale: float = 1
    activation: str | None = None
    bias: float | None = None
    cost: str | None = None
    dropout: float | None = None
    shortcut: str | None = None
    stem: str | None = None


@dataclass(frozen=True)
class ZooModel:
    title: str
    design: Design
    # Adds the layers from the blob `data` to the scores, and returns their name.
    body: Callable[[Stack, Design], str]
    solver: Fields
    # The solvers of a published comparison of update rules, by name.
    rules: Mapping[str, Fields] = field(default_factory=dict)


MNIST: Fields = {
    "classes": 10,
    "input_size": (1, 28, 28),
    "train": "data/mnist/train_lmdb",
    "test": "data/mnist/test_lmdb",
    "test_images": 10_000,
    "test_batch_size": 100,
    "scale": 1 / 256,
}
CIFAR: Fields = {
    "classes": 10,
    "input_size": (3, 32, 32),
    "train": "data/cifar10/cifar10_train_lmdb",
    "test": "data/cifar10/cifar10_test_lmdb",
    "test_images": 10_000,
    "test_batch_size": 100,
    "mean": "128",
    "scale": 1 / 64,
    "mirror": True,
    "crop": True,
}
IMAGENET: Fields = {
    "classes": 1000,
    "train": "data/imagenet/train_lmdb",
    "test": "data/imagenet/val_lmdb",
    "test_images": 50_000,
    "test_batch_size": 50,
    "mean": "104,117,123",
    "mirror": True,
    "crop": True,
    "resize": (256, 256),
}


def schedule(iterations: int, test_interval: int, snapshot: int, display: int = 100) -> Fields:
    return {
        "max_iter": iterations,
        "test_interval": test_interval,
        "snapshot": snapshot,
        "display": display,
    }


def cuts(rate: float, gamma: float, *iterations: int) -> Fields:
    return {"base_lr": rate, "lr_policy": "multistep", "gamma": gamma, "stepvalue": iterations}
