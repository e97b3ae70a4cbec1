"""Learning rate policies. The forks add theirs to POLICIES, so this file must import quickly."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from caffelike import hooks
from caffelike.errors import choice_errors, require_none
from caffelike.nn import schedules

if TYPE_CHECKING:
    from caffelike.formats.schema import SolverParameter, StoredState


class LossWatcher(Protocol):
    """What a policy that follows the loss remembers during a run."""

    def current_step(
        self, solver: SolverParameter, iteration: int, step: int, loss: float
    ) -> int: ...
    def store(self, state: StoredState) -> None: ...
    def restore(self, state: StoredState) -> None: ...


class Policy(NamedTuple):
    # The factor on base_lr, from the solver, the iteration and `current_step`.
    factor: Callable[[SolverParameter, int, int], float]
    # The solver's fields that it reads, separated by spaces.
    fields: str = ""
    # The first iteration at which gamma can act, if it multiplies the rate.
    first_cut: Callable[[SolverParameter], float] = lambda solver: math.inf
    # What the log calls it, if it reports each cut.
    title: str = ""
    needs_base_lr: bool = True
    watcher: Callable[[], LossWatcher] | None = None


def _f64(value: float) -> Any:
    """NumPy's powers give inf or nan, as Caffe's do, where Python's raise an error."""
    import numpy as np

    return np.float64(value)


POLICIES = {
    "fixed": Policy(lambda s, i, step: 1.0),
    "step": Policy(
        lambda s, i, step: schedules.step_policy(i, _f64(s.gamma), s.stepsize),
        "gamma stepsize",
        first_cut=lambda s: s.stepsize,
    ),
    "multistep": Policy(
        lambda s, i, step: schedules.multistep_policy(step, _f64(s.gamma)),
        "gamma stepvalue",
        first_cut=lambda s: next(iter(s.stepvalue), math.inf),
        title="MultiStep",
    ),
    "exp": Policy(lambda s, i, step: schedules.exp_policy(i, _f64(s.gamma)), "gamma", lambda s: 1),
    "inv": Policy(
        lambda s, i, step: schedules.inv_policy(i, s.gamma, _f64(s.power)), "gamma power"
    ),
    "poly": Policy(lambda s, i, step: schedules.poly_policy(i, _f64(s.power), s.max_iter), "power"),
    "sigmoid": Policy(
        lambda s, i, step: schedules.sigmoid_policy(i, s.gamma, s.stepsize), "gamma stepsize"
    ),
}


def policy_of(solver: SolverParameter) -> Policy:
    """A run that makes no update may name no policy, or an unknown one."""
    return POLICIES.get(solver.lr_policy, POLICIES["fixed"])


def errors(solver: SolverParameter, end: float = math.inf) -> Iterator[str]:
    """What is wrong for the iterations before `end`. A run that makes no update needs no policy."""
    for check in hooks.SOLVER_CHECKS:
        yield from check(solver)
    if end > 0:
        yield from _policy_errors(solver, end)


def _policy_errors(solver: SolverParameter, end: float) -> Iterator[str]:
    policy = solver.lr_policy
    if policy:
        yield from choice_errors("lr_policy", policy, POLICIES)
    else:
        yield f"lr_policy is missing; it is one of {', '.join(POLICIES)}"
    if policy == "step" and solver.stepsize <= 0:
        yield 'lr_policy "step" needs a positive stepsize'
    if policy_of(solver).first_cut(solver) < end and not solver.HasField("gamma"):
        yield f'lr_policy "{policy}" needs gamma, or the rate falls to 0'
    if policy == "poly" and not solver.HasField("max_iter"):
        yield 'lr_policy "poly" needs max_iter'


def unread_fields(solver: SolverParameter) -> set[str]:
    if solver.lr_policy not in POLICIES:
        return set()
    every = {field for policy in POLICIES.values() for field in policy.fields.split()}
    return every.difference(policy_of(solver).fields.split())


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
    """What the factors multiply."""
    return float(solver.base_lr or not policy_of(solver).needs_base_lr)


def rate_factor(solver: SolverParameter, iteration: int, current_step: int) -> float:
    factor = 1.0
    if (policy := solver.lr_policy) != "fixed":
        import numpy as np

        with np.errstate(all="ignore"):
            factor = float(POLICIES[policy].factor(solver, iteration, current_step))
    for adjust in hooks.RATE_ADJUSTMENTS:
        factor = adjust(solver, iteration, factor)
    return factor


def momentum_at(solver: SolverParameter, iteration: int, momentum: float) -> float:
    for adjust in hooks.MOMENTUM_ADJUSTMENTS:
        momentum = adjust(solver, iteration, momentum)
    return momentum


def rate_at(solver: SolverParameter, iteration: int, current_step: int) -> float:
    """As a float32."""
    return schedules.float32(base_rate(solver) * rate_factor(solver, iteration, current_step))
