"""Every data layer and loss, with every command that takes a net.

The cases go by `KINDS`, so a new type fails here until it has one. Each command gives a result that
agrees with the library's, or else the one refusal that `REFUSALS` lists.
"""

import csv
import json
import re
import runpy
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import caffelike
from caffelike.compare import compare
from caffelike.data import datum
from caffelike.data.database import open_database
from caffelike.errors import InputError
from caffelike.experiments.sweep import sweep_report
from caffelike.formats.kinds import KINDS
from caffelike.formats.schema import BlobProto
from caffelike.logs import plot
from tests import workspace
from tests.nets import conv, dense, dummy, given, layer, softmax_loss
from tests.ssd import pictures

PLUGIN = """
import numpy as np, torch, caffelike

@caffelike.register_layer
class PluginData(torch.utils.data.Dataset):
    def __init__(self, source):
        self.count = len(open(source).readlines())
    def __len__(self):
        return self.count
    def __getitem__(self, index):
        return np.full((3, 6, 6), index), index % 2

@caffelike.register_layer(loss=True)
class PluginCost(torch.nn.Module):
    def forward(self, x, wanted):
        return (x - wanted).square().mean()
"""
SMALL = "transform_param { scale: 0.01 }"
CLASSES = dense("scores", "data", 2) + softmax_loss()
PIXELS = conv("scores", "data", 2, "kernel_size: 1") + softmax_loss()
DATABASE = 'data_param { source: "%s" backend: LMDB batch_size: 2 }'
LIST = '%s_param { source: "%s.txt" batch_size: 2 %s }'
SHAPES = "shape { dim: [2, 3, 6, 6] } shape { dim: 2 }"
# The layer's settings, and the layers that follow it.
DATA = {
    "Data": (DATABASE % "datums" + SMALL, CLASSES),
    "ImageData": (LIST % ("image_data", "images", "") + SMALL, CLASSES),
    "WindowData": (
        LIST % ("window_data", "windows", "") + "transform_param { crop_size: 6 scale: 0.01 }",
        CLASSES,
    ),
    "HDF5Data": (LIST % ("hdf5_data", "hdf5", ""), CLASSES),
    "MemoryData": ("memory_data_param { batch_size: 2 channels: 3 height: 6 width: 6 }", CLASSES),
    "DummyData": (f"dummy_data_param {{ {SHAPES} data_filler {{ value: 1 }} }}", CLASSES),
    "Input": (f"input_param {{ {SHAPES} }}", CLASSES),
    "AnnotatedData": (
        DATABASE % "boxes" + SMALL,
        dense("scores", "data", 2)
        + layer("Reduction", "loss", "scores", rest="loss_weight: 1")
        + layer("Silence", "silence", "label", ""),
    ),
    "ImageSegData": (LIST % ("image_data", "pairs", "label_type: PIXEL") + SMALL, PIXELS),
    "ImageLabelmapData": (LIST % ("image_data", "pairs", "") + SMALL, PIXELS),
    "DenseImageData": (LIST % ("dense_image_data", "pairs", "") + SMALL, PIXELS),
    "PluginData": (LIST % ("plugin_data", "images", ""), CLASSES),
}
WANTED = dummy("wanted", (2, 2), "value: 0.5")
PROB = layer("Softmax", "prob", "scores")


def reshaped(name, bottom, shape):
    return layer("Reshape", name, bottom, rest=f"reshape_param {{ shape {{ dim: {shape} }} }}")


# The layers that it needs, its bottoms, and its settings.
LOSSES = {
    "SoftmaxWithLoss": ("", "scores label", ""),
    "SoftmaxWithLossOHEM": ("", "scores label", ""),
    "HingeLoss": ("", "scores label", ""),
    "MultinomialLogisticLoss": (PROB, "prob label", ""),
    "InfogainLoss": ("", "scores label", 'infogain_loss_param { source: "gains.binaryproto" }'),
    "ContrastiveLoss": (dense("other", "data", 2), "scores other label", ""),
    "EuclideanLoss": (WANTED, "scores wanted", ""),
    "WeightedEuclideanLoss": (WANTED, "scores wanted wanted", ""),
    "SigmoidCrossEntropyLoss": (WANTED, "scores wanted", ""),
    "SmoothL1Loss": (WANTED, "scores wanted", ""),
    "SmoothL1LossOHEM": (WANTED, "scores wanted", ""),
    "PluginCost": (WANTED, "scores wanted", ""),
    "CenterLoss": ("", "scores label", "center_loss_param { num_output: 2 }"),
    "CtcLoss": (
        reshaped("steps", "scores", [-1, 1, 2]) + dummy("word", (1, 1), "value: 0"),
        "steps word",
        "ctc_loss_param { alphabet_size: 2 blank_label: 1 time_step: 2 }",
    ),
    "MultiBoxLoss": (
        conv("cell", "data", 4, "kernel_size: 6")
        + layer("Flatten", "loc", "cell")
        + layer("PriorBox", "priors", "cell data", rest="prior_box_param { min_size: 5 }")
        + layer("AnnotatedData", "truth", "", "unused boxes", DATABASE % "boxes")
        + layer("Silence", "silence", "unused", ""),
        "loc scores priors boxes",
        "multibox_loss_param { num_classes: 2 overlap_threshold: 0.01 } "
        "propagate_down: [true, true, false, false]",
    ),
}
TYPES = [name for name, kind in KINDS.items() if kind.is_data or kind.is_loss]
TYPES += ["PluginData", "PluginCost"]


