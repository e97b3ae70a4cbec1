"""On a GPU, a script's calls replay CUDA graphs."""

import sys
from collections import Counter

import numpy as np
import pytest

from caffelike import devices
from caffelike import pycaffe as caffe
from caffelike.pycaffe import process
from caffelike.pycaffe.passes import Passes
from tests import nets
from tests.nets import dense, in_place

pytestmark = pytest.mark.cuda
CALLS = {
    "step": (lambda solver: solver.step(1), 1),
    "forward": (lambda solver: solver.net.forward(), 1),
    "backward": (lambda solver: (solver.net.forward(), solver.net.backward()), 2),
}


def net_of(depth):
    text = nets.given(x0=[3, 4], label=[3])
    for at in range(depth):
        text += dense(f"x{at + 1}", f"x{at}") + in_place("TanH", f"x{at + 1}")
    return text + dense("scores", f"x{depth}") + nets.softmax_loss()


@pytest.fixture(autouse=True)
def on_gpu(untouched_process):
    process.state.forced_device = devices.demand_device("cuda")


@pytest.mark.parametrize("call", CALLS)
def test_a_call_replays_graphs_and_repeats_no_pass(project, monkeypatch, graph_replays, call):
    project.write(net_of(2))
    solver, (take, graphs) = caffe.get_solver("solver.prototxt"), CALLS[call]
    for passes in range(8):
        if passes == 5:
            graph_replays.clear()
            monkeypatch.delattr(Passes, "repeat")
            monkeypatch.delattr(Passes, "_backward")
        solver.net.blobs["x0"].data[...] = passes
        take(solver)
        assert solver.net.blobs["x1"].data.any()
        assert solver.net.blobs["x1"].diff.any() == (call != "forward")
    assert len(graph_replays) == 3 * graphs


def is_ours(event, code):
    return event == "call" and code.co_filename.startswith(
        devices.__file__.removesuffix("devices.py")
    )


def test_inference_takes_no_more_python_calls_in_a_deeper_net(project):
    counts = []
    for depth in 2, 12:
        project.write(net_of(depth))
        net, calls = caffe.Net("net.prototxt", caffe.TEST), []
        inputs = {"x0": np.ones((3, 4)), "label": np.ones(3)}
        for _ in range(4):
            net.forward(**inputs)
        sys.setprofile(lambda frame, event, _, calls=calls: calls.append((event, frame.f_code)))
        try:
            net.forward(**inputs)
        finally:
            sys.setprofile(None)
        counts.append(Counter(code.co_qualname for event, code in calls if is_ours(event, code)))
    assert counts[0]["_Graphs.replay"] == 1
    assert not counts[1] - counts[0]


@pytest.mark.parametrize("looks", [False, True])
def test_backward_takes_up_an_input_that_was_written_after_forward(project, looks):
    project.write(net_of(1))
    net = caffe.Net("net.prototxt", caffe.TRAIN)
    for _ in range(5):
        net.forward(x0=np.ones((3, 4)), label=np.ones(3))
        net.backward()
    net.forward()
    if looks:
        assert net.blobs["x1"].data.any()
    net.clear_param_diffs()
    net.blobs["x0"].data[...] = 0
    net.backward()
    weight, bias = net.params["x1"]
    assert bias.diff.any()
    assert not weight.diff.any()
