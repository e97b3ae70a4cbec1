"""Checking labels and other indices without waiting for the device."""

import torch
from torch import Tensor, nn

from caffelike.devices import profile
from caffelike.errors import InputError


class IndexGuard(nn.Module):
    """Keeps indices in range, and remembers on the device any that were not."""

    def __init__(self, kind: str, what: str) -> None:
        super().__init__()
        self._kind, self._what = kind, what
        # The lowest and highest at each place, for each kind of batch that has come.
        self._seen: dict[tuple[int, torch.Size, torch.device], tuple[Tensor, Tensor]] = {}
        self.is_recorded = False

    @property
    def extremes(self) -> list[Tensor]:
        return [tensor for pair in self._seen.values() for tensor in pair]

    def admit(self, indices: Tensor, count: int) -> Tensor:
        # On the CPU, looking costs less than remembering.
        if profile(indices).free_read_back and not self.is_recorded:
            values = indices.numpy()
            if values.min(initial=0) == 0 and values.max(initial=0) < count:
                return indices
        if (key := (count, indices.shape, indices.device)) not in self._seen:
            with torch.inference_mode(False):  # They outlive this pass.
                self._seen[key] = torch.zeros_like(indices), torch.zeros_like(indices)
        lowest, highest = self._seen[key]
        lowest.clamp_max_(indices)
        highest.clamp_min_(indices)
        return indices.clamp(0, count - 1)

    def verify(self) -> None:
        seen = self._seen
        if not self.is_recorded:  # A recording goes on writing into them.
            self._seen = {}
        for (count, shape, _), pair in seen.items():
            for index in map(int, torch.stack(pair).aminmax() if shape.numel() else []):
                if not 0 <= index < count:
                    raise InputError(f"{self._kind} {index} is outside the {count} {self._what}")
