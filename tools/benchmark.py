"""Time training in caffelike, in a plain PyTorch loop and, given CAFFE_PREFIX, in real Caffe.

    CAFFE_PREFIX=/path/to/caffe python -m tools.benchmark [WORKLOAD...]

The programs take turns, so that a busy machine slows all. Times are read from their logs: a run
has a test pass and an interval of training to warm up, and then one of each that counts.
"""

import os
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import click
import numpy as np
import torch

from caffelike.api import load_graph
from caffelike.data import datum
from caffelike.data.database import write_database
from caffelike.devices import describe_device
from caffelike.runtime import true_float32
from tools.measuring import CAFFELIKE, Run, moment, run


@dataclass(frozen=True)
class Workload:
    stored: tuple[int, int, int]  # The shape of the database's images.
    # The batch size, and the iterations in an interval.
    on_cpu: tuple[int, int]
    on_gpu: tuple[int, int]
    zoo_flags: str = ""


WORKLOADS = {
    "lenet": Workload((1, 28, 28), (64, 80), (64, 1000)),
    "perceptron": Workload((1, 28, 28), (10, 4000), (10, 2000), "--cost softmax"),
    "alexnet": Workload((3, 256, 256), (32, 2), (128, 30)),
    "wrn-16-4": Workload((3, 32, 32), (32, 3), (128, 100)),
    "resnet-50": Workload((3, 256, 256), (8, 2), (32, 20)),
}
SOLVER = {
    "type": "SGD", "base_lr": 1e-4, "lr_policy": "fixed", "momentum": 0.9, "weight_decay": 5e-4,
    "iter_size": 1, "test_initialization": True, "snapshot": 0, "snapshot_after_train": False,
    "random_seed": 1, "solver_mode": "CPU",
}  # fmt: skip


@dataclass(frozen=True)
class Timing:
    """Seconds for a training iteration, for a test batch, and up to the first test."""

    iteration: float
    test: float
    start: float
    megabytes: float

    @classmethod
    def of(cls, done: Run, iterations: int) -> "Timing":
        warm, last = (moment(done.log, rf"Iteration {n * iterations} \(") for n in (1, 2))
        test = moment(done.log, "Test net output", -1) - moment(done.log, "Testing net", -1)
        start = moment(done.log, "Testing net") - done.started
        return cls((last - warm) / iterations, test / iterations, start, done.megabytes)


