"""Caffe's six update rules over lists of tensors, and a torch optimizer that applies one."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Tensors = list[Tensor]


class RuleSettings(NamedTuple):
    """What a rule needs for one update of one group of parameters."""

    lr: float | Tensor  # Times the rule's correction. A tensor, if the update is captured.
    momentum: float
    momentum2: float
    rms_decay: float
    delta: float


class Rule(NamedTuple):
    """`amounts` turns gradients into what is subtracted from the weights.

    It updates its `histories` in place, and may write over the gradients.
    """

    amounts: Callable[..., Sequence[Tensor]]
    histories: int
    # The factor on the learning rate of update `number`, counted from 1.
    correction: Callable[[float, float, int], float] = lambda momentum, momentum2, number: 1


def _sgd(s: RuleSettings, gradients: Tensors, velocity: Tensors) -> Sequence[Tensor]:
    # The learning rate goes into the history, so unlike in torch a change acts only gradually.
    torch._foreach_mul_(velocity, s.momentum)
    torch._foreach_mul_(gradients, s.lr)
    torch._foreach_add_(velocity, gradients)
    return velocity


def _nesterov(s: RuleSettings, gradients: Tensors, velocity: Tensors) -> Sequence[Tensor]:
    _sgd(s, gradients, velocity)
    torch._foreach_add_(gradients, velocity, alpha=s.momentum)
    return gradients


def _adagrad(s: RuleSettings, gradients: Tensors, squares: Tensors) -> Sequence[Tensor]:
    torch._foreach_addcmul_(squares, gradients, gradients)
    return over_root(gradients, squares, s.delta, s.lr)


def _rmsprop(s: RuleSettings, gradients: Tensors, squares: Tensors) -> Sequence[Tensor]:
    _average_squares(squares, gradients, s.rms_decay)
    return over_root(gradients, squares, s.delta, s.lr)


def _adadelta(
    s: RuleSettings, gradients: Tensors, squares: Tensors, moves: Tensors
) -> Sequence[Tensor]:
    _average_squares(squares, gradients, s.momentum)
    ratios = torch._foreach_add(moves, s.delta)
    torch._foreach_div_(ratios, torch._foreach_add(squares, s.delta))
    torch._foreach_sqrt_(ratios)
    torch._foreach_mul_(gradients, ratios)
    _average_squares(moves, gradients, s.momentum)
    torch._foreach_mul_(gradients, s.lr)
    return gradients


def _adam(
    s: RuleSettings, gradients: Tensors, means: Tensors, squares: Tensors
) -> Sequence[Tensor]:
    torch._foreach_lerp_(means, gradients, 1 - s.momentum)
    _average_squares(squares, gradients, s.momentum2)
    torch._foreach_copy_(gradients, means)
    return over_root(gradients, squares, s.delta, s.lr)


def _adam_correction(momentum: float, momentum2: float, number: int) -> float:
    """Unlike in torch, delta is added to the root before that is corrected for bias."""
    return math.sqrt(1 - momentum2**number) / (1 - momentum**number)


def _average_squares(average: Tensors, values: Tensors, decay: float) -> None:
    torch._foreach_mul_(average, decay)
    torch._foreach_addcmul_(average, values, values, value=1 - decay)


def over_root(values: Tensors, squares: Tensors, delta: float, lr: float | Tensor) -> Tensors:
    roots = torch._foreach_sqrt(squares)
    torch._foreach_add_(roots, delta)
    torch._foreach_div_(values, roots)
    torch._foreach_mul_(values, lr)
    return values


SGD = Rule(_sgd, histories=1)
NESTEROV = Rule(_nesterov, histories=1)
ADAGRAD = Rule(_adagrad, histories=1)
RMSPROP = Rule(_rmsprop, histories=1)
ADADELTA = Rule(_adadelta, histories=2)
ADAM = Rule(_adam, histories=2, correction=_adam_correction)


def gradient_of(weight: Tensor) -> Tensor:
    """A parameter that got no gradient still decays, and follows its momentum."""
    gradient = weight.grad
    return torch.zeros_like(weight) if gradient is None else gradient


def clip_gradients_(gradients: Tensors, limit: float) -> Tensor:
    """Return the L2 norm that they had together."""
    # Summed in double: torch's float32 norm is off by 1e-3 on a large dense layer.
    norms = torch._foreach_norm(gradients, 2, dtype=torch.float64)
    norm: Tensor = torch.linalg.vector_norm(torch.stack(norms)).to(gradients[0].dtype)
    torch._foreach_mul_(gradients, torch.where(norm > limit, limit / norm, 1))
    return norm


def add_decay_(gradients: Tensors, weights: Tensors, decay: float, l1: bool) -> None:
    if decay:
        pull = torch._foreach_sign(weights) if l1 else weights
        torch._foreach_add_(gradients, list(pull), alpha=decay)


class CaffeOptimizer(torch.optim.Optimizer):
    """Applies one of Caffe's rules. Each parameter group has an `lr` and a `weight_decay`."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        rule: Rule,
        momentum: float = 0,
        momentum2: float = 0.999,
        rms_decay: float = 0.99,
        delta: float = 1e-8,
        l1: bool = False,
    ) -> None:
        defaults = {"momentum": momentum, "momentum2": momentum2, "rms_decay": rms_decay}
        super().__init__(groups, {**defaults, "delta": delta, "weight_decay": 0, "updates": 0})
        self.rule, self.l1 = rule, l1

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group, gradients in zip(self.param_groups, self._gradients(), strict=True):
                group["updates"] += 1
                s = RuleSettings(*(group[name] for name in RuleSettings._fields))
                lr = s.lr * self.rule.correction(s.momentum, s.momentum2, group["updates"])
                history = [self._history(group, slot) for slot in range(self.rule.histories)]
                self._update(group, gradients, history, s._replace(lr=lr))
        return loss

    def _gradients(self) -> list[Tensors]:
        """Copies, so that `.grad` stays as it is."""
        return [[gradient_of(w).clone() for w in group["params"]] for group in self.param_groups]

    def _history(self, group: dict[str, Any], slot: int) -> Tensors:
        key = f"history{slot}"
        for weight in group["params"]:
            if key not in self.state[weight]:
                self.state[weight][key] = torch.zeros_like(weight)
        return [self.state[weight][key] for weight in group["params"]]

    def _update(
        self, group: dict[str, Any], gradients: Tensors, history: list[Tensors], s: RuleSettings
    ) -> None:
        add_decay_(gradients, group["params"], group["weight_decay"], self.l1)
        torch._foreach_sub_(group["params"], list(self.rule.amounts(s, gradients, *history)))
