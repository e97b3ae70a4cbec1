"""The real Caffe runs on which the verdict of `caffelike diff` is calibrated."""

import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from caffelike.data import datum
from caffelike.data.database import write_database
from caffelike.formats import idx


@dataclass(frozen=True)
class Recipe:
    """A net in shorthand (see `_layers`), and how it is trained."""

    layers: str
    iterations: int
    rate: float = 0.01
    schedule: str = 'lr_policy: "inv" gamma: 0.0001 power: 0.75'
    rule: str = "SGD"
    momentum: float = 0.9
    decay: float = 0.0005
    batch: int = 32
    scale: float = 1 / 256
    filler: str = 'type: "xavier"'
    lr_mult: float = 1
    source: str = "train"
    augment: bool = False


RECIPES = {
    "perceptron": Recipe("dense64 ReLU dense10", 2000),
    "dropout": Recipe(
        "conv8/2 ReLU pool dense64 ReLU Dropout dense10",
        1200,
        schedule='lr_policy: "step" gamma: 0.1 stepsize: 800',
        augment=True,
    ),
    "batchnorm": Recipe(
        "conv8/3 norm ReLU conv16/2 norm ReLU dense10",
        800,
        rate=0.02,
        rule="Nesterov",
        schedule='lr_policy: "multistep" gamma: 0.2 stepvalue: 400 stepvalue: 600',
        filler='type: "msra"',
    ),
    "autoencoder": Recipe(
        "dense32 TanH dense784", 800, rate=0.001, schedule='lr_policy: "fixed"', batch=16
    ),
    "shuffled": Recipe(
        "dense48 ReLU dense48 ReLU dense10",
        1200,
        rate=0.02,
        schedule='lr_policy: "poly" power: 1',
        filler='type: "gaussian" std: 0.02',
        source="pictures",
    ),
    "adam": Recipe("conv6/2 ReLU pool dense32 ReLU dense10", 1000, rate=0.001, rule="Adam"),
    "memorising": Recipe("dense64 ReLU dense10", 2000, rate=0.03, source="few"),
    "plateau": Recipe(
        "conv8/2 ReLU pool dense32 ReLU dense32 ReLU dense10",
        1500,
        rate=0.02,
        filler='type: "gaussian" std: 0.03',
    ),
    "lenet": Recipe("conv10/1 pool conv20/1 pool dense100 ReLU dense10", 400),
    "tanh": Recipe(
        "conv8/2 TanH pool LRN dense64 TanH Dropout dense10",
        700,
        rule="Nesterov",
        schedule='lr_policy: "exp" gamma: 0.999',
    ),
}
# Thresholds are never set on these, so that the count also says how they carry to a new net.
UNSEEN_NETS = ("tanh",)
KERNELS = ("Sandybridge", "Nehalem")


