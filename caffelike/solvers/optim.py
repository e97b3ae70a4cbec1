"""A Caffe solver as a torch optimizer and scheduler, for a loop of the user's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from caffelike.formats.schema import SolverParameter
from caffelike.graph.model import Graph
from caffelike.solvers import policies
from caffelike.solvers.rules import RULES, Settings
from caffelike.solvers.update import gradient_of, parameter_groups, prepare_gradients, update_group

_GROUP_SETTINGS = ("momentum", "momentum2", "rms_decay", "delta")


class CaffeOptimizer(Optimizer):
    """`step` expects the gradients of `iter_size` passes, summed. It leaves `.grad` as it is."""

    def __init__(self, solver: SolverParameter, graph: Graph) -> None:
        self.solver = solver
        self.iter_size: int = solver.iter_size
        groups = [
            {
                "params": weights,
                "lr": policies.base_rate(solver) * lr_mult,
                "weight_decay": solver.weight_decay * decay_mult,
            }
            for (lr_mult, decay_mult), weights in parameter_groups(graph, solver).items()
        ]
        defaults = {name: getattr(solver, name) for name in (*_GROUP_SETTINGS, "weight_decay")}
        super().__init__(groups, {**defaults, "lr": solver.base_lr, "updates": 0})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._update()
        return loss

    def _update(self) -> None:
        gradients = [
            [gradient_of(weight).clone() for weight in group["params"]]
            for group in self.param_groups
        ]
        prepare_gradients(self.solver, [gradient for group in gradients for gradient in group])
        for group, group_gradients in zip(self.param_groups, gradients, strict=True):
            group["updates"] += 1
            weights = group["params"]
            history = [
                [self._history(weight, slot) for weight in weights]
                for slot in range(RULES[self.solver.type].histories)
            ]
            shared = {name: group[name] for name in _GROUP_SETTINGS}
            settings = Settings(rate=group["lr"], number=group["updates"], **shared)
            update_group(
                self.solver, weights, group_gradients, history, settings, group["weight_decay"]
            )

    def _history(self, weight: Tensor, slot: int) -> Tensor:
        state: dict[str, Tensor] = self.state[weight]
        if (key := f"history{slot}") not in state:
            state[key] = torch.zeros_like(weight)
        return state[key]


class CaffeScheduler(LRScheduler):
    """Step it once per iteration, after the optimizer."""

    def __init__(self, solver: SolverParameter, optimizer: Optimizer) -> None:
        self.solver = solver
        self.cuts = 0
        super().__init__(optimizer)

    def step(self, epoch: int | None = None) -> None:
        iteration = self.last_epoch + 1 if epoch is None else epoch
        self.cuts = policies.cuts_at(self.solver, iteration, self.cuts)
        super().step(epoch)

    def get_lr(self) -> list[float | Tensor]:
        factor = policies.rate_factor(self.solver, self.last_epoch, self.cuts)
        return [base * factor for base in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().state_dict().items() if key != "solver"}
