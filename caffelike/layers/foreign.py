"""What the layers have in common whose work is done by the user's code."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from caffelike.formats.schema import FillerParameter
from caffelike.layers.base import MANY, Blob, Impure
from caffelike.randomness.generators import Randomness


class Foreign(Impure):
    blocks = ("python_param",)
    bottom_count = top_count = (0, MANY)
    runs_in_place = True
    # An empty tensor that moves with the module.
    placement: Tensor

    @property
    def title(self) -> str:
        return f"layer {self.spec.name!r}"

    def start(self, randomness: Randomness, device: torch.device) -> None:
        self.register_buffer("placement", torch.empty(0, device=device), persistent=False)

    def unfilled(self, index: int, like: Tensor, *, statistic: bool = False) -> Blob:
        """A blob that waits for `fill`."""
        waiting = FillerParameter(value=math.nan)
        return Blob(f"blob{index}", tuple(like.shape), waiting, statistic=statistic)

    def fill(self, first_values: Iterable[Tensor]) -> None:
        """Blobs that have their values from another layer, or from the prototxt, keep them."""
        for blob, values in zip(self.blobs(), first_values, strict=True):
            blob.data.copy_(torch.where(blob.isnan(), values.to(blob), blob).detach())
