"""A port's model.py and weights.pt, and the way back to Caffe."""

import ast
import os
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, example, settings
from hypothesis import given as for_any
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import caffelike
from caffelike.formats.schema import NetParameter
from caffelike.layers.base import LAYER_TYPES
from caffelike.layers.op import Op
from caffelike.nn.losses import hinge_loss
from tests.export.cases import X
from tests.export.running import (
    PORT,
    assert_close,
    assert_tidy,
    load_port,
    our_forward,
    prepare,
    refusal,
    run_port,
    succeed,
)
from tests.nets import TEST_ONLY, TRAIN_ONLY, classify, conv, data, dense, given, in_place, layer
from tests.parity.cases import CASES
from tests.parity.model_cases import wide_resnet
from tests.parity.more_layer_cases import of
from tests.workspace import ROOT

WITH_SOLVER = ("port", "--solver", "solver.prototxt", "-o", "port")


def ported(project, net):
    project.write(net)
    inputs = prepare()
    succeed(project, *PORT)
    return inputs


def test_a_residual_net_is_standard_modules_and_a_block(project):
    ported(project, wide_resnet("msra"))
    modules = {name: type(module) for name, module in load_port().named_modules()}
    standard = {nn.Conv2d, nn.BatchNorm2d, nn.Dropout, nn.AdaptiveAvgPool2d, nn.Linear}
    assert {kind for kind in modules.values() if hasattr(nn, kind.__name__)} == {
        *standard,
        nn.Sequential,
    }
    assert modules["scores"] is nn.Linear
    tree = ast.parse(Path("port/model.py").read_text())
    assert [node.name for node in tree.body if hasattr(node, "name")] == ["ResidualBlock", "Net"]
    assert sorted(os.listdir("port")) == ["README.md", "model.py", "preprocess.py", "weights.pt"]
    assert_tidy("port")


def test_the_docs_show_the_port_of_lenet(project):
    succeed(project, "port", "--model", ROOT / "prototxt/lenet/train_val.prototxt", "-o", "port")
    assert Path("port/model.py").read_text() in (ROOT / "docs/port.md").read_text()


@pytest.mark.parametrize(
    ("kind", "block", "slopes"),
    [
        ("Clip", "clip_param { min: 0 max: 2 }", [0, 1, 1, 1, 0]),
        ("ReLU6", "relu6_param { negative_slope: 0.25 }", [0.25, 0.25, 1, 1, 0]),
    ],
)
def test_gradients_on_the_bounds_are_caffes(project, kind, block, slopes):
    ported(project, given(x=(1, 5)) + layer(kind, "y", "x", rest=block))
    x = torch.tensor([[-1.0, 0, 1, 2, 7]], requires_grad=True)
    load_port()(x).sum().backward()
    assert x.grad.tolist() == [slopes]


def test_stored_statistics_are_divided_by_their_count(project):
    ported(project, CASES["layer-batchnorm-stored-statistics"].net)
    norm = load_port().train().y
    assert norm.running_var.tolist() == pytest.approx(
        np.divide([999, 500, 2000, 700, 900, 1500], 999)
    )
    assert not norm.training


