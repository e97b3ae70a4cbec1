"""The rules for which a fused kernel of torch's, with the right arguments, computes Caffe's.

Such a kernel decays, updates the history and subtracts in one pass over memory.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from caffelike.devices import CPU, profile
from caffelike.formats.schema import SolverParameter
from caffelike.hooks import gradient_scaling
from caffelike.nn.optim import RuleSettings, Tensors, add_decay_, over_root
from caffelike.runtime import is_traced
from caffelike.solvers.rules import RULES


class FusedRule(NamedTuple):
    # Takes the settings, the weight decay, the weights, the gradients and the histories.
    update: Callable[..., None]
    # Takes the settings and the new histories, and gives what was subtracted.
    amounts: Callable[..., Tensors]


def _sgd(
    s: RuleSettings, decay: float, weights: Tensors, gradients: Tensors, velocity: Tensors
) -> None:
    """Caffe's rate goes into the history, where torch's does not.

    So it is given as 1 - dampening, if it survives that. Otherwise the kernel divides the
    gradients by its inverse, which may be a tensor, but which leaves out the kernel's own decay.
    """
    if _survives_dampening(s.lr, weights):
        dampening, inverse = 1 - float(s.lr), None
    else:
        add_decay_(gradients, weights, decay, l1=False)
        decay, dampening, inverse = 0, 0, _scalar(s.lr, weights[0].device).reciprocal()
    torch._fused_sgd_(
        weights, gradients, velocity, weight_decay=decay, momentum=s.momentum, lr=1.0,
        dampening=dampening, grad_scale=inverse, nesterov=False, maximize=False,
        is_first_step=False,
    )  # fmt: skip


def _survives_dampening(rate: float | Tensor, weights: Tensors) -> bool:
    return isinstance(rate, float) and rate > 1e-8 and profile(weights[0]).exact_dampening


def _adam(s: RuleSettings, decay: float, weights: Tensors, *others: Tensors) -> None:
    """After endless steps torch corrects no bias, and the rate holds Caffe's correction."""
    gradients, means, squares = others
    steps = [_scalar(math.inf, weights[0].device)] * len(weights)
    torch._fused_adam_(
        weights, gradients, means, squares, [], steps, lr=s.lr, beta1=s.momentum,
        beta2=s.momentum2, weight_decay=decay, eps=s.delta, amsgrad=False, maximize=False,
    )  # fmt: skip


def _adam_amounts(s: RuleSettings, means: Tensors, squares: Tensors) -> Tensors:
    return over_root([mean.clone() for mean in means], squares, s.delta, s.lr)


_FUSED = {
    "SGD": FusedRule(_sgd, lambda s, velocity: velocity),
    "Adam": FusedRule(_adam, _adam_amounts),
}


def find(solver: SolverParameter, weights: Tensors, settings: RuleSettings) -> FusedRule | None:
    suits = (
        solver.type in _FUSED
        and solver.regularization_type == "L2"
        and not gradient_scaling(solver)
        and 0 < settings.momentum < 1
        and settings.momentum2 < 1
        and (weights[0].dtype == torch.float32 or _survives_dampening(settings.lr, weights))
        and not is_traced.get()  # The compiler fuses the plain rule itself.
        and _is_sound(solver.type, weights[0].device)
    )
    return _FUSED[solver.type] if suits else None


@cache
def _is_sound(kind: str, device: torch.device = CPU) -> bool:
    """The calls are private, so another release of torch may lack them, or mean something else."""
    try:
        return all(_agrees(kind, rate, device) for rate in (0.25, _scalar(0.25, device)))
    except (AttributeError, TypeError, RuntimeError):
        return False


def _agrees(kind: str, rate: float | Tensor, device: torch.device) -> bool:
    rule, settings = RULES[kind], RuleSettings(rate, 0.75, 0.5, 0, delta=1)
    # A kernel takes whole vectors one way and the rest another, and 37 values have both.
    weight, gradient, *history = (
        [torch.full((37,), x, device=device)] for x in (8.0, 2.0, 4.0, 3.0)[: 2 + rule.histories]
    )
    copies = ([slot[0].clone()] for slot in history)
    expected = weight[0] - rule.amounts(settings, [gradient[0] + weight[0] / 2], *copies)[0]
    _FUSED[kind].update(settings, 0.5, weight, gradient, *history)
    return torch.allclose(weight[0], expected)


def _scalar(value: float | Tensor, device: torch.device) -> Tensor:
    """It is filled on the device, since a copy from the host could not be captured."""
    if isinstance(value, Tensor):
        return value
    return torch.full((), value, dtype=torch.float32, device=device)
