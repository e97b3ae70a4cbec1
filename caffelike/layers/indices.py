"""Checking labels and other indices without waiting for the device."""

import torch
from torch import Tensor, nn

from caffelike.errors import InputError


class IndexGuard(nn.Module):
    """Keeps indices in range, and remembers on the device any that were not."""

    # The lowest and highest that were out of range. Zero, which never is, stands for none.
    strays: Tensor

    def __init__(self, kind: str, what: str) -> None:
        super().__init__()
        self._kind, self._what = kind, what
        self._counts: set[int] = set()
        self.is_recorded = False

    def admit(self, indices: Tensor, count: int) -> Tensor:
        if not self._counts or self.strays.device != indices.device:
            with torch.inference_mode(False):  # It outlives this pass.
                self.strays = indices.new_zeros(2)
        self._counts.add(count)
        # On the CPU, looking costs less than remembering.
        if indices.is_cpu and not self.is_recorded:
            values = indices.numpy()
            if values.min(initial=0) == 0 and values.max(initial=0) < count:
                return indices
        admitted = indices.clamp(0, count - 1)
        seen = torch.cat([(indices * (indices != admitted)).flatten(), self.strays])
        self.strays.copy_(torch.stack(seen.aminmax()))
        return admitted

    def verify(self) -> None:
        for index in self.strays.tolist() if self._counts else []:
            if index:
                self.strays.zero_()
                raise InputError(
                    f"{self._kind} {index} is outside the {min(self._counts)} {self._what}"
                )
