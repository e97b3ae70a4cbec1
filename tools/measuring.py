"""Running programs for a benchmark, with their logs, times and memory, and showing the results."""

import csv
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import click

ROOT = Path(__file__).resolve().parent.parent
CAFFELIKE = [sys.executable, "-m", "caffelike"]
SCRIPT = ROOT / "tools" / "timed_script.py"
# A child inherits its parent's peak, so a small process stands between.
_PEAK = """import resource, subprocess, sys
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)"""


@dataclass(frozen=True)
class Run:
    log: str
    started: float
    seconds: float
    megabytes: float


def real_caffe(prefix: Path, program: str = "caffe") -> list[object]:
    """Its command. These variables would hold OpenBLAS to a kernel that may not be its best."""
    unset = "-u", "OPENBLAS_CORETYPE", "-u", "OPENBLAS_L2_SIZE"
    return ["env", *unset, prefix.resolve() / "bin" / program]


def describe_blas(caffe: list[object]) -> str:
    log = run([*caffe, "--version"], ROOT, OPENBLAS_VERBOSE=2).log
    if kernel := re.search(r"^Core: (.+)", log, re.MULTILINE):
        return f"Caffe runs on OpenBLAS's {kernel[1]} kernel."
    return "Caffe's BLAS does not name its kernel."


def environment_with(changes: dict[str, object]) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # An installed package has its bytecode.
    changes = {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "", **changes}
    return os.environ | {name: str(value) for name, value in changes.items()}


def run(command: list[object], folder: Path, **environment: object) -> Run:
    started = time.time()
    done = subprocess.run(
        [sys.executable, "-S", "-c", _PEAK, *map(str, command)],
        cwd=folder,
        env=environment_with(environment),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise click.ClickException(done.stderr[-2000:])
    return Run(done.stderr, started, time.time() - started, int(done.stdout) * 1024 / 1e6)


def moment(log: str, pattern: str, index: int = 0) -> float:
    """When a line with `pattern` was written."""
    stamp = re.findall(rf"^I(\d+ \S+) .*{pattern}", log, re.MULTILINE)[index]
    return datetime.strptime(f"{datetime.now():%Y}{stamp}", "%Y%m%d %H:%M:%S.%f").timestamp()


def side_by_side(
    programs: dict[str, dict[str, list[object]]],
    measures: dict[str, Callable[..., tuple]],
    rounds: int,
    jobs: int,
) -> Iterator[tuple[str, dict[str, list[tuple]]]]:
    """Each net, with what `take_turns` gives for it, as soon as all its programs are done.

    With several jobs, ours start first, since they may have to compile.
    """
    if jobs == 1:
        yield from ((net, take_turns(programs[net], measures[net], rounds)) for net in programs)
        return
    pairs = [(net, title) for net in programs for title in programs[net]]
    results = {net: dict.fromkeys(programs[net]) for net in programs}
    with ThreadPoolExecutor(jobs) as pool:
        running = {
            pool.submit(take_turns, {title: programs[net][title]}, measures[net], rounds): net
            for net, title in sorted(pairs, key=lambda pair: not pair[1].startswith("caffelike"))
        }
        for done in as_completed(running):
            results[net := running[done]].update(done.result())
            if None not in results[net].values():
                yield net, results[net]


def take_turns(
    programs: dict[str, list[object]], measure: Callable[..., tuple], rounds: int
) -> dict[str, list[tuple]]:
    """By program, what `measure(command, **environment)` gave in each round, the time first.

    Caffe tries each thread count in the first round, and keeps its best. A program that fails gets
    an empty list, and the others go on.
    """
    cores = os.cpu_count() or 1
    counts = sorted({cores} | {2**power for power in range(cores.bit_length())})
    threads = {title: counts if title.startswith("Caffe") else [1] for title in programs}
    results: dict[str, list[tuple]] = {title: [] for title in programs}
    for _ in range(rounds):
        for title in list(threads):
            try:
                tried = {
                    n: measure(programs[title], OPENBLAS_NUM_THREADS=n) for n in threads[title]
                }
            except click.ClickException as error:
                print(f"{title} failed:\n{error.message}", file=sys.stderr)
                results[title] = []
                del threads[title]
                continue
            threads[title] = [best := min(tried, key=tried.__getitem__)]
            results[title].append(tried[best])
    return results


class Table:
    """Prints each row as Markdown and adds it to a CSV file at once, so a time limit loses none."""

    option = click.option("--csv", "file", type=Path, help="Write the results to this file too.")

    def __init__(self, file: Path | None, *columns: str) -> None:
        self._file, self._width = file or Path(os.devnull), len(columns)
        self._file.write_text("")
        self.add(*columns)
        print("|---" * len(columns) + "|")

    def add(self, *values: object) -> None:
        cells = [*map(_cell, values), *[""] * (self._width - len(values))]
        print("|", " | ".join(cells), "|", flush=True)
        with self._file.open("a") as file:
            csv.writer(file, lineterminator="\n").writerow(cells)


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return "" if math.isnan(value) else f"{value:.0f}" if value >= 1000 else f"{value:.3g}"
