"""What export and port refuse to vouch for, and which commands import a Python layer."""

import os
import sys

import pytest
import torch
from torch.nn import functional as F

import caffelike
from caffelike.layers.base import LAYER_TYPES
from caffelike.layers.op import Op
from tests.export.running import TRAINED, load_port, prepare, refusal, succeed
from tests.nets import classify, data, dense, given, layer

BACKBONE = given(x=(3, 4)) + dense("hidden", "x") + layer("TanH", "bent", "hidden")
COMMANDS = pytest.mark.parametrize(
    "command", [("export", "-o", "out.onnx"), ("port", "-o", "out")], ids=["onnx", "port"]
)


def is_written(command):
    return os.path.exists(command[-1])


def save_model(project, net, first_weight=None):
    project.write(net)
    prepare()
    if first_weight is not None:
        module = caffelike.load_net("net.prototxt")
        module.load_weights("net.caffemodel")
        next(module.parameters()).data[0, 0] = first_weight
        module.save_weights("net.caffemodel", overwrite=True)


def test_port_refuses_a_model_that_lacks_a_layer_unless_fillers_will_do(project):
    save_model(project, BACKBONE)
    project.write(BACKBONE + dense("head", "bent", fillers="weight_filler { value: 0.5 }"))
    message = refusal(project, "port", *TRAINED, "-o", "port")
    assert "has no weights for these layers: head; with --keep-fillers" in message
    assert not os.path.exists("port")
    result = succeed(project, "port", *TRAINED, "-o", "port", "--keep-fillers")
    assert result.printed.endswith("with random weights\n")
    assert (load_port().head.weight == 0.5).all()


def test_the_weights_that_a_solver_starts_from_may_lack_layers(project):
    stem = data() + dense("hidden", "data")
    save_model(project, stem)
    project.write(stem + classify("hidden"), project.SOLVER + ' weights: "net.caffemodel"')
    port = ("port", "--solver", "solver.prototxt", "-o", "port")
    assert "these layers: scores" in refusal(project, *port, "--weights", "net.caffemodel")
    assert "No weights were loaded for these layers: scores" in succeed(project, *port).log


@COMMANDS
@pytest.mark.parametrize(
    ("weight", "head"),
    [(torch.nan, ""), (torch.inf, ""), (torch.nan, layer("ArgMax", "best", "hidden"))],
    ids=["nan", "inf", "argmax"],
)
def test_a_diverged_model_does_not_pass(project, command, weight, head):
    save_model(project, given(x=(3, 4)) + dense("hidden", "x") + head, weight)
    assert "layer 'hidden': results are not finite" in refusal(project, *command, *TRAINED)
    assert not is_written(command)


@COMMANDS
def test_a_part_of_a_diverged_model_does_not_pass(project, command):
    save_model(project, BACKBONE, torch.nan)
    project.write(BACKBONE + dense("head", "bent"))
    message = refusal(project, *command, *TRAINED, "--keep-fillers")
    assert "layer 'hidden'" in message
    assert "not finite" in message


@COMMANDS
def test_a_net_that_random_inputs_do_not_suit_is_written_only_on_demand(project, command):
    save_model(project, BACKBONE + layer("Log", "log", "bent"))
    assert "layer 'log': results are not finite" in refusal(project, *command, *TRAINED)
    assert "--tolerance" in refusal(project, *command, *TRAINED, "--tolerance", "nan", code=2)
    assert not is_written(command)
    assert "error is inf" in succeed(project, *command, *TRAINED, "--tolerance", "inf").printed


@COMMANDS
def test_a_wrong_form_is_caught_behind_an_output_that_never_changes(project, monkeypatch, command):
    dead = layer("Power", "dead", "bent", rest="power_param { shift: -2 }")
    save_model(project, BACKBONE + dead + layer("ReLU", "y", "dead"))
    monkeypatch.setattr(LAYER_TYPES["TanH"], "onnx", lambda layer, g, x: g.op("Softsign", x))
    monkeypatch.setattr(LAYER_TYPES["TanH"], "lower_for_port", lambda layer, x: Op(F.softsign))
    assert "this TanH is the first layer that differs" in refusal(project, *command, *TRAINED)


@COMMANDS
@pytest.mark.parametrize("is_saved", [False, True], ids=["fillers", "saved"])
def test_an_output_behind_weights_of_zero_does_not_pass(project, command, is_saved):
    save_model(project, BACKBONE)
    project.write(BACKBONE + dense("head", "bent", fillers="") + layer("Softmax", "p", "head"))
    if is_saved:
        net = caffelike.load_net("net.prototxt", weights="net.caffemodel")
        net.save_weights("net.caffemodel", overwrite=True)
    line = (*command, *TRAINED, "--keep-fillers")
    assert "layer 'head': from here on, 'p' is the same" in refusal(project, *line)
    assert not is_written(command)
    assert "weights are all 0" in succeed(project, *line, "--tolerance", "inf").log


@COMMANDS
def test_any_other_output_that_ignores_the_input_gets_a_warning(project, command):
    dead = layer("Power", "dead", "bent", rest="power_param { shift: -2 }")
    save_model(project, BACKBONE + dead + layer("ReLU", "y", "dead"))
    assert "layer 'y': from here on, 'y' is the same" in succeed(project, *command, *TRAINED).log


MODULE = """
import caffe

class Same(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data
"""
SAME = layer("Python", "same", "data", rest='python_param { module: "marked" layer: "Same" }')
MODEL = "--model net.prototxt"
SWEEP = "sweep --solver solver.prototxt -o sweep"


@pytest.fixture
def with_python_layer(project, monkeypatch):
    (project.folder / "marked.py").write_text(MODULE)
    monkeypatch.syspath_prepend(project.folder)
    project.write(
        data() + SAME + classify("same"), project.SOLVER + " test_iter: 1 test_interval: 2"
    )
    yield
    sys.modules.pop("marked", None)


@pytest.mark.usefixtures("with_python_layer")
@pytest.mark.parametrize(
    ("command", "code", "imports"),
    [
        (f"export {MODEL} -o deploy.prototxt", 0, False),
        (f"export {MODEL} --random-weights -o net.onnx", 1, False),
        (f"export {MODEL} --keep-fillers -o net.caffemodel", 1, False),
        (f"export {MODEL} --outputs data --random-weights -o net.onnx", 0, False),
        (f"port {MODEL} -o port", 1, False),
        ("port --solver solver.prototxt -o port", 1, False),
        ("check solver.prototxt", 0, False),
        (f"{SWEEP} --dry-run", 0, False),
        (SWEEP, 0, True),
    ],
)
def test_only_a_command_that_executes_a_python_layer_imports_it(project, command, code, imports):
    result = project.command(*command.split())
    assert (result.code, "marked" in sys.modules) == (code, imports), result.log
    assert code == 0 or "layer 'same'" in result.last_line


@pytest.mark.usefixtures("with_python_layer")
def test_a_dry_run_still_finds_the_other_faults_of_a_net_with_a_python_layer(project):
    for net, words in [
        (data("absent") + SAME + classify("same"), "data/absent"),
        (data() + SAME + classify("mistyped"), "mistyped"),
    ]:
        project.write(net)
        assert words in refusal(project, *SWEEP.split(), "--dry-run")
