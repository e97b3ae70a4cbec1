"""One update, in Caffe's order: clip, divide by iter_size, decay, apply the rule."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from caffelike.forks import larc, rates
from caffelike.formats.schema import SolverParameter
from caffelike.graph.model import Graph
from caffelike.net.weights import tensor_of
from caffelike.solvers.rules import RULES, Settings, Tensors


def parameter_groups(graph: Graph, solver: SolverParameter) -> dict[tuple[float, float], Tensors]:
    """All parameters, frozen ones too, by (lr_mult, decay_mult)."""
    groups: dict[tuple[float, float], Tensors] = defaultdict(list)
    for parameter in graph.parameters:
        # LARC's own factor takes the place of lr_mult.
        lr_mult = float(parameter.lr_mult > 0) if solver.larc else parameter.lr_mult
        groups[lr_mult, parameter.decay_mult].append(tensor_of(parameter))
    return groups


def gradient_of(weight: Tensor) -> Tensor:
    """A parameter that got no gradient still decays, and follows its momentum."""
    return torch.zeros_like(weight) if weight.grad is None else weight.grad


def prepare_gradients(solver: SolverParameter, gradients: Tensors) -> Tensor | None:
    """Clip the sum over iter_size passes, then make it a mean. Return its norm, if clipping."""
    norm = None
    if solver.clip_gradients >= 0 and gradients:
        # Summed in double: torch's float32 norm is off by 1e-3 on a large dense layer.
        norms = torch._foreach_norm(gradients, 2, dtype=torch.float64)
        norm = torch.linalg.vector_norm(torch.stack(norms)).to(gradients[0].dtype)
        limit = solver.clip_gradients
        torch._foreach_mul_(gradients, torch.where(norm > limit, limit / norm, 1))
    if solver.iter_size > 1 and gradients:
        torch._foreach_mul_(gradients, 1 / solver.iter_size)
    return norm


def update_group(
    solver: SolverParameter,
    weights: Tensors,
    gradients: Tensors,
    history: Sequence[Tensors],
    settings: Settings,
    decay: float,
) -> Sequence[Tensor]:
    """Update weights that train alike, spending the gradients. Return what was subtracted."""
    if solver.momentum_policy != "fixed":
        momentum = rates.momentum_at(solver, settings.number - 1, settings.momentum)
        settings = replace(settings, momentum=momentum)
    if _suits_fused_sgd(solver, weights, settings):
        # One pass over memory for four. With the rate as 1 - dampening, torch's rule is Caffe's.
        torch._fused_sgd_(
            weights, gradients, history[0], weight_decay=decay, momentum=settings.momentum, lr=1.0,
            dampening=1 - settings.rate, nesterov=False, maximize=False, is_first_step=False,
        )  # fmt: skip
        return history[0]
    factors = solver.larc and larc.factors(
        solver, weights, gradients, settings.rate, settings.momentum
    )
    if decay:
        pull = torch._foreach_sign(weights) if solver.regularization_type == "L1" else weights
        torch._foreach_add_(gradients, list(pull), alpha=decay)
    if factors:
        torch._foreach_mul_(gradients, factors)
    amounts = RULES[solver.type].function(settings, gradients, *history)
    torch._foreach_sub_(weights, list(amounts))
    return amounts


def _suits_fused_sgd(solver: SolverParameter, weights: Tensors, settings: Settings) -> bool:
    """The rate must survive 1 - (1 - rate), which the CPU kernel is known to take in double."""
    return (
        (solver.type, solver.regularization_type) == ("SGD", "L2")
        and not solver.larc
        and settings.momentum > 0
        and settings.rate > 1e-8
        and weights[0].is_cpu
    )


class Updater:
    """The loop's optimizer. Not a torch.optim.Optimizer, whose first use costs 1.5 s of imports."""

    def __init__(self, solver: SolverParameter, graph: Graph) -> None:
        self.solver = solver
        self.weights: Tensors = [tensor_of(parameter) for parameter in graph.parameters]
        self._groups = parameter_groups(graph, solver)
        self._history = [
            {weight: torch.zeros_like(weight) for weight in self.weights}
            for _ in range(RULES[solver.type].histories)
        ]
        # What snapshot_diff stores: in Caffe, the update takes the gradient's place.
        self.last_amounts: dict[Tensor, Tensor] | None = None
        if solver.snapshot_diff:
            self.keep_amounts()

    def keep_amounts(self) -> None:
        self.last_amounts = {weight: torch.zeros_like(weight) for weight in self.weights}

    @property
    def history(self) -> Tensors:
        """In the order of a .solverstate."""
        return [tensor for slot in self._history for tensor in slot.values()]

    def clear_gradients(self) -> None:
        for weight in self.weights:
            weight.grad = None

    @torch.no_grad()
    def update(self, rate: float, number: int) -> Tensor | None:
        """Return the gradients' norm, if they are clipped by it."""
        solver = self.solver
        gradients = {weight: gradient_of(weight) for weight in self.weights}
        self.clear_gradients()
        norm = prepare_gradients(solver, list(gradients.values()))
        for (lr_mult, decay_mult), weights in self._groups.items():
            settings = Settings(
                rate * lr_mult, solver.momentum, solver.momentum2, solver.rms_decay, solver.delta,
                number,
            )  # fmt: skip
            amounts = update_group(
                solver,
                weights,
                [gradients[weight] for weight in weights],
                [[slot[weight] for weight in weights] for slot in self._history],
                settings,
                solver.weight_decay * decay_mult,
            )
            if self.last_amounts is not None:
                self.last_amounts.update(zip(weights, amounts, strict=True))
        return norm
