import json

import onnx
import pytest
import torch

import caffelike
from tests.compare import planting

FILES = ("--model", "deploy.prototxt", "--weights", "w.caffemodel")
ROUNDED_DOWN = "MaxPool2d(3, 2, ceil_mode=True)", "MaxPool2d(3, 2)"


@pytest.fixture
def command(project):
    planting.write_model(project.folder, "resnet")
    planting.write_port(project.folder, "resnet")
    return lambda *arguments: project.command("compare", *arguments)


def test_the_report_names_the_layer_the_line_and_the_remedy(project, command):
    assert command(*FILES, "mine.py:Net").code == 0
    port = planting.write_port(project.folder, "resnet", *ROUNDED_DOWN)
    port.write_text(port.read_text() + "print('loading')\n")
    result = command(*FILES, "mine.py:Net")
    assert result.code == 1
    assert result.printed.splitlines()[:2] == [
        "DIFFERENT",
        "The first layer whose output differs is pool1 (Pooling).",
    ]
    found = json.loads(command(*FILES, "mine.py:Net", "--json").printed)["first_difference"]
    assert (found["layer"], found["cause"]) == ("pool1", "pooling rounding")
    assert found["port"].startswith("maxpool: MaxPool2d(")
    assert found["port"].endswith("at mine.py:42")
    module = found["remedy"].removeprefix("Use nn.").rstrip(".")
    planting.write_port(project.folder, "resnet", ROUNDED_DOWN[0], module)
    assert command(*FILES, "mine.py:Net").code == 0


def test_arguments_and_allowed_causes(project, command):
    planting.write_port(project.folder, "resnet", *ROUNDED_DOWN)
    (folder := project.folder / "without_init").mkdir()
    (project.folder / "mine.py").rename(folder / "mine.py")
    (folder / "top.py").write_text("from .mine import Net\nmake = lambda kind, a: kind()")
    port = "without_init/top.py:make(Net, a={'x': 1})"
    result = command(*FILES, port, "--allow", "pooling rounding", "--json")
    assert (result.code, json.loads(result.printed)["allowed"][0]["layer"]) == (0, "pool1")


def test_weights_go_there_and_back(project, command):
    assert command("--weights", "w.caffemodel", "mine.py:Net", "--save", "w.pt").code == 0
    module, names = planting.load_port(project.folder, "resnet")
    module.load_state_dict(state := torch.load("w.pt"))
    by_hand = names["convert"](planting.write_model(project.folder, "resnet")[1])
    torch.testing.assert_close({key: state[key] for key in by_hand}, by_hand)
    assert command(*FILES, "mine.py:Net", "--state", "w.pt").code == 0
    back = "--state", "w.pt", "--save", "back.caffemodel"
    assert command("--model", "deploy.prototxt", "mine.py:Net", *back).code == 0
    x = torch.randn(2, 3, 32, 32)
    net = caffelike.load_net("deploy.prototxt", weights="back.caffemodel")
    torch.testing.assert_close(net(x)["prob"], module.eval()(x).softmax(1))


def test_nothing_is_saved_for_a_port_that_differs(project, command):
    planting.write_port(project.folder, "resnet", *ROUNDED_DOWN)
    assert command(*FILES, "mine.py:Net", "--save", "w.pt").code == 1
    assert not (project.folder / "w.pt").exists()


def test_onnx_files(project, command):
    assert project.command("export", *FILES, "-o", "net.onnx", "--fold-batch-norm").code == 0
    assert command(*FILES, "net.onnx").code == 0
    assert command("--model", "deploy.prototxt", "net.onnx", "--save", "b.caffemodel").code == 0
    assert command("--weights", "b.caffemodel", "net.onnx").code == 0
    deploy = project.folder / "deploy.prototxt"
    deploy.write_text(deploy.read_text().replace("MAX", "AVE"))
    found = json.loads(command(*FILES, "net.onnx", "--json").printed)["first_difference"]
    assert (found["layer"], found["cause"]) == ("pool1", "pooling method")
    assert "MaxPool node" in found["port"]
    assert found["checked"]


def test_an_onnx_file_that_goes_on_past_the_right_output_differs(project, command):
    assert project.command("export", *FILES, "-o", "net.onnx").code == 0
    model = onnx.load("net.onnx")
    [output] = model.graph.output
    model.graph.node.append(onnx.helper.make_node("Mul", [output.name] * 2, ["squares"]))
    output.name = "squares"
    onnx.save(model, "net.onnx")
    assert command(*FILES, "net.onnx").code == 1


def test_a_solver(project):
    planting.write_solver(project.folder, "alexnet")
    planting.write_port(project.folder, "alexnet")
    more = "--loss", "mine.py:loss", "--optimizer", "mine.py:make_optimizer", "--json"
    result = project.command("compare", "--solver", "solver.prototxt", "mine.py:Net", *more)
    stages = ["forward", "first weights", "training", "loss", "gradients", "updates"]
    assert (result.code, json.loads(result.printed)["compared"]) == (0, stages)


@pytest.mark.slow
def test_a_file_in_a_package(project, command):
    (package := project.folder / "compared_models").mkdir()
    (package / "__init__.py").touch()
    (package / "top.py").write_text("from .mine import Net\nnet = Net()")
    planting.write_port(package, "resnet")
    assert command(*FILES, "compared_models/top.py:net").code == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("mine.py", "give FILE:NAME"),
        ("absent.py:Net", "no such file"),
        ("mine.py:net", "did you mean 'Net'"),
        ("mine.py:BasicBlock", "needs the arguments inplanes"),
        ("mine.py:torch", "not a torch module"),
        ("broken.py:Net", "ZeroDivisionError"),
        ("failing.py:Net", "NotImplementedError"),
        ("absent.onnx", "No such file"),
        ("text.onnx", "ONNX model"),
        ("mine.py:Net --state text.onnx", "not a state_dict"),
        ("mine.py:Net --state few.pt", "it lacks stem.weight"),
        ("mine.py:Net --loss mine.py:norm", "need a solver"),
        ("mine.py:Net --save w.txt", "must end in"),
        ("mine.py:Net --save w.caffemodel", "would replace"),
        ("mine.py:Net --save new.caffemodel", "give no others"),
        ("mine.py:Net --mean 1,2", "the mean is 2"),
        ("mine.py:Net --scale 0", "must not be 0"),
    ],
)
def test_trouble(project, command, arguments, words):
    (project.folder / "broken.py").write_text("1 / 0")
    (project.folder / "failing.py").write_text("from torch.nn import Module as Net")
    (project.folder / "text.onnx").write_text("some text")
    torch.save({"head.bias": torch.zeros(10)}, "few.pt")
    result = command(*FILES, *arguments.split())
    assert (result.code, result.printed) == (2, "")
    assert words in result.last_line
