"""A port's utils.py: Caffe's log, snapshots and signals, and the fillers that nn.init lacks."""

import math
import os
import signal
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class Output(NamedTuple):
    """A blob that is logged, if it has a name, or that counts towards the loss."""

    name: str | None
    value: Tensor
    loss_weight: float = 0


class Test(NamedTuple):
    outputs: Callable[..., list[Output]]
    batches: Iterator[Sequence[Tensor]]
    iterations: int


def total_loss(outputs: list[Output]) -> Tensor:
    terms = (weight * tensor.sum() for _, tensor, weight in outputs if weight)
    return sum(terms, torch.zeros((), requires_grad=True))


def mean_outputs(passes: list[list[Output]]) -> list[Output]:
    return [
        same[0]._replace(value=torch.stack([output.value for output in same]).mean(0))
        for same in zip(*passes, strict=True)
    ]


def is_due(iteration: int, interval: int) -> bool:
    return interval > 0 and iteration % interval == 0


def parameter_groups(
    net: nn.Module, lr: float, weight_decay: float, multipliers: Mapping[str, tuple[float, float]]
) -> list[dict[str, Any]]:
    """Also freezes the weights whose lr_mult is 0."""
    groups = defaultdict(list)
    for name, weight in net.named_parameters():
        lr_mult, decay_mult = multipliers.get(name, (1, 1))
        weight.requires_grad_(lr_mult != 0)
        if weight.requires_grad:
            groups[lr_mult, decay_mult].append(weight)
    return [
        {"params": weights, "lr": lr * lr_mult, "weight_decay": weight_decay * decay_mult}
        for (lr_mult, decay_mult), weights in groups.items()
    ]


def average_as_caffe(net: nn.Module) -> None:
    """Make the running statistics weighted means of the batches' from the first on.

    torch's start from made-up values, which fade only slowly at so low a momentum.
    """

    def hook(norm: Any, inputs: Any) -> None:
        if norm.training:
            batches = int(norm.num_batches_tracked) + 1
            norm.momentum = momenta[norm] / (1 - (1 - momenta[norm]) ** batches)

    momenta: dict[nn.Module, float] = {}
    for module in net.modules():
        if hasattr(module, "num_batches_tracked") and (momentum := getattr(module, "momentum", 0)):
            momenta[module] = momentum
            module.register_forward_pre_hook(hook)


def write_log(origin: str, text: str) -> None:
    """In glog's format, with the place in Caffe's source that log readers expect."""
    now = datetime.now().astimezone()
    print(f"I{now:%m%d %H:%M:%S.%f} {os.getpid():5} {origin}] {text}", file=sys.stderr)


def log_outputs(phase: str, outputs: list[Output]) -> None:
    numbers, origin = count(), "solver.cpp:237" if phase == "Train" else "solver.cpp:397"
    for name, tensor, weight in outputs:
        for value in tensor.flatten().tolist() if name is not None else []:
            text = f"    {phase} net output #{next(numbers)}: {name} = {value:g}"
            share = f" (* {weight:g} = {weight * value:g} loss)" if weight else ""
            write_log(origin, text + share)


def log_milestone(iteration: int, milestones: list[int]) -> None:
    if iteration in milestones:
        step = milestones.index(iteration) + 1
        write_log("sgd_solver.cpp:46", f"MultiStep Status: Iteration {iteration}, step = {step}")


def log_clipping(norm: float, limit: float) -> None:
    if norm > limit:
        text = f"scaling down gradients (L2 norm {norm:g} > {limit:g}) by scale factor"
        write_log("sgd_solver.cpp:92", f"Gradient clipping: {text} {limit / norm:g}")


def exit_diverged(cause: str) -> NoReturn:
    print(f"{cause}, so training stops and these weights are not saved", file=sys.stderr)
    sys.exit(3)


class TrainingLog:
    """Logs every `display` iterations, and ends the run at a loss that is not finite."""

    def __init__(self, name: str, policy: str, display: int, average_loss: int, start: int):
        self.display = display
        self.losses: deque[float] = deque(maxlen=average_loss)
        self.last_display = start, time.perf_counter()
        write_log("solver.cpp:272", f"Solving {name}")
        write_log("solver.cpp:273", f"Learning Rate Policy: {policy}")

    def add(self, iteration: int, loss: float) -> None:
        if not math.isfinite(loss):
            exit_diverged(f"The loss is {loss} at iteration {iteration}")
        self.losses.append(loss)

    def loss(self, iteration: int, loss: float, outputs: list[Output]) -> None:
        self.add(iteration, loss)
        if is_due(iteration, self.display):
            (last, then), now = self.last_display, time.perf_counter()
            self.last_display = iteration, now
            pace = f"{(iteration - last) / (now - then):g} iter/s, {now - then:g}s"
            text = f"({pace}/{self.display} iters), loss = {fmean(self.losses):g}"
            write_log("solver.cpp:218", f"Iteration {iteration} {text}")
            log_outputs("Train", outputs)

    def learning_rate(self, iteration: int, lr: float) -> None:
        if is_due(iteration, self.display):
            write_log("sgd_solver.cpp:105", f"Iteration {iteration}, lr = {lr:g}")

    def final_loss(self, iteration: int, outputs: list[Output]) -> None:
        self.add(iteration, total_loss(outputs).item())
        write_log("solver.cpp:310", f"Iteration {iteration}, loss = {fmean(self.losses):g}")


