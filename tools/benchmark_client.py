"""Time a script's start, and `step(1)` with a Python data layer, on each interpreter.

    python -m tools.benchmark_client

An old Python may take 0.3 s and 0.3 ms more than today's, which runs in caffelike's own process.
"""

import re
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import click

from caffelike.compat import environments
from tools.measuring import CAFFELIKE, Table, run, take_turns

NET = """
layer { name: "data" type: "Python" top: "data" top: "label"
        python_param { module: "__main__" layer: "Feed" } }
layer { name: "scores" type: "InnerProduct" bottom: "data" top: "scores"
        inner_product_param { num_output: 10 } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" top: "loss" }
"""
SCRIPT = """
import sys, timeit
import caffe

class Feed(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(64, 784)
        top[1].reshape(64)

    def forward(self, bottom, top):
        top[0].data[...] = top[1].data[...] = 1

solver = caffe.get_solver("solver.prototxt")
times = sorted(timeit.repeat(lambda: solver.step(1), number=1, repeat=int(sys.argv[1])))
print("Milliseconds: %f" % (1000 * times[len(times) // 2]))
"""


def measure(folder: Path, command: list[object], **environment) -> tuple[float, float]:
    start = time.perf_counter()
    run([*command, 1], folder, **environment)
    seconds = time.perf_counter() - start
    log = run([*command, 3000], folder, **environment).log
    return seconds, float(re.findall(r"Milliseconds: (\S+)", log)[0])


@click.command(help=__doc__)
@click.option("--rounds", default=5)
@Table.option
def main(rounds: int, file: Path | None) -> None:
    for version in environments.PACKAGES:
        environments.interpreter(version)
    pythons = ["today", *environments.PACKAGES]
    programs = {each: [*CAFFELIKE, "run", "--python", each, "script.py"] for each in pythons}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        solver = 'net: "net.prototxt" base_lr: 0.001 lr_policy: "fixed"'
        for path, text in {
            "net.prototxt": NET,
            "solver.prototxt": solver,
            "script.py": SCRIPT,
        }.items():
            (folder / path).write_text(text)
        times = take_turns(programs, partial(measure, folder), rounds)
    table = Table(file, "python", "start_s", "step_ms")
    for python, found in times.items():
        table.add(python, *map(median, zip(*found, strict=True)))


if __name__ == "__main__":
    main()
