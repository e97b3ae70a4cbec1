"""A script sees the same blobs whether a solver's passes are fused or go a layer at a time."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caffelike import pycaffe as caffe
from caffelike.pycaffe.passes import Passes
from tests import nets
from tests.nets import conv, dense, dummy, in_place, layer, pool

SOLVER = 'net: "net.prototxt" base_lr: 0.01 lr_policy: "fixed" snapshot_prefix: "run"'
HOLD = []


class Doubling(caffe.Layer):
    """With `param_str`, it looks at a blob of the net in mid-pass, as a script's globals allow."""

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = 2 * bottom[0].data
        if self.param_str and HOLD and HOLD[0].iter % 3 == 2:
            top[0].data[...] += HOLD[0].net.blobs["b"].data.mean()

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = 2 * top[0].diff + 0.1 * bottom[0].diff


def net_with(middle):
    return (
        nets.given(x=[3, 2, 6, 6], label=[3])
        + conv("a", "x", options="kernel_size: 3 pad: 1")
        + in_place("ReLU", "a")
        + pool("pooled", "a", "pool: MAX kernel_size: 2 stride: 2")
        + conv("b", "pooled", options="kernel_size: 3 pad: 1 bias_term: false")
        + layer("BatchNorm", "norm", "b")
        + layer("Scale", "scaled", "norm", rest="scale_param { bias_term: true }")
        + layer("Eltwise", "sum", "scaled pooled")
        + in_place("ReLU", "sum")
        + middle
        + layer("Flatten", "flat", "middle")
        + dense("y", "flat", 6)
        + in_place("ReLU", "y")
        + in_place("Dropout", "y")
        + dense("scores", "y")
        + nets.softmax_loss()
        + layer("Accuracy", "accuracy", "scores label")
    )


def python(text):
    block = f'python_param {{ module: "{__name__}" layer: "Doubling" param_str: "{text}" }}'
    return layer("Python", "middle", "sum", rest=block)


CONT = layer("Threshold", "cont", "chance", rest="threshold_param { threshold: -0.7 }")
RECURRENT = dummy("chance", (3, 4)) + CONT + layer("LSTM", "h", "sum cont", rest=(
    f"recurrent_param {{ num_output: 3 {nets.XAVIER} }}"
)) + layer("TanH", "middle", "h")  # fmt: skip
CASES = {
    "plain": (net_with(layer("TanH", "middle", "sum")), "momentum: 0.9"),
    "forced": ("force_backward: true " + net_with(layer("TanH", "middle", "sum")), "iter_size: 2"),
    "python": (net_with(python("")), 'type: "Nesterov" momentum: 0.5'),
    "looking": (net_with(python("look")), "clip_gradients: 0.5"),
    "recurrent": (net_with(RECURRENT), 'type: "Adam" momentum: 0.9 delta: 0.01'),
}
NAMES = ["x", "a", "pooled", "b", "norm", "scaled", "sum", "middle", "flat", "y", "scores", "loss"]
PARTS = st.tuples(st.sampled_from(NAMES), st.sampled_from(["data", "diff"]))
WEIGHTS = st.tuples(st.sampled_from(["a", "b", "scaled", "y"]), st.sampled_from(["data", "diff"]))
OTHERS = ["forward", "backward", "update", "load", "share", "restore", "write held", "let go"]
ACTIONS = st.one_of(
    st.tuples(st.just("step"), st.sampled_from([1, 1, 2, 9])),
    st.tuples(st.sampled_from(["look", "hold", "edit"]), PARTS),
    st.tuples(st.sampled_from(["look", "hold", "edit"]).map("{} weights".format), WEIGHTS),
    st.tuples(st.just("resize"), st.sampled_from([5, 6])),
    st.tuples(st.sampled_from(OTHERS), st.none()),
)


def seen_by_a_script(actions, *, fused):
    caffe.set_random_seed(1)
    solver, other = caffe.get_solver("solver.prototxt"), caffe.Net("net.prototxt", caffe.TEST)
    HOLD[:] = [solver]
    other.save("other.caffemodel")
    solver.snapshot()
    net, random, held, seen = solver.net, np.random.default_rng(0), [], []
    if not fused:
        net.before_forward(lambda number: None)
    for action, subject in [("step", 2), *actions]:
        match action.split():
            case ["step"]:
                for _ in range(subject):
                    net.blobs["x"].data[...] = random.normal(size=net.blobs["x"].shape)
                    net.blobs["label"].data[...] = random.integers(5, size=3)
                    solver.step(1)
                    seen.append(net.blobs["loss"].data.copy())
            case ["look" | "hold" | "edit" as verb, *weights]:
                blob = net.params[subject[0]][0] if weights else net.blobs[subject[0]]
                view = getattr(blob, subject[1])
                view *= 0.5 if verb == "edit" else 1
                held += [view] if verb == "hold" else []
                seen.append(view.copy())
                del view
            case ["resize"]:  # Pooling gives the same size for both.
                net.blobs["x"].reshape(3, 2, subject, 6)
                net.reshape()
            case ["forward"]:
                net.forward()
            case ["backward"] if net.blobs["x"].height == 6 and ("resize", 5) not in actions:
                net.backward()
            case ["update"]:
                solver.apply_update()
            case ["load"]:
                net.copy_from("other.caffemodel")
            case ["share"]:
                net.share_with(other)
            case ["restore"]:
                solver.restore("run_iter_0.solverstate")
            case ["write", "held"]:
                for view in held:
                    view *= 0.5
            case ["let", "go"]:
                held = view = []
        seen += [view.copy() for view in held]
    blobs = [*net.blobs.values(), *(blob for blobs in net.params.values() for blob in blobs)]
    return seen + [part for blob in blobs for part in (blob.data, blob.diff)]


@pytest.mark.parametrize("examples", [4, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_a_script_cannot_tell(project, request, case, examples):
    if case in ("forced", "python"):
        request.getfixturevalue("separate_host_memory")
    net, solver = CASES[case]
    project.write(net, f"{SOLVER} {solver}")

    @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @given(st.lists(ACTIONS, min_size=3, max_size=8))
    def check(actions):
        expected = seen_by_a_script(actions, fused=False)
        for found, wanted in zip(seen_by_a_script(actions, fused=True), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=2e-5)

    check()


def test_a_pass_is_repeated_only_for_a_blob_that_is_new_to_the_script(project, monkeypatch):
    net = CASES["plain"][0].replace(in_place("ReLU", "y"), "")  # It may let no gradient through.
    project.write(net, f"{SOLVER} random_seed: 1")
    solver, repeats, repeat = caffe.get_solver("solver.prototxt"), [], Passes.repeat
    monkeypatch.setattr(Passes, "repeat", lambda *a, **k: repeats.append(1) or repeat(*a, **k))
    for _ in range(3):
        solver.net.blobs["x"].data[...] = np.random.default_rng(0).normal(size=(3, 2, 6, 6))
        solver.step(1)
        assert solver.net.blobs["loss"].data > 0
        assert solver.net.params["a"][0].data.any()
        assert solver.net.params["a"][0].diff.any()
    assert not repeats
    for _ in range(12):
        solver.step(1)
        assert solver.net.blobs["norm"].data.any()
        assert solver.net.blobs["a"].diff.any()
    assert len(repeats) == 1
