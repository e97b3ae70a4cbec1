"""A solver's learning rate, under Caffe's seven policies and the forks' multifixed and plateau."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from caffelike.errors import choice_errors, require_none
from caffelike.formats.schema import SolverParameter
from caffelike.nn import schedules
from caffelike.solvers import fork_policies

# NumPy's powers give inf or nan, as Caffe's do, where Python's raise an error.
f64 = np.float64

# The factor on base_lr, from the solver, the iteration and `current_step`.
_POLICIES: dict[str, Callable[[SolverParameter, int, int], float]] = {
    "fixed": lambda s, i, step: 1.0,
    "step": lambda s, i, step: schedules.step_policy(i, f64(s.gamma), s.stepsize),
    "multistep": lambda s, i, step: schedules.multistep_policy(step, f64(s.gamma)),
    "exp": lambda s, i, step: schedules.exp_policy(i, f64(s.gamma)),
    "inv": lambda s, i, step: schedules.inv_policy(i, s.gamma, f64(s.power)),
    "poly": lambda s, i, step: schedules.poly_policy(i, f64(s.power), s.max_iter),
    "sigmoid": lambda s, i, step: schedules.sigmoid_policy(i, s.gamma, s.stepsize),
    "multifixed": lambda s, i, step: fork_policies.staged_rate(s, i) / base_rate(s),
    "plateau": lambda s, i, step: schedules.multistep_policy(step, f64(s.gamma)),
}

# The fields that each policy reads.
_FIELDS = {
    "step": {"gamma", "stepsize"},
    "multistep": {"gamma", "stepvalue"},
    "exp": {"gamma"},
    "inv": {"gamma", "power"},
    "poly": {"power"},
    "multifixed": {"stagelr", "stageiter"},
    "plateau": {"gamma", "plateau_winsize"},
    "sigmoid": {"gamma", "stepsize"},
}


def problems(solver: SolverParameter, end: float = math.inf) -> Iterator[str]:
    """What is wrong for the iterations before `end`. A run that makes no update needs no policy."""
    yield from fork_policies.problems(solver)
    if end > 0:
        yield from _policy_errors(solver, end)


def _policy_errors(solver: SolverParameter, end: float) -> Iterator[str]:
    policy = solver.lr_policy
    if policy:
        yield from choice_errors("lr_policy", policy, _POLICIES)
    else:
        yield f"lr_policy is missing; it is one of {', '.join(_POLICIES)}"
    if policy == "step" and solver.stepsize <= 0:
        yield 'lr_policy "step" needs a positive stepsize'
    cuts = {"multistep": solver.stepvalue, "plateau": solver.plateau_winsize}
    changes = {"step": [solver.stepsize], "exp": [1], **cuts}.get(policy)
    if changes and changes[0] < end and not solver.HasField("gamma"):
        yield f'lr_policy "{policy}" needs gamma, or the rate falls to 0'
    if policy == "poly" and not solver.HasField("max_iter"):
        yield 'lr_policy "poly" needs max_iter'


def unread_fields(solver: SolverParameter) -> set[str]:
    if solver.lr_policy not in _POLICIES:
        return set()
    return set[str]().union(*_FIELDS.values()) - _FIELDS.get(solver.lr_policy, set())


def current_step_at(solver: SolverParameter, iteration: int, step_before: int) -> int:
    """Caffe's `current_step`. Under multistep it rises by at most one per iteration."""
    if iteration >= solver.max_iter:  # A script steps past what was checked beforehand.
        require_none(_policy_errors(solver, iteration + 1))
    if solver.lr_policy == "step":
        return int(iteration // solver.stepsize)
    if solver.lr_policy == "multistep" and step_before < len(solver.stepvalue):
        return step_before + int(iteration >= solver.stepvalue[step_before])
    return step_before


def base_rate(solver: SolverParameter) -> float:
    """What the factors multiply. Under multifixed, base_lr is often left out."""
    return float(solver.base_lr or solver.lr_policy == "multifixed")


def rate_factor(solver: SolverParameter, iteration: int, current_step: int) -> float:
    factor = 1.0
    if (policy := solver.lr_policy) != "fixed":
        with np.errstate(all="ignore"):
            factor = float(_POLICIES[policy](solver, iteration, current_step))
    is_adjusted = solver.rampup_interval or solver.warmup_iter or solver.min_lr
    if is_adjusted and (base := base_rate(solver)):
        return fork_policies.adjusted_rate(solver, iteration, base * factor) / base
    return factor


def rate_at(solver: SolverParameter, iteration: int, current_step: int) -> float:
    """As a float32."""
    return schedules.float32(base_rate(solver) * rate_factor(solver, iteration, current_step))
