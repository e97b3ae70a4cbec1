"""The six update rules, over lists of tensors.

A rule turns gradients into the amounts to subtract from the weights. It keeps its history up in
place, and may use the gradients as scratch space.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from caffelike.errors import choice_faults
from caffelike.formats.schema import SolverParameter

Tensors = list[Tensor]


class Settings(NamedTuple):
    """What a rule needs for one update of one group of parameters."""

    rate: float | Tensor  # Times the rule's correction. A tensor, if the update is recorded.
    momentum: float
    momentum2: float
    rms_decay: float
    delta: float


def sgd(s: Settings, gradients: Tensors, velocity: Tensors) -> Sequence[Tensor]:
    # The rate goes into the history, so unlike in torch a cut takes hold only gradually.
    torch._foreach_mul_(velocity, s.momentum)
    torch._foreach_mul_(gradients, s.rate)
    torch._foreach_add_(velocity, gradients)
    return velocity


def nesterov(s: Settings, gradients: Tensors, velocity: Tensors) -> Sequence[Tensor]:
    sgd(s, gradients, velocity)
    torch._foreach_add_(gradients, velocity, alpha=s.momentum)
    return gradients


def adagrad(s: Settings, gradients: Tensors, squares: Tensors) -> Sequence[Tensor]:
    torch._foreach_addcmul_(squares, gradients, gradients)
    return _over_root(gradients, squares, s.delta, s.rate)


def rmsprop(s: Settings, gradients: Tensors, squares: Tensors) -> Sequence[Tensor]:
    _average_squares(squares, gradients, s.rms_decay)
    return _over_root(gradients, squares, s.delta, s.rate)


def adadelta(s: Settings, gradients: Tensors, squares: Tensors, moves: Tensors) -> Sequence[Tensor]:
    _average_squares(squares, gradients, s.momentum)
    ratios = torch._foreach_add(moves, s.delta)
    torch._foreach_div_(ratios, torch._foreach_add(squares, s.delta))
    torch._foreach_sqrt_(ratios)
    torch._foreach_mul_(gradients, ratios)
    _average_squares(moves, gradients, s.momentum)
    torch._foreach_mul_(gradients, s.rate)
    return gradients


def adam(s: Settings, gradients: Tensors, means: Tensors, squares: Tensors) -> Sequence[Tensor]:
    torch._foreach_lerp_(means, gradients, 1 - s.momentum)
    _average_squares(squares, gradients, s.momentum2)
    torch._foreach_copy_(gradients, means)
    return _over_root(gradients, squares, s.delta, s.rate)


def correction(kind: str, momentum: float, momentum2: float, number: int) -> float:
    """What Adam multiplies the rate of update `number` by. Unlike in torch, delta is left out."""
    return math.sqrt(1 - momentum2**number) / (1 - momentum**number) if kind == "Adam" else 1


def _average_squares(average: Tensors, values: Tensors, decay: float) -> None:
    torch._foreach_mul_(average, decay)
    torch._foreach_addcmul_(average, values, values, value=1 - decay)


def _over_root(values: Tensors, squares: Tensors, delta: float, rate: float | Tensor) -> Tensors:
    roots = torch._foreach_sqrt(squares)
    torch._foreach_add_(roots, delta)
    torch._foreach_div_(values, roots)
    torch._foreach_mul_(values, rate)
    return values


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Sequence[Tensor]]
    histories: int


RULES = {
    "SGD": Rule(sgd, 1),
    "Nesterov": Rule(nesterov, 1),
    "AdaGrad": Rule(adagrad, 1),
    "RMSProp": Rule(rmsprop, 1),
    "AdaDelta": Rule(adadelta, 2),
    "Adam": Rule(adam, 2),
}


def faults(solver: SolverParameter) -> Iterator[str]:
    yield from choice_faults("type", solver.type, RULES)
    if solver.weight_decay:
        yield from choice_faults("regularization_type", solver.regularization_type, ("L1", "L2"))
    if solver.iter_size <= 0:
        yield "iter_size must be positive"
    if solver.type in ("AdaGrad", "RMSProp") and solver.momentum:
        yield f"momentum cannot be used with {solver.type}"
    for decay in {"RMSProp": ["rms_decay"], "Adam": ["momentum", "momentum2"]}.get(solver.type, []):
        if not 0 <= getattr(solver, decay) < 1:
            yield f"{decay} must be at least 0 and below 1"
