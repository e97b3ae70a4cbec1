"""What the scripts cannot show: the command line, faults, and where we go beyond Caffe 1.0."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from caffelike import InputError, glog
from caffelike import pycaffe as caffe
from tests import nets
from tests.parity.cases import CASES
from tests.parity.outcome import Outcome, assert_same
from tests.pycaffe import reference
from tests.workspace import ROOT

DEPLOY = nets.given(x=[2, 3]) + nets.dense("y", "x")
# One of each way in which a step differs from the others.
KINDS = ("in-place", "solver-adam", "field-snapshot-diff", "recurrent-lstm-frozen", "net-shared")


@pytest.fixture
def net(project):
    project.write("force_backward: true " + DEPLOY)
    return caffe.Net("net.prototxt", caffe.TEST)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(KINDS)])
def test_solve_leaves_the_snapshots_of_caffe_train(project, data_folder, name):
    CASES[name].write(project.folder, data_folder)
    caffe.get_solver("solver.prototxt").solve()
    ours, caffes = Outcome.collect(project.folder, ""), Outcome.load(name, CASES[name].fingerprint)
    assert_same(ours.sketched(), caffes.only("run"))


def test_run_behaves_as_python_does(project, monkeypatch):
    Path("folder").mkdir()
    Path("folder/beside.py").write_text("WORD = 'beside'")
    Path("folder/script.py").write_text("""import os, sys
