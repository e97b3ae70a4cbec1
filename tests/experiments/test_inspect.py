import json
import math

import pytest
import torch

import caffelike
from tests.nets import dense, dummy, given, in_place, layer

ONES = "weight_filler { value: 1 }"


def inspect(project, *flags):
    result = project.command("inspect", "--model", "net.prototxt", "--json", *flags)
    assert result.code == 0, result.log
    return json.loads(result.printed)


def test_each_top_is_measured_before_later_layers_write_over_it(project):
    net = dummy("x", (2, 3), "value: -2") + dense("y", "x", 4, fillers=ONES)
    net += in_place("ReLU", "y", "relu_param { negative_slope: 0.5 }")
    net += dummy("zero", (2, 4), "value: 0") + layer("EuclideanLoss", "loss", "y zero")
    project.write(net=net)
    rows = {row["layer"]: row for row in inspect(project)["net.prototxt"]}
    found = {name: (row["mean"], row["gradient_mean"]) for name, row in rows.items()}
    # The loss is the sum of squares over 2 * 2, so its gradient is half the value.
    assert found == {
        "x": (-2, None),
        "y": (-6, -0.75),
        "y_relu": (-3, -1.5),
        "zero": (0, None),
        "loss": (18, 1),
    }


def test_the_moments_are_those_of_autograd_through_the_whole_net(project):
    [row] = inspect(project, "--type", "TanH", "--seed", 3)["net.prototxt"]
    outputs = caffelike.load_net("net.prototxt", "TRAIN", seed=3).run({}, ["hidden"])
    [gradient] = torch.autograd.grad(outputs.loss, outputs["hidden"])
    assert row["std"] == pytest.approx(outputs["hidden"].std(correction=0).item())
    assert row["gradient_std"] == pytest.approx(gradient.std(correction=0).item())


def test_msra_doubles_the_variance_of_a_random_input(project):
    net = given(x=(1, 400)) + dense("y", "x", 400, fillers='weight_filler { type: "msra" }')
    project.write(net=net)
    x, y = inspect(project, "--batch-size", 200)["net.prototxt"]
    assert y["shape"] == [200, 400]
    assert y["std"] / x["std"] == pytest.approx(math.sqrt(2), rel=0.02)


def test_snapshots_of_one_net_are_drawn_together_and_an_old_plot_is_kept(project):
    project.train(snapshot=2)
    (project.folder / "inspect.png").write_text("mine")
    weights = ["--weights", "run_iter_2.caffemodel", "--weights", "run_iter_4.caffemodel"]
    printed = project.command("inspect", "--model", "net.prototxt", *weights).printed
    early, late, _ = printed.split("\n\n")
    assert early.startswith("run_iter_2.caffemodel\nLayer")
    assert early.splitlines()[2].split() == late.splitlines()[2].split()  # The data.
    assert early.splitlines()[-1] != late.splitlines()[-1]
    assert project.bytes_of("inspect.png").startswith(b"\x89PNG")
    assert project.bytes_of("inspect.png.bak1") == b"mine"


def test_a_type_that_the_net_lacks_is_refused(project):
    result = project.command("inspect", "--model", "net.prototxt", "--type", "tanh")
    assert result.code == 1
    assert "did you mean 'TanH'" in result.last_line
