"""The nets that the benchmark trains, with their solvers and random data."""

import io
import math
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import click
import cv2
import h5py
import numpy as np

from caffelike.cli.main import run as run_command
from caffelike.data import datum
from caffelike.data.database import write_database

SOLVER = {
    "type": "SGD", "base_lr": 1e-4, "lr_policy": "fixed", "momentum": 0.9, "weight_decay": 5e-4,
    "iter_size": 1, "test_initialization": True, "snapshot": 0, "snapshot_after_train": False,
    "random_seed": 1, "solver_mode": "CPU",
}  # fmt: skip
_VALUES = 47_040_000  # As many as MNIST has.
_XAVIER = 'weight_filler { type: "xavier" }'
STEPS, WORDS, WIDTH = 40, 64, 128
AUTOENCODER = 784, 1000, 500, 250, 30, 250, 500, 1000, 784


@dataclass(frozen=True)
class Workload:
    # Takes a folder, the batch size, the solver's fields and how many values of data to make.
    # It writes train_val.prototxt, solver.prototxt and the data, and returns the data's kind.
    write: Callable[[Path, int, dict[str, object], int], str]
    # The batch size, and the iterations in an interval.
    on_cpu: tuple[int, int]
    on_gpu: tuple[int, int]

    def prepare(self, folder: Path, batch: int, iterations: int, *, tiny: bool = False) -> str:
        end = 2 * iterations + 1
        fields = {"display": iterations, "test_iter": iterations, "max_iter": end}
        fields |= {"test_interval": end}
        return self.write(folder, batch, SOLVER | fields, 10_000 if tiny else _VALUES)