os.environ["GLOG_minloglevel"] = "2"
sys.path.insert(0, "/caffe/python")
import caffe.proto.caffe_pb2, caffe.draw, beside
from caffe._caffe import Net
from caffe.pycaffe import SGDSolver
caffe.set_mode_gpu()
caffe.set_device(0)
def cycle(): pass
never_closed = open("result", "w")
print(sys.argv, __name__, beside.WORD, caffe.Net is Net, file=never_closed)
SGDSolver("solver.prototxt").step(1)
sys.exit(7)""")
    arguments = ["--gpu", "3", "-h", "--", "--help", "-weights=a", "train"]
    command = [sys.executable, "-m", "caffelike", "-device", "cpu", "run", "folder/script.py"]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (7, "")
    assert (
        Path("result").read_text() == f"{['folder/script.py', *arguments]} __main__ beside True\n"
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n[][0]", "IndexError: list index out of range"),
        ("import caffe\ncaffe.Net('solver.prototxt', 1)", "solver.prototxt is a solver"),
    ],
)
def test_a_failing_script_shows_its_own_line(project, source, message):
    Path("script.py").write_text(source)
    result = project.command("run", "script.py")
    assert result.code == 1
    assert message in result.last_line
    assert re.findall(r'File ".*/(.*)", line (\d+)', result.log) == [("script.py", "2")]


def test_a_script_that_is_not_there(project):
    assert project.command("run", "absent.py").last_line.endswith(
        "absent.py: there is no such file"
    )


def test_init_log_overrules_the_variable_that_a_script_has_set(project, monkeypatch):
    monkeypatch.setenv("GLOG_minloglevel", "3")
    caffe.init_log(0, True)
    caffe.log("heard")
    assert glog.logger.level == glog.SEVERITIES[0]


def test_without_graphviz_a_script_gets_dot_and_goes_on(project, monkeypatch):
    monkeypatch.setenv("PATH", "")
    caffe.draw.draw_net_to_file(caffe.layers.Input(shape={"dim": [2]}).to_proto(), "net.png")
    assert [path.name for path in Path().glob("net.png*")] == ["net.png.dot"]
    assert Path("net.png.dot").read_text().startswith("digraph")


def test_a_caffe_that_is_imported_already_stays(monkeypatch):
    monkeypatch.setitem(sys.modules, "caffe", real := object())
    caffe.install()
    assert sys.modules["caffe"] is real


def test_save_keeps_a_model_that_was_there_before(net):
    Path("best.caffemodel").write_text("precious")
    for _ in range(3):
        net.save("best.caffemodel")
    assert {path.name for path in Path().glob("best*")} == {
        "best.caffemodel",
        "best.caffemodel.bak1",
    }
    assert Path("best.caffemodel.bak1").read_text() == "precious"


def test_faults_in_a_pass_name_their_cause(net):
    with pytest.raises(ValueError, match="'yy' is not a layer of the net; did you mean 'y'"):
        net.forward(end="yy")
    with pytest.raises(InputError, match=r"inputs are \['x'\]"):
        net.forward(data=np.zeros((2, 3)))
    with pytest.raises(InputError, match="reshape the blob first"):
        net.forward(x=np.zeros((1, 3)))
    with pytest.raises(InputError, match="first layer is a MemoryData"):
        net.set_input_arrays(np.zeros(1), np.zeros(1))
    net.forward()
    net.blobs["x"].reshape(2, 4)
    with pytest.raises(InputError, match="run forward again"):
        net.backward()
    with pytest.raises(InputError, match=r"layer 'y': the weights need 3 values"):
        net.forward()
    net.blobs["x"].reshape(2, 3)
    net.params["y"][1].reshape(9)
    with pytest.raises(InputError, match="its bias was reshaped to 9"):
        net.forward()


def test_backward_needs_no_forward_pass(net):
    found = net.backward(y=np.ones((2, 5)))["x"]
    np.testing.assert_allclose(found, np.ones((2, 5)) @ net.params["y"][0].data, rtol=1e-6)


def test_a_step_by_hand_equals_a_step(project):
    project.write(solver=project.SOLVER + " momentum: 0.9 weight_decay: 0.1")
    stepped, by_hand = (caffe.get_solver("solver.prototxt") for _ in range(2))
    for solver in (stepped, by_hand):
        solver.param.base_lr = 0.25
    stepped.step(2)
    for _ in range(2):
        by_hand.net.clear_param_diffs()
        by_hand.net.forward(), by_hand.net.backward(), by_hand.apply_update()
    assert (by_hand.iter, by_hand.lr) == (2, 0.25)
    for part in ("data", "diff"):
        ours, theirs = (getattr(s.net.params["hidden"][0], part) for s in (by_hand, stepped))
        np.testing.assert_array_equal(ours, theirs)


def test_a_solver_trains_the_weights_that_it_borrows(project):
    solver, lender = caffe.SGDSolver("solver.prototxt"), caffe.Net("net.prototxt", caffe.TEST)
    solver.net.share_with(lender)
    before = lender.params["hidden"][0].data.copy()
    solver.step(1)
    update = solver.net.params["hidden"][0].diff
    assert update.any()
    np.testing.assert_array_equal(lender.params["hidden"][0].data, before - update)


def test_the_solvers_weights_reach_its_test_net(project):
    source = caffe.Net("net.prototxt", caffe.TEST)
    source.save("start.caffemodel")
    tests = ' weights: "start.caffemodel" test_iter: 1 test_interval: 1'
    project.write(solver=project.SOLVER + tests)
    found = caffe.get_solver("solver.prototxt").test_nets[0].params["hidden"][0].data
    np.testing.assert_array_equal(found, source.params["hidden"][0].data)


def test_a_script_outlives_a_divergence(project):
    solver = caffe.get_solver("solver.prototxt")
    solver.net.params["scores"][0].data[...] = np.nan
    solver.step(3)
    assert solver.iter == 3
    assert np.isnan(solver.net.blobs["loss"].data)


def test_a_mean_of_another_size_is_resized():
    transformer = caffe.io.Transformer({"data": (1, 3, 2, 2)})
    transformer.set_transpose("data", (2, 0, 1))
    transformer.set_mean("data", np.ones((3, 5, 5)) * [[[1]], [[2]], [[3]]])
    found = transformer.preprocess("data", np.zeros((2, 2, 3)))
    np.testing.assert_allclose(found[:, 1, 0], [-1, -2, -3], rtol=1e-6)
    with pytest.raises(ValueError, match="does not fit"):
        transformer.set_mean("data", np.ones(4))


def test_a_spec_takes_numpy_values_and_any_depth():
    top = caffe.layers.Input(shape={"dim": np.array([4, 6]) / 2})
    for _ in range(1500):
        top = caffe.layers.Pooling(top, pool="AVE", stride=np.int64(2), global_pooling=1)
    first, *_, last = top.to_proto().layer
    assert first.input_param.shape[0].dim == [2, 3]
    assert (last.name, last.pooling_param.pool, last.pooling_param.stride) == ("Pooling1500", 1, 2)
    with pytest.raises(AttributeError, match="no field 'strid'"):
        caffe.layers.Pooling(strid=1).to_proto()


def test_a_message_is_drawn(project):
    top = caffe.layers.ReLU(caffe.layers.Input(shape={"dim": [2, 3]}))
    caffe.draw.draw_net_to_file(top.to_proto(), "net.dot", "BT")
    assert re.search("rankdir=BT.*Input1.*ReLU1.*n0 -> n1", Path("net.dot").read_text(), re.DOTALL)


@pytest.mark.cuda
def test_nets_follow_a_mode_that_is_set_after_they_are_made(project):
    project.write(solver=project.SOLVER + " momentum: 0.9")
    staying, moving = (caffe.get_solver("solver.prototxt") for _ in range(2))
    held = moving.net.params["hidden"][0].data
    staying.step(3), moving.step(1)
    caffe.set_mode_gpu()
    moving.step(1)
    assert moving.net.passes.net.placement.is_cuda == torch.cuda.is_available()
    caffe.set_mode_cpu()
    moving.step(1)
    np.testing.assert_allclose(held, staying.net.params["hidden"][0].data, atol=1e-6)


def documented():
    return set(
        re.findall(r"\w+", " ".join(re.findall("`(.*?)`", (ROOT / "docs/pycaffe.md").read_text())))
    )


@pytest.mark.caffe
def test_the_docs_list_every_public_name_of_real_pycaffe(project):
    code = """import caffe, caffe.coord_map as c, inspect
