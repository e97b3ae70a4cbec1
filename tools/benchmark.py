"""Time training in caffelike, in a plain PyTorch loop and, given CAFFE_PREFIX, in real Caffe.

    CAFFE_PREFIX=/path/to/caffe python -m tools.benchmark [WORKLOAD...]

The programs take turns, so that a busy machine slows all. Times are read from their logs: a run
has a test pass and an interval of training to warm up, and then one of each that counts.
The data is in an LMDB or, without that library, in HDF5 (small images) or a list of BMP files.
"""

import io
import math
import os
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import chdir, redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import click
import cv2
import h5py
import numpy as np
import torch

from caffelike.api import load_graph
from caffelike.cli.main import run as run_command
from caffelike.data import datum
from caffelike.data.database import write_database
from caffelike.devices import describe_device
from caffelike.runtime import true_float32
from tools.measuring import CAFFELIKE, Run, describe_blas, moment, real_caffe, run


@dataclass(frozen=True)
class Workload:
    stored: tuple[int, int, int]  # The shape of the source's images.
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
MNIST_PIXELS = 47_040_000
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


UNKNOWN = Timing(*[math.nan] * 4)


def write_source(folder: Path, shape: tuple[int, int, int], pixels: int) -> str:
    """Write random images, all of class 3, as `source`. Return its backend."""
    count, source = max(pixels // math.prod(shape), 2), folder / "source"
    images = np.random.default_rng(0).integers(256, size=(count, *shape), dtype="u1")
    if find_spec("lmdb"):
        records = ((b"%08d" % index, datum.encode(image, 3)) for index, image in enumerate(images))
        write_database(str(source), records, "lmdb")
        return "lmdb"
    if shape[1] <= 32:
        with h5py.File(folder / "rows.h5", "w") as file:
            file["data"], file["label"] = images / np.float32(128) - 1, np.full(count, 3, "f4")
        source.write_text("rows.h5")
        return "hdf5"
    for index, image in enumerate(images):  # BMP, like a database, needs no decoding.
        cv2.imwrite(str(folder / f"{index}.bmp"), image.transpose(1, 2, 0))
    source.write_text("".join(f"{index}.bmp 3\n" for index in range(count)))
    return "images"


def prepare(name: str, folder: Path, backend: str, batch: int, iterations: int) -> float:
    """Write the net and its solver. Return an iteration's multiplies and adds."""
    end = 2 * iterations + 1
    fields = {"display": iterations, "test_iter": iterations, "max_iter": end, "test_interval": end}
    flags = f"--train source --test source --backend {backend} {WORKLOADS[name].zoo_flags}"
    flags += "" if backend == "hdf5" else " --mean 128"
    flags += f" --batch-size {batch} --test-batch-size {batch}"
    settings = [f"--set={field}={value}" for field, value in (SOLVER | fields).items()]
    with chdir(folder), redirect_stdout(io.StringIO()):  # A process would take seconds to start.
        if run_command(["zoo", name, "-o", ".", *flags.split(), *settings]):
            raise click.ClickException(f"zoo could not write {name}")
    forward = [
        step.layer.flops([b.shape for b in step.bottoms], [t.shape for t in step.tops])
        for step in load_graph(folder / "deploy.prototxt", "TEST").steps
        if step.spec.type in ("Convolution", "InnerProduct")
    ]
    return batch * (3 * sum(forward) - forward[0])  # The first layer passes no gradient down.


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
            backend = write_source(folder, workload.stored, 10_000 if tiny else MNIST_PIXELS)
            operations = prepare(name, folder, backend, batch, iterations)
            timings = measure(programs, folder, iterations, rounds)
        report(name, backend, timings, operations / rate)
        has_failed |= not all(timings.values())
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
