"""Time training in caffelike, in a plain PyTorch loop and, given CAFFE_PREFIX, in real Caffe.

    CAFFE_PREFIX=/path/to/caffe python -m tools.benchmark [WORKLOAD...]

The programs take turns, so that a busy machine slows all. Times are read from their logs: a run
has a test pass and an interval of training to warm up, and then one of each that counts.
Raw images are in an LMDB or, without that library, in HDF5 (small ones) or a list of BMP files.
"""

import math
import os
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import click
import torch

from caffelike.api import load_graph
from caffelike.devices import describe_device
from caffelike.runtime import true_float32
from tools.measuring import CAFFELIKE, Run, describe_blas, moment, real_caffe, run
from tools.workloads import WORKLOADS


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


UNKNOWN = Timing(*[math.nan] * 4)


def count_operations(folder: Path) -> float:
    """The multiplies and adds of an iteration's matrix products."""
    with chdir(folder):
        steps = load_graph("train_val.prototxt", "TRAIN").steps
    return sum(
        step.layer.flops([b.shape for b in step.bottoms], [t.shape for t in step.tops])
        * (2 + step.propagates[0])
        for step in steps
        if step.spec.type in ("Convolution", "InnerProduct", "LSTM")
    )


def multiply_rate(device: torch.device, size: int) -> float:
    """Float32 operations per second, in the best of some large matrix products."""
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
    """Caffe tries each thread count in the first round, and keeps its best.

    A program that fails is left out, and the others go on.
    """
    cores = os.cpu_count() or 1
    counts = sorted({cores} | {2**power for power in range(cores.bit_length())})
    timings: dict[str, list[Timing]] = defaultdict(list)
    for _ in range(rounds):
        for title, command in programs.items():
            if title in timings and not timings[title]:
                continue
            try:
                tried = {
                    count: Timing.of(run(command, folder, OPENBLAS_NUM_THREADS=count), iterations)
                    for count in (counts if title == "Caffe" else [1])
                }
            except click.ClickException as error:
                print(f"{title} failed on {folder.name}:\n{error.message}", file=sys.stderr)
                timings[title] = []
                continue
            best = min(tried, key=lambda threads: tried[threads].iteration)
            counts = [best] if title == "Caffe" else counts
            timings[title].append(tried[best])
    return timings


def report(name: str, backend: str, timings: dict[str, list[Timing]], least_seconds: float) -> None:
    peer = next(iter(timings.values()))
    for title, rounds in timings.items():
        if not rounds:
            print(f"| {name} | {backend} | {title} | failed |", flush=True)
            continue
        pairs = list(zip(peer or [UNKNOWN] * len(rounds), rounds, strict=True))
        train = [theirs.iteration / ours.iteration for theirs, ours in pairs]
        seconds = median(timing.iteration for timing in rounds)
        cells = [
            name,
            "ready" if title == "plain PyTorch" else backend,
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
@click.option("--tiny", is_flag=True, help="Only show that it works; the times mean nothing.")
def main(
    names: tuple[str, ...],
    caffe_prefix: Path | None,
    rounds: int,
    device: str,
    precision: str,
    also: tuple[str, ...],
    tiny: bool,
) -> None:
    place, train = torch.device(device), ["train", "-solver", "solver.prototxt"]
    rate = multiply_rate(place, 128 if tiny else 8192 if place.type == "cuda" else 2048)
    caffe = real_caffe(caffe_prefix) if caffe_prefix and place.type == "cpu" else None
    if caffe:
        print(describe_blas(caffe))
    print(f"torch {torch.__version__} on {describe_device(place)}: {rate / 1e9:.0f} GFLOPS\n")
    print("| Net | Data | Program | ms | Training | Test pass | Peak MB | Start, s | Of GFLOPS |")
    print("|---|---|---|--:|--:|--:|--:|--:|--:|")
    has_failed = False
    for name in names or WORKLOADS:
        workload = WORKLOADS[name]
        batch, iterations = workload.on_cpu if place.type == "cpu" else workload.on_gpu
        batch, iterations = (2, 1) if tiny else (batch, iterations)
        programs: dict[str, list[object]] = {"Caffe": [*caffe, *train]} if caffe else {}
        plain = [sys.executable, "-m", "tools.plain_loops"]
        programs["plain PyTorch"] = [*plain, name, batch, iterations, device, precision]
        for flags in ("", *also):
            command = [*CAFFELIKE, *train, "--device", device, "--precision", precision]
            programs[f"caffelike {flags}".strip()] = [*command, *flags.split()]
        with tempfile.TemporaryDirectory() as parent:
            folder = Path(parent, name)
            folder.mkdir()
            backend = workload.prepare(folder, batch, iterations, tiny=tiny)
            operations = count_operations(folder)
            timings = measure(programs, folder, iterations, rounds)
        report(name, backend, timings, operations / rate)
        has_failed |= not all(timings.values())
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
