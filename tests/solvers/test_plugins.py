"""Fillers and learning rate policies from plug-ins."""

import re
from pathlib import Path

import pytest
import torch

import caffelike
from caffelike.randomness.fillers import FILLERS
from caffelike.solvers.policies import POLICIES
from tests.nets import PERCEPTRON, given, layer

POLICY = """
import caffelike

@caffelike.register_lr_policy("harmonic")
def harmonic(solver, iteration):
    return solver.gamma / (iteration + 1)
"""


@pytest.fixture(autouse=True)
def forget_plugins():
    yield
    FILLERS.pop("own", None)
    POLICIES.pop("harmonic", None)


def weights(project, *kinds, seed=0):
    filler = 'weight_filler { type: "%s" value: 3 }'
    block = f"inner_product_param {{ num_output: 2 bias_term: false {filler} }}"
    layers = (layer("InnerProduct", f"y{n}", "x", rest=block % x) for n, x in enumerate(kinds))
    project.write(given(x=(1, 2)) + "".join(layers))
    return [blob.tolist() for blob in caffelike.load_net("net.prototxt", seed=seed).parameters()]


def test_a_filler_that_draws_nothing_leaves_caffes_numbers(project):
    caffelike.register_filler("own")(lambda blob, filler: blob.fill_(filler.value))
    assert weights(project, "own", "xavier") == weights(project, "constant", "xavier")


def test_a_fillers_draws_follow_the_seed(project):
    caffelike.register_filler("own")(torch.nn.init.orthogonal_)
    first, second = weights(project, "own", "own")
    assert first != second
    assert weights(project, "own") == [first] != weights(project, "own", seed=1)


def test_a_filler_must_work_in_place(project):
    caffelike.register_filler("own")(lambda blob: blob + 1)
    with pytest.raises(caffelike.InputError, match="in place"):
        weights(project, "own")


def test_a_policy_gives_the_factor_on_base_lr(project):
    Path("policy.py").write_text(POLICY)
    project.write(
        PERCEPTRON,
        'net: "net.prototxt" base_lr: 0.12 lr_policy: "harmonic" gamma: 0.5 max_iter: 3 display: 1',
    )
    flags = "--solver=solver.prototxt", "--plugin=policy.py"
    assert re.findall(r"lr = (\S+)", project.command("train", *flags).log) == [
        "0.06",
        "0.03",
        "0.02",
    ]
    assert "no lr_policy 'harmonic'" in project.command("port", *flags, "-o=out").last_line
