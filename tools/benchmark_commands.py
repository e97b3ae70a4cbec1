"""Time whole commands, from start to exit, beside Caffe's programs, on small and large inputs.

    CAFFE_PREFIX=/path/to/caffe python -m tools.benchmark_commands [--ports] [PATTERN]

PATTERN is looked for in "FOLDER: PEER ARGUMENTS". benchmark_logs times the log commands.
The weights are random, so a detector has more boxes to suppress than a trained one has.
"""

import compileall
import math
import os
import re
import shutil
import struct
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from statistics import median

import click
import cv2
import h5py
import numpy as np

from caffelike.data import datum
from caffelike.data.database import write_database
from caffelike.experiments.notation import parse_filler
from caffelike.experiments.zoo.stack import Stack
from caffelike.export.axes import Axes
from caffelike.export.project import Project, Request, quietly
from caffelike.export.samples import randomise_weights, samples
from caffelike.formats import prototxt
from caffelike.formats.schema import LayerParameter, NetParameter
from tools import nets
from tools.measuring import CAFFELIKE, ROOT, Run, describe_blas, real_caffe, run
from tools.workloads import WORKLOADS, random_images, write_rows

FIGURES = "seconds", "megabytes"
NET = "-model train_val.prototxt -weights w.caffemodel"
FEATURES = "w.caffemodel train_val.prototxt {} out {} lmdb"
# By folder: the peer, and the arguments of both. PHOTOS:N stands for N image files.
WORK = {
    "lenet": [
        ("caffe", f"test {NET} -iterations 50"),
        ("caffe", f"test {NET} -iterations 800"),
        ("caffe", "time -model train_val.prototxt -iterations 20"),
        ("extract_features", FEATURES.format("hidden", 20)),
        ("extract_features", FEATURES.format("hidden", 500)),
        ("compute_image_mean", "source out"),
        ("onnxruntime", f"predict {NET} PHOTOS:1"),
        ("onnxruntime", f"predict {NET} PHOTOS:2000"),
        (None, f"evaluate {NET}"),
        (None, "check train_val.prototxt"),
        (None, f"inspect {NET}"),
        (None, "gradcheck -model deploy.prototxt"),
        (None, f"export {NET} -o out.onnx"),
        (None, f"compare {NET} net.onnx"),
        (None, f"port {NET} -o out"),
        (None, "sweep -solver solver.prototxt -seed 1,2 -o out"),
    ],
    "resnet-50": [
        ("caffe", f"test {NET} -iterations 3"),
        ("caffe", f"test {NET} -iterations 20"),
        ("extract_features", FEATURES.format("average", 12)),
        ("upgrade_net_proto_text", "train_val.prototxt out"),
        ("onnxruntime", f"predict {NET} PHOTOS:1"),
        ("onnxruntime", f"predict {NET} PHOTOS:60"),
        (None, "check train_val.prototxt"),
        (None, "draw train_val.prototxt -o out.dot"),
        (None, "zoo resnet-152 -o out"),
        (None, f"export {NET} -o out.onnx"),
    ],
    "files": [
        ("compute_image_mean", "large out"),
        ("convert_mnist_data", "images.idx labels.idx out"),
        ("convert_imageset", "-resize_height 64 -resize_width 64 ./ short.txt out"),
        ("convert_imageset", "-resize_height 256 -resize_width 256 ./ list.txt out"),
        ("caffe", "train -solver gzip-hdf5.prototxt"),
        ("caffe", "train -solver gzip-hdf5-by-turns.prototxt"),
        ("caffe", "train -solver five-million.prototxt"),
        ("caffe", "train -solver jpegs-one-epoch.prototxt"),
        ("caffe", "train -solver jpegs-twelve-epochs.prototxt"),
    ],
}
EXPORT, PORT = f"export {NET} -overwrite -o net.onnx", f"port {NET} -o out"
CLASSIFIER = [
    (None, PORT),
    ("torch.onnx", EXPORT),
    (None, f"export {NET} -batch 1 -o out.onnx"),
    (None, f"compare {NET} port/model.py:Net"),
    (None, f"compare {NET} net.onnx"),
    ("onnxruntime", f"predict {NET} FOLDER:40"),
]
DETECTOR = [
    (None, PORT),
    (None, EXPORT),
    (None, f"export {NET} -batch 1 -without-nms -o out.onnx"),
    ("onnxruntime", f"predict {NET} -o out FOLDER:40"),
    (None, f"evaluate {NET}"),
]
SEGMENTER = [
    (None, EXPORT),
    ("onnxruntime", f"predict {NET} -mean 128 -o out FOLDER:4"),
    ("caffe test", f"evaluate {NET}"),
]
# With --ports: a small and a large model of each kind. FOLDER:N is a folder of N images.
PORTS = {
    "lenet": CLASSIFIER,
    "resnet-50": CLASSIFIER,
    "small-ssd": DETECTOR,
    "mobilenet-ssd": DETECTOR,
    "small-fcn": SEGMENTER,
    "fcn-8s": SEGMENTER,
}
SEGMENTED, SEGMENTED_SIZE, DETECTED = 2, (3, 128, 128), 40
SOLVER = """base_lr: 0 lr_policy: "fixed" max_iter: %d snapshot_after_train: false solver_mode: CPU
net_param {
  layer { name: "data" top: "data" top: "label" type: "%s"
          %s_data_param { source: "%s.txt" batch_size: 64 shuffle: true %s } }
  layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc"
          inner_product_param { num_output: 10 } }
  layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }
}"""
ONNXRUNTIME = """import sys, cv2, onnxruntime
session = onnxruntime.InferenceSession("net.onnx")
[given] = session.get_inputs()
_, channels, height, width = given.shape
for file in sys.argv[1:]:
    image = cv2.resize(cv2.imread(file, int(channels == 3)), (width, height))
    x = image.reshape(1, height, width, -1).transpose(0, 3, 1, 2).astype("f4", order="C") - 128
    y = session.run(None, {given.name: x})[0]
    print(file, y.argsort()[0, -5:] if y.ndim == 2 else y.argmax(1).shape)
"""
TORCH_ONNX = """import runpy, torch
net = runpy.run_path("port/model.py")["Net"]().eval()
net.load_state_dict(torch.load("port/weights.pt"))
torch.onnx.export(net, (torch.zeros(1, *%s),), "out.onnx", dynamo=False)
"""
PHOTO, PHOTOS = "photo_%010d.jpg", 100


