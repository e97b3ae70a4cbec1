"""Plug-ins in the place of a one-off fork's layers."""

import pickle
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

import caffelike
from caffelike.errors import InputError
from caffelike.formats import binary
from caffelike.formats.schema import LayerParameter
from tests.export.running import assert_close, run_onnx, run_port, succeed
from tests.nets import classify, conv, dense, given, layer, softmax_loss
from tests.runs import assert_resumes_exactly

X = given(x=(2, 3, 4, 4))


def load(project, text, **options):
    project.write(text)
    return caffelike.load_net("net.prototxt", **options)


def write_model(**blobs):
    layers = [
        (LayerParameter(name=name), [(np.float32(array), None) for array in arrays])
        for name, arrays in blobs.items()
    ]
    Path("fork.caffemodel").write_bytes(b"".join(binary.model_chunks("", layers)))


def test_a_forks_block_becomes_keyword_arguments_and_is_written_back(project):
    seen = []

    @caffelike.register_layer
    class OddOne(nn.Identity):
        def __init__(self, lambda_, axes: list[int], sizes=(), **others):
            super().__init__()
            seen.append({"lambda": lambda_, "axes": axes, "sizes": sizes, **others})

    block = """odd_param { lambda: 1e-1f axes: - 2 sizes: 3, # a comment
        mode: FAST; on: true name: "a\\"" 'é' step: 1 step: 2 inner < at: [0x10] > } loose: 0.5"""
    expected = {"lambda": 0.1, "axes": [-2], "sizes": [3], "mode": "FAST", "on": True, "loose": 0.5}
    expected |= {"name": 'a"é', "step": [1, 2], "inner": {"at": [16]}}
    load(project, X + layer("OddOne", "y", "x", rest=block)).save_prototxt("saved.prototxt")
    assert seen[-1] == expected
    assert "odd_param {" in Path("saved.prototxt").read_text()
    old = 'input: "x" input_dim: [1, 1, 1, 1] '
    old += f'layers {{ bottom: "x" top: "y" type: ODD_ONE {block} }}'
    for text in (Path("saved.prototxt").read_text(), old):
        seen.clear()
        load(project, text)
        assert seen[-1] == expected


class Shift(nn.Module):
    def __init__(self, bottom_shapes, num_output=1, hole=1):
        super().__init__()
        self.weight, self.hole = nn.Parameter(torch.zeros(num_output)), hole

    def forward(self, x):
        return x * self.hole + self.weight.sum()


@pytest.mark.parametrize(
    ("kind", "block", "message"),
    [
        ("Shift", "shift_param { depth: 2 }", "shift_param.depth is not supported: Shift has no"),
        ("Shift", "a_param { hole: 2 } b_param { hole: 3 }", "b_param.hole is in another block"),
        ("Shift", "a_param { bias_filler {} }", "bias_filler is not supported"),
        ("Shift", "a_param { hole: ${N} }", "hole holds a template"),
        ("Shift", "param { speed: 2 }", "ParamSpec has no field 'speed'"),
        ("ReLU", "shift_param { hole: 2 }", ":2: LayerParameter has no field 'shift_param'"),
    ],
)
def test_a_field_that_nothing_takes_is_refused(project, kind, block, message):
    caffelike.register_layer(Shift)
    with pytest.raises(InputError, match=message):
        load(project, X + layer(kind, "y", "x", rest=block))


def test_a_plugin_replaces_a_built_in_type_and_gets_caffes_filler(project):
    built_in = load(project, given(x=(1, 1)) + dense("y", "x", 5, "bias_term: false"), seed=1)
    with pytest.raises(InputError, match="replace=True"):
        caffelike.register_layer("Convolution")(Shift)
    caffelike.register_layer("Convolution", replace=True)(Shift)
    fillers = 'weight_filler { type: "xavier" }'
    net = load(project, X + conv("y", "x", 5, "hole: 3 engine: CAFFE", fillers=fillers), seed=1)
    [weight], x = net.parameters(), torch.randn(2, 3, 4, 4)
    assert torch.equal(weight, next(built_in.parameters()).flatten())
    torch.testing.assert_close(net(x)["y"], 3 * x + weight.sum())
    assert torch.equal(pickle.loads(pickle.dumps(net))(x)["y"], net(x)["y"])
    with pytest.raises(InputError, match=r"convolution_param\.kernel_size is not supported"):
        load(project, X + conv("y", "x", fillers=""))


