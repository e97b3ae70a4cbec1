"""Repeated blocks become classes, and a classifier has logits, features and a head to replace."""

import os
import runpy
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch import nn

import caffelike
from caffelike.export.port import checked
from tests.export.running import (
    PORT,
    TRAINED,
    assert_close,
    assert_tidy,
    load_port,
    our_forward,
    prepare,
    refusal,
    run_port,
    succeed,
)
from tests.nets import classify, conv, data, dense, given, in_place, layer, softmax_loss
from tests.workspace import ROOT, SHARED

STORED = ROOT / "tests/stored/port-v1"
PADDED = "kernel_size: 3 pad: 1"


def blocks(bottom, shared=""):
    net = conv("sum0", bottom, 2, PADDED)
    for at, width in enumerate([2, 3, 3, 3], start=1):
        a, b, before = f"res{at}_a", f"res{at}_b", f"sum{at - 1}"
        net += conv(a, before, width, PADDED, shared if at > 2 else "")
        net += in_place("BatchNorm", a) + in_place("Scale", a) + in_place("ReLU", a)
        net += conv(b, a, 2, PADDED) + layer("Eltwise", f"sum{at}", f"{before} {b}")
    return net


BODY = given(x=(2, 3, 4, 4)) + blocks("x")
NET = BODY + dense("scores", "sum4") + layer("Softmax", "prob", "scores")


def assert_same_model(found, expected, net):
    states = [caffelike.load_net(net, weights=str(x)).state_dict() for x in (found, expected)]
    torch.testing.assert_close(*states)


def test_blocks_are_one_class_in_a_sequence(project):
    project.write(NET)
    inputs = prepare()
    succeed(project, *PORT)
    port, x = load_port(), torch.from_numpy(inputs[0]["x"])
    assert [name for name, _ in port.named_children()] == ["sum0", "res1_to_res4", "scores"]
    assert [block.conv1.out_channels for block in port.res1_to_res4] == [2, 3, 3, 3]
    assert_close(run_port(inputs), our_forward(inputs, "net.prototxt"))
    assert torch.equal(port.scores(port.features(x)), port.logits(x))
    assert torch.equal(port.logits(x).softmax(1), port(x))
    assert "| `res2_b` | `res1_to_res4.1.conv2` |" in Path("port/README.md").read_text()
    assert_tidy("port")


def test_like_heads_that_a_concat_joins_are_a_list(project):
    net, heads = given(map0=(2, 3, 4, 4)), []
    for at in range(4):
        net += conv(f"map{at + 1}", f"map{at}", 2 + at, PADDED)
        net += conv(f"head{at}", f"map{at}", 2, PADDED)
        heads.append(f"head{at}")
    project.write(net + layer("Concat", "joined", " ".join(heads)))
    inputs = prepare()
    succeed(project, *PORT)
    assert [head.in_channels for head in load_port().joined] == [3, 2, 3, 4]
    expected = our_forward(inputs, "net.prototxt")
    assert_close(run_port(inputs), expected)
    assert_tidy("port")
    succeed(project, "export", *TRAINED[:3], "port/weights.pt", "-o", "net.caffemodel")
    assert_close(our_forward(inputs, "net.prototxt"), expected)


def test_layers_that_share_weights_stay_outside_blocks(project):
    project.write(given(x=(2, 3, 4, 4)) + blocks("x", 'param { name: "w" }'))
    prepare()
    succeed(project, *PORT)
    port = load_port()
    assert port.res3_a.weight is port.res4_a.weight