def write_photos(folder: Path) -> None:
    random = np.random.default_rng(0)
    for number in range(PHOTOS):
        image = cv2.resize(random.integers(256, size=(40, 50, 3), dtype="u1"), (500, 375))
        cv2.imwrite(str(folder / (PHOTO % number)), image)
        cv2.imwrite(str(folder / f"small_{number:010}.png"), image[:16, :16])


def write_files(folder: Path) -> None:
    random = np.random.default_rng(0)
    lists = {"short": (PHOTO, 100), "few": (PHOTO, 300), "list": (PHOTO, 2000)}
    for name, (stem, count) in (lists | {"long": ("small_%010d.png", 5_000_000)}).items():
        lines = "".join(f"{stem % number} {number % 10}\n" for number in range(PHOTOS))
        (folder / f"{name}.txt").write_text(lines * (count // PHOTOS))
    record = datum.encode(random.integers(256, size=(3, 256, 256), dtype="u1"), 0)
    write_database(str(folder / "large"), ((b"%08d" % at, record) for at in range(8000)))
    header = struct.pack(">4I", 2051, 60_000, 28, 28)
    (folder / "images.idx").write_bytes(header + random.bytes(60_000 * 28 * 28))
    (folder / "labels.idx").write_bytes(struct.pack(">2I", 2049, 60_000) + bytes(60_000))
    with h5py.File(folder / "rows.h5", "w") as file:
        rows = random.integers(256, size=(12_000, 3, 32, 32)).astype("f4")
        file.create_dataset("data", data=rows, compression="gzip", compression_opts=1)
        file["label"] = np.zeros(len(rows), "f4")
    (folder / "rows.txt").write_text("rows.h5")
    (folder / "twice.txt").write_text("rows.h5\nrows.h5")
    resized = "new_height: 32 new_width: 32"
    for name, fields in {
        "gzip-hdf5": (2000, "HDF5Data", "hdf5", "rows", ""),
        "gzip-hdf5-by-turns": (600, "HDF5Data", "hdf5", "twice", ""),
        "five-million": (100, "ImageData", "image", "long", ""),
        "jpegs-one-epoch": (31, "ImageData", "image", "list", resized),
        "jpegs-twelve-epochs": (56, "ImageData", "image", "few", resized),
    }.items():
        (folder / f"{name}.prototxt").write_text(SOLVER % fields)


def write_project(name: str, folder: Path) -> None:
    WORKLOADS[name].prepare(folder, 64 if name == "lenet" else 4, 1)
    solver = folder / "solver.prototxt"  # A sweep trains it to the end.
    solver.write_text(re.sub(r"max_iter: \d+", "max_iter: 3", solver.read_text()))
    settings = "snapshot_after_train=true", "max_iter=1", "test_initialization=false"
    run([*CAFFELIKE, "train", "-solver=solver.prototxt", *(f"-set={x}" for x in settings)], folder)
    next(folder.rglob("*.caffemodel")).rename(folder / "w.caffemodel")


def _small(net: Stack) -> str:
    blob = "data"
    for number, width in enumerate([16, 32, 64]):
        blob = net.in_place("ReLU", net.convolution(f"conv{number}", blob, width, 3, 2))
    return blob


def _small_ssd(net: Stack) -> None:
    blob = net.max_pool("pool", _small(net), 4)
    net.add("PriorBox", "priors", [blob, "data"], prior_box_param={"min_size": [60]})
    for head, values in ("loc", 4), ("conf", nets.VOC_CLASSES):
        maps = net.convolution(f"{head}_maps", blob, values, 1)
        last = net.add("Permute", f"{head}_last", [maps], permute_param={"order": [0, 2, 3, 1]})
        net.add("Flatten", head, [last])


def write_detector(name: str, folder: Path) -> None:
    WORKLOADS["mobilenet-ssd"].write(folder, 4, DETECTED * 3 * 375 * 500)
    data, *layers, _ = prototxt.read(str(folder / "train_val.prototxt"), NetParameter).layer
    data.ClearField("annotated_data_param")
    data.ClearField("transform_param")
    resizing = {"height": 300, "width": 300, "interp_mode": ["LINEAR"]}
    transform = {"scale": 1 / 128, "mean_value": [128], "resize_param": resizing}
    data.MergeFrom(LayerParameter(transform_param=transform))
    net = Stack((3, 300, 300), parse_filler("msra"), 1)
    _small_ssd(net) if name == "small-ssd" else net.layers.extend(layers)
    classes = {"num_classes": nets.VOC_CLASSES}
    rows = {"shape": {"dim": [0, -1, nets.VOC_CLASSES]}}
    blob = net.add("Reshape", "rows", ["conf"], reshape_param=rows)
    blob = net.add(
        "Flatten", "scores", [net.add("Softmax", "p", [blob], softmax_param={"axis": 2})]
    )
    limits = {"keep_top_k": 100, "confidence_threshold": 0.1, "code_type": "CENTER_SIZE"}
    limits |= {"nms_param": {"nms_threshold": 0.45, "top_k": 100}}
    bottoms = ["loc", blob, "priors"]
    blob = net.add("DetectionOutput", "boxes", bottoms, detection_output_param=classes | limits)
    net.add("DetectionEvaluate", "hits", [blob, "label"], detection_evaluate_param=classes)
    _write_model(folder, [data, *net.layers])


def write_segmenter(name: str, folder: Path) -> None:
    images = random_images(SEGMENTED_SIZE, SEGMENTED * math.prod(SEGMENTED_SIZE))
    write_rows(folder, data=images - 128.0, label=images[:, :1] % nets.VOC_CLASSES)
    block = {"source": "source", "batch_size": 1}
    data = LayerParameter(
        name="data", type="HDF5Data", top=["data", "label"], hdf5_data_param=block
    )
    net = Stack(SEGMENTED_SIZE, parse_filler("xavier"), 1)
    if name == "fcn-8s":
        nets.fcn_8s(net)
    else:
        block = {"num_output": nets.VOC_CLASSES, "kernel_size": [8], "stride": [8]}
        block |= {"weight_filler": net.filler}
        net.add("Deconvolution", "scores", [_small(net)], convolution_param=block)
        net.add("SoftmaxWithLoss", "loss", ["scores", "label"])
    _write_model(folder, [data, *net.layers])


def _write_model(folder: Path, layers: list[LayerParameter]) -> None:
    (folder / "train_val.prototxt").write_text(prototxt.render(NetParameter(layer=layers)))
    with chdir(folder), quietly():
        (project := Project(Request("train_val.prototxt"))).build()
        randomise_weights(axes := Axes(project.plan()), samples(axes)[0])
        project.net.save_weights("w.caffemodel")


class Table:
    """The rows of one folder."""

    def __init__(self, folder: Path, prefix: Path, rounds: int) -> None:
        self._folder, self._prefix, self._rounds = folder, prefix, rounds
        self._threads = {1, os.cpu_count() or 1}

    def row(self, peer: str | None, line: str) -> str:
        line, kind, count = re.fullmatch(r"(.*?)(?: (PHOTOS|FOLDER):(\d+))?", line).groups("")
        photos = given = [PHOTO % (number % PHOTOS) for number in range(int(count or 0))]
        if kind == "FOLDER":
            (self._folder / "photos").mkdir(exist_ok=True)
            for photo in photos:
                shutil.copy(self._folder / photo, self._folder / "photos")
            given = ["photos"]
        if (photos or line.endswith(f"{NET} net.onnx")) and not (
            self._folder / "net.onnx"
        ).exists():
            run([*CAFFELIKE, *EXPORT.split()], self._folder)
        if (peer == "torch.onnx" or "port/" in line) and not (self._folder / "port").exists():
            run([*CAFFELIKE, "port", *NET.split(), "-o=port"], self._folder)
        words = [peer] if peer and "_" in peer else []  # One of Caffe's other programs.
        ours, theirs = [], []
        for _ in range(self._rounds):
            ours.append(self._timed([*CAFFELIKE, *words, *line.split(), *given]))
            if photos:
                theirs.append(self._timed([sys.executable, "-c", ONNXRUNTIME, *photos]))
            elif peer == "torch.onnx":
                shape = (1, 28, 28) if self._folder.name == "lenet" else (3, 224, 224)
                theirs.append(self._timed([sys.executable, "-c", TORCH_ONNX % (shape,)]))
            elif peer == "caffe test":
                theirs.append(self._caffe("caffe", f"test {NET} -iterations {SEGMENTED}".split()))
            elif peer:
                theirs.append(self._caffe(peer, line.split()))
        if line == PORT and not (self._folder / "port").exists():
            (self._folder / "out").rename(self._folder / "port")
        title = " ".join([*words, line.replace(f" {NET}", ""), count]).strip()
        cells = [f"{self._folder.name}: {title}", *_medians(ours), peer or "", *_medians(theirs)]
        ratios = [a.seconds / b.seconds for a, b in zip(theirs, ours, strict=False)]
        return f"| {' | '.join(cells)} | {f'{median(ratios):.2f}' if ratios else ''} |"

    def _caffe(self, program: str, arguments: list[str]) -> Run:
        """It tries one thread and all the first time that it runs a net, and keeps its best."""
        command = [*real_caffe(self._prefix, program), *arguments]
        if program not in ("caffe", "extract_features"):
            return self._timed(command)
        tried = {threads: self._timed(command, threads) for threads in self._threads}
        self._threads = {best := min(tried, key=lambda threads: tried[threads].seconds)}
        return tried[best]

    def _timed(self, command: list[object], threads: int = 1) -> Run:
        for old in self._folder.glob("out*"):
            shutil.rmtree(old) if old.is_dir() else old.unlink()
        return run(command, self._folder, OPENBLAS_NUM_THREADS=threads)


def _medians(runs: list[Run]) -> list[str]:
    return [f"{median(getattr(r, x) for r in runs):.4g}" if runs else "" for x in FIGURES]


@click.command(help=__doc__)
@click.argument("pattern", default="")
@click.option("--caffe-prefix", envvar="CAFFE_PREFIX", type=Path, required=True)
@click.option("--rounds", default=3)
@click.option("--ports", is_flag=True, help="Time export, port, compare, predict and evaluate.")
def main(pattern: str, caffe_prefix: Path, rounds: int, ports: bool) -> None:
    print(describe_blas(real_caffe(caffe_prefix)))
    compileall.compile_dir(ROOT / "caffelike", quiet=1)
    print("\n| Command | Seconds | MB | Peer | Its seconds | MB | Times its speed |")
    print("|---|--:|--:|---|--:|--:|--:|")
    for name, work in (PORTS if ports else WORK).items():
        if chosen := [pair for pair in work if re.search(pattern, f"{name}: {pair[0]} {pair[1]}")]:
            with tempfile.TemporaryDirectory() as parent:
                (folder := Path(parent, name)).mkdir()
                write_photos(folder)
                if name == "files":
                    write_files(folder)
                elif "ssd" in name:
                    write_detector(name, folder)
                elif "fcn" in name:
                    write_segmenter(name, folder)
                else:
                    write_project(name, folder)
                table = Table(folder, caffe_prefix, rounds)
                for peer, line in chosen:
                    print(table.row(peer, line), flush=True)


if __name__ == "__main__":
    main()
