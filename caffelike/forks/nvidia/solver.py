"""NVCaffe's and Intel's learning rates, momentum policy and layer-wise rate control (LARC)."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from typing import TYPE_CHECKING

from caffelike import hooks
from caffelike.errors import choice_errors
from caffelike.solvers.policies import POLICIES, Policy, base_rate

if TYPE_CHECKING:
    from torch import Tensor

    from caffelike.formats.schema import SolverParameter


def _errors(solver: SolverParameter) -> Iterator[str]:
    yield from choice_errors("momentum_policy", solver.momentum_policy, ("fixed", "poly"))
    yield from choice_errors("larc_policy", solver.larc_policy, ("scale", "clip"))
    if (solver.larc or solver.momentum_policy != "fixed") and solver.type != "SGD":
        yield "larc and momentum_policy are supported only with SGD"
    if solver.momentum_policy == "poly" and (solver.max_iter <= 0 or solver.momentum_power < 0):
        yield 'momentum_policy "poly" needs max_iter, and a momentum_power that is not negative'
    if solver.lr_policy == "multifixed" and not 0 < len(solver.stagelr) == len(solver.stageiter):
        yield 'lr_policy "multifixed" needs a stagelr for each stageiter'
    if solver.rampup_interval and solver.warmup_iter:
        yield "give rampup_interval or warmup_iter, not both"


def _staged_factor(solver: SolverParameter, iteration: int, step: int) -> float:
    """A stage includes its own stageiter, and the last goes on for good."""
    stage = bisect_left(solver.stageiter, iteration)
    return float(solver.stagelr[min(stage, len(solver.stagelr) - 1)]) / base_rate(solver)


def _adjusted_factor(solver: SolverParameter, iteration: int, factor: float) -> float:
    """Warm up, and keep the rate above min_lr."""
    is_adjusted = solver.rampup_interval or solver.warmup_iter or solver.min_lr
    if not (is_adjusted and (unit := base_rate(solver))):
        return factor
    rate, base, floor = unit * factor, solver.base_lr, solver.min_lr
    if iteration < solver.rampup_interval:
        share = (iteration / solver.rampup_interval) ** 2
        rate = solver.rampup_lr + share * (base - solver.rampup_lr)
    elif iteration < solver.warmup_iter:
        share = iteration / solver.warmup_iter
        rate = solver.warmup_start_lr + share * (base - solver.warmup_start_lr)
    elif floor and base and solver.lr_policy == "poly":
        rate = floor + rate * (base - floor) / base
    return float(max(rate, floor) if floor else rate) / unit


def _momentum_at(solver: SolverParameter, iteration: int, momentum: float) -> float:
    if solver.momentum_policy == "fixed":
        return momentum
    share = min(1, iteration / solver.max_iter) ** solver.momentum_power
    return float(momentum + share * (solver.max_momentum - momentum))


def _larc_factors(
    solver: SolverParameter,
    weights: list[Tensor],
    gradients: list[Tensor],
    rate: float | Tensor,
    momentum: float,
) -> list[Tensor]:
    """What each blob's rate is multiplied by. Its gradient does not yet hold the decay."""
    import torch

    sizes, pulls = (torch.stack(torch._foreach_norm(tensors)) for tensors in (weights, gradients))
    local = torch.where(sizes * pulls > 0, (1 - momentum) * solver.larc_eta * sizes / pulls, 1)
    return list(
        local if solver.larc_policy == "scale" else (local / rate).clamp(max=1).nan_to_num()
    )


POLICIES["multifixed"] = Policy(_staged_factor, "stagelr stageiter", needs_base_lr=False)
hooks.SOLVER_CHECKS.append(_errors)
hooks.RATE_ADJUSTMENTS.append(_adjusted_factor)
hooks.MOMENTUM_ADJUSTMENTS.append(_momentum_at)
hooks.GRADIENT_SCALINGS["larc"] = _larc_factors
