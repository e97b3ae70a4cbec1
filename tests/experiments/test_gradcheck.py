import json
from functools import cache

import pytest
import torch

from caffelike.formats import prototxt
from caffelike.formats.dialect import adapt_net
from caffelike.formats.schema import NetParameter
from caffelike.graph.model import Step
from caffelike.layers.activations import Sigmoid
from caffelike.layers.base import LAYER_TYPES, VARIANTS, layer_class
from caffelike.layers.sources import Source
from caffelike.nn.elementwise import with_gradient_of
from tests import nets
from tests.layers.forks.cases import FORK_CASES, IMAGES, ForkCase, one
from tests.layers.forks.recorded_cases import GRADIENT_NETS, RECORDED_CASES
from tests.nets import (
    XAVIER,
    classify,
    conv,
    data,
    dense,
    dummy,
    given,
    in_place,
    layer,
    pool,
    softmax_loss,
)
from tests.parity.cases import CASES
from tests.ssd.layer_cases import DEPLOYED_CASES, SSD_GRADIENT_NETS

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

    monkeypatch.setattr(torch.nn.Tanh, "forward", forward)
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


def spoil(monkeypatch, kind, factor=1.01, leak=0.0):
    """Scale the gradients that layers of this class pass back, and add `leak` to them."""
    run = Step.run

    def spoiled(self, bottoms):
        tops = run(self, bottoms)
        if type(self.layer) is kind and torch.is_grad_enabled():
            total = leak * sum(x.sum() for x in (*bottoms, *self.blobs()))
            tops = [with_gradient_of(top, top * factor + total) for top in tops]
        return tops

    monkeypatch.setattr(Step, "run", spoiled)


def soft(shape):
    return dummy("cont", shape, 'type: "uniform" min: 0.2 max: 0.8')


PAIRS = given(a=(8, 3), b=(8, 3), alike=(8,)) + dense("p", "a") + dense("q", "b")
SURE = STEM + dense("scores", "x", fillers='weight_filler { type: "gaussian" std: 100 }')
STATE = f"recurrent_param {{ num_output: 3 expose_hidden: true {XAVIER} }}"
SEQUENCE = given(x=(3, 2, 4), h=(1, 2, 3), c=(1, 2, 3)) + soft((3, 2))
WEIGHTED = "loss_param { weight_by_label_freqs: true class_weighting: [1, 2, 3, 1, 0.5] }"
FOUR = given(a=(4, 3), b=(4, 3), c=(4, 3), d=(4, 3)) + "force_backward: true "
# By class, a net in which Caffe's gradient is not the true one.
FORMULAS = {
    "MVN": STEM + layer("MVN", "it", "x", rest="mvn_param { eps: 0.1 }") + classify("it"),
    "ContrastiveLoss": PAIRS
    + layer("ContrastiveLoss", "it", "p q alike", rest="contrastive_loss_param { margin: 9 }"),
    "SoftmaxWithLoss": SURE + softmax_loss(name="it"),
    "InfogainLoss": SURE
    + dummy("gains", (5, 5), 'type: "uniform"')
    + layer("InfogainLoss", "it", "scores label gains"),
    "MultinomialLogisticLoss": data()
    + layer("Parameter", "p", rest="parameter_param { shape { dim: [4, 5] } }")
    + layer("Power", "tiny", "p", rest="power_param { shift: 5e-21 }")
    + layer("MultinomialLogisticLoss", "it", "tiny label"),
    "RNN": SEQUENCE + layer("RNN", "it", "x cont h", "y h2", STATE),
    "LSTM": SEQUENCE + layer("LSTM", "it", "x cont h c", "y h2 c2", STATE),
    "LSTMUnit": given(c=(1, 2, 3), gates=(1, 2, 12))
    + soft((1, 2))
    + layer("LSTMUnit", "it", "c gates cont", "c2 h2"),
    "CenterLoss": STEM
    + layer("CenterLoss", "it", "x label", rest="center_loss_param { num_output: 5 }"),
    "SmoothL1Loss": FOUR + layer("SmoothL1Loss", "it", "a b c d"),
    "StreamLstm": given(x=(6, 4))
    + dummy("cont", (6,), "value: 0")
    + layer("Lstm", "it", "x cont", rest=f"lstm_param {{ num_output: 3 {XAVIER} }}"),
    "DetectionOutput": FORK_CASES["detection"].net,
    "Proposal": given(scores=(1, 18, 2, 2), deltas=(1, 36, 2, 2))
    + dummy("size", (1, 2), "value: 200")
    + dummy("scale", (1, 1), "value: 1")
    + layer("Concat", "info", "size scale")
    + FORK_CASES["proposal"].layers,
    "WeightedSoftmaxWithLoss": SURE + softmax_loss(name="it", rest=WEIGHTED),
    "MultiLabelSoftmaxWithLoss": SURE
    + layer("Concat", "labels", "label label", rest="concat_param { axis: 0 }")
    + layer("SoftmaxWithLoss", "it", "scores labels", rest='dialect: "bottom-up-attention"'),
    "HEDLoss": PAIRS
    + soft((8, 3))
    + dense("scores", "a", 3)
    + layer("SigmoidCrossEntropyLoss", "it", "scores cont", rest='dialect: "hed"'),
}
FORMULAS |= GRADIENT_NETS | SSD_GRADIENT_NETS
CLASSES = [*LAYER_TYPES.values(), *(kind for kinds in VARIANTS.values() for _, kind in kinds)]
CLASSES = {kind.__name__: kind for kind in CLASSES if kind.__module__.startswith("caffelike.")}


