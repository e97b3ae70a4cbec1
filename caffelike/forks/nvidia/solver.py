"""NVCaffe's, Intel's and SSD's additions to the rate policies and to momentum."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

from caffelike.errors import choice_errors
from caffelike.formats.schema import SolverParameter
from caffelike.nn.schedules import float32


def problems(solver: SolverParameter) -> Iterator[str]:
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


def staged_rate(solver: SolverParameter, iteration: int) -> float:
    """A stage includes its own stageiter, and the last goes on for good."""
    stage = bisect_left(solver.stageiter, iteration)
    return float(solver.stagelr[min(stage, len(solver.stagelr) - 1)])


@dataclass
class Plateau:
    """The rate is cut when a plateau_winsize has passed with no cut and no new lowest loss."""

    minimum_loss: float = math.inf
    iter_last_event: int = 0

    def current_step(self, solver: SolverParameter, iteration: int, step: int, loss: float) -> int:
        if float32(loss) < self.minimum_loss:
            self.minimum_loss, self.iter_last_event = float32(loss), iteration
        windows = solver.plateau_winsize
        if step < len(windows) and iteration >= self.iter_last_event + windows[step]:
            self.iter_last_event = iteration
            return step + 1
        return step


def adjusted_rate(solver: SolverParameter, iteration: int, rate: float) -> float:
    """What becomes of the policy's own `rate`."""
    base, floor = solver.base_lr, solver.min_lr
    if iteration < solver.rampup_interval:
        share = (iteration / solver.rampup_interval) ** 2
        rate = solver.rampup_lr + share * (base - solver.rampup_lr)
    elif iteration < solver.warmup_iter:
        share = iteration / solver.warmup_iter
        rate = solver.warmup_start_lr + share * (base - solver.warmup_start_lr)
    elif floor and base and solver.lr_policy == "poly":
        rate = floor + rate * (base - floor) / base
    return float(max(rate, floor) if floor else rate)


def momentum_at(solver: SolverParameter, iteration: int, momentum: float) -> float:
    if solver.momentum_policy == "fixed":
        return momentum
    share = min(1, iteration / solver.max_iter) ** solver.momentum_power
    return float(momentum + share * (solver.max_momentum - momentum))
