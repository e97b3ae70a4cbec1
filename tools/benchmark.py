"""Time training in caffelike, in PyTorch and, given CAFFE_PREFIX, in real Caffe.

    CAFFE_PREFIX=/path/to/caffe python -m tools.benchmark [WORKLOAD...]

The programs take turns, so that a busy machine slows all. Each starts a long run with no flag and
no seed, and is stopped once it has warmed up. Times are read from its log: those of the last
interval and of the last test count, and start_s is all the time that the run took beyond that pace.
A script is timed as after its first minute, when it compiles a long run too.
Raw images are in an LMDB or, without that library, in HDF5 (small ones) or a list of BMP files.
"""

import math
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

import click
import torch

from caffelike.api import load_graph
from caffelike.devices import describe_device
from tools import plain_loops
from tools.measuring import (
    CAFFELIKE,
    SCRIPT,
    Table,
    describe_blas,
    moment,
    real_caffe,
    side_by_side,
)
from tools.turns import Needs, end_programs_with_us, run_stages
from tools.workloads import WORKLOADS

COLUMNS = (
    "net", "batch", "data", "program", "ms", "target_ms", "test_ms", "speed", "test_speed",
    "start_s", "peak_mb", "percent_of_gflops",
)  # fmt: skip
TRAIN = "train", "-solver", "solver.prototxt"
_ON_THE_CPU = (
    "lenet", "perceptron", "alexnet", "wrn-16-4", "resnet-50", "lstm", "autoencoder", "jpegs",
)  # fmt: skip


class Timing(NamedTuple):
    """Seconds for a training iteration, for a test batch, and for starting."""

    iteration: float
    test: float
    start: float
    megabytes: float


def time_run(folder: Path, iterations: int, command: list[object], **environment: object) -> Timing:
    """Two intervals warm the run up. Then come a test, and the interval that counts."""
    marks = [f"Iteration {n * iterations} (" for n in range(4)]
    stages = [
        (Needs.NOTHING, "Solver scaffolding done"),
        (Needs.GPU, marks[0]),
        (Needs.NOTHING, marks[1]),
        (Needs.MACHINE, marks[3]),
    ]
    done = run_stages(command, folder, stages, **environment)
    warm, last = (moment(done.log, re.escape(mark)) for mark in marks[2:])
    test = moment(done.log, "Test net output", -1) - moment(done.log, "Testing net", -1)
    start = last - done.started - 3 * (last - warm) - 2 * test
    return Timing((last - warm) / iterations, test / iterations, start, done.megabytes)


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


def multiply_rate(size: int = 2048) -> float:
    """The CPU's operations per second, in the best of some large matrix products."""
    matrix, seconds = torch.randn(size, size), []
    # Also as a 1 x 1 convolution: on AMD's processors, torch's BLAS leaves AVX-512 unused.
    pixels, filters = matrix.view(1, -1, 32, size).permute(0, 3, 1, 2), matrix[:, :, None, None]
    products = [lambda: matrix @ matrix, lambda: torch.conv2d(pixels, filters)]
    for product in products * 6:
        start = perf_counter()
        product()
        seconds.append(perf_counter() - start)
    return 2 * size**3 / min(seconds)


def peers(name: str, batch: int, iterations: int, device: str) -> dict[str, list[object]]:
    loop = [sys.executable, "-m", "tools.plain_loops", name, batch, iterations, device]
    styles = ("stock", "tuned") if name in plain_loops.MODELS else ()
    return {f"{style} PyTorch": [*loop, style] for style in styles}


def scripts(title: str, python: list[object]) -> dict[str, list[object]]:
    return {
        f"{title} step(1)": [*python, SCRIPT, "step", "solver.prototxt"],
        f"{title} step(1) on Python data": [*python, SCRIPT, "step", "python_solver.prototxt"],
    }


