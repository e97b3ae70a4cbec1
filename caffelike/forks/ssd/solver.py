"""What SSD adds to the solver: the policy "plateau", and tests that give a mean precision."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from caffelike import hooks
from caffelike.errors import choice_errors, require
from caffelike.nn.schedules import float32
from caffelike.solvers.policies import POLICIES, Policy

if TYPE_CHECKING:
    from torch import Tensor

    from caffelike.formats.schema import SolverParameter, StoredState
    from caffelike.graph.model import Graph, Step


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

    def store(self, state: StoredState) -> None:
        state.minimum_loss, state.iter_last_event = self.minimum_loss, self.iter_last_event

    def restore(self, state: StoredState) -> None:
        self.minimum_loss, self.iter_last_event = state.minimum_loss, state.iter_last_event


def _errors(solver: SolverParameter) -> Iterator[str]:
    from caffelike.forks.ssd.data.evaluation import AP_VERSIONS

    yield from choice_errors("eval_type", solver.eval_type, ("classification", "detection"))
    yield from choice_errors("ap_version", solver.ap_version, AP_VERSIONS)


def evaluation_steps(graph: Graph) -> list[Step]:
    return [step for step in graph.steps if step.spec.type == "DetectionEvaluate"]


def _require_evaluation(graph: Graph, solver: SolverParameter) -> None:
    steps = evaluation_steps(graph)
    require(
        solver.eval_type != "detection" or any(step.tops[0] in graph.outputs for step in steps),
        f'{graph.source}: eval_type "detection" needs a DetectionEvaluate at the test net\'s end',
    )


def _mean_precision(batches: list[Tensor], solver: SolverParameter) -> float:
    import torch

    from caffelike.forks.ssd.data.evaluation import mean_average_precision

    rows = torch.cat([batch.reshape(-1, 5) for batch in batches]).numpy()
    return mean_average_precision(rows, solver.ap_version, solver.show_per_class_result)


POLICIES["plateau"] = Policy(
    POLICIES["multistep"].factor,
    "gamma plateau_winsize",
    first_cut=lambda solver: next(iter(solver.plateau_winsize), math.inf),
    title="Plateau",
    watcher=Plateau,
)
hooks.SOLVER_CHECKS.append(_errors)
hooks.TEST_NET_CHECKS.append(_require_evaluation)
hooks.TEST_SUMMARIES["DetectionEvaluate"] = _mean_precision
