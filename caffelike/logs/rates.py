"""The learning rate at iterations for which the log prints none."""

import math
from functools import lru_cache

from caffelike.errors import InputError, require_none
from caffelike.formats.schema import FIRST_FORK_FIELD, SolverParameter
from caffelike.logs.echo import Echo
from caffelike.logs.tolerances import Tolerances
from caffelike.solvers import policies

Printed = tuple[int, float]


def rate_at(iteration: int, echo: Echo | None, around: list[Printed]) -> float | None:
    """From the solver's policy, if that gives the printed rates `around` it: a fork's may not."""
    for printed_at, rate in around:
        if printed_at == iteration:
            return rate
    solver = _solver(echo) if echo and echo.is_whole else None
    if solver and not around and any(x.number >= FIRST_FORK_FIELD for x, _ in solver.ListFields()):
        return None
    if solver and all(
        math.isclose(_by_policy(solver, printed_at), rate, rel_tol=Tolerances.rate)
        for printed_at, rate in around
    ):
        return _by_policy(solver, iteration)
    return around[0][1] if len(around) == 2 and around[0][1] == around[1][1] else None


@lru_cache(maxsize=8)
def _solver(echo: Echo) -> SolverParameter | None:
    try:
        solver, _ = echo.parse(SolverParameter)
        require_none(policies.problems(solver))
    except InputError:
        return None
    return None if solver.lr_policy == "plateau" else solver


def _by_policy(solver: SolverParameter, iteration: int) -> float:
    cuts = policies.current_step_at(solver, iteration, 0)
    if solver.lr_policy == "multistep":
        cuts, earliest = 0, 0
        for step in solver.stepvalue:  # Caffe makes at most one cut in an iteration.
            earliest = max(step, earliest) + 1
            cuts += earliest <= iteration + 1
    return float(f"{policies.rate_at(solver, iteration, cuts):g}")
