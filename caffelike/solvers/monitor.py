"""Losses and gradient norms, left on the device until something needs their values."""

import math
from collections import deque
from statistics import fmean

import torch
from torch import Tensor

from caffelike.errors import DivergenceError
from caffelike.formats.schema import SolverParameter
from caffelike.solvers.events import Clipped

# Bounds how long a run without displays can go on after a fault.
_MOST_UNREAD = 100


class Monitor:
    def __init__(self, solver: SolverParameter) -> None:
        self._clip_limit: float = solver.clip_gradients
        self.recent_losses: deque[float] = deque(maxlen=solver.average_loss)
        self._losses: dict[int, Tensor] = {}
        self._norms: dict[int, Tensor] = {}

    @property
    def smoothed_loss(self) -> float:
        return fmean(self.recent_losses) if self.recent_losses else math.nan

    @property
    def is_due(self) -> bool:
        return len(self._losses) >= _MOST_UNREAD

    def note_loss(self, iteration: int, loss: Tensor) -> None:
        self._losses[iteration] = loss

    def note_norm(self, iteration: int, norm: Tensor) -> None:
        self._norms[iteration] = norm

    def read_back(self) -> list[Clipped]:
        """Take in the losses noted so far, and return the updates that were clipped."""
        for iteration, loss in _drain(self._losses):
            if not math.isfinite(loss):
                raise DivergenceError(
                    f"the loss is {loss} at iteration {iteration}, so training stops and these "
                    "weights are not saved; try a lower base_lr, or clip_gradients"
                )
            self.recent_losses.append(loss)
        return [Clipped(at, norm) for at, norm in _drain(self._norms) if norm > self._clip_limit]


def _drain(scalars: dict[int, Tensor]) -> list[tuple[int, float]]:
    values = torch.stack(list(scalars.values())).tolist() if scalars else []
    pairs = list(zip(scalars, values, strict=True))
    scalars.clear()
    return pairs
