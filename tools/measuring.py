"""Running programs for a benchmark, with their logs, times and memory, and showing the results."""

import csv
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import click

ROOT = Path(__file__).resolve().parent.parent
CAFFELIKE = [sys.executable, "-m", "caffelike"]
SCRIPT = ROOT / "tools" / "timed_script.py"
# A child inherits its parent's peak, so a small process stands between. It also stops the child.
_PEAK = """import os, resource, subprocess, sys
last = os.fsencode(sys.argv[1])
child = subprocess.Popen(sys.argv[2:], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
is_stopped = False
for line in child.stdout:
    sys.stderr.buffer.write(line)
    if is_stopped := bool(last) and last in line:
        child.kill()
        break
code = child.wait()
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(0 if is_stopped else code or bool(last))"""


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


def run(command: list[object], folder: Path, until: str = "", **environment: object) -> Run:
    """Given `until`, the program must print that text, and is killed when it has."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {name: str(value) for name, value in {"PYTHONPATH": path, **environment}.items()}
    variables["PYTHONDONTWRITEBYTECODE"] = ""  # An installed package has its bytecode.
    started = time.time()
    done = subprocess.run(
        [sys.executable, "-S", "-c", _PEAK, until, *map(str, command)],
        cwd=folder,
        env=os.environ | variables,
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