def random_images(shape: tuple[int, int, int], values: int) -> np.ndarray:
    count = max(values // math.prod(shape), 2)
    return np.random.default_rng(0).integers(256, size=(count, *shape), dtype="u1")


def write_rows(folder: Path, **columns: np.ndarray) -> str:
    with h5py.File(folder / "rows.h5", "w") as file:
        for name, rows in columns.items():
            file[name] = rows.astype("f4")
    (folder / "source").write_text("rows.h5")
    return "hdf5"


def _write_files(folder: Path, images: np.ndarray, suffix: str) -> str:
    for index, image in enumerate(images):
        cv2.imwrite(str(folder / f"{index}.{suffix}"), image.transpose(1, 2, 0))
    (folder / "source").write_text("".join(f"{n}.{suffix} 3\n" for n in range(len(images))))
    return "images"


def _write_pixels(folder: Path, images: np.ndarray) -> str:
    """All of class 3, in a form that needs no decoding."""
    if find_spec("lmdb"):
        records = ((b"%08d" % index, datum.encode(image, 3)) for index, image in enumerate(images))
        write_database(str(folder / "source"), records, "lmdb")
        return "lmdb"
    if images.shape[2] <= 32:
        return write_rows(folder, data=images / np.float32(128) - 1, label=np.full(len(images), 3))
    return _write_files(folder, images, "bmp")


def write_jpegs(folder: Path, images: np.ndarray) -> str:
    """Blurred, since noise takes far longer to decode than a photograph does."""
    blurred = [[cv2.blur(plane, (5, 5)) for plane in image] for image in images]
    return _write_files(folder, np.array(blurred), "jpg")


def _zoo(
    arguments: str,
    stored: tuple[int, int, int],
    folder: Path,
    batch: int,
    fields: dict[str, object],
    values: int,
    store: Callable[[Path, np.ndarray], str] = _write_pixels,
) -> str:
    backend = store(folder, random_images(stored, values))
    arguments += f" -o . --train source --test source --backend {backend}"
    arguments += "" if backend == "hdf5" else " --mean 128"
    arguments += f" --batch-size {batch} --test-batch-size {batch}"
    settings = [f"--set={field}={value}" for field, value in fields.items()]
    with chdir(folder), redirect_stdout(io.StringIO()):  # A process would take seconds to start.
        if run_command(["zoo", *arguments.split(), *settings]):
            raise click.ClickException(f"zoo {arguments} failed")
    return backend


def _layer(kind: str, bottoms: str, tops: str, block: str = "") -> str:
    blobs = [f'bottom: "{name}"' for name in bottoms.split()]
    blobs += [f'top: "{name}"' for name in tops.split()]
    return f'layer {{ name: "{kind}_{tops.split()[0]}" type: "{kind}" {" ".join(blobs)} {block} }}'


def _rows(tops: str, batch: int) -> str:
    block = f'hdf5_data_param {{ source: "source" batch_size: {batch} }}'
    return _layer("HDF5Data", "", tops, block)


def _dense(bottom: str, top: str, outputs: int, axis: int = 1) -> str:
    block = f"inner_product_param {{ num_output: {outputs} axis: {axis} {_XAVIER} }}"
    return _layer("InnerProduct", bottom, top, block)


def _write_definitions(folder: Path, layers: list[str], fields: dict[str, object]) -> None:
    (folder / "train_val.prototxt").write_text("\n".join(layers))
    lines = [
        f'{field}: "{value}"' if field in ("net", "type", "lr_policy") else f"{field}: {value}"
        for field, value in ({"net": "train_val.prototxt"} | fields).items()
    ]
    (folder / "solver.prototxt").write_text("\n".join(lines))


def _lstm(folder: Path, batch: int, fields: dict[str, object], values: int) -> str:
    """A language model. Each stream starts a new sentence at moments of its own."""
    random, shape = np.random.default_rng(0), (max(values // 100 // batch, STEPS), batch)
    words, label = random.integers(WORDS, size=(2, *shape))
    embed = f"embed_param {{ input_dim: {WORDS} num_output: {WIDTH} {_XAVIER} }}"
    layers = [
        _rows("words cont label", STEPS),
        _layer("Embed", "words", "vectors", embed),
        _layer("LSTM", "vectors cont", "h", f"recurrent_param {{ num_output: {WIDTH} {_XAVIER} }}"),
        _dense("h", "scores", WORDS, axis=2),
        _layer("SoftmaxWithLoss", "scores label", "loss", "softmax_param { axis: 2 }"),
    ]
    _write_definitions(folder, layers, fields)
    return write_rows(folder, words=words, cont=random.random(shape) > 0.05, label=label)


def _autoencoder(folder: Path, batch: int, fields: dict[str, object], values: int) -> str:
    layers = [_rows("x0", batch)]
    for depth, width in enumerate(AUTOENCODER[1:], 1):
        layers.append(_dense(f"x{depth - 1}", top := f"x{depth}", width))
        layers.append(_layer("Sigmoid", top, top))
    layers[-1] = _layer("SigmoidCrossEntropyLoss", f"{top} x0", "loss")
    _write_definitions(folder, layers, fields | {"type": "Adam"})
    return write_rows(folder, x0=random_images((1, 28, 28), values // 10) / 255)


_MNIST, _CIFAR, _IMAGENET = (1, 28, 28), (3, 32, 32), (3, 256, 256)
_SMALL_PHOTOGRAPHS = partial(
    _zoo, "lenet --resize 32,32 --input-size 3,32,32", (3, 128, 128), store=write_jpegs
)
WORKLOADS = {
    "lenet": Workload(partial(_zoo, "lenet", _MNIST), (64, 80), (64, 1000)),
    "perceptron": Workload(
        partial(_zoo, "perceptron --cost softmax", _MNIST), (10, 4000), (10, 2000)
    ),
    "alexnet": Workload(partial(_zoo, "alexnet", _IMAGENET), (32, 2), (128, 30)),
    "wrn-16-4": Workload(partial(_zoo, "wrn-16-4", _CIFAR), (32, 3), (128, 100)),
    "resnet-50": Workload(partial(_zoo, "resnet-50", _IMAGENET), (8, 2), (32, 20)),
    "lstm": Workload(_lstm, (16, 80), (16, 100)),
    "autoencoder": Workload(_autoencoder, (100, 80), (100, 500)),
    "jpegs": Workload(_SMALL_PHOTOGRAPHS, (64, 80), (64, 100)),
}
