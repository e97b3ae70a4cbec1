"""The nets that the benchmark trains, with their solvers, random data and targets."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import cv2
import h5py
import numpy as np

from caffelike.data import datum
from caffelike.data.database import write_database
from caffelike.experiments.notation import parse_filler
from caffelike.experiments.zoo import ends
from caffelike.experiments.zoo.catalogue import find_model
from caffelike.experiments.zoo.stack import Stack
from caffelike.formats import prototxt
from caffelike.formats.schema import (
    AnnotatedDatum,
    Datum,
    LayerParameter,
    NetParameter,
    SolverParameter,
)
from tools import nets
from tools.plain_loops import AUTOENCODER, LSTMS

# A long run without a seed, which the benchmark stops when it has seen enough.
SOLVER = {
    "base_lr": 1e-4, "lr_policy": "fixed", "momentum": 0.9, "weight_decay": 5e-4,
    "max_iter": 10_000_000, "snapshot_prefix": "run", "snapshot_after_train": False,
}  # fmt: skip
_VALUES = 47_040_000  # As many as MNIST has.
Images = Sequence[np.ndarray]
_XAVIER = {"type": "xavier"}
MNIST, CIFAR, IMAGENET, PHOTOGRAPH = (1, 28, 28), (3, 32, 32), (3, 256, 256), (3, 375, 500)


@dataclass(frozen=True)
class Workload:
    # Takes a folder, the batch size and how many values of data to make. It writes
    # train_val.prototxt and the data, and returns the data's kind.
    write: Callable[[Path, int, int], str]
    # The batch size, and the iterations between two lines of the log.
    on_cpu: tuple[int, int]
    on_gpu: tuple[int, int]
    target: float = math.nan  # Milliseconds an iteration, on an H100.
    update_rule: str = "SGD"
    needs_lmdb: bool = False

    def prepare(
        self, folder: Path, batch: int, iterations: int, *, gpu: bool = False, tiny: bool = False
    ) -> str:
        """With a test after every second interval, the others are of training alone."""
        backend = self.write(folder, batch, 10_000 if tiny else _VALUES)
        fields = {"display": iterations, "test_iter": [iterations], "test_interval": 2 * iterations}
        fields |= {"type": self.update_rule, "solver_mode": "GPU" if gpu else "CPU"}
        for file, net in ("solver", "train_val"), ("python_solver", "python_data"):
            solver = SolverParameter(net=f"{net}.prototxt", **SOLVER, **fields)
            (folder / f"{file}.prototxt").write_text(prototxt.render(solver))
        return backend


def random_images(shape: tuple[int, int, int], values: int) -> np.ndarray:
    count = max(values // math.prod(shape), 2)
    return np.random.default_rng(0).integers(256, size=(count, *shape), dtype="u1")


def _jpeg(image: np.ndarray) -> bytes:
    """Blurred, since noise takes far longer to decode than a photograph does."""
    return cv2.imencode(".jpg", cv2.blur(image.transpose(1, 2, 0), (5, 5)))[1].tobytes()


def write_rows(folder: Path, **columns: np.ndarray) -> str:
    with h5py.File(folder / "rows.h5", "w") as file:
        for name, rows in columns.items():
            file[name] = rows.astype("f4")
    (folder / "source").write_text("rows.h5")
    return "hdf5"


def _write_files(folder: Path, contents: Iterable[bytes], suffix: str, repeats: int) -> str:
    lines = []
    for index, content in enumerate(contents):
        (folder / f"{index}.{suffix}").write_bytes(content)
        lines.append(f"{index}.{suffix} 3\n")
    (folder / "source").write_text("".join(lines) * repeats)
    return "images"


def write_jpegs(folder: Path, images: Images, repeats: int = 200) -> str:
    """A short list would be decoded only once."""
    return _write_files(folder, map(_jpeg, images), "jpg", repeats)


def _write_records(folder: Path, values: Iterable[bytes], backend: str = "lmdb") -> str:
    records = ((b"%08d" % index, value) for index, value in enumerate(values))
    write_database(str(folder / "source"), records, backend)
    return backend


def write_raw(folder: Path, images: Images, backend: str = "lmdb") -> str:
    return _write_records(folder, (datum.encode(image, 3) for image in images), backend)


def write_encoded(folder: Path, images: Images) -> str:
    records = (Datum(data=_jpeg(image), label=3, encoded=True) for image in images)
    return _write_records(folder, (record.SerializeToString() for record in records))


def _write_pixels(folder: Path, images: Images) -> str:
    """All of class 3, in a form that needs no decoding."""
    if find_spec("lmdb"):
        return write_raw(folder, images)
    if images[0].shape[2] <= 32:
        rows = np.array(images, "f4") / 128 - 1
        return write_rows(folder, data=rows, label=np.full(len(images), 3))
    bitmaps = (cv2.imencode(".bmp", image.transpose(1, 2, 0))[1].tobytes() for image in images)
    return _write_files(folder, bitmaps, "bmp", 200)


def _save(file: Path, layers: Iterable[LayerParameter]) -> None:
    file.write_text(prototxt.render(NetParameter(layer=layers)))


def _python_data(kind: str, shape: tuple[int, ...]) -> LayerParameter:
    block = {"module": "tools.timed_layers", "layer": kind, "param_str": " ".join(map(str, shape))}
    return LayerParameter(name="data", type="Python", top=["data", "label"], python_param=block)


def _classifier(
    name: str,
    stored: tuple[int, int, int],
    folder: Path,
    batch: int,
    values: int,
    store: Callable[[Path, Images], str] = _write_pixels,
    **choices: object,
) -> str:
    """Also writes the net with a Python data layer, and for deployment."""
    images = list(random_images(stored, values))
    if stored == IMAGENET:
        # ImageNet is too large to be kept on a device. One image of another size has that effect.
        images.append(np.pad(images[0], [(0, 0), (0, 1), (0, 0)]))
    backend = store(folder, images)
    model = nets.MODELS.get(name) or find_model(name)
    choices |= {"train": "source", "test": "source", "backend": backend, "mean": "128"}
    design = replace(model.design, batch_size=batch, test_batch_size=batch, **choices)
    shape = {"shape": [{"dim": [1, *design.input_size]}]}
    sources = {
        "train_val": [ends.data_layer(design, phase) for phase in ("TRAIN", "TEST")],
        "python_data": [_python_data("Batches", (batch, *design.input_size))],
        "deploy": [LayerParameter(name="data", type="Input", top=["data"], input_param=shape)],
    }
    for stem, layers in sources.items():
        net = Stack(design.input_size, parse_filler(design.filler), design.width_scale)
        net.layers += layers
        finish = ends.add_prediction if stem == "deploy" else ends.add_cost
        finish(net, design, model.body(net, design))
        _save(folder / f"{stem}.prototxt", net.layers)
    return backend


def _after(data: LayerParameter, image: tuple[int, ...] = (), filler: str = "xavier") -> Stack:
    net = Stack(image, parse_filler(filler), 1)
    net.layers.append(data)
    return net


def _rows(tops: list[str], batch: int) -> Stack:
    block = {"source": "source", "batch_size": batch}
    return _after(LayerParameter(name="rows", type="HDF5Data", top=tops, hdf5_data_param=block))


def _lstm(name: str, folder: Path, batch: int, values: int) -> str:
    """A language model. Each stream starts a new sentence at moments of its own."""
    steps, vocabulary, width = LSTMS[name]
    net = _rows(["words", "cont", "label"], steps)
    block = {"num_output": width, "weight_filler": _XAVIER}
    net.add("Embed", "vectors", ["words"], embed_param=block | {"input_dim": vocabulary})
    net.add("LSTM", "h", ["vectors", "cont"], recurrent_param=block)
    scores = net.dense("scores", "h", vocabulary, axis=2)
    net.add("SoftmaxWithLoss", "loss", [scores, "label"], softmax_param={"axis": 2})
    _save(folder / "train_val.prototxt", net.layers)
    random, shape = np.random.default_rng(0), (max(values // 100 // batch, steps), batch)
    words, label = random.integers(vocabulary, size=(2, *shape))
    return write_rows(folder, words=words, cont=random.random(shape) > 0.05, label=label)


def _autoencoder(folder: Path, batch: int, values: int) -> str:
    net, blob = _rows(["pixels"], batch), "pixels"
    for depth, width in enumerate(AUTOENCODER[1:-1], 1):
        blob = net.in_place("Sigmoid", net.dense(f"x{depth}", blob, width))
    scores = net.dense("scores", blob, AUTOENCODER[-1])
    net.add("SigmoidCrossEntropyLoss", "loss", [scores, "pixels"])
    _save(folder / "train_val.prototxt", net.layers)
    return write_rows(folder, pixels=random_images(MNIST, values // 10) / 255)


def _ssd_data(batch: int) -> LayerParameter:
    """With the augmentation of SSD's paper."""
    colours = {"brightness_delta": 32, "hue_delta": 18, "brightness_prob": 0.5, "hue_prob": 0.5}
    for kind in "contrast", "saturation":
        colours |= {f"{kind}_prob": 0.5, f"{kind}_lower": 0.5, f"{kind}_upper": 1.5}
    modes = ["LINEAR", "AREA", "NEAREST", "CUBIC", "LANCZOS4"]
    transform = {
        "scale": 1 / 128,
        "mean_value": [128],
        "mirror": True,
        "resize_param": {"height": 300, "width": 300, "interp_mode": modes},
        "emit_constraint": {"emit_type": "CENTER"},
        "distort_param": colours,
        "expand_param": {"prob": 0.5, "max_expand_ratio": 4},
    }
    patch = {"min_scale": 0.3, "min_aspect_ratio": 0.5, "max_aspect_ratio": 2}
    overlaps = [{"min_jaccard_overlap": least} for least in (0.1, 0.3, 0.5, 0.7, 0.9)]
    samplers = [
        {"sampler": patch, "sample_constraint": overlap, "max_sample": 1, "max_trials": 50}
        for overlap in (*overlaps, {"max_jaccard_overlap": 1})
    ]
    return LayerParameter(
        name="data",
        type="AnnotatedData",
        top=["data", "label"],
        transform_param=transform,
        data_param={"source": "source", "backend": "LMDB", "batch_size": batch},
        annotated_data_param={"batch_sampler": [{"max_sample": 1, "max_trials": 1}, *samplers]},
    )


