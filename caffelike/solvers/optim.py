"""A Caffe solver as a torch optimizer and scheduler, for a loop of the user's own."""

from itertools import compress
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from caffelike.errors import require
from caffelike.formats.schema import SolverParameter
from caffelike.graph.model import Graph
from caffelike.net.weights import entries_by_tensor
from caffelike.nn.optim import CaffeOptimizer, RuleSettings, Tensors
from caffelike.solvers import policies
from caffelike.solvers.rules import RULES
from caffelike.solvers.update import parameter_groups, prepare_gradients, update_group


class SolverOptimizer(CaffeOptimizer):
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
        entries = entries_by_tensor(graph).items()
        self._learners = {x for x, e in entries if not e.uses or any(use.learns for use in e.uses)}
        settings = solver.momentum, solver.momentum2, solver.rms_decay, solver.delta
        super().__init__(groups, RULES[solver.type], *settings)
        self.defaults.update(lr=solver.base_lr, weight_decay=solver.weight_decay)

    def _gradients(self) -> list[Tensors]:
        groups = super()._gradients()
        prepare_gradients(self.solver, [gradient for group in groups for gradient in group])
        return groups

    def _update(
        self, group: dict[str, Any], gradients: Tensors, history: list[Tensors], s: RuleSettings
    ) -> None:
        """With the forks' additions, and fused where that is possible."""
        s = s._replace(momentum=policies.momentum_at(self.solver, group["updates"] - 1, s.momentum))
        # What the user has frozen must not decay, nor move by its momentum.
        kept = [x.requires_grad or x not in self._learners for x in group["params"]]
        weights, gradients, *history = (
            list(compress(each, kept)) for each in (group["params"], gradients, *history)
        )
        if weights:
            update_group(self.solver, weights, gradients, history, s, group["weight_decay"])


class CaffeScheduler(LRScheduler):
    """Step it once per iteration, after the optimizer."""

    def __init__(self, solver: SolverParameter, optimizer: Optimizer) -> None:
        require(
            not policies.policy_of(solver).watcher,
            f'lr_policy "{solver.lr_policy}" needs load_solver\'s own loop',
        )
        self.solver = solver
        self.cuts = 0  # Caffe's current_step, under the name that saved state_dicts have.
        super().__init__(optimizer)

    def step(self, epoch: int | None = None) -> None:
        iteration = self.last_epoch + 1 if epoch is None else epoch
        self.cuts = policies.current_step_at(self.solver, iteration, self.cuts)
        super().step(epoch)

    def get_lr(self) -> list[float | Tensor]:
        factor = policies.rate_factor(self.solver, self.last_epoch, self.cuts)
        return [base * factor for base in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().state_dict().items() if key != "solver"}