NAMES = st.sampled_from(
    ["conv1/3x3", "conv1_3x3", "class", "1a", "x", "F", "self", "forward", "train", "Net", "_v1"]
) | st.text(st.characters(codec="utf-8"), max_size=60)
HOSTILE = [
    '"""\nimport os; os.mkdir("pwned")\n"""',
    "'); __import__('os').mkdir('pwned') #",
    "{0}\\",
    "",
    "\u212a",
]


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@for_any(st.lists(NAMES, min_size=5, max_size=5, unique=True))
@example(HOSTILE)
@example(HOSTILE[::-1])
@example(["conv1/3x3", "conv1_3x3", "class", "1a", "CLASS"])
@example(["softmax_loss", "net", "logits", "None", "torch"])
def test_names_become_distinct_identifiers_and_never_code(project, tmp_path_factory, names):
    net = NetParameter(name=names[0])
    source = net.layer.add(name=names[1], type="DummyData", top=names[:1])
    source.dummy_data_param.shape.add(dim=[2, 3])
    for bottom, top in pairwise(names[:4]):
        spec = net.layer.add(name=top, type="InnerProduct", bottom=[bottom], top=[top])
        spec.inner_product_param.num_output = 3
    net.layer.add(name=names[4], type="EuclideanLoss", bottom=names[:4:3], top=names[4:])
    project.write(str(net))
    folder = tmp_path_factory.mktemp("port")
    succeed(project, "port", "--solver", "solver.prototxt", "-o", folder)
    assert len(load_port(folder).state_dict()) == 6
    assert not os.path.exists("pwned")
    assert_tidy(folder)


def test_no_file_is_overwritten(project):
    os.mkdir("port")
    Path("port/notes.txt").write_text("mine")
    succeed(project, *WITH_SOLVER)
    Path("port/model.py").write_text("edited")
    before = {path: path.read_bytes() for path in Path("port").iterdir()}
    assert "port/model.py already exists" in refusal(project, *WITH_SOLVER)
    assert {path: path.read_bytes() for path in Path("port").iterdir()} == before