NORM = """
import torch
from torch import nn

import caffelike


@caffelike.register_layer("BN")
class Norm(nn.Module):
    blob_order = ("mean", "gain")

    def __init__(self, bottom_shapes, power):
        super().__init__()
        self.gain, self.power = nn.Parameter(torch.ones(bottom_shapes[0][1])), power
        self.register_buffer("mean", torch.zeros(bottom_shapes[0][1]))

    def forward(self, x):
        return (x - self.mean[:, None, None]) ** self.power * self.gain[:, None, None]
"""


def test_a_forks_blobs_load_and_reach_an_export_and_a_port(project):
    mean, gain = np.random.RandomState(0).randn(2, 1, 3, 1, 1)
    write_model(y=[mean, gain])
    project.write(X + layer("BN", "y", "x", rest="bn_param { power: 2 }"))
    Path("norm.py").write_text(NORM)
    flags = ("--model=net.prototxt", "--weights=fork.caffemodel", "--plugin=norm.py")
    succeed(project, "export", *flags, "-o", "net.onnx")
    succeed(project, "port", *flags, "-o", "port")
    x = np.random.RandomState(1).randn(2, 3, 4, 4).astype(np.float32)
    for run in (run_onnx, run_port):
        assert_close(run([{"x": x}]), [[(x - mean) ** 2 * gain]])


class Points(Dataset):
    def __init__(self, source, phase, noise=0):
        self.rows, self.noise = np.loadtxt(source), noise * (phase == "TRAIN")

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        draws = random.random() + np.random.rand(3) + torch.rand(3).numpy()
        return self.rows[index] + self.noise * draws, index % 5


def points(settings):
    caffelike.register_layer(Points)
    np.savetxt("points.txt", np.arange(21).reshape(7, 3) / 20)
    block = f'points_param {{ source: "points.txt" batch_size: 4 {settings} }}'
    return layer("Points", "data", "", "data label", block)


def test_a_dataset_is_a_data_layer(project):
    net = load(project, points("noise: 1"))
    assert [net()["label"].tolist() for _ in range(2)] == [[0, 1, 2, 3], [4, 0, 1, 0]]
    assert net()["data"][0].tolist() == pytest.approx([0.15, 0.2, 0.25])
    net, state = load(project, points("shuffle: true"), phase="TRAIN", seed=1), random.getstate()
    firsts = torch.cat([net()["data"][:, 0] for _ in range(4)]).mul(20 / 3).round().tolist()
    assert sorted(firsts[:7]) == sorted(firsts[7:14]) == list(range(7))
    assert firsts[:7] != firsts[7:14]
    assert random.getstate() == state


def test_a_dataset_that_draws_resumes_exactly(project):
    project.write(points("shuffle: true noise: 0.5") + classify("data"))
    assert_resumes_exactly(project, random_seed=-1)
    Path("points.txt").unlink()
    assert "source: 'points.txt' is not found" in succeed(project, "check", "net.prototxt").printed


def test_a_skeleton_loads_and_raises_until_it_is_filled_in(project):
    margin = (
        "margin_param { lambda: 2 type: QUAD scale: 3 note: \"\\n'''\" } more_param { scale: 4 }"
    )
    project.write(
        given(x=(2, 3), label=(2,))
        + layer("Margin-2", "scores", "x label", rest=margin)
        + softmax_loss()
        + layer("Frames", "frames", rest="frames_param { batch_size: 2 length: [1, 2] }"),
    )
    write_model(scores=[np.full((3, 5), 2)])
    command = ("check", "net.prototxt", "--weights=fork.caffemodel", "--stubs=mine.py")
    assert project.command(*command).code == 1
    text = Path("mine.py").read_text()
    assert "bottoms 2x3, 2; blobs 3x5" in text
    assert "is there already" in project.command(*command).last_line
    report = project.command("check", "net.prototxt", "--plugin=mine.py").printed
    assert report.count("is not written yet") == 2
    with pytest.raises(caffelike.CaffelikeError, match="Margin-2 is not written yet"):
        caffelike.load_net("net.prototxt")
    for body in ("return x @ self.blob0 * self.lambda_", "return 1", "return self.length"):
        text = text.replace("raise NotImplementedError(", f"{body}  # ", 1)
    Path("mine.py").write_text(text)
    runpy.run_path("mine.py")
    net = caffelike.load_net("net.prototxt", weights="fork.caffemodel")
    blobs = net.inspect({"x": torch.ones(2, 3), "label": torch.zeros(2)}, ["scores"])
    assert blobs["scores"].tolist() == [[12] * 5] * 2
    assert blobs["frames"].tolist() == [[1, 2]] * 2
