"""`predict` and `evaluate` on detectors and segmenters."""

import json
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
import torch

import caffelike
from tests.nets import conv, given, layer, softmax_loss
from tests.ssd import cases, outcome, pictures
from tests.workspace import colour_images, png

MODEL = "--model=net.prototxt --weights=w.caffemodel"
DETECTOR = given(data=(1, 3, 32, 32)) + cases.body() + cases.scoring().rpartition("layer {")[0]
SEGMENTER = given(data=(1, 3, 12, 20)) + conv("scores", "data", 3, "kernel_size: 1")


def run(project, line):
    result = project.command(*line.split(), "--json")
    assert result.code == 0, result.last_line
    return list(map(json.loads, result.printed.splitlines()))


def saved(project, text):
    project.write(text)
    net = caffelike.load_net("net.prototxt", seed=1)
    net.save_weights("w.caffemodel")
    return net


def image_file(name, height=12, width=20, seed=0):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    [image] = colour_images(1, height, width, seed=seed)
    Path(name).write_bytes(png(image))
    return torch.from_numpy(image).float()[None]


@pytest.mark.parametrize("as_onnx", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_boxes_are_in_the_images_own_pixels(project, as_onnx):
    net = saved(project, DETECTOR)
    image_file("a.png", 50, 80)
    small = torch.from_numpy(cv2.resize(cv2.imread("a.png"), (32, 32))).permute(2, 0, 1)
    rows = net(small[None] * 0.01)["found"][0, 0].tolist()
    rows = np.array(sorted((row for row in rows if row[2] >= 0.4), key=lambda row: -row[2]))
    if as_onnx:
        assert project.command("export", *MODEL.split(), "-o=net.onnx").code == 0
    model = "--model=net.onnx" if as_onnx else MODEL
    Path("names.txt").write_text("background\nant\nbee\nfly\n")
    [found] = run(project, f"predict {model} --scale=0.01 --threshold=0.4 --labels=names.txt a.png")
    assert [x["label"] for x in found["predictions"]] == [
        ["ant", "bee", "fly"][int(label) - 1] for label in rows[:, 1]
    ]
    boxes = [x["box"] for x in found["predictions"]]
    np.testing.assert_allclose(boxes, rows[:, 3:].clip(0, 1) * [80, 50, 80, 50], atol=0.01)
    assert cv2.imread(found["picture"]).shape == (50, 80, 3)
    Path("names.txt").write_text("ant\nbee\nfly\n")
    line = f"predict {model} --scale=0.01 --threshold=0.4 --labels=names.txt a.png"
    if as_onnx:
        assert "class 0 or 1" in project.command(*line.split()).last_line
    else:
        assert run(project, line) == [found]


@pytest.mark.parametrize(
    "ending", ["", layer("ArgMax", "best", "scores", rest="argmax_param { axis: 1 }")]
)
def test_each_image_of_a_folder_gets_its_own_mask(project, ending):
    net = saved(project, SEGMENTER + ending)
    names = ["in/a.jpg", "in/a.png", "in/more/a.png"]
    inputs = [image_file(name, seed=seed) for seed, name in enumerate(names)]
    Path("in/notes.txt").write_text("no image")
    for _ in range(2):  # The second run does not take the first one's pictures for images.
        found = run(project, f"predict {MODEL} -o=in/out in")
        assert [each["image"] for each in found] == names
    for each, x in zip(found, inputs, strict=True):
        expected = net.inspect({"data": x}, ["scores"])["scores"][0].argmax(0)
        np.testing.assert_array_equal(cv2.imread(each["mask"], cv2.IMREAD_UNCHANGED), expected)


@pytest.mark.slow
def test_an_export_gives_the_same_mask(project):
    saved(project, SEGMENTER)
    image_file("a.png", 30, 31)
    assert project.command("export", *MODEL.split(), "-o=net.onnx").code == 0
    assert run(project, "predict --model=net.onnx a.png") == run(project, f"predict {MODEL} a.png")


def test_no_file_of_the_users_is_replaced(project):
    saved(project, SEGMENTER)
    image_file("a.png", 30, 31)
    image_file("a.png.mask.png")
    before = Path("a.png.mask.png").read_bytes()
    line = f"predict {MODEL} -o=. a.png"
    assert "is an input" in project.command(*line.split(), "a.png.mask.png").last_line
    assert cv2.imread(run(project, line)[0]["mask"]).shape[:2] == (30, 31)
    assert Path("a.png.mask.png.bak1").read_bytes() == before


def test_mean_iou_follows_the_formula_of_fcn(project):
    random = np.random.RandomState(0)
    data, labels = random.randn(5, 4, 6, 6), random.choice([0, 1, 255], (5, 1, 6, 6))
    data[:, 3] = -9  # Class 3 neither occurs nor is predicted, and class 2 is only predicted.
    with h5py.File("rows.h5", "w") as file:
        file["data"], file["label"] = data.round(), labels * 1.0  # Many scores tie.
    Path("rows.txt").write_text("rows.h5")
    block = 'hdf5_data_param { source: "rows.txt" batch_size: 2 }'
    net = layer("HDF5Data", "data", "", "data label", block) + layer("Scale", "scores", "data")
    saved(project, net + softmax_loss(rest="loss_param { ignore_label: 255 }"))
    best, labels = data.round().argmax(1), labels[:, 0]
    ious = [
        ((best == c) & (labels == c)).sum() / (((best == c) | (labels == c)) & (labels < 4)).sum()
        for c in range(3)
    ]
    [found] = run(project, f"evaluate {MODEL}")
    assert [row["iou"] for row in found["classes"]] == [*ious, None]
    assert found["models"][0]["mean_iou"] == pytest.approx(np.mean(ious))
    weighted = np.average(ious, weights=[(labels == c).sum() for c in range(3)])
    assert found["models"][0]["weighted_iou"] == pytest.approx(weighted)
    assert "Mean IoU" in project.command("evaluate", *MODEL.split(), "-o=out").printed


def test_map_is_that_of_ssds_solver_whatever_the_batch_size(project):
    Path("data").mkdir(exist_ok=True)
    pictures.make_data(Path("data"))
    project.write(cases.CASES["plain"].net, cases.CASES["plain"].contents["solver.prototxt"])
    project.train()
    recorded = float(outcome.load("plain")["log"][-1].split()[-1])
    line = "evaluate --solver=solver.prototxt --weights=run_iter_6.caffemodel"
    [whole], [wrapped] = run(project, line), run(project, f"{line} --batch-size=4")
    assert whole["models"][0]["map"] == pytest.approx(recorded, 2e-4)
    assert wrapped["classes"] == whole["classes"]
    assert run(project, f"{line} --ap-version=11point")[0]["models"] != whole["models"]
    assert "has a mAP of" in project.command(*line.split(), "-o=out").printed


GROWING = """
import caffe

class Growing(caffe.Layer):
    def setup(self, bottom, top):
        self.index = 0
    def reshape(self, bottom, top):
        top[0].reshape(1, 2, 2, 2 + self.index)
        top[1].reshape(1, 1, 2, 2 + self.index)
    def forward(self, bottom, top):
        top[0].data[0, 0], top[0].data[0, 1], top[1].data[...] = 1, 0, self.index % 2
        self.index = (self.index + 1) % 3
"""


def test_a_python_layer_with_images_of_several_sizes_is_scored(project, monkeypatch):
    Path("growing.py").write_text(GROWING)
    monkeypatch.syspath_prepend(".")
    block = 'python_param { module: "growing" layer: "Growing" }'
    net = layer("Python", "data", "", "data label", block) + layer("Scale", "scores", "data")
    saved(project, net + softmax_loss())
    assert "--records" in project.command("evaluate", *MODEL.split()).last_line
    [found] = run(project, f"evaluate {MODEL} --records=3")
    assert [row["iou"] for row in found["classes"]] == [(4 + 8) / (4 + 6 + 8), 0]