def figures(
    timings: dict[str, list[Timing]], target: float, least_seconds: float
) -> dict[str, list[object]]:
    """By program, the columns from ms on. Speeds are multiples of the first program's."""
    medians = {
        title: Timing(*map(median, zip(*rounds or [[math.nan] * 4], strict=True)))
        for title, rounds in timings.items()
    }
    peer, rows = next(iter(medians.values())), {}
    # A script may take a tenth longer than our own `train`, and 0.3 ms more.
    for_scripts = math.nan if math.isnan(target) else 1100 * medians["caffelike"].iteration + 0.3
    for title, own in medians.items():
        is_default = title == "caffelike"
        aim = target if is_default else for_scripts if "caffelike step" in title else math.nan
        times = 1000 * own.iteration, aim, 1000 * own.test
        speeds = peer.iteration / own.iteration, peer.test / own.test
        row = [*times, *speeds, own.start, own.megabytes, 100 * least_seconds / own.iteration]
        rows[title] = row if timings[title] else ["failed"]
    return rows


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--caffe-prefix", envvar="CAFFE_PREFIX", type=Path)
@click.option("--rounds", default=3)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--also", multiple=True, metavar="FLAGS", help="Time caffelike with these flags too.")
@click.option("--step", multiple=True, metavar="NAME", help="Time this one from a script too.")
@click.option("--nopeers", is_flag=True, help="Leave out PyTorch.")
@click.option("--jobs", default=1, help="How many programs may start and compile at once.")
@click.option("--tiny", is_flag=True, help="Only show that it works; the times mean nothing.")
@Table.option
def main(
    names: tuple[str, ...],
    caffe_prefix: Path | None,
    rounds: int,
    device: str,
    also: tuple[str, ...],
    step: tuple[str, ...],
    nopeers: bool,
    jobs: int,
    tiny: bool,
    file: Path | None,
) -> None:
    gpu = device == "cuda"
    rate = math.nan if gpu or tiny else multiply_rate()
    if caffe_prefix:
        print(describe_blas(real_caffe(caffe_prefix)))
    print(f"torch {torch.__version__} on {describe_device(torch.device(device))}")
    print("" if math.isnan(rate) else f"{rate / 1e9:.0f} GFLOPS\n")
    table, has_failed = Table(file, *COLUMNS), False
    with tempfile.TemporaryDirectory() as parent:
        sizes, timers, programs = {}, {}, {}
        for name in names or (WORKLOADS if gpu else _ON_THE_CPU):
            workload, folder = WORKLOADS[name], Path(parent, name)
            if workload.needs_lmdb and not find_spec("lmdb"):
                table.add(name, "", "", "caffelike", "not run: the lmdb package is missing")
                continue
            sizes[name] = (2, 1) if tiny else workload.on_gpu if gpu else workload.on_cpu
            folder.mkdir()
            timers[name] = partial(time_run, folder, sizes[name][1])
            own = programs[name] = {}
            own |= {"Caffe": [*real_caffe(caffe_prefix), *TRAIN]} if caffe_prefix else {}
            own |= {} if nopeers else peers(name, *sizes[name], device)
            for flags in ("", *also):
                own[f"caffelike {flags}".strip()] = [*CAFFELIKE, *TRAIN, *flags.split()]
            if name in step:
                own |= scripts("caffelike", [*CAFFELIKE, "run"])
                own |= scripts("Caffe", real_caffe(caffe_prefix, "python")) if caffe_prefix else {}

        def prepare(name: str) -> str:
            return WORKLOADS[name].prepare(Path(parent, name), *sizes[name], gpu=gpu, tiny=tiny)

        with ThreadPoolExecutor() as pool:
            backends = dict(zip(sizes, pool.map(prepare, sizes), strict=True))
        for name, timings in side_by_side(programs, timers, rounds, jobs):
            has_failed |= not all(timings.values())
            target = WORKLOADS[name].target if gpu else math.nan
            is_counted = not math.isnan(rate) and backends[name] != "python"
            least = count_operations(Path(parent, name)) / rate if is_counted else math.nan
            for title, row in figures(timings, target, least).items():
                data = "ready" if "PyTorch" in title else backends[name]
                table.add(name, sizes[name][0], data, title, *row)
    sys.exit(has_failed)


if __name__ == "__main__":
    end_programs_with_us()
    main()
