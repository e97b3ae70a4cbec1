"""The state that recurrent layers carry from pass to pass, as a capture needs it.

A module gets new tensors for its state in each pass, from a snapshot, and when the number of its
streams changes. A capture knows only addresses, so it works on copies that stay where they are.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import cast

from torch import Tensor

from caffelike.graph.model import Step
from caffelike.nn.recurrent import Recurrent


def recurrent_modules(steps: Iterable[Step]) -> list[Recurrent]:
    return [cast(Recurrent, step.module) for step in steps if step.layer.is_recurrent]


class CarriedState:
    """For one shape of the steps' inputs. The first pass within `in_buffers` makes the buffers."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self._buffers = {module: list[Tensor]() for module in recurrent_modules(steps)}

    @property
    def buffers(self) -> list[Tensor]:
        return [buffer for own in self._buffers.values() for buffer in own]

    @contextmanager
    def in_buffers(self) -> Iterator[None]:
        """Surrounds the pass that is captured, which leaves the modules' own state as it is."""
        before = {module: module.carried for module in self._buffers}
        for module, own in self._buffers.items():
            module.carried = {module.training: own}
        try:
            yield
            for module, own in self._buffers.items():
                state = module.carried[module.training]
                if not own:
                    own += map(Tensor.clone, state)
                for buffer, part in zip(own, state, strict=True):
                    buffer.copy_(part)
        finally:
            for module, carried in before.items():
                module.carried = carried

    @contextmanager
    def going_on(self) -> Iterator[None]:
        """Surrounds a replay, which takes up the modules' state and gives them the next."""
        for module, own in self._buffers.items():
            # Of an input, `first_state` reads only the number of streams, the type and the device.
            for buffer, part in zip(own, module.first_state(own[0][None]), strict=True):
                buffer.copy_(part)
        yield
        for module, own in self._buffers.items():
            module.carried = {**module.carried, module.training: list(map(Tensor.clone, own))}