def _ssd(folder: Path, batch: int, values: int) -> str:
    """Each photograph has one to four objects."""
    nets.mobilenet_ssd(net := _after(_ssd_data(batch), (3, 300, 300), "msra"))
    _save(folder / "train_val.prototxt", net.layers)
    random, records = np.random.default_rng(0), []
    for image in random_images(PHOTOGRAPH, values):
        record = AnnotatedDatum(datum={"data": _jpeg(image), "encoded": True}, type="BBOX")
        for label in range(1, random.integers(2, 6)):
            x, y, width, height = random.uniform(0.1, 0.5, 4)
            box = {"xmin": x, "ymin": y, "xmax": x + width, "ymax": y + height}
            record.annotation_group.add(group_label=label, annotation=[{"bbox": box}])
        records.append(record.SerializeToString())
    return _write_records(folder, records)


def _fcn(folder: Path, batch: int, values: int) -> str:
    """A batch is always one image."""
    image = PHOTOGRAPH if values == _VALUES else CIFAR
    nets.fcn_8s(net := _after(_python_data("ChangingSizes", image), image))
    _save(folder / "train_val.prototxt", net.layers)
    return "python"


def _net(name: str, stored: tuple[int, int, int], **choices: object) -> Callable[..., str]:
    return partial(_classifier, name, stored, **choices)


