"""The rules for which a fused kernel of torch's, with the right arguments, computes Caffe's.

Such a kernel decays, updates the history and subtracts in one pass over memory.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from caffelike.devices import profile
from caffelike.formats.schema import SolverParameter
from caffelike.hooks import gradient_scaling
from caffelike.nn.optim import RuleSettings, Tensors, over_root
from caffelike.solvers.rules import RULES


class FusedRule(NamedTuple):
    # Takes the settings, the weight decay, the weights, the gradients and the histories.
    update: Callable[..., None]
    # Takes the settings and the new histories, and gives what was subtracted.
    amounts: Callable[..., Tensors]


def _sgd(
    s: RuleSettings, decay: float, weights: Tensors, gradients: Tensors, velocity: Tensors
) -> None:
    """With the rate as 1 - dampening, torch's rule is Caffe's."""
    torch._fused_sgd_(
        weights, gradients, velocity, weight_decay=decay, momentum=s.momentum, lr=1.0,
        dampening=1 - float(s.lr), nesterov=False, maximize=False, is_first_step=False,
    )  # fmt: skip


def _adam(s: RuleSettings, decay: float, weights: Tensors, *others: Tensors) -> None:
    """After endless steps torch corrects no bias, and the rate holds Caffe's correction."""
    gradients, means, squares = others
    steps = [torch.tensor(math.inf, dtype=torch.float32, device="cpu")] * len(weights)
    torch._fused_adam_(
        weights, gradients, means, squares, [], steps, lr=float(s.lr), beta1=s.momentum,
        beta2=s.momentum2, weight_decay=decay, eps=s.delta, amsgrad=False, maximize=False,
    )  # fmt: skip


def _adam_amounts(s: RuleSettings, means: Tensors, squares: Tensors) -> Tensors:
    return over_root([mean.clone() for mean in means], squares, s.delta, s.lr)


_FUSED = {
    "SGD": FusedRule(_sgd, lambda s, velocity: velocity),
    "Adam": FusedRule(_adam, _adam_amounts),
}


def find(solver: SolverParameter, weights: Tensors, settings: RuleSettings) -> FusedRule | None:
    """The rate must survive 1 - (1 - rate), which the CPU kernel is known to take in double."""
    suits = (
        solver.type in _FUSED
        and solver.regularization_type == "L2"
        and not gradient_scaling(solver)
        and 0 < settings.momentum < 1
        and settings.momentum2 < 1
        and isinstance(settings.lr, float)
        and settings.lr > 1e-8
        and profile(weights[0]).fused_sgd
        and _is_sound(solver.type)
    )
    return _FUSED[solver.type] if suits else None


@cache
def _is_sound(kind: str) -> bool:
    """The calls are private, so another release of torch may lack them, or mean something else."""
    rule, settings = RULES[kind], RuleSettings(0.25, 0.75, 0.5, 0, delta=1)
    weight, gradient, *history = (
        [torch.full((1,), x, device="cpu")] for x in (8.0, 2.0, 4.0, 3.0)[: 2 + rule.histories]
    )
    copies = ([slot[0].clone()] for slot in history)
    expected = weight[0] - rule.amounts(settings, [gradient[0] + weight[0] / 2], *copies)[0]
    try:
        _FUSED[kind].update(settings, 0.5, weight, gradient, *history)
    except (AttributeError, TypeError, RuntimeError):
        return False
    return torch.allclose(weight[0], expected)
