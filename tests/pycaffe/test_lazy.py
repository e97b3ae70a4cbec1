"""A script sees the same blobs whether or not onnxruntime has taken over its passes."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caffelike import InputError
from caffelike import pycaffe as caffe
from caffelike.export.session import OnnxSession
from caffelike.net import segments
from tests import nets
from tests.nets import conv, dense, in_place, layer, pool

SCALE = 'scale_param { bias_term: true filler { type: "gaussian" } }'
NET = (
    nets.given(x=[2, 3, 8, 8])
    + conv("a", "x", options="kernel_size: 3 pad: 1")
    + in_place("ReLU", "a")
    + conv("b", "a", options="kernel_size: 3 pad: 1")
    + in_place("Scale", "b", SCALE)
    + layer("Eltwise", "sum", "a b")
    + layer("Threshold", "aside", "sum", rest="threshold_param { threshold: -100 }")
    + conv("c", "sum")
    + pool("pooled", "c", "pool: AVE global_pooling: true")
    + layer("Flatten", "flat", "pooled")
    + dense("y", "flat")
)
BLOBS = st.sampled_from(["x", "a", "b", "sum", "c", "pooled", "flat", "y"])
WEIGHTED = st.sampled_from(["a", "b", "b_scale", "c", "y"])
ACTIONS = st.one_of(
    st.tuples(st.just("forward"), st.integers(1, 4)),
    st.tuples(st.just("forward"), st.just(4)),
    st.tuples(st.sampled_from(["look", "hold", "edit", "shrink"]), BLOBS),
    st.tuples(st.sampled_from(["start", "end", "edit weights", "hold weights", "lend"]), WEIGHTED),
    st.tuples(st.just("resize"), st.sampled_from([(1, 3, 8, 8), (2, 3, 8, 8), (3, 3, 11, 6)])),
    st.tuples(st.sampled_from(["load", "share", "write held", "let go"]), st.none()),
)


@pytest.fixture
def session_runs(monkeypatch):
    runs, call = [], OnnxSession.__call__
    monkeypatch.setattr(segments, "_SECONDS_TO_OPEN", 0)
    monkeypatch.setattr(segments, "_SECONDS_TO_OPEN_PER_WEIGHT", 0)
    monkeypatch.setattr(OnnxSession, "__call__", lambda *given: runs.append(1) or call(*given))
    return runs


def seen_by_a_script(actions, *, lazily):
    caffe.set_random_seed(1)
    net, other = (caffe.Net("net.prototxt", caffe.TEST) for _ in range(2))
    other.save("other.caffemodel")
    if not lazily:
        net.before_forward(lambda number: None)
    random, held, seen = np.random.default_rng(0), [], []
    for action, subject in [("forward", 4), *actions]:
        match action:
            case "forward":
                for _ in range(subject):
                    seen.append(net.forward(x=random.normal(size=net.blobs["x"].shape))["y"].copy())
            case "start" | "end":
                for _ in range(4):
                    with suppress(InputError):  # After a blob was shrunk.
                        net.forward(**{action: subject})
            case "look":
                seen.append(net.blobs[subject].data.copy())
            case "hold":
                held.append(net.blobs[subject].data)
            case "edit":
                net.blobs[subject].data[0] += 1
            case "shrink":
                net.blobs[subject].reshape(1, *net.blobs[subject].shape[1:])
                net.forward()
            case "edit weights":
                net.params[subject][0].data[...] *= 0.5
            case "hold weights":
                held.append(net.params[subject][0].data)
            case "lend":
                net.params[subject][0] = other.params[subject][0]
            case "resize":
                net.blobs["x"].reshape(*subject)
                net.reshape()
                net.forward()
            case "load":
                net.copy_from("other.caffemodel")
            case "share":
                net.share_with(other)
            case "write held":
                for view in held:
                    view[0] *= 0.5
            case "let go":
                held = view = []
        seen += [view.copy() for view in held]
    return seen + [blob.data for blob in net.blobs.values()]


def test_a_script_cannot_tell(project, session_runs):
    project.write(NET)

    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @given(st.lists(ACTIONS, min_size=3, max_size=10))
    def check(actions):
        session_runs.clear()
        expected = seen_by_a_script(actions, lazily=False)
        assert not session_runs
        for found, wanted in zip(seen_by_a_script(actions, lazily=True), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
        assert session_runs

    check()


def test_a_blob_that_is_read_after_each_pass_comes_from_the_session(
    project, monkeypatch, session_runs
):
    project.write(NET)
    net = caffe.Net("net.prototxt", caffe.TEST)
    for passes in range(6):
        if passes == 3:
            monkeypatch.delattr("caffelike.pycaffe.passes.Passes.repeat")
        net.forward(x=np.ones((2, 3, 8, 8)))
        assert net.blobs["b"].data.any()
    assert len(session_runs) == 2 * 4


def test_a_solver_changes_the_weights_of_a_net_that_shares_them(project, session_runs):
    project.write(nets.PERCEPTRON)
    solver = caffe.get_solver("solver.prototxt")
    shape = solver.net.blobs["data"].shape
    project.write(nets.given(data=shape) + dense("hidden", "data", 6))
    net = caffe.Net("net.prototxt", caffe.TEST)
    net.share_with(solver.net)
    for _ in range(4):
        net.forward(data=np.ones(shape))
    assert session_runs
    solver.step(2)
    found = net.forward()["hidden"][0]
    weight, bias = (blob.data for blob in solver.net.params["hidden"])
    np.testing.assert_allclose(found, weight.sum(1) + bias, atol=1e-5)


def test_a_nan_is_not_lost(project, session_runs):
    project.write(NET)
    net = caffe.Net("net.prototxt", caffe.TEST)
    for _ in range(4):
        net.forward(x=np.ones((2, 3, 8, 8)))
    assert np.isnan(net.forward(x=np.full((2, 3, 8, 8), np.nan))["y"]).all()


def test_a_session_that_computes_something_else_is_dropped(project, monkeypatch, session_runs):
    project.write(NET)
    monkeypatch.setattr("caffelike.layers.activations.ReLU.onnx", lambda _, g, x: g.op("Abs", x))
    net = caffe.Net("net.prototxt", caffe.TEST)
    first, *later = (net.forward(x=np.ones((2, 3, 8, 8)))["y"].copy() for _ in range(5))
    np.testing.assert_allclose(later, [first] * 4, atol=1e-5)


def test_the_commands_give_the_same_numbers(project, monkeypatch, session_runs):
    project.write(
        nets.data()
        + NET.partition("\n")[2].replace('"x"', '"data"')
        + nets.classify("y")
        + layer("Silence", "quiet", "aside", "")
    )
    caffe.Net("net.prototxt", caffe.TEST).save("w.caffemodel")

    def scores():
        log = project.command("test", "-model=net.prototxt", "-weights=w.caffemodel").log
        return [float(line.split()[-1]) for line in log.splitlines() if ", loss =" in line]

    monkeypatch.setattr(segments, "_PLANNED_SECONDS", -1)
    found = scores()
    assert len(session_runs) >= 50
    monkeypatch.setattr(segments, "_PLANNED_SECONDS", 1000)
    assert found == pytest.approx(scores(), rel=2e-5)
    assert len(found) == 50


def power(exponent):
    return f"power_param {{ power: {exponent} }}"


CURVES = [
    *((kind, "") for kind in ["Sigmoid", "TanH", "Softmax", "BNLL", "Exp", "Log", "Swish"]),
    ("Swish", "swish_param { beta: 0.5 }"),
    ("ELU", "elu_param { alpha: 0.4 }"),
    *(("Power", power(exponent)) for exponent in (3, 0.5, -1)),
]
SIZES = np.concatenate([np.geomspace(1e-12, 1, 50), np.linspace(1, 80, 50)], dtype="f")
TAILS = np.stack([-SIZES, SIZES / 100, SIZES], axis=1).reshape(-1, 1)
COPY = "weight_filler { value: 1 } bias_term: false"


def curve(kind, rest):
    along_batch = "softmax_param { axis: 0 }" if kind == "Softmax" else rest
    copy = dense("a", "x", 1, fillers=COPY)
    return nets.given(x=TAILS.shape) + copy + layer(kind, "y", "a", rest=along_batch)


@pytest.mark.parametrize(("kind", "rest"), CURVES)
def test_small_results_agree_on_inputs_that_come_after_the_check(project, session_runs, kind, rest):
    project.write(curve(kind, rest))
    net = caffe.Net("net.prototxt", caffe.TEST)
    before = net.forward(x=TAILS)["y"].copy()
    for _ in range(2):
        net.forward(x=np.ones_like(TAILS))
    after = net.forward(x=TAILS)["y"]
    assert len(session_runs) == 2
    np.testing.assert_allclose(after, before, rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize(("kind", "rest"), [("Log", ""), ("Power", power(0.5))])
def test_a_nan_that_arises_within_the_net_is_not_lost(project, session_runs, kind, rest):
    middle = layer(kind, "b", "a", rest=rest) + conv("y", "b", 16) + in_place("ReLU", "y")
    project.write(nets.given(x=[1, 1, 8, 8]) + conv("a", "x", 16, fillers=COPY) + middle)
    net = caffe.Net("net.prototxt", caffe.TEST)
    for _ in range(4):
        net.forward(x=np.ones((1, 1, 8, 8)))
    assert session_runs
    assert np.isnan(net.forward(x=-np.ones((1, 1, 8, 8)))["y"]).all()


def test_a_session_that_loses_small_results_is_dropped(project, monkeypatch, session_runs):
    def with_floor(_, g, x):
        return g.op("Max", g.op("Sigmoid", x), 1e-7)

    monkeypatch.setattr("caffelike.layers.activations.Sigmoid.onnx", with_floor)
    project.write(curve("Sigmoid", ""))
    net = caffe.Net("net.prototxt", caffe.TEST)
    for _ in range(5):
        found = net.forward(x=TAILS)["y"]
        np.testing.assert_allclose(found, 1 / (1 + np.exp(-TAILS)), rtol=1e-5)
    assert session_runs
