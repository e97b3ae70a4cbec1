"""Time pycaffe's `forward` on one image, beside real Caffe and other peers.

    CAFFE_PREFIX=/path/to/caffe OPENCV4_PYTHON=... python -m tools.benchmark_scripts [NET...]

A net is a deploy file, or the name of one of the benchmark's classifiers.
"""

import math
import re
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import click

from tools.measuring import CAFFELIKE, SCRIPT, Table, describe_blas, real_caffe, run, side_by_side
from tools.turns import Needs, end_programs_with_us, run_stages
from tools.workloads import WORKLOADS

FILES = "deploy.prototxt", "net.caffemodel"
# Milliseconds on an H100: those of the bare CUDA graph, and 0.3 more.
TARGETS = {"lenet": 0.34, "alexnet": 0.75, "squeezenet": 0.65, "googlenet": 2.05, "resnet-50": 3.1}


def milliseconds(folder: Path, device: str, command: list[object], **environment) -> tuple[float]:
    stages = [(Needs.NOTHING, "Warming up:"), (Needs.MACHINE, "Milliseconds:")]
    log = run_stages(command, folder, stages, TIMED_DEVICE=device, **environment).log
    return (float(re.findall(r"Milliseconds: (\S+)", log)[0]),)


@click.command(help=__doc__)
@click.argument("nets", nargs=-1)
@click.option("--pyramid", multiple=True, help="A deploy net for images of nine sizes.")
@click.option("--caffe-prefix", envvar="CAFFE_PREFIX", type=Path)
@click.option("--opencv-python", envvar="OPENCV4_PYTHON")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--nopeers", is_flag=True, help="Leave out load_net, onnxruntime and OpenCV.")
@click.option("--rounds", default=3)
@click.option("--jobs", default=1, help="How many programs may start at once.")
@Table.option
def main(
    nets: tuple[str, ...],
    pyramid: tuple[str, ...],
    caffe_prefix: Path | None,
    opencv_python: str | None,
    device: str,
    nopeers: bool,
    rounds: int,
    jobs: int,
    file: Path | None,
) -> None:
    if caffe_prefix:
        print(describe_blas(real_caffe(caffe_prefix)), end="\n\n")
    table, has_failed = Table(file, "net", "program", "ms", "target_ms"), False
    ours, plain = [*CAFFELIKE, "run", SCRIPT], [sys.executable, SCRIPT]
    scripts = {"caffelike": [*ours, "pycaffe"]}
    if caffe_prefix:
        scripts["Caffe"] = [*real_caffe(caffe_prefix, "python"), SCRIPT, "pycaffe"]
    if device == "cpu" and not nopeers:
        scripts |= {"load_net": [*plain, "library"], "onnxruntime": [*plain, "exported"]}
        scripts |= {"OpenCV": [opencv_python, SCRIPT, "opencv"]} if opencv_python else {}

    def prepare(net: str, folder: Path) -> dict[str, list[object]]:
        if net in WORKLOADS:
            WORKLOADS[net].prepare(folder, 1, 1, tiny=True)
        else:
            shutil.copy(net, folder / FILES[0])
        log = run([*ours, "weights", *FILES], folder).log
        shape = re.findall(r"Input: (.*)", log)[0].split()
        given = [*FILES, *(shape[:1] if net in pyramid else shape)]
        if "onnxruntime" in scripts:
            export = ["export", "--model", FILES[0], "--weights", FILES[1], "-o", "net.onnx"]
            run([*CAFFELIKE, *export, *(["--free-size"] if net in pyramid else [])], folder)
        return {title: [*script, *given] for title, script in scripts.items()}

    with tempfile.TemporaryDirectory() as parent, ThreadPoolExecutor(jobs) as pool:
        folders = {net: Path(tempfile.mkdtemp(dir=parent)) for net in [*nets, *pyramid] or TARGETS}
        programs = dict(zip(folders, pool.map(prepare, folders, folders.values()), strict=True))
        timers = {net: partial(milliseconds, folder, device) for net, folder in folders.items()}
        for net, times in side_by_side(programs, timers, rounds, jobs):
            has_failed |= not times["caffelike"]  # A peer may not know a layer.
            targets = {"caffelike": TARGETS.get(net, math.nan)} if device == "cuda" else {}
            for title, found in times.items():
                figure = median(each for (each,) in found) if found else "failed"
                table.add(Path(net).name, title, figure, targets.get(title, math.nan))
    sys.exit(has_failed)


if __name__ == "__main__":
    end_programs_with_us()
    main()
