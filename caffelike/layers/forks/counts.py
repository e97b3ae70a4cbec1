"""Layers that count from pass to pass."""

import numpy as np
import torch
from torch import nn

from caffelike.errors import require
from caffelike.formats.schema import LayerState
from caffelike.layers.base import Layer


class Counting(Layer):
    """Its module's one buffer holds whole numbers, which a resumed run takes up."""

    def state_in(self, module: nn.Module) -> LayerState:
        [counts] = module.buffers()
        return LayerState(orders=[counts.cpu().numpy().astype("<i8").tobytes()])

    def restore_in(self, module: nn.Module, state: LayerState) -> None:
        [counts] = module.buffers()
        stored = b"".join(state.orders)
        require(len(stored) == 8 * len(counts), "its shape has changed")
        counts.copy_(torch.tensor(np.frombuffer(stored, "<i8")))
