"""Train LeNet on full Fashion-MNIST in real Caffe and in caffelike, and compare.

    CAFFE_PREFIX=/path/to/caffe python -m tools.benchmark [--accuracy]

The two take turns, so that a busy machine slows both. Speeds are read from their logs.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from caffelike.formats import prototxt
from caffelike.formats.overrides import override
from caffelike.formats.schema import SolverParameter

LENET = Path(__file__).resolve().parent.parent / "prototxt" / "lenet"
CAFFELIKE = [sys.executable, "-m", "caffelike"]
DISPLAY = 50


class Bench:
    def __init__(self, folder: Path, images: Path, caffe: Path, device: str) -> None:
        self.folder, self.caffe, self.device = folder, caffe, device
        for part, name in (("train", "train"), ("t10k", "test")):
            files = [images / f"{part}-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1")]
            self._run([*CAFFELIKE, "convert-mnist", *map(str, files), f"data/sample/{name}_lmdb"])

    def set_solver(self, **fields: object) -> None:
        solver = prototxt.read(str(LENET / "solver.prototxt"), SolverParameter)
        fields |= {"net": LENET / "train_val.prototxt", "snapshot_after_train": False}
        override(solver, [(name, str(value)) for name, value in fields.items()])
        (self.folder / "solver.prototxt").write_text(prototxt.render(solver))

    def train_caffe(self, threads: int) -> str:
        command = [str(self.caffe), "train", "-solver", "solver.prototxt"]
        return self._run(command, OPENBLAS_NUM_THREADS=str(threads))

    def train_ours(self) -> str:
        return self._run([*CAFFELIKE, "train", "-solver=solver.prototxt", "--device", self.device])

    def _run(self, command: list[str], **environment: str) -> str:
        done = subprocess.run(
            command, cwd=self.folder, env=os.environ | environment, capture_output=True, text=True
        )
        if done.returncode:
            raise click.ClickException(done.stderr[-2000:])
        return done.stderr


def speed(log: str) -> float:
    """Iterations per second, data included, after the first interval has warmed up."""
    return statistics.harmonic_mean(map(float, re.findall(r"\((\S+) iter/s", log)[2:]))


def accuracy(log: str) -> float:
    return 100 * float(re.findall(r"Test net output #\d+: accuracy = (\S+)", log)[-1])


def compare_speed(bench: Bench, rounds: int) -> int:
    """Return the thread count at which Caffe is fastest."""
    bench.set_solver(max_iter=5 * DISPLAY + 1, display=DISPLAY, test_iter="", test_interval="")
    cores = os.cpu_count() or 1
    counts = sorted({1, cores} | {2**power for power in range(cores.bit_length())})
    caffes: dict[int, list[float]] = {threads: [] for threads in counts}
    ours = []
    for number in range(1, rounds + 1):
        for threads in counts:
            caffes[threads].append(speed(bench.train_caffe(threads)))
        ours.append(speed(bench.train_ours()))
        listed = ", ".join(f"{caffes[threads][-1]:.1f} on {threads}" for threads in counts)
        print(
            f"Round {number}, iter/s: caffelike {ours[-1]:.1f}; Caffe {listed} threads", flush=True
        )
    best = max(counts, key=lambda threads: statistics.median(caffes[threads]))
    ratios = [our / caffe for our, caffe in zip(ours, caffes[best], strict=True)]
    print(
        f"caffelike is {statistics.median(ratios):.2f} times as fast as Caffe on {best} threads "
        f"(median; rounds from {min(ratios):.2f} to {max(ratios):.2f})"
    )
    return best


def compare_accuracy(bench: Bench, threads: int) -> None:
    bench.set_solver(max_iter=10000, test_interval=10000, test_iter=100)
    for name, log in (("Caffe", bench.train_caffe(threads)), ("caffelike", bench.train_ours())):
        print(f"{name}: {accuracy(log):.2f}% after 10,000 iterations, at {speed(log):.1f} iter/s")


@click.command(help=__doc__)
@click.option("--caffe-prefix", envvar="CAFFE_PREFIX", type=Path, required=True)
@click.option(
    "--images",
    type=click.Path(exists=True, resolve_path=True, path_type=Path),
    default="/usr/share/datasets/fashion-mnist",
    help="The folder of the four .gz files; by default, that of Debian's dataset-fashion-mnist.",
)
@click.option("--rounds", default=5)
@click.option("--device", default="cpu")
@click.option("--accuracy", "to_the_end", is_flag=True, help="Also train for 10,000 iterations.")
def main(caffe_prefix: Path, images: Path, rounds: int, device: str, to_the_end: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), images, caffe_prefix.resolve() / "bin" / "caffe", device)
        threads = compare_speed(bench, rounds)
        if to_the_end:
            compare_accuracy(bench, threads)


if __name__ == "__main__":
    main()
