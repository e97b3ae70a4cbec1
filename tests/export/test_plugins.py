"""A plug-in is exported, ported and traced with no second form."""

import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

import caffelike
from caffelike.layers.base import LAYER_TYPES
from tests import nets
from tests.export.running import (
    TRAINED,
    assert_close,
    assert_tidy,
    refusal,
    run_onnx,
    run_port,
    succeed,
)
from tests.net.test_every_net import WAYS
from tests.nets import conv, dense, given, layer

SOURCE = """
from __future__ import annotations

import json
import math

import torch
import torch.nn as nn
import torch.nn.functional as F

import caffelike
from caffelike import register_layer

GAINS = {"low": 0.5}
GAINS["high"] = math.sqrt(2)
UNUSED = json.dumps(GAINS)


def squash(x):
    return torch.sigmoid(GAINS["high"] * x)  # Kept as it is written.


@caffelike.register_layer
class Gate(nn.Module):
    def __init__(self, bottom_shapes, width=4):
        super().__init__()
        channels = bottom_shapes[0][1]
        self.gate = nn.Sequential(nn.Linear(channels, width), nn.Tanh(), nn.Linear(width, channels))

    def forward(self, x):
        return x * squash(self.gate(x.mean((2, 3))))[:, :, None, None]


@register_layer("Block")
class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.drop = nn.LazyConv2d(4, 1), nn.BatchNorm2d(4), nn.Dropout(0.1)
        self.norm.weight.requires_grad_(False)

    def forward(self, x):
        return [self.drop(self.norm(self.conv(F.relu(x, inplace=True))))]


@register_layer
class Halves(nn.Module):
    def forward(self, x, y):
        return x + y, (x - y).view(x.shape[0], -1)


register_layer("Soft")(nn.Softsign)
"""
SETTINGS = "param { lr_mult: 2 } python_param { param_str: \"{'width': 3}\" }"
BODY = (
    conv("conv", "data")
    + layer("Gate", "gate", "conv", rest=SETTINGS)
    + layer("Block", "block", "gate")
    + layer("Halves", "halves", "gate block", "sum difference")
    + layer("Soft", "soft", "sum")
    + dense("a", "soft", 10)
    + dense("b", "difference", 10)
    + layer("Eltwise", "scores", "a b")
)
PLUGIN = ("--plugin", "mine.py")


@pytest.fixture(autouse=True)
def plugins(project, monkeypatch):
    before = set(LAYER_TYPES)
    Path("mine.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(project.folder)
    import_module("mine")
    project.write(given(data=(2, 3, 6, 6)) + BODY)
    yield
    del sys.modules["mine"]
    for name in set(LAYER_TYPES) - before:
        del LAYER_TYPES[name]


def test_export_and_port_give_the_nets_outputs(project):
    net, x = caffelike.load_net("net.prototxt", "TRAIN", seed=1), torch.randn(5, 3, 6, 6)
    net(x)  # Moves the statistics.
    net.eval().save_weights("net.caffemodel")
    inputs, expected = [{"data": x.numpy()}], [[net(x)["scores"].detach().numpy()]]
    succeed(project, "export", *TRAINED, *PLUGIN, "-o", "net.onnx")
    assert_close(run_onnx(inputs), expected)
    succeed(project, "port", *TRAINED, *PLUGIN, "-o", "port")
    assert_close(run_port(inputs), expected)
    assert_tidy("port")
    model = Path("port/model.py").read_text()
    assert "# Kept as it is written." in model
    assert not any(word in model for word in ("caffelike", "register_layer", "json"))
    succeed(project, "export", *TRAINED[:3], "port/weights.pt", *PLUGIN, "-o", "back.onnx")
    assert_close(run_onnx(inputs, "back.onnx"), expected)


@pytest.mark.slow
def test_a_port_trains_without_caffelike(project, run_training):
    feeds = nets.data(rest=nets.TRAIN_ONLY) + nets.data(batch=2, rest=nets.TEST_ONLY)
    solver = project.SOLVER + " test_iter: 1 test_interval: 2"
    project.write(feeds + BODY + nets.softmax_loss(), solver)
    succeed(project, "port", "--solver", "solver.prototxt", *PLUGIN, "-o", "port")
    Path("mine.py").unlink()
    log = run_training("--fill")
    assert "Iteration 4" in log
    assert "nan" not in log
    state = torch.load(max(Path("port/snapshots").glob("*.pt")))
    assert state["block.norm.weight"].eq(1).all()
    assert state["block.norm.bias"].ne(0).all()


@pytest.mark.parametrize(
    ("old", "new", "command", "reason"),
    [
        ("width=4", "spec, width=4", "port", "takes `spec`"),
        ("import math", "import helper as math", "port", "needs `import helper as math`"),
        ("squash", "Net", "port", "'Net' has another meaning"),
        ("torch.sigmoid", "torch.special.erfcx", "export", "torch cannot export Gate"),
        ("x.mean((2, 3))", "x.sum((2, 3)) / len(x)", "export", "first layer that differs"),
    ],
)
def test_what_cannot_be_carried_over_is_refused_by_name(project, old, new, command, reason):
    caffelike.load_net("net.prototxt", seed=1).save_weights("net.caffemodel")
    Path("helper.py").write_text("from math import sqrt")
    Path("mine.py").write_text(SOURCE.replace(old, new))
    message = refusal(project, command, *TRAINED, *PLUGIN, "-o", "out.onnx")
    assert "layer 'gate'" in message
    assert reason in message
    assert not Path("out.onnx").exists()


def test_a_class_without_source_is_exported_but_not_ported(project):
    exec(SOURCE, {"__name__": "notebook"})
    caffelike.load_net("net.prototxt", seed=1).export("net.onnx")
    message = refusal(project, "port", "--model", "net.prototxt", "-o", "port")
    assert "layer 'gate': Gate has no source file" in message


@pytest.mark.parametrize("way", ["fx", "export", pytest.param("compile", marks=pytest.mark.slow)])
def test_the_net_is_traced_whole(way):
    net, twin = (caffelike.load_net("net.prototxt", seed=1) for _ in range(2))
    x = torch.randn(2, 3, 6, 6)
    traced = WAYS[way](twin, (x,))
    found, expected = traced(x)["scores"], net(x)["scores"]
    torch.testing.assert_close(found, expected)
    (found.sum() + expected.sum()).backward()
    ours, theirs = (each.layers.gate.blob0.grad for each in (net, twin))
    torch.testing.assert_close(ours, theirs)


def test_a_plugin_may_import_a_package_from_outside_site_packages(project, monkeypatch):
    Path("vendor/factors-1.0.dist-info").mkdir(parents=True)
    Path("vendor/factors.py").write_text("TWO = 2\n")
    monkeypatch.syspath_prepend("vendor")
    Path("doubling.py").write_text(
        "from factors import TWO\nfrom torch import nn\nimport caffelike\n"
        "@caffelike.register_layer\nclass Doubling(nn.Module):\n"
        "    def forward(self, x):\n        return TWO * x\n"
    )
    project.write(given(x=(1, 2)) + layer("Doubling", "y", "x"))
    succeed(project, "port", "--model", "net.prototxt", "--plugin", "doubling.py", "-o", "port")
    assert "from factors import TWO" in Path("port/model.py").read_text()
