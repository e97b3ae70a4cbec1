"""The port's check notices a wrong gradient, update or Dropout ratio behind right outputs."""

import os

import pytest
import torch

from caffelike.export.port import checked, code
from caffelike.export.port.templates.utils import save_new
from tests.export.running import refusal, succeed
from tests.nets import classify, data, dense, in_place, layer

PORT = ("port", "--solver", "solver.prototxt", "-o", "port")
NET = data() + dense("h", "data", rest="param { lr_mult: 3 }") + layer("TanH", "bent", "h")
NET += in_place("Dropout", "bent", "dropout_param { dropout_ratio: 0.3 }") + classify("bent")
SETTINGS = " momentum: 0.9 weight_decay: 0.0005 clip_gradients: 5 iter_size: 2"


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("Dropout(0.3", "Dropout(0.31", "layer 'bent_dropout': its port drops 0.31"),
        ('"h.weight": (3, 1)', '"h.weight": (0, 1)', "layer 'h': this InnerProduct"),
        ('"h.weight": (3, 1)', '"h.weight": (2, 1)', "layer 'h': the port's update of its weight"),
        ("WEIGHT_DECAY = 0.0005", "WEIGHT_DECAY = 0.0004", "the port's update"),
        ("momentum=0.9", "momentum=0.5", "the port's update"),
        ("CLIP_GRADIENTS = 5", "CLIP_GRADIENTS = 6", "the port's update"),
        ("return 1\n", "return 0.9\n", "for lr_policy, the port's update"),
        ("ITER_SIZE = 2", "ITER_SIZE = 1", "the port's update"),
    ],
)
def test_a_fault_in_the_code_is_named(project, monkeypatch, right, wrong, words):
    def load(sources, *rest, load=checked._load):
        assert right in "".join(sources.values())
        return load({name: text.replace(right, wrong) for name, text in sources.items()}, *rest)

    project.write(NET, project.SOLVER + SETTINGS)
    monkeypatch.setattr(checked, "_load", load)
    assert words in refusal(project, *PORT)
    assert not os.path.exists("port")


@pytest.mark.parametrize("kind", ["Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"])
def test_a_right_update_passes(project, kind):
    project.write(NET, project.SOLVER + f' type: "{kind}" weight_decay: 0.0005 clip_gradients: 5')
    succeed(project, *PORT)


def test_a_wrong_gradient_behind_right_outputs_is_refused(project, monkeypatch):
    project.write(NET)
    right, wrong = code.source_of, "torch.tanh({0}) + {0} - {0}.detach()"
    monkeypatch.setattr(
        code,
        "source_of",
        lambda op, *x: wrong.format(*x[0]) if op.target is torch.nn.Tanh else right(op, *x),
    )
    assert "layer 'h': this InnerProduct is the last layer whose" in refusal(project, *PORT)


def test_an_infinite_tolerance_does_without_the_check(project):
    project.write(NET.replace('"TanH"', '"Log" log_param { shift: -99 }'))
    assert "not finite" in refusal(project, *PORT)
    succeed(project, *PORT, "--tolerance", "inf")


def test_the_command_names_the_layers_whose_gradients_caffe_spoils(project):
    net = data() + dense("h", "data") + in_place("Sigmoid", "h") + in_place("Dropout", "h")
    project.write(net + classify("h"))
    assert "The port has the true gradients. (`h_sigmoid`)" in succeed(project, *PORT).log


def test_a_layer_whose_whole_gradient_is_zero_but_for_rounding_passes(project):
    net = data() + dense("h", "data") + layer("Bias", "shifted", "h")
    project.write(net + layer("BatchNorm", "norm", "shifted") + classify("norm"))
    succeed(project, *PORT)


def test_a_snapshot_that_is_cut_short_leaves_no_visible_file(tmp_path, monkeypatch):
    def save(content, path):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(torch, "save", save)
    with pytest.raises(KeyboardInterrupt):
        save_new({}, tmp_path / "net_iter_1.pt")
    assert [name[0] for name in os.listdir(tmp_path)] == ["."]
