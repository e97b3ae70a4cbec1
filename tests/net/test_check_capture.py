"""A capture that starts by itself is dropped if one step of it differs from the eager one."""

import pytest
import torch
from torch.nn import functional as F

from caffelike.net.capture import tape
from caffelike.net.capture.check import checked
from caffelike.runtime import float32_as
from caffelike.solvers import runner, update
from tests.runs import weights_in


def training_step(fault=""):
    """A dense layer, BatchNorm and SGD. A step changes the weights by a hundred-thousandth."""
    generator = torch.Generator().manual_seed(0)
    x, weight, target = (torch.randn(8, 8, generator=generator) for _ in range(3))
    bias, variance = torch.ones(8), torch.ones(8)

    def step(x, fault=fault):
        learners = [tensor.detach().requires_grad_() for tensor in (weight, bias)]
        y = F.linear(x, *learners)
        variance.lerp_(y.detach().var(0, correction=fault != "variance"), 0.001)
        loss = (F.batch_norm(y, None, None, training=True) - target).square().mean()
        gradient, of_bias = torch.autograd.grad(loss, learners)
        if fault == "rounding":
            gradient *= 1 + 3e-3 * torch.randn(8, 8, generator=generator)
            of_bias = of_bias.flip(0)  # Before BatchNorm, it is nothing but rounding.
        decay = {"decay factor": 1, "no decay": 0}.get(fault, 0.005)
        weight.sub_(gradient + decay * weight, alpha=2e-4)
        return [loss.detach() * (torch.nan if fault == "nan" else 1), gradient, of_bias]

    return step, [x], [weight, bias, variance]


def is_kept(fault, precision):
    step, arguments, state = training_step()
    before = [tensor.clone() for tensor in state]
    with float32_as(precision):
        replay = checked(lambda *_: lambda x: step(x, fault))(step, arguments, state)
    assert all(map(torch.equal, state, before))
    return replay is not step


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
@pytest.mark.parametrize("fault", ["decay factor", "no decay", "variance", "nan"])
def test_a_planted_fault_is_found(fault, precision):
    assert is_kept("", precision)
    assert not is_kept(fault, precision)


def test_the_rounding_of_tf32_is_allowed_only_in_tf32():
    assert is_kept("rounding", "tf32")
    assert not is_kept("rounding", "ieee")


def test_a_function_that_differs_from_itself_is_judged_by_that():
    generator = torch.Generator().manual_seed(0)

    def noisy(x):
        return [x + 0.1 * torch.randn(100, generator=generator)]

    assert checked(lambda *_: lambda x: noisy(x))(noisy, [torch.ones(100)], []) is not noisy
    assert checked(lambda *_: lambda x: noisy(3 * x))(noisy, [torch.ones(100)], []) is noisy


@pytest.mark.cuda
def test_a_graph_that_loses_the_factor_of_weight_decay_is_dropped(project, monkeypatch):
    graphed, add_decay = runner.graphed, update.add_decay_

    def faulty(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(update, "add_decay_", lambda g, w, decay, l1: add_decay(g, w, 1, l1=l1))
            return graphed(*arguments)

    monkeypatch.setattr(runner, "graphed", faulty)
    flags = "--device=cuda", "--deterministic"
    log = project.train(*flags, weight_decay=0.001, snapshot_prefix="checked")
    assert log.count("differs from the eager one") == 1
    project.train(*flags, "--nocuda-graph", weight_decay=0.001)
    assert weights_in("checked_iter_4.caffemodel") == weights_in("run_iter_4.caffemodel")


def test_a_tape_that_lacks_its_last_calls_is_dropped(project, monkeypatch, tapes):
    needed = tape._needed

    def spoiled(calls, results):
        for result in results:
            result.zero_()
        return needed(calls, results)[:-3]

    monkeypatch.setattr(tape, "_needed", spoiled)
    assert project.train(snapshot_prefix="checked").count("differs from the eager one") == 1
    monkeypatch.setattr(runner, "_MOST_TAPED_VALUES", 0)
    project.train()
    assert weights_in("checked_iter_4.caffemodel") == weights_in("run_iter_4.caffemodel")
