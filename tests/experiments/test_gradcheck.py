import json

import pytest

from caffelike.layers.activations import TanH
from tests import nets
from tests.forks.cases import FORK_CASES
from tests.nets import classify, conv, data, dense, given, in_place, layer, pool, softmax_loss
from tests.parity.cases import CASES
from tests.pycaffe.conftest import untouched_process  # noqa: F401

STEM = data() + conv("x", "data")


def check(project, net, *flags, code=0):
    """The findings, by layer and blob."""
    project.write(net=net)
    result = project.command("gradcheck", "--model", "net.prototxt", "--json", *flags)
    assert result.code == code, result.log + result.printed
    return {(row["layer"], row["blob"]): row for row in json.loads(result.printed)["gradients"]}


def marked(findings, verdict="caffe"):
    return {name for (name, _), row in findings.items() if row["verdict"] == verdict}


def test_every_bottom_and_blob_that_caffe_differentiates_for_is_checked(project):
    findings = check(project, nets.PERCEPTRON)
    assert list(findings) == [
        ("hidden", "(weight)"),
        ("hidden", "(bias)"),
        ("hidden_tanh", "hidden"),
        ("scores", "hidden"),
        ("scores", "(weight)"),
        ("scores", "(bias)"),
        ("loss", "scores"),
    ]
    # No difference in float32 comes near this.
    assert all(row["verdict"] == "ok" and row["error"] < 1e-6 for row in findings.values())


@pytest.mark.parametrize("factor", [1.001, 0, -1, float("nan")])
def test_a_wrong_gradient_is_found_in_its_own_layer_alone(project, monkeypatch, factor):
    def forward(self, x):
        y = x.tanh()
        if y.requires_grad:
            y.register_hook(lambda gradient: gradient * factor)
        return y

    monkeypatch.setattr(TanH, "forward", forward)
    findings = check(project, nets.PERCEPTRON, code=1)
    assert marked(findings, "wrong") == {"hidden_tanh"}
    if factor > 1:
        assert findings["hidden_tanh", "hidden"]["error"] == pytest.approx(1 - 1 / factor, rel=1e-3)


def test_kinks_and_ties_are_no_fault(project):
    net = STEM + in_place("ReLU", "x") + layer("ReLU", "again", "x")
    net += pool("pool", "again", "kernel_size: 3 stride: 1") + classify("pool")
    findings = check(project, net, "--samples", 60)
    assert marked(findings) == set()
    assert findings["again", "x"]["vague"] > 0


def test_dropout_in_place_spoils_sigmoid_but_apart_it_does_not(project):
    stem = STEM + in_place("Sigmoid", "x")
    findings = check(project, stem + in_place("Dropout", "x") + classify("x"))
    assert marked(findings) == {"x_sigmoid"}
    assert "x_dropout (Dropout) writes in place" in findings["x_sigmoid", "x"]["note"]
    assert marked(check(project, stem + layer("Dropout", "y", "x") + classify("y"))) == set()


def test_a_sibling_that_reads_overwritten_memory_is_marked(project):
    net = STEM + layer("Flatten", "flat", "x") + in_place("TanH", "flat") + dense("side", "flat")
    net += dense("main", "x") + layer("Eltwise", "scores", "main side") + softmax_loss()
    findings = check(project, net)
    assert marked(findings) == {"main"}
    assert findings["main", "(weight)"]["verdict"] == "ok"


PAIRS = given(a=(8, 3), b=(8, 3), alike=(8,)) + dense("p", "a") + dense("q", "b")
SURE = 'weight_filler { type: "gaussian" std: 100 }'


@pytest.mark.parametrize(
    ("net", "reason"),
    [
        (STEM + layer("MVN", "it", "x", rest="mvn_param { eps: 0.1 }") + classify("it"), "eps"),
        (
            PAIRS
            + layer("ContrastiveLoss", "it", "p q alike", rest="contrastive_loss_param {margin:9}"),
            "0.0001",
        ),
        (STEM + dense("scores", "x", fillers=SURE) + softmax_loss(name="it"), "caps"),
    ],
    ids=["mvn", "contrastive", "capped"],
)
def test_formulas_of_caffe_that_are_not_the_derivative_are_marked(project, net, reason):
    findings = check(project, net)
    assert marked(findings) == {"it"}
    assert all(reason in row["note"] for row in findings.values() if row["verdict"] == "caffe")


SQUARE = """
import caffe

class Square(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].data.shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data ** 2

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = float(self.param_str) * bottom[0].data * top[0].diff
"""


@pytest.mark.parametrize(("factor", "wrong"), [(2, set()), (2.05, {"y"})])
def test_a_python_layer_is_judged_in_its_own_precision(project, monkeypatch, factor, wrong):
    (project.folder / "square_layer.py").write_text(SQUARE)
    monkeypatch.syspath_prepend(project.folder)
    block = f'python_param {{ module: "square_layer" layer: "Square" param_str: "{factor}" }}'
    net = STEM + layer("Python", "y", "x", rest=block) + classify("y")
    assert marked(check(project, net, code=len(wrong)), "wrong") == wrong


def test_a_deploy_net_is_checked_on_random_input(project):
    net = given(data=(2, 3, 6, 6)) + conv("x", "data") + layer("Softmax", "prob", "x")
    findings = check(project, net)
    assert {("x", "data"), ("x", "(weight)"), ("prob", "x")} < findings.keys()


def test_results_that_are_not_finite_do_not_pass(project):
    net = STEM + layer("Log", "log", "x") + classify("log")
    assert "loss" in marked(check(project, net, code=1), "unchecked")


def test_the_table_ends_in_a_count(project):
    lines = project.command("gradcheck", "--model", "net.prototxt").printed.splitlines()
    assert lines[0].split()[:2] == ["Layer", "Type"]
    assert lines[-1].startswith("Of 7 gradients, 7 agree")


@pytest.mark.parametrize(
    ("model", "message"), [("solver.prototxt", "is a solver"), ("none", "No such file")]
)
def test_what_is_no_net_is_refused(project, model, message):
    result = project.command("gradcheck", "--model", model)
    assert result.code == 1
    assert message in result.last_line


GROUPS = ("layer", "activation", "shape", "spatial", "loss", "recurrent", "in-place", "net")
NETS = [name for name, case in CASES.items() if name.startswith(GROUPS) and not case.flags]
QUICK = ["recurrent-lstm", "recurrent-lstm-soft-cont", "layer-batchnorm-scale-relu", "net-shared"]


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in NETS]
)
def test_no_net_of_the_parity_table_has_an_unexplained_gradient(project, data_folder, name):
    CASES[name].write(project.folder, data_folder)
    findings = check(project, CASES[name].net)
    if name.startswith(("layer", "activation", "shape", "spatial")) and "capped" not in name:
        assert not {findings[key]["type"] for key in findings if key[0] in marked(findings)} - {
            "MVN"
        }


@pytest.mark.slow
@pytest.mark.parametrize("name", FORK_CASES)
def test_no_layer_of_a_fork_has_an_unexplained_gradient(project, name):
    assert not marked(check(project, FORK_CASES[name].net), "wrong")
