"""Time `parse-log` on long logs, and `diff` on ordinary ones.

    python -m tools.benchmark_logs [--megabytes 1000] [A.log B.log]

The long logs are nothing but displays and tests, which is the slowest kind to read.
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import click


def messages(form: str, iteration: int, loss: str) -> Iterator[str]:
    at, rate = f"Iteration {iteration}", f"{0.01 * (1 + 1e-4 * iteration) ** -0.75:g}"
    if form == "2014":
        yield from (f"solver.cpp:269] {at}, lr = {rate}", f"solver.cpp:117] {at}, loss = {loss}")
        return
    if iteration % 25 == 0:
        yield f"solver.cpp:330] {at}, Testing net (#0)"
        yield "solver.cpp:397]     Test net output #0: accuracy = 0.8912"
        yield f"solver.cpp:397]     Test net output #1: loss = {loss} (* 1 = {loss} loss)"
    yield f"solver.cpp:218] {at} (31.25 iter/s, 0.032s/1 iters), loss = {loss}"
    yield f"solver.cpp:237]     Train net output #0: loss = {loss} (* 1 = {loss} loss)"
    for index in range(1, 10_001 if form == "1.0 with 10,000 outputs" else 0):
        yield f"solver.cpp:237]     Train net output #{index}: prob = {loss}"
    yield f"sgd_solver.cpp:105] {at}, lr = {rate}"


def write_log(path: Path, form: str, size: int) -> None:
    generator = random.Random(size)
    with path.open("w") as file:
        for iteration in count():
            now = iteration * 0.032
            stamp = f"{time.strftime('%m%d %H:%M:%S', time.gmtime(now))}.{int(now % 1 * 1e6):06d}"
            lines = messages(form, iteration, f"{generator.uniform(0.3, 0.6):g}")
            size -= file.write("".join(f"I{stamp}  4242 {line}\n" for line in lines))
            if size <= 0:
                return


def measure(*arguments: object) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak megabytes of a command, start-up included."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "caffelike", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode > (arguments[0] == "diff"):
        raise click.ClickException(f"{command} failed")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


@click.command(help=__doc__)
@click.argument("pair", nargs=2, required=False, type=click.Path(exists=True))
@click.option("--megabytes", default=1000)
def main(pair: tuple[str, str] | None, megabytes: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        a, b = Path(name, "a.log"), Path(name, "b.log")
        for form in "1.0", "2014", "1.0 with 10,000 outputs":
            write_log(a, form, megabytes * 10**6)
            wall, cpu, memory = measure("parse-log", a, name, "--overwrite")
            print(
                f"parse-log, {megabytes} MB in the form of {form}: {megabytes / wall:.0f} MB/s "
                f"({megabytes / cpu:.0f} by CPU time), in {memory:.0f} MB of memory"
            )
        write_log(a, "1.0", 10**6)
        write_log(b, "1.0", 10**6 + 1)
        times = [measure("diff", *(pair or (a, b))) for _ in range(7)]
        wall, cpu, _ = map(statistics.median, zip(*times, strict=True))
        print(f"diff of {'the pair' if pair else 'two 1 MB logs'}: {wall:.2f} s ({cpu:.2f} of CPU)")


if __name__ == "__main__":
    main()