class RefusalError(Exception):
    pass


def write_data(folder, count):
    images = workspace.colour_images(count, 6, 6, seed=count)
    for at, image in enumerate(images):
        (folder / f"{at}.png").write_bytes(workspace.png(image))
        (folder / f"labels{at}.png").write_bytes(workspace.png(image[:1] // 128))
    windows = "# {0}\n{0}.png\n3\n6\n6\n2\n1 0.9 0 0 4 4\n0 0.1 1 1 5 5\n"
    lines = {"images": "{0}.png {1}\n", "pairs": "{0}.png labels{0}.png\n", "windows": windows}
    for name, line in lines.items():
        (folder / f"{name}.txt").write_text("".join(line.format(n, n % 2) for n in range(count)))
    for name in "datums", "boxes":
        shutil.rmtree(folder / name, ignore_errors=True)
    labels = np.arange(count) % 2
    workspace.write_records(folder / "datums", map(datum.encode, images, labels.tolist()))
    boxed = [(image.transpose(1, 2, 0), [(1, 1, 1, 5, 5, False)]) for image in images]
    pictures.write(folder / "boxes", boxed)
    with h5py.File(folder / "rows.h5", "w") as file:
        file["data"], file["label"] = images / 100, labels
    (folder / "hdf5.txt").write_text("rows.h5")
    gains = BlobProto(num=1, channels=1, height=2, width=2, data=[1, 0, 0, 1])
    (folder / "gains.binaryproto").write_bytes(gains.SerializeToString())


class Case:
    """The net and its data lie in a folder apart, so that no path works by chance."""

    MODEL = "--model job/net.prototxt --weights w.caffemodel"

    def __init__(self, project, name, phase):
        self.project, self.name = project, name
        Path("net.prototxt").unlink()
        Path("job").mkdir()
        write_data(Path("job"), 4)
        source = name if name in DATA else "Data"
        settings, rest = DATA[source]
        if name not in DATA:
            before, bottoms, block = LOSSES[name]
            rest = dense("scores", "data", 2) + before + layer(name, "loss", bottoms, rest=block)
        Path("job/net.prototxt").write_text(
            layer(source, "data", "", "data label", settings) + rest
        )
        Path("job/solver.prototxt").write_text(f"{project.SOLVER} test_iter: 2 test_interval: 4")
        Path("plugin.py").write_text(PLUGIN)
        runpy.run_path("plugin.py")
        self.net = caffelike.load_net("job/net.prototxt", phase, seed=5)
        self.inputs = {x.name: torch.zeros(x.shape) for x in self.net.graph.inputs}
        self.net.save_weights("w.caffemodel")

    def run(self, line):
        result = self.project.command(*line.split(), "--plugin=plugin.py")
        if result.code:
            raise RefusalError(result.log + result.printed)
        return result

    def assert_loss(self, found, batches=1):
        expected = np.mean([self.net(**self.inputs).loss.item() for _ in range(batches)])
        assert float(found) == pytest.approx(expected, rel=1e-4, abs=1e-6)


def train(case):
    log = case.run("train --solver job/solver.prototxt --set test_iter= --set test_interval=").log
    case.assert_loss(re.search(r"Iteration 0 .*loss = (\S+)", log)[1])


def score(case):
    log = case.run(f"test {case.MODEL} --iterations 2 --seed 5").log
    case.assert_loss(re.search(r"\] Loss: (\S+)", log)[1], 2)


def time(case):
    log = case.run(f"time {case.MODEL} --iterations 1 --seed 5").log
    case.assert_loss(re.search(r"Initial loss: (\S+)", log)[1])


def extract_features(case):
    case.run("extract-features w.caffemodel job/net.prototxt scores out 1 lmdb --seed 5")
    records = open_database("out").read(b"", 2)[0]
    found = np.stack([datum.decode(record, "out")[0].ravel() for record in records])
    expected = case.net.run(case.inputs, ["scores"])["scores"].detach().reshape(2, -1)
    np.testing.assert_allclose(found, expected, 1e-4, 1e-5)


def evaluate(case):
    flag = "--batch-size 3" if case.name in DATA else ""
    if case.name in ("WindowData", "DummyData"):
        flag = "--records 4 --seed 5"
    found = json.loads(case.run(f"evaluate {case.MODEL} {flag} --json").printed)
    assert found["records"] == 4
    case.assert_loss(found["models"][0]["outputs"]["loss"], 2)


def predict(case):
    printed = case.run(f"predict {case.MODEL} --json job/0.png").printed
    found = json.loads(printed)["predictions"]
    # A detector has no boxes for class 0, which is the background.
    assert {each["index"] for each in found} == ({1} if "box" in found[0] else {0, 1})


def gradcheck(case):
    found = json.loads(case.run(f"gradcheck {case.MODEL} --samples 2 --json").printed)
    assert {"loss", "scores"} <= {each["layer"] for each in found["gradients"]}


def inspect(case):
    is_resizable = case.name in DATA and case.name not in ("DummyData", "PluginData")
    flag = "--batch-size 3" if is_resizable else ""
    [rows] = json.loads(case.run(f"inspect {case.MODEL} --json {flag}").printed).values()
    assert rows[0]["shape"][0] == (3 if is_resizable else 2)


def check(case):
    assert not json.loads(case.run("check job/solver.prototxt --json").printed)["problems"]


def draw(case):
    assert case.name in case.run("draw job/net.prototxt").printed


def export_and_compare(case):
    case.run(f"export {case.MODEL} -o net.onnx")
    assert (
        json.loads(case.run(f"compare {case.MODEL} net.onnx --json").printed)["verdict"]
        == "consistent"
    )


def port(case):
    assert "Wrote the port" in case.run("port --solver job/solver.prototxt -o ported").printed


def sweep(case):
    line = "sweep --solver job/solver.prototxt -o out"
    case.run(line)
    log = case.run("train --solver job/solver.prototxt").log
    with open("out/results.csv") as file:
        [row] = csv.DictReader(file)
    assert row["loss"] == re.findall(r"Test net output #\d+: loss = (\S+)", log)[-1]
    if case.name not in ("Input", "DummyData"):
        write_data(Path("job"), 6)
        with pytest.raises(RefusalError, match="was set up with another solver, net, data"):
            case.run(line)


COMMANDS = [train, score, time, extract_features, evaluate, predict, gradcheck, inspect]
COMMANDS += [check, draw, export_and_compare, port, sweep]
PAIRS = "ImageSegData ImageLabelmapData DenseImageData"
# For each command, words of a refusal, and the types that get it.
REFUSALS = {
    **{
        each: {"{} has no data": "MemoryData"}
        for each in (train, score, time, extract_features, sweep)
    },
    evaluate: {
        "no layer has data of its own": "MemoryData Input",
        "'data' is of type {}": "PluginData",
        "no loss over classes": """ContrastiveLoss EuclideanLoss SigmoidCrossEntropyLoss CtcLoss
            SmoothL1Loss SmoothL1LossOHEM CenterLoss MultiBoxLoss PluginCost AnnotatedData
            WeightedEuclideanLoss""",
    },
    predict: {"not one score for each class": "AnnotatedData CtcLoss"},
    port: {
        "has no data loader": f"{PAIRS} WindowData MemoryData AnnotatedData PluginData MultiBoxLoss"
    },
}


def crossed():
    for name in TYPES:
        for command in COMMANDS:
            is_quick = name in DATA and command in (evaluate, sweep)
            marks = [] if is_quick else [pytest.mark.slow]
            yield pytest.param(name, command, marks=marks, id=f"{name}-{command.__name__}")


def test_every_data_layer_and_loss_has_a_case():
    assert {*DATA, *LOSSES} == {*TYPES}


@pytest.mark.parametrize(("name", "command"), list(crossed()))
def test_a_command_gives_the_right_result_or_refuses_by_name(project, monkeypatch, name, command):
    monkeypatch.setattr(sweep_report, "_pictures", lambda results: [])  # Drawing takes longest.
    monkeypatch.setattr(plot, "save_plot", lambda *arguments, **options: None)
    case = Case(project, name, "TRAIN" if command in (train, time) else "TEST")
    for words, names in REFUSALS.get(command, {}).items():
        if name in names.split():
            with pytest.raises(RefusalError, match=words.format(name)):
                command(case)
            return
    command(case)


def test_the_library_compares_with_the_flags_that_bring_in_layers(project):
    Path("plugin.py").write_text(PLUGIN)
    loss = layer("PluginCost", "loss", "y wanted")
    project.write(given(x=(2, 3), wanted=(2, 2)) + dense("y", "x", 2) + loss)
    port, flags = torch.nn.Linear(3, 2), {"plugin": "plugin.py", "python_path": ".", "python": 3}
    assert compare(port, model="net.prototxt", dialect="bvlc", **flags).consistent
    with pytest.raises(InputError, match="dialect 'none'"):
        compare(port, model="net.prototxt", dialect="none")