class StopSignal:
    """Notes Ctrl-C or SIGTERM, so that the loop can end in good order. A second acts at once."""

    def __init__(self) -> None:
        self.received = 0
        signal.signal(signal.SIGINT, self.receive)
        signal.signal(signal.SIGTERM, self.receive)

    def receive(self, number: int, frame: object) -> None:
        self.received = number
        signal.signal(number, signal.SIG_DFL)

    def exit_if_received(self) -> None:
        if self.received:
            write_log("solver.cpp:294", "Optimization stopped early.")
            sys.exit(0 if self.received == signal.SIGINT else 128 + self.received)


def save_new(content: Any, path: Path) -> None:
    """A file that is in the way becomes a numbered backup. Links and devices are kept."""
    if path.exists() and not path.is_file():
        with path.open("wb") as file:
            torch.save(content, file)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    torch.save(content, draft)
    if path.exists():
        backups = (Path(f"{path}.bak{number}") for number in count(1))
        path.rename(next(backup for backup in backups if not backup.exists()))
    draft.rename(path)


def save_snapshot(
    prefix: Path, iteration: int, net: nn.Module, optimizer: Optimizer, scheduler: LRScheduler
) -> None:
    if not all(weight.isfinite().all() for weight in net.state_dict().values()):
        exit_diverged(f"The weights are not finite at iteration {iteration}")
    stem = f"{prefix}_iter_{iteration}"
    write_log("solver.cpp:447", f"Snapshotting to {stem}.pt and {stem}.state")
    save_new(net.state_dict(), Path(f"{stem}.pt"))
    state = {"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
    save_new({"iteration": iteration, **state}, Path(f"{stem}.state"))


def load_snapshot(path: Path, net: nn.Module, optimizer: Optimizer, scheduler: LRScheduler) -> int:
    """Return its iteration. As in Caffe, the data starts again."""
    state = torch.load(path.with_suffix(".state"), "cpu", weights_only=True)
    if optimizer.defaults.keys() - state["optimizer"]["param_groups"][0].keys():
        sys.exit(f"{path} is of another optimizer; --weights can start from its .pt file")
    net.load_state_dict(torch.load(path.with_suffix(".pt"), "cpu", weights_only=True))
    optimizer.load_state_dict(state["optimizer"])
    scheduler.load_state_dict(state["scheduler"])
    return int(state["iteration"])


def fan_of(weight: Tensor, mode: str) -> float:
    weight = torch.atleast_1d(weight)
    fan_in = weight.numel() / len(weight)
    fan_out = weight.numel() / math.prod(weight.shape[1:2])
    return {"FAN_IN": fan_in, "FAN_OUT": fan_out}.get(mode, (fan_in + fan_out) / 2)


def xavier_(weight: Tensor, mode: str = "FAN_IN") -> None:
    """Unlike torch's, Caffe's goes by the fan-in alone, unless told otherwise."""
    bound = math.sqrt(3 / fan_of(weight, mode))
    weight.uniform_(-bound, bound)


def msra_(weight: Tensor, mode: str = "FAN_IN") -> None:
    weight.normal_(0, math.sqrt(2 / fan_of(weight, mode)))


def sparse_normal_(weight: Tensor, mean: float, std: float, sparse: int) -> None:
    weight.normal_(mean, std).mul_(torch.rand_like(weight) < sparse / len(weight))


def positive_unitball_(weight: Tensor) -> None:
    weight = torch.atleast_1d(weight)
    rows = torch.rand(len(weight), weight[0].numel())
    weight.copy_((rows / rows.sum(1, keepdim=True)).reshape(weight.shape))


def bilinear_(weight: Tensor) -> None:
    size = weight.shape[-1]
    ramp = 1 - (torch.arange(size) - (size - 1) / 2).abs() / math.ceil(size / 2)
    weight.copy_(torch.outer(ramp, ramp))