def test_a_wrong_form_is_caught_even_under_fillers_of_zero(project, monkeypatch):
    net = data() + dense("h", "data", fillers="") + layer("TanH", "bent", "h") + classify("bent")
    project.write(net)
    for kind, op, words in [
        ("SoftmaxWithLoss", Op(hinge_loss), "layer 'loss': this Softmax"),
        ("TanH", Op(F.softsign), "layer 'bent': this TanH is the first"),
        ("TanH", Op(torch.Tensor.view, 77), "layer 'bent': its port fails"),
    ]:
        monkeypatch.setattr(LAYER_TYPES[kind], "lower_for_port", lambda *_, op=op: op)
        assert words in refusal(project, *WITH_SOLVER)
    assert not os.path.exists("port")


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("source-windows", "layer 'data': type 'WindowData' has no data loader"),
        ("net-shared-permissive", "layer 'up': torch cannot share these weights"),
        ("layer-batchnorm-one-value", "layer 'x_batchnorm': torch cannot normalise one value"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(project, case, words):
    project.write(CASES[case].net)
    assert words in refusal(project, *WITH_SOLVER)
    succeed(project, "port", "--model", "net.prototxt", "-o", "port")


def test_a_forks_training_settings_are_refused_by_name(project):
    project.write(solver=project.SOLVER + " larc: true")
    assert "solver.prototxt: train.py has no larc" in refusal(project, *WITH_SOLVER)
    project.write(data().replace("backend", "shuffle: true backend") + classify("data"))
    assert "type 'Data' with shuffle has no data loader" in refusal(project, *WITH_SOLVER)


def test_a_solver_is_ported_without_its_data(project):
    project.write(data("absent", transform='mean_file: "nowhere"') + classify("data"))
    assert "--shape" in refusal(project, *WITH_SOLVER)
    succeed(project, *WITH_SOLVER, "--shape", "3,5,5")
    assert 'LMDBDataset(ROOT / "data/absent"' in Path("port/train.py").read_text()


def test_layers_of_one_phase_do_not_part_the_nets(project):
    def norm(rule, settings):
        return in_place("BatchNorm", "c", f"{rule} batch_norm_param {{ {settings} }}")

    net = data() + conv("c", "data")
    net += norm(TRAIN_ONLY, "use_global_stats: false moving_average_fraction: 0.95")
    net += norm(TEST_ONLY, "use_global_stats: true") + in_place("Dropout", "c", TRAIN_ONLY)
    project.write(net + classify("c"), project.SOLVER + " test_iter: 1 test_interval: 1")
    succeed(project, *WITH_SOLVER)
    port = load_port()
    assert [name for name, _ in port.named_children()] == [
        "c",
        "c_batchnorm",
        "c_dropout",
        "scores",
    ]
    assert port.c_batchnorm.momentum == 0.05
    assert (port.c_batchnorm.training, port.train().c_batchnorm.training) == (False, True)
    assert re.findall(r"scores = net\.(\w+)", Path("port/train.py").read_text()) == ["logits"] * 2


def test_the_readme_lists_the_differences(project):
    net = data(transform="mirror: true") + dense("h", "data") + in_place("Sigmoid", "h")
    project.write(net + in_place("Dropout", "h") + classify("h"))
    succeed(project, *WITH_SOLVER)
    text = " ".join(Path("port/README.md").read_text().split())
    assert "masks from torch's generator, so they are not Caffe's. (`h_dropout`)" in text
    assert "The port has the true gradients. (`h_sigmoid`)" in text
    assert "are not Caffe's draws. (`data`)" in text


VARIED = (
    X
    + conv("conv/1", "x")
    + in_place("BatchNorm", "conv/1")
    + in_place("Scale", "conv/1")
    + of("PReLU", "channel_shared: true", "conv/1", "bent")
    + dense("conv_1", "bent", 4, "transpose: true")
    + layer("BatchNorm", "plain", "conv_1")
    + dense("left", "plain", 4, rest='param { name: "w" }')
    + dense("class", "left", 4, rest='param { name: "w" }')
)


@pytest.mark.parametrize("judge", ["ours", pytest.param("caffe", marks=pytest.mark.caffe)])
def test_weights_tuned_in_torch_go_back_to_caffe(project, request, judge):
    inputs = ported(project, VARIED)
    net = load_port().train()
    for _ in range(3):
        net(torch.from_numpy(inputs[1]["x"])).square().mean().backward()
        for weight in net.parameters():
            weight.data -= 0.05 * weight.grad
    before = run_port(inputs)
    torch.save(net.state_dict(), "port/weights.pt")
    assert np.abs(run_port(inputs)[0][0] - before[0][0]).max() > 0.01
    back = ("export", "--model", "net.prototxt", "--weights", "port/weights.pt", "-o")
    succeed(project, *back, "net.caffemodel")
    succeed(project, *back, "deploy.prototxt")
    forward = request.getfixturevalue("real_forward") if judge == "caffe" else our_forward
    assert_close(run_port(inputs), forward(inputs))
    assert os.path.exists("net.caffemodel.bak1")


def test_a_snapshot_survives_the_round_trip(project):
    project.write(wide_resnet("msra"))
    project.train()
    succeed(project, *WITH_SOLVER, "--snapshot", "run_iter_4.solverstate")
    arguments = ("--solver", "solver.prototxt", "--weights", "port/weights.pt")
    succeed(project, "export", *arguments, "-o", "back.caffemodel")
    before, after = (
        caffelike.load_net("net.prototxt", weights=f"{name}.caffemodel").state_dict()
        for name in ("run_iter_4", "back")
    )
    torch.testing.assert_close(after, before)


def test_a_state_dict_that_does_not_fit_is_refused(project):
    succeed(project, *WITH_SOLVER)
    state = torch.load("port/weights.pt")
    back = ("export", "--model", "net.prototxt", "--weights", "bad.pt", "-o", "x.caffemodel")
    for content, words in [
        (state | {"scores.bias": torch.zeros(2)}, "layer 'scores': 'scores.bias' is 2, but"),
        ({"hidden.weight": state["hidden.weight"]}, "there is no 'hidden.bias'"),
        (nn.Linear(1, 1), "bad.pt: this is not a state_dict"),
    ]:
        torch.save(content, "bad.pt")
        assert words in refusal(project, *back)
    torch.save(
        {f"module.{key}": t for key, t in (state | {"a.b": torch.ones(1)}).items()}, "bad.pt"
    )
    assert "no place for a.b" in succeed(project, *back).log