def material_changes(recipe: Recipe) -> Iterator[tuple[str, Recipe]]:
    """Faults of a port. Only the change of base_lr shows in the printed rate."""
    if recipe.rule == "Adam":
        yield "SGD for Adam", replace(recipe, rule="SGD")
    else:
        yield "momentum lost", replace(recipe, momentum=0)
    if "norm" not in recipe.layers:  # BatchNorm undoes any scale.
        yield "input scale lost", replace(recipe, scale=1)
        yield "input 16 times too small", replace(recipe, scale=recipe.scale / 16)
    yield "base_lr halved", replace(recipe, rate=recipe.rate / 2)
    yield "lr_mult 0.1", replace(recipe, lr_mult=0.1)
    yield "weight_decay 0.1", replace(recipe, decay=0.1)
    yield "batch 8 times smaller", replace(recipe, batch=recipe.batch // 8)
    if recipe.source != "few":
        yield "256 training images", replace(recipe, source="few")
    yield "fillers lost", replace(recipe, filler='type: "constant"')


def mild_changes(recipe: Recipe) -> Iterator[tuple[str, Recipe]]:
    """Changes near the spread between seeds, which show where the curves stop telling."""
    yield "lr_mult 0.5", replace(recipe, lr_mult=0.5)
    yield "weight_decay doubled", replace(recipe, decay=recipe.decay * 2)


def make_data(folder: Path, images: Path) -> None:
    import cv2

    if (folder / "pictures.txt").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    for name, part, count in (
        ("test", "t10k", None),
        ("few", "train", 256),
        ("train",) * 2 + (None,),
    ):
        pixels = idx.read(str(images / f"{part}-images-idx3-ubyte.gz"), 3)[:count]
        labels = idx.read(str(images / f"{part}-labels-idx1-ubyte.gz"), 1)[:count].tolist()
        records = map(datum.encode, pixels[:, None], labels)
        write_database(str(folder / name), ((b"%08d" % n, r) for n, r in enumerate(records)))
    (folder / "pictures").mkdir()
    for number in range(10_000):
        cv2.imwrite(str(folder / f"pictures/{number}.pgm"), pixels[number])
    listing = "".join(f"pictures/{number}.pgm {labels[number]}\n" for number in range(10_000))
    (folder / "pictures.txt").write_text(listing)


def train(folder: Path, name: str, recipe: Recipe, seed: int, kernel: str = "") -> Path:
    """Return the log, which is made unless it is there."""
    log = folder / f"{name}-{seed}{kernel}.log".replace(" ", "_")
    if log.exists():
        return log
    (folder / "net.prototxt").write_text("\n".join(_layers(recipe)))
    (folder / "solver.prototxt").write_text(
        f'net: "net.prototxt" type: "{recipe.rule}" base_lr: {recipe.rate} {recipe.schedule} '
        f"momentum: {recipe.momentum} weight_decay: {recipe.decay} random_seed: {seed} "
        f"max_iter: {recipe.iterations} display: 1 test_interval: 100 test_iter: 5 "
        "snapshot_after_train: false solver_mode: CPU"
    )
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    environment |= {"OPENBLAS_CORETYPE": kernel} if kernel else {}
    command = [f"{os.environ['CAFFE_PREFIX']}/bin/caffe", "train", "-solver", "solver.prototxt"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
    log.write_bytes(done.stderr)
    return log


def _layers(recipe: Recipe) -> Iterator[str]:
    yield _data(recipe, "TRAIN", recipe.source, recipe.batch)
    yield _data(recipe, "TEST", "test", 100)
    learned = f"param {{ lr_mult: {recipe.lr_mult} }} " * 2
    filler = f"weight_filler {{ {recipe.filler} }}"
    blob = "data"
    for number, word in enumerate(recipe.layers.split()):
        if word.startswith("conv"):
            width, stride = word.removeprefix("conv").split("/")
            settings = f"num_output: {width} kernel_size: 5 stride: {stride} {filler}"
            steps = [("Convolution", f"{learned} convolution_param {{ {settings} }}")]
        elif word.startswith("dense"):
            settings = f"num_output: {word.removeprefix('dense')} {filler}"
            steps = [("InnerProduct", f"{learned} inner_product_param {{ {settings} }}")]
        elif word == "pool":
            steps = [("Pooling", "pooling_param { pool: MAX kernel_size: 2 stride: 2 }")]
        elif word == "norm":
            steps = [("BatchNorm", ""), ("Scale", f"{learned} scale_param {{ bias_term: true }}")]
        else:
            steps = [(word, "")]
        for kind, settings in steps:
            top = f"{kind.lower()}{number}"
            yield _layer(top, kind, [blob], settings)
            blob = top
    if recipe.layers.endswith("dense784"):
        yield _layer("flat", "Flatten", ["data"])
        yield _layer("loss", "EuclideanLoss", [blob, "flat"])
        yield 'layer { name: "unused" type: "Silence" bottom: "label" }'
    else:
        yield _layer("loss", "SoftmaxWithLoss", [blob, "label"])
        yield _layer("accuracy", "Accuracy", [blob, "label"], "include { phase: TEST }")


def _data(recipe: Recipe, phase: str, source: str, batch: int) -> str:
    kind, block = "Data", f'data_param {{ source: "{source}" backend: LMDB'
    if source == "pictures":
        kind = "ImageData"
        block = 'image_data_param { source: "pictures.txt" shuffle: true is_color: false'
    augment = "crop_size: 26 mirror: true" if recipe.augment else ""
    return (
        f'layer {{ name: "data" type: "{kind}" top: "data" top: "label" '
        f"include {{ phase: {phase} }} {block} batch_size: {batch} }} "
        f"transform_param {{ scale: {recipe.scale} {augment} }} }}"
    )


def _layer(name: str, kind: str, bottoms: list[str], settings: str = "") -> str:
    inputs = " ".join(f'bottom: "{bottom}"' for bottom in bottoms)
    return f'layer {{ name: "{name}" type: "{kind}" {inputs} top: "{name}" {settings} }}'
