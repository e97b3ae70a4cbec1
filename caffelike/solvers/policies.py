"""The seven rate policies.

Intermediate values are float32 where Caffe's are, since that shows in the printed rate.
"""

from collections.abc import Callable

import numpy as np

from caffelike.errors import require, require_choice
from caffelike.formats.schema import SolverParameter

f32, f64 = np.float32, np.float64

# rate / base_lr, from the solver, the iteration and the number of cuts so far.
_POLICIES: dict[str, Callable[[SolverParameter, int, int], float | np.floating]] = {
    "fixed": lambda s, i, cuts: 1.0,
    "step": lambda s, i, cuts: f64(s.gamma) ** cuts,
    "multistep": lambda s, i, cuts: f64(s.gamma) ** cuts,
    "exp": lambda s, i, cuts: f64(s.gamma) ** i,
    "inv": lambda s, i, cuts: f64(1 + f32(s.gamma) * f32(i)) ** -s.power,
    "poly": lambda s, i, cuts: f64(np.maximum(0, 1 - f32(i) / f32(s.max_iter))) ** s.power,
    "sigmoid": lambda s, i, cuts: 1 / (1 + np.exp(f64(-f32(s.gamma) * f32(i - s.stepsize)))),
}


def check(solver: SolverParameter) -> None:
    policy = solver.lr_policy
    require(policy, f"lr_policy is missing; it is one of {', '.join(_POLICIES)}")
    require_choice("lr_policy", policy, _POLICIES)
    if policy == "step":
        require(solver.stepsize > 0, 'lr_policy "step" needs a positive stepsize')
    if policy in ("step", "exp") or (policy == "multistep" and solver.stepvalue):
        require(
            solver.HasField("gamma"), f'lr_policy "{policy}" needs gamma, or the rate falls to 0'
        )
    if policy == "poly":
        require(solver.HasField("max_iter"), 'lr_policy "poly" needs max_iter')


def cuts_at(solver: SolverParameter, iteration: int, cuts_before: int) -> int:
    """Caffe's `current_step`. Under multistep it rises by at most one per iteration."""
    if solver.lr_policy == "step":
        return int(iteration // solver.stepsize)
    if solver.lr_policy == "multistep" and cuts_before < len(solver.stepvalue):
        return cuts_before + int(iteration >= solver.stepvalue[cuts_before])
    return cuts_before


def rate_factor(solver: SolverParameter, iteration: int, cuts: int) -> float:
    with np.errstate(all="ignore"):
        return float(_POLICIES[solver.lr_policy](solver, iteration, cuts))
