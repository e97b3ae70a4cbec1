"""A port's train.py. Each port has its own constants, and its own bodies for the first functions.

These name in their errors what only those bodies import.
"""

# ruff: noqa: SIM102

import argparse
import random
from bisect import bisect_right
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from caffelike.export.port.templates import utils
from caffelike.export.port.templates.dataloader import Batches
from caffelike.nn.optim import CaffeOptimizer, clip_gradients_

Net = torch.nn.Module
# A port keeps only the branches that its solver takes, so these are not in it.
HAS_TESTS = HAS_BATCH_NORM = TEST_COMPUTE_LOSS = SNAPSHOT_AFTER_TRAIN = True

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
ITER_SIZE = 1
CLIP_GRADIENTS = 0.0
# (lr_mult, decay_mult), where they are not both 1.
MULTIPLIERS: dict[str, tuple[float, float]] = {}

# An interval of 0 means never.
DISPLAY = 0
AVERAGE_LOSS = 1
TEST_INTERVAL = 0
TEST_INITIALIZATION = True
SNAPSHOT = 0
SNAPSHOT_PREFIX = HERE / "snapshots" / "net"


def train_batches() -> Batches:
    raise NotImplementedError(partial)


def train_outputs(net: Net, *batch: Tensor) -> list[utils.Output]:
    raise NotImplementedError


def make_tests() -> list[utils.Test]:
    raise NotImplementedError


def fill_weights(net: Net) -> None:
    raise NotImplementedError


def make_optimizer(net: Net) -> CaffeOptimizer:
    raise NotImplementedError


def lr_factor(iteration: int) -> float:
    raise NotImplementedError(bisect_right)


def prepare_gradients(net: Net) -> None:
    gradients = [weight.grad for weight in net.parameters() if weight.grad is not None]
    if CLIP_GRADIENTS >= 0:
        utils.log_clipping(clip_gradients_(gradients, CLIP_GRADIENTS).item(), CLIP_GRADIENTS)
    if ITER_SIZE > 1:
        for gradient in gradients:
            gradient /= ITER_SIZE


def take(batches: Batches, device: str) -> list[Tensor]:
    return [tensor.to(device) for tensor in next(batches)]


@torch.no_grad()
def run_tests(net: Net, tests: list[utils.Test], iteration: int, device: str) -> None:
    """Each test goes on in its data where it stopped the last time."""
    net.eval()
    for index, (outputs, batches, iterations) in enumerate(tests):
        utils.write_log("solver.cpp:330", f"Iteration {iteration}, Testing net (#{index})")
        passes = [outputs(net, *take(batches, device)) for _ in range(iterations)]
        means = utils.mean_outputs(passes)
        if TEST_COMPUTE_LOSS:
            utils.write_log("solver.cpp:384", f"Test loss: {utils.total_loss(means).item():g}")
        utils.log_outputs("Test", means)
    net.train()


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--weights", type=Path, default=HERE / "weights.pt")
    start.add_argument("--fill", action="store_true", help="draw new first weights")
    start.add_argument("--snapshot", type=Path, help="go on from this .state file")
    parser.add_argument("--max-iter", type=int, default=MAX_ITER)
    parser.add_argument("--seed", type=int, default=SEED)
    has_gpu = USE_GPU and torch.cuda.is_available()
    parser.add_argument("--device", default="cuda" if has_gpu else "cpu")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    random.seed(args.seed)
    torch.manual_seed(random.getrandbits(63))
    torch.backends.cudnn.allow_tf32 = False  # Caffe computes in full float32.

    net = Net()
    if HAS_BATCH_NORM:
        utils.average_as_caffe(net)
    net.load_state_dict(torch.load(args.weights, "cpu", weights_only=True))
    if args.fill:
        fill_weights(net)
    net.to(args.device).train()
    optimizer = make_optimizer(net)
    scheduler = LambdaLR(optimizer, lr_factor)
    state = net, optimizer, scheduler
    iteration = utils.load_snapshot(args.snapshot, *state) if args.snapshot else 0
    batches = train_batches()
    if HAS_TESTS:
        tests = make_tests()
    stop = utils.StopSignal()
    log = utils.TrainingLog(NET_NAME, LR_POLICY, DISPLAY, AVERAGE_LOSS, iteration)

    while iteration < args.max_iter and not stop.received:
        if HAS_TESTS:
            if utils.is_due(iteration, TEST_INTERVAL) and (iteration > 0 or TEST_INITIALIZATION):
                run_tests(net, tests, iteration, args.device)
        optimizer.zero_grad()
        if ITER_SIZE > 1:
            losses = []
            for _ in range(ITER_SIZE):
                outputs = train_outputs(net, *take(batches, args.device))
                loss = utils.total_loss(outputs)
                loss.backward()
                losses.append(loss.item())
            log.loss(iteration, sum(losses) / ITER_SIZE, outputs)
        else:
            outputs = train_outputs(net, *take(batches, args.device))
            loss = utils.total_loss(outputs)
            loss.backward()
            log.loss(iteration, loss.item(), outputs)
        if MILESTONES:
            utils.log_milestone(iteration, MILESTONES)
        log.learning_rate(iteration, BASE_LR * lr_factor(iteration))
        if ITER_SIZE > 1 or CLIP_GRADIENTS >= 0:
            prepare_gradients(net)
        optimizer.step()
        scheduler.step()
        iteration += 1
        if utils.is_due(iteration, SNAPSHOT):
            utils.save_snapshot(SNAPSHOT_PREFIX, iteration, *state)

    if SNAPSHOT_AFTER_TRAIN:
        if not utils.is_due(iteration, SNAPSHOT):
            utils.save_snapshot(SNAPSHOT_PREFIX, iteration, *state)
    else:
        if stop.received and not utils.is_due(iteration, SNAPSHOT):
            utils.save_snapshot(SNAPSHOT_PREFIX, iteration, *state)
    stop.exit_if_received()
    if utils.is_due(iteration, DISPLAY):
        with torch.no_grad():
            log.final_loss(iteration, train_outputs(net, *take(batches, args.device)))
    if HAS_TESTS:
        if utils.is_due(iteration, TEST_INTERVAL):
            run_tests(net, tests, iteration, args.device)
    utils.write_log("solver.cpp:315", "Optimization Done.")