@pytest.mark.parametrize("name", [name for name, kind in CLASSES.items() if kind.gradient_note])
def test_a_formula_of_caffe_excuses_itself_and_nothing_else(project, monkeypatch, name):
    excused = {
        key
        for key, row in check(project, FORMULAS[name]).items()
        if row["verdict"] == "caffe" and row["note"] == CLASSES[name].gradient_note
    }
    spoil(monkeypatch, CLASSES[name], leak=1e-3)
    findings = check(project, FORMULAS[name], code=1)
    assert {findings[key]["verdict"] for key in excused} == {"wrong"}


@pytest.mark.parametrize(
    "overwriting",
    [
        in_place("Sigmoid", "x") + in_place("Dropout", "x"),
        layer("Flatten", "flat", "x")
        + in_place("TanH", "flat")
        + layer("Sigmoid", "y", "x")
        + layer("Silence", "s", "flat", ""),
    ],
    ids=["output", "input"],
)
def test_an_in_place_layer_excuses_no_other_error(project, monkeypatch, overwriting):
    net = STEM + overwriting + classify("y" if "Flatten" in overwriting else "x")
    excused = marked(check(project, net))
    spoil(monkeypatch, Sigmoid)
    monkeypatch.setattr(Sigmoid, "backward", lambda self, found: [found.gradients[0]])
    assert marked(check(project, net, code=1), "wrong") == excused != set()


def test_a_loss_with_a_formula_is_not_excused_where_that_does_not_apply(project, monkeypatch):
    spoil(monkeypatch, CLASSES["SoftmaxWithLoss"], factor=-5)
    assert marked(check(project, nets.PERCEPTRON, code=1), "wrong") == {"loss"}


@cache
def cases_by_class():
    found = {}
    others = [one("Swish"), one("Clip", "clip_param { min: -1 max: 1 }")]
    others.append(
        one("BatchNorm", "batch_norm_param { stats_batch_size: 1 use_global_stats: false }")
    )
    others.append(one("Crop", 'dialect: "hed"', "x x"))
    others.append(
        ForkCase(
            given(z=IMAGES)
            + layer("Threshold", "edges", "z")
            + conv("c", "x", IMAGES[1], "kernel_size: 1")
            + layer("SigmoidCrossEntropyLoss", "y", "c edges", rest='dialect: "rcf"')
        )
    )
    weighted = conv("c", "x", IMAGES[1], "kernel_size: 1")
    others.append(
        ForkCase(given(z=IMAGES) + weighted + layer("WeightedEuclideanLoss", "y", "c x z"))
    )
    others += [one("AutoCrop", "", "x x"), *RECORDED_CASES.values(), *DEPLOYED_CASES.values()]
    for case in [*others, *FORK_CASES.values(), *map(CASES.get, NETS)]:
        net = prototxt.parse(case.net, NetParameter, "net")
        adapt_net(net)
        for spec in net.layer:
            if not spec.propagate_down:
                found.setdefault(layer_class(spec), case)
    return found


NO_GRADIENT = {"Accuracy", "ArgMax", "HDF5Output", "Silence", "Threshold"}
NO_GRADIENT |= {"BoxAnnotatorOHEM", "ContinuationIndicator", "LabelsequenceAccuracy", "MatWrite"}
NO_GRADIENT |= {"SegAccuracy", "SegNetAccuracy", "DetectionEvaluate", "RefineDetDetectionEvaluate"}
TESTED_APART = {"Python", *FORMULAS}


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, kind in CLASSES.items()
        if not issubclass(kind, Source) and name not in NO_GRADIENT | TESTED_APART
    ],
)
def test_a_spoiled_gradient_is_caught_in_every_type(project, monkeypatch, data_folder, name):
    case = cases_by_class()[CLASSES[name]]
    if case in CASES.values():
        case.write(project.folder, data_folder)
    spoil(monkeypatch, CLASSES[name], leak=1e-3)
    findings = check(project, case.net, "--samples", 4, code=1)
    assert len({row["type"] for row in findings.values() if row["verdict"] == "wrong"}) == 1


def test_the_last_layer_of_a_deploy_net_may_not_drop_its_gradient(project, monkeypatch):
    monkeypatch.setattr(torch.nn.Tanh, "forward", lambda self, x: x.detach().tanh())
    assert marked(check(project, given(x=(2, 3)) + layer("TanH", "y", "x"), code=1), "wrong") == {
        "y"
    }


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
