"""The studies of docs/experiments.md, on Fashion-MNIST.

    python -m tools.studies [--scale 1] [--jobs 1] [wrn] [caffe] [perceptron] [depth] [activation]

Each prints its commands as it runs them, in --folder. A study that was stopped goes on.
`caffe` reruns two cells of `wrn` in the real Caffe that CAFFE_PREFIX names.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import click
import cv2
import numpy as np

from caffelike.data import datum
from caffelike.data.database import write_database
from caffelike.formats import idx
from caffelike.logs import Curves, read_log

ROOT = Path(__file__).resolve().parent.parent
FASHION = "--classes 10 --train data/train --test data/test"
WRN_RULES = ["sgd", "adagrad", "rmsprop", "adadelta", "nesterov", "adam"]
PERCEPTRON_RULES = ["sgd", "momentum", "nesterov", "adagrad", "adadelta", "rmsprop", "adam"]
COSTS = ["quadratic", "cross-entropy", "softmax"]
DEPTHS = ["plain-20", "plain-56", "resnet-20", "resnet-56"]


def caffelike(line: str, *, check: bool = True) -> None:
    print(f"$ caffelike {line}", flush=True)
    command = [sys.executable, "-m", "caffelike", *shlex.split(line)]
    code = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}).returncode
    if code and check:
        sys.exit(code)


def each(form: str, names: list[str]) -> str:
    return " ".join(form.replace("{}", name) for name in names)


def first_below(log: Path, error: float) -> int | None:
    """The first iteration at which three tests in a row have at most this mean error."""
    for curve in Curves(read_log(log)).tests:
        if curve.name == "accuracy" and len(curve.value) >= 3:
            means = np.convolve(curve.value, np.ones(3) / 3, "valid")
            return next(map(int, curve.iteration[1:-1][1 - means <= error + 1e-9]), None)
    return None


class Studies:
    def __init__(self, images: Path, scale: float, jobs: int) -> None:
        self.images, self.scale, self.jobs = images, scale, jobs
        for part, name in ("train", "train"), ("t10k", "test"):
            if not os.path.exists(f"data/{name}"):
                files = shlex.join(self.idx_files(part))
                caffelike(f"convert-mnist {files} data/{name}")

    def idx_files(self, part: str) -> list[str]:
        return [f"{self.images}/{part}-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1")]

    def scaled(self, iterations: int) -> int:
        return max(1, round(iterations * self.scale))

    def sweep(self, axes: str, folder: str, tests: int, interval: int, display: int) -> None:
        interval, display = self.scaled(interval), self.scaled(display)
        fields = f"max_iter={tests * interval} test_interval={interval} display={display}"
        fields += f" average_loss={display} test_initialization=false"
        caffelike(f"sweep {axes} {each('--set {}', fields.split())} --jobs {self.jobs} -o {folder}")

    def wrn(self) -> None:
        options = "--stem imagenet --input-size 1,28,28 --batch-size 32 --rules"
        caffelike(f"zoo wrn-16-2 {options} {FASHION} -o models/wrn --overwrite")
        axes = each("--solver models/wrn/{}.prototxt", WRN_RULES) + " --filler xavier --filler msra"
        self.sweep(f"{axes} --seed 1,2", "wrn", tests=10, interval=750, display=75)

    def caffe(self) -> None:
        program = Path(os.environ["CAFFE_PREFIX"], "bin", "caffe")
        for cell in "wrn/sgd_xavier_seed-1", "wrn/adagrad_msra_seed-1":
            print(f"$ caffe train -solver {cell}/solver.prototxt 2> {cell}/caffe.log", flush=True)
            with open(f"{cell}/caffe.log", "w") as log:
                command = [program, "train", "-solver", f"{cell}/solver.prototxt"]
                subprocess.run(command, stderr=log, check=True)
            caffelike(f"diff {cell}/caffe.log {cell}/train.log", check=False)

    def perceptron(self) -> None:
        by_epoch = {"interval": 6000, "display": 6000}
        for cost in COSTS:
            caffelike(
                f"zoo perceptron --cost {cost} --rules {FASHION} -o models/{cost} --overwrite"
            )
            rules = each(f"--solver models/{cost}/{{}}.prototxt", PERCEPTRON_RULES)
            self.sweep(f"{rules} --set random_seed=1", cost, tests=50, **by_epoch)
        logs = each("{}/sgd/train.log", COSTS)
        caffelike(f"plot {logs} -o costs.png --overwrite")
        rules = each("--solver models/softmax/{}.prototxt", ["adagrad", "rmsprop", "adam"])
        self.sweep(
            f"{rules} --vary base_lr=0.01,0.001 --set random_seed=1", "rates", tests=10, **by_epoch
        )

    def depth(self) -> None:
        options = f"--width-scale 0.5 --input-size 1,28,28 --batch-size 32 {FASHION} --overwrite"
        for name in DEPTHS:
            caffelike(f"zoo {name} {options} -o models/{name}")
            caffelike(f"zoo {name} {options} --test data/train -o models/{name}/on-train")
        quarter = 2 * self.scaled(1200)
        # A quarter of the paper's batch, so a quarter of its rate.
        rate = f"--set base_lr=0.025 --set stepvalue={2 * quarter},{3 * quarter}"
        axes = "--solver models/resnet-20/solver.prototxt "
        axes += each("--net models/{}/train_val.prototxt", DEPTHS)
        self.sweep(f"{axes} {rate} --set random_seed=1", "depth", 8, interval=1200, display=100)
        weights = f"--weights depth/solver_{{}}/snapshot_iter_{4 * quarter}.caffemodel"
        for name in DEPTHS:
            model = each(f"--model models/{{}}/on-train/train_val.prototxt {weights}", [name])
            caffelike(f"test {model} --iterations 100")
        models = each(f"--model models/{{}}/train_val.prototxt {weights}", DEPTHS)
        caffelike(f"inspect {models} --type Scale --seed 1 -o responses.png --overwrite")

    def activation(self) -> None:
        self.enlarge("data/train64", 64)
        options = "--width-scale 0.25 --input-size 1,64,64 --classes 10 --filler xavier --dropout 0"
        options += " --bias 0 --scale 0.015625 --batch-size 32"
        options += " --train data/train64 --test data/train64"
        for name in "relu", "tanh":
            caffelike(f"zoo alexnet --activation {name} {options} -o models/{name} --overwrite")
        axes = "--solver models/relu/solver.prototxt "
        axes += each("--net models/{}/train_val.prototxt", ["relu", "tanh"])
        axes += " --vary base_lr=0.003,0.01,0.03 --seed 1,2,3 --set weight_decay=0"
        self.sweep(f"{axes} --set test_iter=20", "activation", tests=150, interval=50, display=50)
        print("Iterations to a training error of 25%, 15% and 10%, in the mean of three tests")
        for path in sorted(Path("activation").glob("*/train.log")):
            print(path.parent.name, *(first_below(path, error) for error in (0.25, 0.15, 0.1)))

    def enlarge(self, path: str, side: int) -> None:
        """AlexNet's strides leave nothing of 28 x 28."""
        if os.path.exists(path):
            return
        images, labels = self.idx_files("train")
        large = (cv2.resize(image, (side, side))[np.newaxis] for image in idx.read(images, 3))
        records = map(datum.encode, large, idx.read(labels, 1).tolist())
        write_database(path, ((b"%08d" % at, record) for at, record in enumerate(records)))


@click.command(help=__doc__)
@click.argument(
    "names", nargs=-1, type=click.Choice(["wrn", "caffe", "perceptron", "depth", "activation"])
)
@click.option(
    "--images",
    type=click.Path(exists=True, resolve_path=True, path_type=Path),
    default="/usr/share/datasets/fashion-mnist",
    help="The folder of the idx files. By default, that of Debian's dataset-fashion-mnist.",
)
@click.option("--folder", type=Path, default="data/studies", show_default=True)
@click.option("--scale", default=1.0, help="Multiplies the iterations. Each needs its own folder.")
@click.option("--jobs", default=1, help="Cells at a time.")
def main(names: tuple[str, ...], images: Path, folder: Path, scale: float, jobs: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    studies = Studies(images, scale, jobs)
    for name in names or ("wrn", "perceptron", "depth", "activation"):
        getattr(studies, name)()


if __name__ == "__main__":
    main()