def prepare(name: str, folder: Path, batch: int, iterations: int) -> float:
    """Write random images, the net and its solver. Return an iteration's multiplies and adds."""
    workload, random = WORKLOADS[name], np.random.default_rng(0)
    records = (
        (b"%08d" % index, datum.encode(random.integers(256, size=workload.stored, dtype="u1"), 3))
        for index in range(47_040_000 // np.prod(workload.stored))  # As many pixels as MNIST.
    )
    write_database(str(folder / "images"), records, "lmdb")
    end = 2 * iterations + 1
    fields = {"display": iterations, "test_iter": iterations, "max_iter": end, "test_interval": end}
    flags = f"--train images --test images --backend lmdb --mean 128 {workload.zoo_flags}"
    flags += f" --batch-size {batch} --test-batch-size {batch}"
    settings = [f"--set={field}={value}" for field, value in (SOLVER | fields).items()]
    run([*CAFFELIKE, "zoo", name, "-o", ".", *flags.split(), *settings], folder)
    forward = [
        step.layer.flops([b.shape for b in step.bottoms], [t.shape for t in step.tops])
        for step in load_graph(folder / "deploy.prototxt", "TEST").steps
        if step.spec.type in ("Convolution", "InnerProduct")
    ]
    return batch * (3 * sum(forward) - forward[0])  # The first layer passes no gradient down.


def multiply_rate(device: torch.device) -> float:
    """Float32 operations per second, in the best of some large matrix products."""
    size = 8192 if device.type == "cuda" else 2048
    matrix, seconds = torch.randn(size, size, device=device), []
    # Also as a 1 x 1 convolution: on AMD's processors, torch's BLAS leaves AVX-512 unused.
    pixels, filters = matrix.view(1, -1, 32, size).permute(0, 3, 1, 2), matrix[:, :, None, None]
    products = [lambda: matrix @ matrix, lambda: torch.conv2d(pixels, filters)]
    with true_float32():
        for product in products * 6:
            start = time.perf_counter()
            product()[0, 0].sum().item()
            seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def measure(
    programs: dict[str, list[object]], folder: Path, iterations: int, rounds: int
) -> dict[str, list[Timing]]:
    """Caffe tries each thread count in the first round, and keeps its best."""
    cores = os.cpu_count() or 1
    counts = sorted({cores} | {2**power for power in range(cores.bit_length())})
    timings: dict[str, list[Timing]] = defaultdict(list)
    for _ in range(rounds):
        for title, command in programs.items():
            tried = {
                threads: Timing.of(run(command, folder, OPENBLAS_NUM_THREADS=threads), iterations)
                for threads in (counts if title == "Caffe" else [1])
            }
            best = min(tried, key=lambda threads: tried[threads].iteration)
            counts = [best] if title == "Caffe" else counts
            timings[title].append(tried[best])
    return timings


def report(name: str, timings: dict[str, list[Timing]], least_seconds: float) -> None:
    peer = next(iter(timings.values()))
    for title, rounds in timings.items():
        pairs = list(zip(peer, rounds, strict=True))
        train = [theirs.iteration / ours.iteration for theirs, ours in pairs]
        seconds = median(timing.iteration for timing in rounds)
        cells = [
            name,
            title,
            f"{1000 * seconds:.4g}",
            f"{median(train):.2f} ({min(train):.2f} to {max(train):.2f})",
            f"{median(theirs.test / ours.test for theirs, ours in pairs):.2f}",
            f"{median(timing.megabytes for timing in rounds):.0f}",
            f"{median(timing.start for timing in rounds):.1f}",
            f"{least_seconds / seconds:.0%}",
        ]
        print("|", " | ".join(cells), "|", flush=True)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--caffe-prefix", envvar="CAFFE_PREFIX", type=Path)
@click.option("--rounds", default=3)
@click.option("--device", default="cpu")
@click.option("--precision", default="float32")
@click.option("--also", multiple=True, metavar="FLAGS", help="Time caffelike with these flags too.")
def main(
    names: tuple[str, ...],
    caffe_prefix: Path | None,
    rounds: int,
    device: str,
    precision: str,
    also: tuple[str, ...],
) -> None:
    place, train = torch.device(device), ["train", "-solver", "solver.prototxt"]
    rate = multiply_rate(place)
    print(f"torch {torch.__version__} on {describe_device(place)}: {rate / 1e9:.0f} GFLOPS\n")
    print("| Net | Program | ms | Training | Test pass | Peak MB | Start, s | Of GFLOPS |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name in names or WORKLOADS:
        workload = WORKLOADS[name]
        batch, iterations = workload.on_cpu if place.type == "cpu" else workload.on_gpu
        programs: dict[str, list[object]] = {}
        if caffe_prefix and place.type == "cpu":
            programs["Caffe"] = [caffe_prefix.resolve() / "bin" / "caffe", *train]
        plain = [sys.executable, "-m", "tools.plain_loops"]
        programs["plain PyTorch"] = [*plain, name, batch, iterations, device, precision]
        for flags in ("", *also):
            command = [*CAFFELIKE, *train, "--device", device, "--precision", precision]
            programs[f"caffelike {flags}".strip()] = [*command, *flags.split()]
        with tempfile.TemporaryDirectory() as folder:
            operations = prepare(name, Path(folder), batch, iterations)
            report(name, measure(programs, Path(folder), iterations, rounds), operations / rate)


if __name__ == "__main__":
    main()
