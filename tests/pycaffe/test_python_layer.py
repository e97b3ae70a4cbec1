"""The Python layer under the commands and in the library."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import caffelike
from tests.nets import classify, data, dense, given, layer
from tests.old_pythons import old_python
from tests.pycaffe import reference
from tests.pycaffe.reference import FOLDER, TRAINING, assert_same_output

DOUBLING = """import caffe

class Doubling(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = 2 * bottom[0].data

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = 2 * top[0].diff
"""


def python(name, bottoms, module="mine", kind="Doubling"):
    block = f'python_param {{ module: "{module}" layer: "{kind}" }}'
    return layer("Python", name, bottoms, rest=block)


def write(project, source=DOUBLING, **names):
    Path("code").mkdir(exist_ok=True)
    Path("code/mine.py").write_text(source)
    project.write(data() + dense("a", "data") + python("b", "a", **names) + classify("b"))


def our_training(project, *flags):
    assert project.command("run", FOLDER / f"{TRAINING}.py").code == 0
    sys.path.remove(str(FOLDER.resolve()))
    result = project.attempt("--python-path", FOLDER, *flags)
    assert result.code == 0, result.last_line
    return reference.training_report(project.folder, result.printed, result.log)


@pytest.mark.parametrize(
    "flags", ["--device cpu", pytest.param("--gpu 0 --replay-dropout", marks=pytest.mark.cuda)]
)
def test_training_against_recorded_caffe(project, flags):
    assert_same_output(our_training(project, *flags.split()), reference.recorded(TRAINING))


def test_training_when_arrays_are_copies_as_on_a_gpu(project, separate_host_memory):
    assert_same_output(our_training(project, "--device", "cpu"), reference.recorded(TRAINING))


@pytest.mark.caffe
def test_training_against_live_caffe(project):
    (project.folder / "real").mkdir()
    caffes = reference.real_training(project.folder / "real")
    assert_same_output(our_training(project, "--device", "cpu"), caffes)


def test_the_other_commands_that_execute_a_net_take_the_layer(project):
    write(project)
    project.train("--python-path", "code")
    flags = ["--model", "net.prototxt", "--iterations", 1, "--python-path=code"]
    assert "Loss: " in project.command("test", "--weights", "run_iter_4.caffemodel", *flags).log
    assert "b\tbackward: " in project.command("time", *flags).log


@pytest.mark.parametrize("command", ["check", "draw", "upgrade"])
def test_commands_that_only_read_a_net_import_nothing(project, command):
    write(project, "open('imported', 'w').close()")
    sys.path.insert(0, str(project.folder / "code"))
    result = project.command(command, "net.prototxt")
    assert (result.code, "Python" in result.printed) == (0, True)
    assert not Path("imported").exists()
    assert "has no 'Doubling'" in project.refusal()
    assert Path("imported").exists()


def test_diff_imports_nothing(project):
    write(project)
    project.train("--python-path", "code")
    del sys.modules["mine"]
    assert project.command("diff", "run_iter_4.caffemodel", "run_iter_4.caffemodel").code == 0
    assert "mine" not in sys.modules


@pytest.mark.parametrize(
    "definition",
    [
        "def Doubling(*a): open('called', 'w')",
        "class Doubling:\n def __init__(*a): open('called', 'w')",
    ],
)
def test_only_a_subclass_of_layer_is_instantiated(project, definition):
    write(project, definition)
    assert "mine.Doubling is not a subclass of" in project.refusal("--python-path", "code")
    assert not Path("called").exists()


@pytest.mark.parametrize(
    ("names", "flags", "message"),
    [
        ({}, [], "'mine' is not found; add its folder to --python-path"),
        ({"module": "code.mine.deeper"}, [], "is not found"),
        ({"module": "beside"}, [], "'beside' is not found; add --python-path ."),
        ({"kind": "doubling"}, ["--python-path", "code"], "did you mean 'Doubling'?"),
        ({"module": ""}, [], "python_param.module is missing"),
        ({"module": "../mine"}, [], "is not the name of a module"),
        ({}, ["--python-path", "cod"], "--python-path cod: there is no such folder"),
    ],
)
def test_a_layer_that_is_not_found(project, names, flags, message):
    write(project, **names)
    Path("beside.py").touch()
    sys.path[:] = filter(None, sys.path)
    assert message in project.refusal(*flags)


@pytest.mark.parametrize(
    ("old", "new", "line", "error"),
    [
        ("import caffe", "import caffe, absent", 1, "ModuleNotFoundError: No module named"),
        ("top[0].reshape(*bottom[0].shape)", "open('absent')", 5, "FileNotFoundError"),
        ("2 * bottom[0].data", "bottom[1].data", 8, "IndexError: list index out of range"),
        ("2 * top[0].diff", "1 / 0", 11, "ZeroDivisionError"),
    ],
)
def test_an_error_shows_the_users_traceback(project, old, new, line, error):
    write(project, DOUBLING.replace(old, new))
    result = project.attempt("--python-path", "code")
    traceback = result.log.partition("Traceback (most recent call last):\n")[2]
    assert result.code == 1
    assert traceback.startswith(f'  File "{project.folder}/code/mine.py", line {line}')
    assert f"layer 'b': {error}" in result.last_line
    assert "--python 2" not in result.log


@pytest.mark.parametrize("line", ["print 'hello'", "{}.iteritems()"])
def test_python_2_on_todays_python_is_told_of_the_flag(project, line):
    write(project, f"{line}\n{DOUBLING}")
    assert "add --python 2" in project.refusal("--python-path", "code", "--python", "today")


@pytest.mark.parametrize("python", ["today", "2.7"])
def test_the_path_map_reaches_a_layers_own_files_under_train(project, python):
    if python != "today":
        old_python(python)
    write(project, DOUBLING + "\nopen('/gone/ann/seen', 'w').write(open('/gone/ann/note').read())")
    Path("code/note").write_text("read")
    Path("runs/new").mkdir(parents=True)
    flags = ["--path-map=/gone/ann=code", "--path-map=runs=runs/new", "--python", python]
    project.train("--python-path", "code", *flags, snapshot_prefix="runs/a")
    assert Path("code/seen").read_text() == "read"
    assert Path("runs/new/a_iter_4.caffemodel").exists()


def test_a_plain_slip_is_not_called_python_2(project):
    write(project, "print('a' 3)")
    message = project.refusal("--python-path", "code")
    assert "SyntaxError" in message
    assert "--python 2" not in message


def test_in_the_library_it_is_a_differentiable_module(project):
    write(project)
    sys.path.insert(0, str(project.folder / "code"))
    project.write(given(x=[2]) + python("y", "x"))
    net, x = caffelike.load_net("net.prototxt"), torch.ones(3, requires_grad=True)
    stale, y = net(x)["y"], net(x)["y"]
    y.square().sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([2, 2, 2], [8, 8, 8])
    with pytest.raises(caffelike.InputError, match="only its last forward pass"):
        stale.sum().backward()


def test_a_layer_keeps_its_own_phase_and_the_views_from_its_setup(project):
    setup = """
    def setup(self, bottom, top):
        self.phase = "mine"
        self.blobs.add_blob(1)
        self.factor = self.blobs[0].data
        self.factor[0] = 3

    def forward(self, bottom, top):
        top[0].data[...] = self.factor * len(self.phase)
"""
    write(project, DOUBLING + setup)
    sys.path.insert(0, str(project.folder / "code"))
    project.write(given(x=[1]) + python("y", "x"))
    net = caffelike.load_net("net.prototxt")
    assert net(torch.ones(1))["y"].item() == 3 * 4
    net.layers.y.blob0.data += 2
    assert net(torch.ones(1))["y"].item() == 5 * 4


def test_a_net_without_python_layers_loads_none_of_pycaffe(project):
    code = """import sys, importlib.util, numpy
from caffelike.cli.main import run
assert run(["train", "--solver", "solver.prototxt"]) == 0
print([name for name in sys.modules if "pycaffe" in name or name == "caffe"])
print(importlib.util.find_spec("caffe"), hasattr(numpy, "float"))"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "[]\nNone False\n", done.stderr[-2000:]