_SMALL_PHOTOGRAPHS = _net(
    "lenet", (3, 128, 128), store=partial(write_jpegs, repeats=1), input_size=CIFAR
)
WORKLOADS = {
    "lenet": Workload(_net("lenet", MNIST), (64, 80), (64, 1000), 0.2),
    "perceptron": Workload(_net("perceptron", MNIST), (10, 4000), (10, 2000)),
    "cifar10-quick": Workload(_net("cifar10-quick", CIFAR), (100, 10), (100, 500), 0.45),
    "resnet-56": Workload(_net("resnet-56", CIFAR, shortcut="B"), (32, 3), (128, 50), 7),
    "wrn-16-4": Workload(_net("wrn-16-4", CIFAR), (32, 3), (128, 100), 3.5),
    "alexnet": Workload(_net("alexnet", IMAGENET), (32, 2), (256, 40), 14),
    "googlenet": Workload(_net("googlenet", IMAGENET), (8, 2), (32, 50), 7.3),
    "vgg-16": Workload(_net("vgg-16", IMAGENET), (4, 2), (32, 40), 17.5),
    "resnet-50": Workload(_net("resnet-50", IMAGENET), (8, 2), (32, 40), 12),
    "squeezenet": Workload(_net("squeezenet", IMAGENET), (32, 2), (32, 100), 3),
    "mobilenet": Workload(_net("mobilenet", IMAGENET), (8, 2), (32, 100), 5),
    "lstm": Workload(partial(_lstm, "lstm"), (16, 80), (16, 100)),
    "lstm-1000": Workload(partial(_lstm, "lstm-1000"), (10, 3), (100, 100), 4),
    "autoencoder": Workload(_autoencoder, (100, 80), (100, 500), update_rule="Adam"),
    "jpegs": Workload(_SMALL_PHOTOGRAPHS, (64, 80), (64, 100)),
    "mobilenet-ssd": Workload(_ssd, (4, 2), (24, 40), 30, needs_lmdb=True),
    "fcn-8s": Workload(_fcn, (1, 1), (1, 40), 20),
    "alexnet-jpegs": Workload(
        _net("alexnet", PHOTOGRAPH, store=write_jpegs), (32, 2), (256, 40), 45
    ),
    "alexnet-encoded": Workload(
        _net("alexnet", IMAGENET, store=write_encoded), (32, 2), (256, 40), 25, needs_lmdb=True
    ),
}
