"""Time pycaffe's `forward` on one image, and `step(1)`, beside real Caffe and other peers.

    CAFFE_PREFIX=/path/to/caffe OPENCV4_PYTHON=... python -m tools.benchmark_scripts [DEPLOY...]

Without a deploy net, it takes LeNet, AlexNet and ResNet-50 from zoo, and times `step(1)` too.
"""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median

import click

from tools.benchmark import Timing
from tools.measuring import CAFFELIKE, ROOT, describe_blas, real_caffe, run
from tools.workloads import WORKLOADS

FILES = "net.prototxt", "net.caffemodel"
NOISE = """import caffe, timed_script
class Data(timed_script.Noise, caffe.Layer): pass
"""
NOISE_LAYER = """layer { name: "data" type: "Python" top: "data" top: "label"
                         python_param { module: "noise" layer: "Data" } }\n"""


def milliseconds(command: list[object], folder: Path, threads: int) -> float:
    with suppress(click.ClickException):  # A peer may not know a layer.
        log = run(command, folder, OPENBLAS_NUM_THREADS=threads, PYTHONPATH=f"{ROOT}:.").log
        return float(re.findall(r"Milliseconds: (\S+)", log)[0])
    return float("nan")


def row(title: str, programs: dict[str, list[object]], folder: Path, rounds: int) -> None:
    """The programs take turns. Caffe has its best of one thread and all."""
    counts = {name: {1, os.cpu_count() or 1} if name == "Caffe" else {1} for name in programs}
    times: dict[str, list[float]] = {name: [] for name in programs}
    for _ in range(rounds):
        for name, command in programs.items():
            tried = {count: milliseconds(command, folder, count) for count in counts[name]}
            counts[name] = {min(tried, key=tried.__getitem__)}
            times[name].append(min(tried.values()))
    ratio = median(a / b for a, b in zip(times["Caffe"], times["caffelike"], strict=True))
    cells = ", ".join(f"{name} {median(found):.3g}" for name, found in times.items())
    print(f"| {title} | {ratio:.2f} | {cells} |", flush=True)


def folders() -> Iterator[Path]:
    while True:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(ROOT / "tools" / "timed_script.py", folder)
            yield Path(folder)


@click.command(help=__doc__)
@click.argument("nets", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--pyramid", multiple=True, type=Path, help="A deploy net for images of nine sizes.")
@click.option("--caffe-prefix", envvar="CAFFE_PREFIX", type=Path, required=True)
@click.option("--opencv-python", envvar="OPENCV4_PYTHON")
@click.option("--rounds", default=3)
def main(
    nets: tuple[Path, ...],
    pyramid: tuple[Path, ...],
    caffe_prefix: Path,
    opencv_python: str | None,
    rounds: int,
) -> None:
    print(describe_blas(real_caffe(caffe_prefix)))
    print("\n| Work | Times Caffe's speed | Milliseconds |\n|---|--:|---|")
    real = [*real_caffe(caffe_prefix, "python"), "timed_script.py"]
    ours, plain = [*CAFFELIKE, "run", "timed_script.py"], [sys.executable, "timed_script.py"]
    from_zoo = [] if nets or pyramid else ["lenet", "alexnet", "resnet-50"]
    for net, folder in zip([*from_zoo, *nets, *pyramid], folders(), strict=False):
        if net in from_zoo:
            run([*CAFFELIKE, "zoo", net, "-o", "."], folder)
        shutil.copy(folder / "deploy.prototxt" if net in from_zoo else net, folder / FILES[0])
        shape = re.findall(r"Input: (.*)", run([*ours, "weights", *FILES], folder).log)[0].split()
        given = [*FILES, *(shape[:1] if net in pyramid else shape)]
        export = ["export", "--model", FILES[0], "--weights", FILES[1], "-o", "net.onnx"]
        run([*CAFFELIKE, *export, *(["--free-size"] if net in pyramid else [])], folder)
        programs: dict[str, list[object]] = {
            "Caffe": [*real, "pycaffe", *given],
            "caffelike": [*ours, "pycaffe", *given],
            "load_net": [*plain, "library", *given],
            "onnxruntime": [*plain, "exported", *given],
        }
        if opencv_python:
            programs["OpenCV"] = [opencv_python, "timed_script.py", "opencv", *given]
        row(f"forward, {Path(net).name}", programs, folder, rounds)

    stepped = ["lenet", "lenet, Python data layer", "wrn-16-4"] if from_zoo else []
    for title, folder in zip(stepped, folders(), strict=False):
        workload = WORKLOADS[name := title.partition(",")[0]]
        workload.prepare(folder, *workload.on_cpu)
        if name != title:
            (folder / "noise.py").write_text(NOISE)
            text = (file := folder / "train_val.prototxt").read_text()
            layers = re.findall(r"(?ms)^layer \{.*?^\}\n", text)
            file.write_text(NOISE_LAYER + "".join(x for x in layers if 'type: "Data"' not in x))
        trained = run([*CAFFELIKE, "train", "-solver", "solver.prototxt"], folder)
        title += f" (train: {1000 * Timing.of(trained, workload.on_cpu[1]).iteration:.3g})"
        step = ["step", "solver.prototxt"]
        row(f"step(1), {title}", {"Caffe": real + step, "caffelike": ours + step}, folder, rounds)


if __name__ == "__main__":
    main()
