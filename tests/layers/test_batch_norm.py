import pytest
import torch

from caffelike.net.capture.compiler import compiled
from caffelike.nn.normalization import by_batch
from tests.runs import needs_compiler


def results(x, weight, bias, gradient):
    learners = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
    y, mean, variance = by_batch(*learners, 1e-5, weight)
    return [y.detach(), mean, variance, *torch.autograd.grad(y, learners, gradient)]


@pytest.mark.parametrize(
    "compiles", [False, pytest.param(True, marks=[pytest.mark.slow, needs_compiler])]
)
def test_large_maps_lose_no_digits(compiles):
    """Photographs have many equal pixels, whose rounding errors all point one way."""
    draw = torch.Generator().manual_seed(0)
    x, gradient = torch.randn(2, 4, 150, 150, 8, generator=draw).permute(0, 1, 4, 2, 3)
    given = [x.relu() + 0.3, *torch.rand(2, 8, generator=draw), gradient]
    found = (compiled(results, given, []) if compiles else results)(*given)
    exact = results(*(tensor.double() for tensor in given))
    errors = [(a - b).norm() / b.norm() for a, b in zip(found, exact, strict=True)]
    assert max(errors[:4]) < 3e-6
    assert max(errors[4:]) < 1e-4