@pytest.mark.parametrize("weights", ["flat.pt", "folded.pt"])
def test_stored_weights_of_ports_go_back_to_caffe(project, weights):
    shutil.copy(STORED / "net.prototxt", ".")
    succeed(
        project,
        "export",
        "--model",
        "net.prototxt",
        "--weights",
        STORED / weights,
        "-o",
        "back.caffemodel",
    )
    shutil.copy(STORED / "net.caffemodel", ".")
    inputs = [{"x": np.random.RandomState(0).randn(2, 3, 4, 4).astype(np.float32)}]
    expected = our_forward(inputs, "net.prototxt")
    os.replace("back.caffemodel", "net.caffemodel")
    assert_close(our_forward(inputs, "net.prototxt"), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "side",
    ["", dense("side", "res1_b") + softmax_loss("side", "include { phase: TRAIN }", "side_loss")],
)
def test_a_trained_port_goes_back_with_or_without_its_solver(project, run_training, side):
    project.write(data() + blocks("data") + side + classify("sum4"), project.SOLVER)
    project.train()
    outputs = ("--outputs", "scores")
    succeed(
        project,
        "port",
        "--solver",
        "solver.prototxt",
        "--weights",
        "run_iter_4.caffemodel",
        *outputs,
        "-o",
        "port",
    )
    assert_tidy("port")
    assert ("Sequential" in Path("port/model.py").read_text()) == (not side)
    run_training("--fill", "--max-iter", 1)
    succeed(project, "export", "--model", "net.prototxt", *outputs, "-o", "deploy.prototxt")
    for at, source in enumerate([("--solver", "solver.prototxt"), ("--model", "net.prototxt")]):
        succeed(
            project,
            "export",
            *source,
            *outputs,
            "--weights",
            "port/weights.pt",
            "-o",
            f"{at}.caffemodel",
        )
        assert_same_model(f"{at}.caffemodel", "run_iter_4.caffemodel", "deploy.prototxt")


def test_a_wrong_fold_is_refused_though_the_outputs_hide_it(project, monkeypatch):
    def load(sources, *rest, load=checked._load):
        assert "inputs + x" in sources["model.py"]
        return load({"model.py": sources["model.py"].replace("inputs + x", "inputs - x")}, *rest)

    project.write(
        BODY + layer("Threshold", "none", "sum4", rest="threshold_param { threshold: 1e9 }")
    )
    monkeypatch.setattr(checked, "_load", load)
    assert "layer 'res2_a': folding" in refusal(
        project, "port", "--model", "net.prototxt", "-o", "port"
    )
    assert not os.path.exists("port")


def test_a_new_head_learns_and_goes_back_to_caffe(project):
    project.write(NET)
    x = torch.from_numpy(prepare()[1]["x"])
    succeed(project, "port", *TRAINED, "-o", "old")
    succeed(project, *PORT, "--classes", "3")
    port = load_port()
    assert torch.equal(port.features(x), load_port("old").features(x))
    nn.functional.cross_entropy(port.logits(x), torch.full((len(x),), 2)).backward()
    assert port.sum0.weight.grad.any()
    project.write(BODY + dense("scores", "sum4", 3) + layer("Softmax", "prob", "scores"))
    succeed(
        project,
        "export",
        "--model",
        "net.prototxt",
        "--weights",
        "port/weights.pt",
        "-o",
        "net.caffemodel",
    )
    inputs = [{"x": x.numpy()}]
    assert_close(run_port(inputs), our_forward(inputs, "net.prototxt"))


@pytest.mark.slow
def test_a_new_head_trains_under_the_solver(project, run_training):
    succeed(project, "port", "--solver", "solver.prototxt", "--classes", "9", "-o", "port")
    assert load_port().scores.out_features == 9
    assert "Iteration 0" in run_training("--max-iter", 1)


def test_only_a_classifier_gets_a_new_head(project):
    project.write(BODY)
    words = refusal(project, "port", "--model", "net.prototxt", "--classes", "3", "-o", "port")
    assert "--classes needs a net with one output" in words


def test_preprocess_takes_arrays_as_it_takes_files(project):
    succeed(project, "port", "--solver", "solver.prototxt", "-o", "port")
    preprocess = runpy.run_path("port/preprocess.py")["preprocess"]
    image = np.random.RandomState(0).randint(0, 256, (9, 13, 3), np.uint8)
    cv2.imwrite("a.png", image)
    assert torch.equal(*preprocess("a.png", image))
    with pytest.raises(ValueError, match=r"must be \(height, width, 3\)"):
        preprocess(image.transpose(2, 0, 1))


@pytest.mark.shared
@pytest.mark.slow
@pytest.mark.parametrize(
    ("net", "most"),
    [
        ("KaimingHe__deep-residual-networks/prototxt/ResNet-50-deploy.prototxt", 100),
        ("chuanqi305__MobileNet-SSD/voc/MobileNetSSD_deploy.prototxt", 250),
    ],
)
def test_well_known_nets_are_short(project, net, most):
    succeed(project, "port", "--model", SHARED / "corpus/nets" / net, "-o", "port")
    assert len(Path("port/model.py").read_text().splitlines()) < most
    assert_tidy("port")
