"""Checking labels and other indices without waiting for the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from caffelike.devices import profile
from caffelike.errors import InputError


class Indices(NamedTuple):
    """A bottom that holds whole numbers below `count`."""

    bottom: int
    count: int  # type: ignore[assignment]
    # For the message "label 9 is outside the 5 classes". Without them, any value is sound.
    kind: str = ""
    of: str = ""
    ignored: int | None = None
    # Only the first of each row of so many values is an index.
    row: int = 1


class IndexGuard:
    """Keeps indices in range, and remembers on the device any that were not."""

    def __init__(self) -> None:
        # The lowest and highest at each place, for each kind of batch that has come.
        self._seen: dict[tuple[Indices, torch.Size, torch.device], tuple[Tensor, Tensor]] = {}
        self.is_captured = False

    @property
    def extremes(self) -> list[Tensor]:
        return [tensor for pair in self._seen.values() for tensor in pair]

    def admit(self, bottom: Tensor, rule: Indices) -> Tensor:
        indices = bottom.long()
        if rule.row > 1:  # Such a layer clamps them itself.
            self._clamped(indices.reshape(-1, rule.row)[:, 0], rule)
            return bottom
        if rule.ignored is None:
            return self._clamped(indices, rule)
        counted = indices != rule.ignored
        return torch.where(counted, self._clamped(indices * counted, rule), indices)

    def _clamped(self, indices: Tensor, rule: Indices) -> Tensor:
        # On the CPU, looking costs less than remembering.
        if profile(indices).free_read_back and not self.is_captured:
            values = indices.numpy()
            if values.min(initial=0) == 0 and values.max(initial=0) < rule.count:
                return indices
        if (key := (rule, indices.shape, indices.device)) not in self._seen:
            with torch.inference_mode(False):  # They outlive this pass.
                self._seen[key] = torch.zeros_like(indices), torch.zeros_like(indices)
        lowest, highest = self._seen[key]
        lowest.clamp_max_(indices)
        highest.clamp_min_(indices)
        return indices.clamp(0, rule.count - 1)

    def verify(self) -> None:
        seen = self._seen
        if not self.is_captured:  # A captured pass goes on writing into them.
            self._seen = {}
        for (rule, shape, _), pair in seen.items():
            for index in map(int, torch.stack(pair).aminmax() if shape.numel() else []):
                if not 0 <= index < rule.count:
                    raise InputError(f"{rule.kind} {index} is outside the {rule.count} {rule.of}")