owners = [caffe, caffe.Net, caffe._caffe.Blob, caffe.Layer, caffe.SGDSolver, caffe.Timer,
          caffe.io.Transformer, caffe.Classifier, caffe.Detector, caffe._caffe.SolverParameter]
names = [name for owner in owners for name in dir(owner)]
for module in caffe.io, caffe.net_spec, c:
    names += [n for n, v in vars(module).items() if inspect.getmodule(v) is module]
print(*(name for name in names if name[0] != "_"))"""
    names = set(reference.run_real(project.folder, "python", "-c", code).stdout.split())
    assert len(names) > 100
    assert names - documented() == set()


@pytest.mark.parametrize(
    "statement",
    [
        "net.layers[1] = net.layers[1]",
        "del net.layers[1]",
        "net._blobs[0] = net._blobs[1]",
        "net._blob_loss_weights[0] = 2",
        "solver.test_nets[0] = net",
    ],
)
def test_what_is_live_only_in_pycaffe_raises(project, statement):
    project.write(solver=project.SOLVER + " test_iter: 1 test_interval: 1")
    solver = caffe.get_solver("solver.prototxt")
    with pytest.raises(TypeError, match="support item"):
        exec(statement, {"solver": solver, "net": solver.net})


def test_params_that_no_longer_fit_their_layer_are_refused(net):
    net.save("whole.caffemodel")
    blobs, whole = net.params["y"], caffe.Net("net.prototxt", caffe.TEST)
    blobs[0] = blobs[1]
    for action in (net.forward, lambda: net.copy_from("whole.caffemodel")):
        with pytest.raises(InputError, match="its weight was reshaped to 5, but the layer needs"):
            action()
    with pytest.raises(InputError, match="differ in size"):
        whole.share_with(net)
    blobs[:] = whole.params["y"][:1]
    with pytest.raises(InputError, match="its bias was removed"):
        net.forward()


def test_a_solver_says_what_it_cannot_train_or_store(project):
    Path("script.py").write_text("""import caffe
solver, donor = caffe.get_solver("solver.prototxt"), caffe.Net("net.prototxt", caffe.TEST)
solver.net.params["hidden"][0] = donor.params["hidden"][0]
solver.step(1)
solver.net.params["scores"].add_blob(2)
solver.snapshot()""")
    result = project.command("run", "script.py")
    assert "does not train a blob that was assigned to layer hidden" in result.log
    assert "a snapshot cannot store params that were reshaped, added or removed" in result.last_line


def test_run_leaves_the_scripts_arithmetic_and_settings_alone(project):
    project.write(nets.given(x=[1, 3]) + nets.layer("Softmax", "p", "x"))
    Path("script.py").write_text("""import signal, caffe, numpy as np, torch
found = caffe.Net("net.prototxt", caffe.TEST).forward(x=np.array([[0, -90, -95]]))["p"]
print(np.log(found).round(2).tolist(), f"{np.exp(-720.0):.3}")
print(torch.backends.cudnn.conv.fp32_precision, signal.getsignal(signal.SIGTERM))""")
    command = [sys.executable, "-m", "caffelike", "run", "script.py"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed == "[[0.0, -90.0, -95.0]] 2.03e-313\ntf32 0\n"  # Real pycaffe's first line.


def test_train_leaves_a_python_layers_arithmetic_alone(project):
    Path("tiny.py").write_text("""import caffe, numpy as np
class Tiny(caffe.Layer):
    def forward(self, bottom, top):
        print(f"{np.exp(-720.0):.3}")""")
    block = 'python_param { module: "tiny" layer: "Tiny" }'
    project.write(nets.PERCEPTRON + nets.layer("Python", "tiny", "label", "", block))
    assert set(project.attempt("--python-path", ".").printed.split()) == {"2.03e-313"}


def test_one_item_has_as_little_rounding_as_a_batch(project):
    project.write(nets.given(x=[1, 9216]) + nets.dense("y", "x", 256))
    net = caffe.Net("net.prototxt", caffe.TEST)
    x = np.random.default_rng(0).random((1, 9216), np.float32)
    weight, bias = (blob.data.astype(float) for blob in net.params["y"])
    exact = x @ weight.T + bias
    assert np.linalg.norm(net.forward(x=x)["y"] - exact) < 3.5e-7 * np.linalg.norm(exact)
