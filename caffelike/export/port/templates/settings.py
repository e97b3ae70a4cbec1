"""The head of train.py. Each port puts its own definitions in the place of these."""

from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Net = nn.Module

HERE = Path(__file__).resolve().parent
# The folder from which Caffe ran, where the data's paths start.
ROOT = HERE
NET_NAME = ""
SEED: int | None = None
USE_GPU = True

MAX_ITER = 0
BASE_LR = 0.01
LR_POLICY = "fixed"
MILESTONES: list[int] = []
WEIGHT_DECAY = 0.0
L1_DECAY = 0.0
ITER_SIZE = 1
CLIP_GRADIENTS: float | None = None
# (lr_mult, decay_mult), where they are not both 1.
MULTIPLIERS: dict[str, tuple[float, float]] = {}

# An interval of 0 means never.
DISPLAY = 0
AVERAGE_LOSS = 1
TEST_INTERVAL = 0
TEST_INITIALIZATION = True
TEST_COMPUTE_LOSS = False
SNAPSHOT = 0
SNAPSHOT_AFTER_TRAIN = True
SNAPSHOT_PREFIX = HERE / "snapshots" / "net"

Batches = Iterator[Sequence[Tensor]]


class Output(NamedTuple):
    """A blob that is logged, if it has a name, or that counts towards the loss."""

    name: str | None
    value: Tensor
    loss_weight: float = 0


class Test(NamedTuple):
    outputs: Callable[..., list[Output]]
    batches: Callable[[], Batches]
    iterations: int


def build_net() -> Net:
    return Net()


def fill_weights(net: Net) -> None:
    pass


def train_batches() -> Batches:
    return repeat([])


def train_outputs(net: Net, *batch: Tensor) -> list[Output]:
    return []


TESTS: list[Test] = []


def make_optimizer(groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    return torch.optim.SGD(groups)


def rate_factor(iteration: int) -> float:
    return 1
