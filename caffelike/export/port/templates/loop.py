"""The training loop, with Caffe's order of events and its log."""

import argparse
import os
import random
import signal
import sys
import time
from collections import defaultdict, deque
from datetime import datetime
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from caffelike.export.port.templates.settings import (
    AVERAGE_LOSS,
    BASE_LR,
    CLIP_GRADIENTS,
    DISPLAY,
    HERE,
    ITER_SIZE,
    L1_DECAY,
    LR_POLICY,
    MAX_ITER,
    MILESTONES,
    MULTIPLIERS,
    NET_NAME,
    SEED,
    SNAPSHOT,
    SNAPSHOT_AFTER_TRAIN,
    SNAPSHOT_PREFIX,
    TEST_COMPUTE_LOSS,
    TEST_INITIALIZATION,
    TEST_INTERVAL,
    TESTS,
    USE_GPU,
    WEIGHT_DECAY,
    Batches,
    Net,
    Output,
    build_net,
    fill_weights,
    make_optimizer,
    rate_factor,
    train_batches,
    train_outputs,
)


def parameter_groups(net: Net) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for name, weight in net.named_parameters():
        lr_mult, decay_mult = MULTIPLIERS.get(name, (1, 1))
        weight.requires_grad_(lr_mult != 0)
        if lr_mult != 0:
            # As in Caffe, a weight that gets no gradient still decays.
            weight.grad = torch.zeros_like(weight)
            groups[lr_mult, decay_mult].append(weight)
    return [
        {
            "params": weights,
            "lr": BASE_LR * lr_mult,
            "weight_decay": WEIGHT_DECAY * decay_mult,
            "l1_decay": L1_DECAY * decay_mult,
        }
        for (lr_mult, decay_mult), weights in groups.items()
    ]


def write_log(origin: str, text: str) -> None:
    """In glog's format, with the place in Caffe's source that log readers expect."""
    now = datetime.now().astimezone()
    print(f"I{now:%m%d %H:%M:%S.%f} {os.getpid():5} {origin}] {text}", file=sys.stderr)


def log_outputs(origin: str, phase: str, outputs: list[Output]) -> None:
    numbers = count()
    for name, tensor, weight in outputs:
        for value in tensor.flatten().tolist() if name is not None else []:
            text = f"    {phase} net output #{next(numbers)}: {name} = {value:g}"
            share = f" (* {weight:g} = {weight * value:g} loss)" if weight else ""
            write_log(origin, text + share)


def total_loss(outputs: list[Output]) -> Tensor:
    terms = (weight * tensor.sum() for _, tensor, weight in outputs if weight)
    return sum(terms, torch.zeros(()))


def is_due(iteration: int, interval: int) -> bool:
    return interval > 0 and iteration % interval == 0


def save_new(content: Any, path: Path) -> None:
    """A file that is in the way becomes a numbered backup. Links and devices are kept."""
    if path.exists() and not path.is_file():
        with path.open("wb") as file:
            torch.save(content, file)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(f"{path}.{os.getpid()}.part")
    torch.save(content, draft)
    if path.exists():
        backups = (Path(f"{path}.bak{number}") for number in count(1))
        path.rename(next(backup for backup in backups if not backup.exists()))
    draft.rename(path)


