"""Losses and gradient norms, left on the device until something needs their values."""

import math
from collections import deque
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from caffelike.devices import profile
from caffelike.errors import DivergenceError
from caffelike.formats.schema import SolverParameter
from caffelike.solvers.events import Clipped

# Bounds how long a run without displays can go on after an error.
_MOST_UNREAD = 100


class _Unread:
    """Scalars by iteration, in one buffer: many small live tensors would fragment the heap."""

    def __init__(self, device: torch.device) -> None:
        self.iterations: list[int] = []
        values = torch.empty(_MOST_UNREAD, device=device)
        self._reads_at_once = profile(device).free_read_back
        self._values: Any = values.numpy() if self._reads_at_once else values  # NumPy's is quicker.

    def add(self, iteration: int, value: Tensor) -> None:
        self._values[len(self.iterations)] = value.item() if self._reads_at_once else value
        self.iterations.append(iteration)

    def drain(self) -> list[tuple[int, float]]:
        iterations, self.iterations = self.iterations, []
        values = self._values[: len(iterations)].tolist() if iterations else []
        return list(zip(iterations, values, strict=True))


class Monitor:
    def __init__(self, solver: SolverParameter, device: torch.device) -> None:
        self._clip_limit: float = solver.clip_gradients
        self.recent_losses: deque[float] = deque(maxlen=solver.average_loss)
        self.losses, self.norms = _Unread(device), _Unread(device)

    @property
    def smoothed_loss(self) -> float:
        return fmean(self.recent_losses) if self.recent_losses else math.nan

    @property
    def is_due(self) -> bool:
        # A display reads the losses before its iteration adds a norm.
        return max(len(self.losses.iterations), len(self.norms.iterations)) >= _MOST_UNREAD

    def read_back(self) -> list[Clipped]:
        """Take in the losses noted so far, and return the updates that were clipped."""
        for iteration, loss in self.losses.drain():
            if not math.isfinite(loss):
                raise DivergenceError(
                    f"the loss is {loss} at iteration {iteration}, so training stops and these "
                    "weights are not saved; try a lower base_lr, or clip_gradients"
                )
            self.recent_losses.append(loss)
        return [Clipped(at, norm) for at, norm in self.norms.drain() if norm > self._clip_limit]
