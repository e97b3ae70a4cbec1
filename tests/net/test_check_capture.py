"""A capture that starts by itself is dropped if one step of it differs from the eager one."""

import pytest
import torch
from torch.nn import functional as F

from caffelike.net.capture import tape
from caffelike.net.capture.check import BFLOAT16_TOLERANCE, PASS_TOLERANCE, checked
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


def is_kept(fault, tolerance=PASS_TOLERANCE):
    step, arguments, state = training_step()
    before = [tensor.clone() for tensor in state]
    replay = checked(lambda *_: lambda x: step(x, fault), tolerance)(step, arguments, state)
    assert all(map(torch.equal, state, before))
    return replay is not step


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
@pytest.mark.parametrize("fault", ["decay factor", "no decay", "variance", "nan", "rounding"])
def test_a_planted_fault_is_found(fault, precision):
    with float32_as(precision):
        assert is_kept("")
        assert not is_kept(fault)


def test_rounding_is_allowed_in_bfloat16():
    assert is_kept("rounding", BFLOAT16_TOLERANCE)


def test_compiled_kernels_are_compared_in_float32():
    def rounded(error):
        return lambda x: [x + error * (torch.backends.cuda.matmul.fp32_precision == "tf32")]

    eager, other = rounded(0.01), rounded(-0.01)
    with float32_as("tf32"):
        assert checked(lambda *_: other, compiles=True)(eager, [torch.ones(3)], []) is other
        assert checked(lambda *_: other)(eager, [torch.ones(3)], []) is eager


def test_relus_that_rounding_flips_are_no_fault():
    weight = torch.ones(100, requires_grad=True)

    def slopes(x):
        return [(weight.detach() > x).float()]

    def rounded_up(x):
        return slopes(x - 1e-7)

    x = torch.linspace(0.5, 1.5, 100)
    x[40:60] = 1
    assert not torch.equal(*slopes(x), *rounded_up(x))
    assert checked(lambda *_: rounded_up)(slopes, [x], [weight]) is rounded_up
    assert torch.equal(weight, torch.ones(100))


def test_a_function_that_differs_from_itself_is_judged_by_that():
    generator = torch.Generator().manual_seed(0)

    def noisy(x):
        return [x + 0.1 * torch.randn(100, generator=generator)]

    assert checked(lambda *_: lambda x: noisy(x))(noisy, [torch.ones(100)], []) is not noisy
    assert checked(lambda *_: lambda x: noisy(3 * x))(noisy, [torch.ones(100)], []) is noisy


@pytest.mark.cuda
@pytest.mark.parametrize("factor", [0, 1])
def test_a_graph_with_another_weight_decay_is_dropped(project, monkeypatch, factor):
    graphed, update_group = runner.graphed, update.update_group

    def faulty(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(update, "update_group", lambda *rest: update_group(*rest[:-1], factor))
            return graphed(*arguments)

    monkeypatch.setattr(runner, "graphed", faulty)
    flags = "--device=cuda", "--deterministic", "--precision=tf32"
    log = project.train(*flags, weight_decay=0.0005, snapshot_prefix="checked")
    assert log.count("differs from the eager one") == 1
    project.train(*flags, "--nocuda-graph", weight_decay=0.0005)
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