class Solver:
    def __init__(self, net: Net, device: torch.device):
        self.net, self.device = net.to(device).train(), device
        self.optimizer = make_optimizer(parameter_groups(net))
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, rate_factor)
        self.batches = train_batches()
        # Each test goes on in its data where the last one stopped.
        self.test_batches = [test.batches() for test in TESTS]
        self.losses: deque[float] = deque(maxlen=AVERAGE_LOSS)
        self.iteration, self.stopping = 0, False

    def solve(self, max_iter: int) -> None:
        write_log("solver.cpp:272", f"Solving {NET_NAME}")
        write_log("solver.cpp:273", f"Learning Rate Policy: {LR_POLICY}")
        self.last_display = self.iteration, time.perf_counter()
        while self.iteration < max_iter and not self.stopping:
            if self.iteration > 0 or TEST_INITIALIZATION:
                self.test_if_due()
            self.step()
            if is_due(self.iteration, SNAPSHOT):
                self.snapshot()
        if SNAPSHOT_AFTER_TRAIN and not is_due(self.iteration, SNAPSHOT):
            self.snapshot()
        if self.stopping:
            write_log("solver.cpp:294", "Optimization stopped early.")
            return
        if is_due(self.iteration, DISPLAY):
            with torch.no_grad():
                outputs = train_outputs(self.net, *self.take(self.batches))
            self.losses.append(total_loss(outputs).item())
            self.say("solver.cpp:310", f"loss = {fmean(self.losses):g}")
        self.test_if_due()
        write_log("solver.cpp:315", "Optimization Done.")

    def step(self) -> None:
        self.optimizer.zero_grad(set_to_none=False)
        losses = []
        for _ in range(ITER_SIZE):
            outputs = train_outputs(self.net, *self.take(self.batches))
            loss = total_loss(outputs)
            if loss.requires_grad:
                loss.backward()
            losses.append(loss.item())
        self.losses.append(fmean(losses))
        if is_due(self.iteration, DISPLAY):
            self.display(outputs)
        if self.iteration in MILESTONES:
            cuts = MILESTONES.index(self.iteration) + 1
            text = f"MultiStep Status: Iteration {self.iteration}, step = {cuts}"
            write_log("sgd_solver.cpp:46", text)
        if is_due(self.iteration, DISPLAY):
            rate = BASE_LR * rate_factor(self.iteration)
            self.say("sgd_solver.cpp:105", f"lr = {rate:g}")
        self.prepare_gradients()
        self.optimizer.step()
        self.scheduler.step()
        self.iteration += 1

    @torch.no_grad()
    def prepare_gradients(self) -> None:
        """Caffe clips the sum over the passes, and only then makes it their mean."""
        groups, factor = self.optimizer.param_groups, 1 / ITER_SIZE
        if CLIP_GRADIENTS is not None:
            gradients = [weight.grad for group in groups for weight in group["params"]]
            norm = sum(g.double().square().sum().item() for g in gradients) ** 0.5
            if norm > CLIP_GRADIENTS:
                factor *= CLIP_GRADIENTS / norm
                write_log(
                    "sgd_solver.cpp:92",
                    f"Gradient clipping: scaling down gradients (L2 norm {norm:g} > "
                    f"{CLIP_GRADIENTS:g}) by scale factor {CLIP_GRADIENTS / norm:g}",
                )
        for group in groups:
            for weight in group["params"]:
                if factor != 1:
                    weight.grad *= factor
                if group["l1_decay"]:
                    weight.grad += group["l1_decay"] * weight.sign()

    @torch.no_grad()
    def test_if_due(self) -> None:
        if not is_due(self.iteration, TEST_INTERVAL):
            return
        self.net.eval()
        for index, test in enumerate(TESTS):
            self.say("solver.cpp:330", f"Testing net (#{index})")
            passes = [
                test.outputs(self.net, *self.take(self.test_batches[index]))
                for _ in range(test.iterations)
            ]
            means = [
                same[0]._replace(value=torch.stack([o.value for o in same]).mean(0))
                for same in zip(*passes, strict=True)
            ]
            if TEST_COMPUTE_LOSS:
                write_log("solver.cpp:384", f"Test loss: {total_loss(means).item():g}")
            log_outputs("solver.cpp:397", "Test", means)
        self.net.train()

    def take(self, batches: Batches) -> list[Tensor]:
        return [tensor.to(self.device) for tensor in next(batches)]

    def say(self, origin: str, text: str) -> None:
        write_log(origin, f"Iteration {self.iteration}, {text}")

    def display(self, outputs: list[Output]) -> None:
        (last, then), now = self.last_display, time.perf_counter()
        self.last_display = self.iteration, now
        pace = f"{(self.iteration - last) / (now - then):g} iter/s, {now - then:g}s"
        text = f"({pace}/{DISPLAY} iters), loss = {fmean(self.losses):g}"
        write_log("solver.cpp:218", f"Iteration {self.iteration} {text}")
        log_outputs("solver.cpp:237", "Train", outputs)

    def snapshot(self) -> None:
        stem = f"{SNAPSHOT_PREFIX}_iter_{self.iteration}"
        write_log("solver.cpp:447", f"Snapshotting to {stem}.pt and {stem}.state")
        save_new(self.net.state_dict(), Path(f"{stem}.pt"))
        state = {
            "iteration": self.iteration,
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict(),
        }
        save_new(state, Path(f"{stem}.state"))

    def restore(self, path: Path) -> None:
        """As in Caffe, the data starts again."""
        weights = torch.load(path.with_suffix(".pt"), self.device, weights_only=True)
        state = torch.load(path.with_suffix(".state"), self.device, weights_only=True)
        self.net.load_state_dict(weights)
        self.optimizer.load_state_dict(state["optimizer"])
        self.scheduler.load_state_dict(state["scheduler"])
        self.iteration = state["iteration"]

    def stop(self, *_: Any) -> None:
        """End after this iteration. A second Ctrl-C ends at once."""
        self.stopping = True
        signal.signal(signal.SIGINT, signal.default_int_handler)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--weights", type=Path, default=HERE / "weights.pt")
    start.add_argument("--fill", action="store_true", help="draw new first weights")
    start.add_argument("--snapshot", type=Path, help="go on from this .state file")
    parser.add_argument("--max-iter", type=int, default=MAX_ITER)
    parser.add_argument("--seed", type=int, default=SEED)
    has_gpu = USE_GPU and torch.cuda.is_available()
    parser.add_argument("--device", default="cuda" if has_gpu else "cpu")
    flags = parser.parse_args()

    random.seed(flags.seed)
    torch.manual_seed(random.getrandbits(63))
    torch.backends.cudnn.allow_tf32 = False  # Caffe computes in full float32.
    net = build_net()
    net.load_state_dict(torch.load(flags.weights, "cpu", weights_only=True))
    if flags.fill:
        fill_weights(net)
    solver = Solver(net, torch.device(flags.device))
    if flags.snapshot:
        solver.restore(flags.snapshot)
    signal.signal(signal.SIGINT, solver.stop)
    solver.solve(flags.max_iter)
