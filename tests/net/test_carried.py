"""On a GPU, LSTM and RNN are replayed, and go on from the state of the pass before."""

import numpy as np
import pytest
import torch

import caffelike
from caffelike import devices
from caffelike import pycaffe as caffe
from caffelike.net.capture import runs
from caffelike.pycaffe import process
from tests.nets import XAVIER, given, layer
from tests.parity.cases import CASES
from tests.runs import needs_compiler, weights_in

pytestmark = pytest.mark.cuda
KINDS = ["lstm", "lstm-static", "lstm-exposed", "rnn"]
FILTER = layer("Filter", "kept", "label label") + layer("Silence", "quiet", "kept", tops="")


def write(project, kind, more=""):
    """About a quarter of the timesteps are resets."""
    case = CASES[f"recurrent-{kind}"]
    fields = "iter_size: 2" if "iter_size" in case.solver else ""
    project.write(case.net + more, f"{project.SOLVER} test_iter: 2 test_interval: 2 {fields}")


def assert_trains_as_eagerly(**options):
    found = []
    for chosen in {"cuda_graph": False}, options:
        solver = caffelike.load_solver("solver.prototxt", device="cuda", **chosen)
        losses = [solver.step() for _ in range(8)]
        found.append([losses, solver.net.state_dict(), solver.net.layers.recurrent.carried[True]])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("more", ["", FILTER], ids=["whole", "in-runs"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_trains_as_the_eager_pass(project, graph_replays, caplog, kind, more):
    write(project, kind, more)
    assert_trains_as_eagerly(cuda_graph=None)  # As by default, with the check of a capture.
    assert max(map(graph_replays.count, graph_replays)) > 5
    assert "eagerly" not in caplog.text


@pytest.mark.slow
@needs_compiler
def test_the_compiler_trains_as_the_eager_pass(project):
    write(project, "lstm")
    assert_trains_as_eagerly(compile=True)


def test_a_captured_run_resumes_exactly(project):
    write(project, "lstm")
    flags = "--device=cuda", "--deterministic", "--cuda-graph"
    project.train(*flags, max_iter=6, snapshot=3)
    project.train(*flags, "--snapshot=run_iter_3.solverstate", max_iter=6)
    assert weights_in("run_iter_6.caffemodel") == weights_in("run_iter_6.caffemodel.bak1")


@pytest.mark.parametrize("kind", ["LSTM", "RNN"])
def test_a_script_that_changes_its_streams(project, monkeypatch, graph_replays, kind):
    block = f"recurrent_param {{ num_output: 4 {XAVIER} }}"
    net = given(x=(3, 2, 5), cont=(3, 2)) + layer(kind, "h", "x cont", rest=block)
    project.write(net + layer("TanH", "y", "h"))
    process.state.forced_device = devices.demand_device("cuda")

    def outputs():
        caffe.set_random_seed(1)
        net, random = caffe.Net("net.prototxt", caffe.TEST), np.random.RandomState(0)
        for at, streams in enumerate([2] * 14 + [3] * 8 + [2] * 3):
            net.blobs["x"].reshape(3, streams, 5)
            net.blobs["cont"].reshape(3, streams)
            cont = (random.rand(3, streams) > 0.2).astype(np.float32)
            yield net.forward(x=random.randn(3, streams, 5), cont=cont)["y"].copy()
            if at == 12:  # The pass has left this blob out, and is repeated.
                yield net.blobs["h"].data.copy()

    replayed = list(outputs())
    assert graph_replays
    monkeypatch.setattr(runs, "_WARM_UP_PASSES", 100)
    torch.testing.assert_close(replayed, list(outputs()))
