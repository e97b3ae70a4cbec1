"""Time whole commands, from start to exit, beside Caffe's programs, on small and large inputs.

CAFFE_PREFIX=/path/to/caffe python -m tools.benchmark_commands [PATTERN]
"""

import os
import re
import shutil
import tempfile
from pathlib import Path
from statistics import median

import click
import cv2
import h5py
import numpy as np

from tools.benchmark import prepare, write_source
from tools.measuring import CAFFELIKE, Run, describe_blas, real_caffe, run

FIGURES = "seconds", "megabytes"
NET = "-model train_val.prototxt -weights w.caffemodel"
FEATURES = "w.caffemodel train_val.prototxt {} out {} lmdb"
# By folder: Caffe's program and its arguments, which we take too. Without a program, only we do it.
WORK = {
    "lenet": [
        ("caffe", f"test {NET} -iterations 100"),
        ("caffe", f"test {NET} -iterations 2000"),
        ("extract_features", FEATURES.format("hidden", 1000)),
        ("compute_image_mean", "source out"),
        (None, f"evaluate {NET}"),
        (None, "check train_val.prototxt"),
        (None, "port -model train_val.prototxt -weights w.caffemodel -o out"),
    ],
    "resnet-50": [
        ("caffe", f"test {NET} -iterations 3"),
        ("caffe", f"test {NET} -iterations 30"),
        ("extract_features", FEATURES.format("average", 30)),
        ("compute_image_mean", "source out"),
        ("upgrade_net_proto_text", "train_val.prototxt out"),
        (None, "check train_val.prototxt"),
        (None, f"export {NET} -o out.onnx"),
    ],
    "files": [
        ("convert_imageset", "-resize_height 64 -resize_width 64 ./ short.txt out"),
        ("convert_imageset", "-resize_height 256 -resize_width 256 ./ list.txt out"),
        ("caffe", "train -solver gzip-hdf5.prototxt"),
        ("caffe", "train -solver five-million.prototxt"),
    ],
}
SOLVER = """base_lr: 0 lr_policy: "fixed" max_iter: %d snapshot_after_train: false solver_mode: CPU
net_param {
  layer { name: "data" top: "data" top: "label" %s }
  layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc"
          inner_product_param { num_output: 10 } }
  layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }
}"""


def write_files(folder: Path) -> None:
    random = np.random.default_rng(0)
    for number in range(100):
        image = cv2.resize(random.integers(256, size=(40, 50, 3), dtype="u1"), (500, 375))
        cv2.imwrite(str(folder / f"photo_{number:010}.jpg"), image)
        cv2.imwrite(str(folder / f"small_{number:010}.png"), image[:16, :16])
    for name, stem, count in [
        ("short", "photo_%010d.jpg", 100),
        ("list", "photo_%010d.jpg", 3000),
        ("long", "small_%010d.png", 5_000_000),
    ]:
        lines = "".join(f"{stem % number} {number % 10}\n" for number in range(100))
        (folder / f"{name}.txt").write_text(lines * (count // 100))
    with h5py.File(folder / "rows.h5", "w") as file:
        rows = random.integers(256, size=(12_000, 3, 32, 32)).astype("f4")
        file.create_dataset("data", data=rows, compression="gzip", compression_opts=1)
        file["label"] = np.zeros(len(rows), "f4")
    (folder / "rows.txt").write_text("rows.h5")
    source = 'type: "%s" %s_data_param { source: "%s.txt" batch_size: 64 shuffle: true }'
    (folder / "gzip-hdf5.prototxt").write_text(
        SOLVER % (5000, source % ("HDF5Data", "hdf5", "rows"))
    )
    (folder / "five-million.prototxt").write_text(
        SOLVER % (100, source % ("ImageData", "image", "long"))
    )


def write_project(name: str, folder: Path) -> None:
    shape, batch = ((1, 28, 28), 64) if name == "lenet" else ((3, 256, 256), 4)
    prepare(name, folder, write_source(folder, shape, 47_000_000 * shape[0] ** 2), batch, 1)
    run([*CAFFELIKE, "train", "-solver=solver.prototxt", "--set=snapshot_after_train=true"], folder)
    next(folder.rglob("*.caffemodel")).rename(folder / "w.caffemodel")


def timed(command: list[object], folder: Path, threads: int = 1) -> Run:
    for old in folder.glob("out*"):
        shutil.rmtree(old) if old.is_dir() else old.unlink()
    return run(command, folder, OPENBLAS_NUM_THREADS=threads)


def row(folder: Path, prefix: Path, program: str | None, arguments: list[str], rounds: int) -> str:
    """Caffe tries one thread and all in the first round, and keeps its best."""
    words = [] if program in (None, "caffe") else [program]
    counts = {1, os.cpu_count() or 1} if program in ("caffe", "extract_features") else {1}
    theirs, ours = [], []
    for _ in range(rounds):
        ours.append(timed([*CAFFELIKE, *words, *arguments], folder))
        if program:
            tried = {
                n: timed([*real_caffe(prefix, program), *arguments], folder, n) for n in counts
            }
            counts = {best := min(tried, key=lambda threads: tried[threads].seconds)}
            theirs.append(tried[best])
    cells = [f"{folder.name}: {' '.join([*words, *arguments])}"]
    for runs in ours, theirs:
        cells += [f"{median(getattr(r, x) for r in runs):.4g}" if runs else "" for x in FIGURES]
    ratios = [a.seconds / b.seconds for a, b in zip(theirs, ours, strict=False)]
    return f"| {' | '.join(cells)} | {f'{median(ratios):.2f}' if ratios else ''} |"


@click.command(help=__doc__)
@click.argument("pattern", default="")
@click.option("--caffe-prefix", envvar="CAFFE_PREFIX", type=Path, required=True)
@click.option("--rounds", default=3)
def main(pattern: str, caffe_prefix: Path, rounds: int) -> None:
    print(describe_blas(real_caffe(caffe_prefix)))
    print("\n| Command | Seconds | MB | Caffe's seconds | MB | Times Caffe's speed |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, work in WORK.items():
        if chosen := [pair for pair in work if re.search(pattern, f"{name}: {pair[0]} {pair[1]}")]:
            with tempfile.TemporaryDirectory() as parent:
                (folder := Path(parent, name)).mkdir()
                write_files(folder) if name == "files" else write_project(name, folder)
                for program, arguments in chosen:
                    print(row(folder, caffe_prefix, program, arguments.split(), rounds), flush=True)


if __name__ == "__main__":
    main()
