"""Random nets train alike in real Caffe and here."""

import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.nets import XAVIER, classify, conv, data, layer, pool
from tests.parity.case import Case
from tests.parity.outcome import Outcome, assert_same, run_ours
from tests.workspace import run_caffe

# Each keeps the shape, and may run in place. No bias stands before a layer that would cancel it.
POINTWISE = {
    "ReLU": ["", "relu_param { negative_slope: 0.2 }"],
    "PReLU": ["", "prelu_param { channel_shared: true }"],
    "ELU": ["", "elu_param { alpha: 0.5 }"],
    "Sigmoid": [""],
    "TanH": [""],
    "BNLL": [""],
    "Softmax": ["", "softmax_param { axis: 0 }"],
    "Dropout": ["dropout_param { dropout_ratio: 0.3 }"],
    "Exp": ["exp_param { scale: 0.1 }"],
    "Scale": ['scale_param { filler { type: "uniform" min: 0.5 max: 1.5 } }'],
}
APART = {
    "AbsVal": [""],
    "LRN": ["lrn_param { local_size: 3 alpha: 0.5 }", "lrn_param { norm_region: WITHIN_CHANNEL }"],
    "Power": ["power_param { power: 2 scale: 0.5 shift: 0.3 }"],
    "Tile": ["tile_param { tiles: 2 }"],
    "Reshape": ["reshape_param { shape { dim: [0, 0, 0, -1] } }"],
    "Im2col": ["convolution_param { kernel_size: 2 pad: 1 stride: 2 }"],
}
SOLVERS = ['type: "SGD"', 'type: "Nesterov" iter_size: 2', "clip_gradients: 1"]


@st.composite
def one_layer(draw, name, bottom, may_overwrite):
    """The text of a layer that takes any blob of four axes, and the name of its top."""
    kind = draw(st.sampled_from(["conv", "pool", "deconv", *POINTWISE, *POINTWISE, *APART]))
    kernel, stride = draw(st.integers(1, 3)), draw(st.integers(1, 2))
    geometry = f"kernel_size: {kernel} pad: {kernel // 2}"
    if kind == "conv":
        return conv(name, bottom, draw(st.integers(2, 5)), f"{geometry} stride: {stride}"), name
    if kind == "deconv":
        block = f"convolution_param {{ num_output: 3 kernel_size: {kernel} {XAVIER} }}"
        return layer("Deconvolution", name, bottom, rest=block), name
    if kind == "pool":
        method = draw(st.sampled_from(["MAX", "AVE"]))
        return pool(name, bottom, f"pool: {method} {geometry} stride: {min(stride, kernel)}"), name
    top = bottom if may_overwrite and kind in POINTWISE and draw(st.booleans()) else name
    return layer(kind, name, bottom, top, draw(st.sampled_from((POINTWISE | APART)[kind]))), top


@st.composite
def chains(draw, stem, bottom, most):
    text = ""
    for index in range(draw(st.integers(1, most))):
        # A chain's first bottom has other readers.
        line, bottom = draw(one_layer(f"{stem}{index}", bottom, may_overwrite=index > 0))
        text += line
    return text, bottom


@st.composite
def nets(draw):
    trunk, fork = draw(chains("trunk", "first", 3))
    text, ends = data() + conv("first", "data") + trunk, []
    for branch in "ab"[: draw(st.integers(1, 2))]:
        layers, end = draw(chains(branch, fork, 4))
        text += layers + layer("Flatten", f"{branch}_flat", end)
        ends.append(f"{branch}_flat")
    return text + layer("Concat", "joined", " ".join(ends)) + classify("joined")


@pytest.mark.caffe
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(nets(), st.sampled_from(SOLVERS), st.integers(0, 999))
def test_a_random_net(project, data_folder, net, solver, seed):
    case = Case(net, f"{solver} base_lr: 0.002 max_iter: 4 random_seed: {seed}")
    folder = project.folder / "caffe"
    shutil.rmtree(folder, ignore_errors=True)
    case.write(folder, data_folder)
    caffes = Outcome.collect(folder, run_caffe(folder, case.arguments))
    assert_same(run_ours(project, case, data_folder, "--device cpu --overwrite"), caffes)
