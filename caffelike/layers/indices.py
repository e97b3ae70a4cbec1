"""Checking labels and other indices without waiting for the device."""

import torch
from torch import Tensor

from caffelike.errors import require


class IndexGuard:
    """Keeps indices in range, and remembers on the device any that were not."""

    def __init__(self, kind: str, what: str) -> None:
        self._kind, self._what = kind, what
        self._count = 0
        # The lowest and highest strays. Zero, which is always in range, stands for none.
        self._strays: Tensor | None = None

    def admit(self, indices: Tensor, count: int) -> Tensor:
        admitted = indices.clamp(0, count - 1)
        if indices.numel():
            strays = torch.where(indices == admitted, 0, indices).flatten()
            if self._strays is not None:
                strays = torch.cat([strays, self._strays])
            self._strays, self._count = torch.stack(strays.aminmax()), count
        return admitted

    def verify(self) -> None:
        strays, self._strays = self._strays, None
        for index in [] if strays is None else strays.tolist():
            require(not index, f"{self._kind} {index} is outside the {self._count} {self._what}")
