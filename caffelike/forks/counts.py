"""Layers that count from pass to pass."""

from typing import Any

import numpy as np
import torch

from caffelike.errors import require
from caffelike.formats.schema import LayerState
from caffelike.layers.base import Layer


class Counting(Layer):
    """Its module may carry a row of whole numbers, which a resumed run takes up."""

    is_capturable = False

    def carried_size(self, module: Any) -> int:
        return 1

    def state_in(self, module: Any) -> LayerState:
        counts = module.carried.get(module.training)
        return LayerState(
            orders=[] if counts is None else [counts.cpu().numpy().astype("<i8").tobytes()]
        )

    def restore_in(self, module: Any, state: LayerState) -> None:
        module.carried = {}
        for stored in state.orders:
            require(len(stored) == 8 * self.carried_size(module), "its shape has changed")
            module.carried[module.training] = torch.tensor(np.frombuffer(stored, "<i8"))
