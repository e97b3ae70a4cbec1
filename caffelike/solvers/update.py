"""One update, in Caffe's order: clip, divide by iter_size, decay, apply the rule."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from caffelike.formats.schema import SolverParameter
from caffelike.graph.model import Graph
from caffelike.hooks import gradient_scaling
from caffelike.net.weights import entries_by_tensor, tensor_of
from caffelike.nn.optim import RuleSettings, Tensors, add_decay_, clip_gradients_
from caffelike.solvers import fused_rules, policies
from caffelike.solvers.rules import RULES

# Gives what an update subtracted from the weights, until the history changes again.
Amounts = Callable[[], Sequence[Tensor]]


def parameter_groups(graph: Graph, solver: SolverParameter) -> dict[tuple[float, float], Tensors]:
    """All parameters, frozen ones too, by (lr_mult, decay_mult)."""
    groups: dict[tuple[float, float], Tensors] = defaultdict(list)
    for tensor, parameter in entries_by_tensor(graph).items():
        lr_mult = float(parameter.lr_mult > 0) if gradient_scaling(solver) else parameter.lr_mult
        groups[lr_mult, parameter.decay_mult].append(tensor)
    return groups


def prepare_gradients(solver: SolverParameter, gradients: Tensors) -> Tensor | None:
    """Clip the sum over iter_size passes, then make it a mean. Return its norm, if clipping."""
    norm = None
    if solver.clip_gradients >= 0 and gradients:
        norm = clip_gradients_(gradients, solver.clip_gradients)
    if solver.iter_size > 1 and gradients:
        torch._foreach_mul_(gradients, 1 / solver.iter_size)
    return norm


def update_group(
    solver: SolverParameter,
    weights: Tensors,
    gradients: Tensors,
    history: Sequence[Tensors],
    settings: RuleSettings,
    decay: float,
) -> Amounts:
    """Update weights that train alike, spending the gradients."""
    if fused := fused_rules.find(solver, weights, settings):
        fused.update(settings, decay, weights, gradients, *history)
        return partial(fused.amounts, settings, *history)
    scaling = gradient_scaling(solver)
    factors = scaling and scaling(solver, weights, gradients, settings.lr, settings.momentum)
    add_decay_(gradients, weights, decay, l1=solver.regularization_type == "L1")
    if factors:
        torch._foreach_mul_(gradients, factors)
    amounts = RULES[solver.type].amounts(settings, gradients, *history)
    torch._foreach_sub_(weights, list(amounts))
    return lambda: amounts


def _with_zeros(given: Sequence[Tensor | None], weights: Tensors) -> Tensors:
    """Each BatchNorm has three blobs without a gradient, so one kernel clears them all."""
    gradients, missing = [], []
    for gradient, weight in zip(given, weights, strict=True):
        if gradient is None:
            missing.append(gradient := torch.empty_like(weight))
        gradients.append(gradient)
    if missing:
        torch._foreach_zero_(missing)
    return gradients


class _Group(NamedTuple):
    lr_mult: float
    decay_mult: float
    places: list[int]  # Of its weights among all.
    weights: Tensors
    history: list[Tensors]


class Updater:
    """The loop's optimizer. Not a torch.optim.Optimizer, whose first use costs 1.5 s of imports."""

    def __init__(self, solver: SolverParameter, graph: Graph) -> None:
        self.solver = solver
        self.weights: Tensors = [tensor_of(parameter) for parameter in graph.parameters]
        self._alike = parameter_groups(graph, solver)
        # What snapshot_diff stores: in Caffe, the update takes the gradient's place.
        self.last_amounts: dict[Tensor, Tensor] | None = None
        if solver.snapshot_diff:
            self.last_amounts = {weight: torch.zeros_like(weight) for weight in self.weights}
        # Hears of each group of weights that has been updated.
        self.on_update: Callable[[Tensors, Amounts], None] | None = None

    @cached_property
    def _history(self) -> list[Tensors]:
        """Made on first use, so that it takes the room of a caffemodel that has been read."""
        slots = range(RULES[self.solver.type].histories)
        return [list(map(torch.zeros_like, self.weights)) for _ in slots]

    @cached_property
    def _groups(self) -> list[_Group]:
        place_of, groups = {weight: place for place, weight in enumerate(self.weights)}, []
        for (lr_mult, decay_mult), weights in self._alike.items():
            places = [place_of[weight] for weight in weights]
            history = [[slot[place] for place in places] for slot in self._history]
            groups.append(_Group(lr_mult, decay_mult, places, weights, history))
        return groups

    @property
    def history(self) -> Tensors:
        """In the order of a .solverstate."""
        return [tensor for slot in self._history for tensor in slot]

    def clear_gradients(self) -> None:
        for weight in self.weights:
            weight.grad = None

    def corrected(self, rate: float, number: int) -> float:
        solver = self.solver
        return rate * RULES[solver.type].correction(solver.momentum, solver.momentum2, number)

    def update(self, rate: float, number: int) -> Tensor | None:
        """Make update `number`, counted from 1. Return the gradients' norm, if it clips by that."""
        gradients = [weight.grad for weight in self.weights]
        self.clear_gradients()
        return self.apply(gradients, self.corrected(rate, number), number)

    def apply(
        self, given: Sequence[Tensor | None], rate: float | Tensor, number: int
    ) -> Tensor | None:
        """Takes a gradient or None for each of `weights`."""
        solver, gradients = self.solver, _with_zeros(given, self.weights)
        momentum = policies.momentum_at(solver, number - 1, solver.momentum)
        with torch.set_grad_enabled(False):
            norm = prepare_gradients(solver, gradients)
            for lr_mult, decay_mult, places, weights, history in self._groups:
                settings = RuleSettings(
                    rate * lr_mult, momentum, solver.momentum2, solver.rms_decay, solver.delta
                )
                own, decay = [gradients[at] for at in places], solver.weight_decay * decay_mult
                amounts = update_group(solver, weights, own, history, settings, decay)
                if self.last_amounts is not None:
                    self.last_amounts.update(zip(weights, amounts(), strict=True))
                if self.on_update:
                    self.on_update(weights, amounts)
        return norm
