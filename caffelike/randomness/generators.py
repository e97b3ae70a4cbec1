"""The generators of a run: Caffe's stream, libc's, and torch's on the device."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from caffelike.devices import profile
from caffelike.formats.schema import RandomState
from caffelike.randomness.libc import LibcRandom
from caffelike.randomness.stream import RandomStream


class TorchStream(RandomStream):
    """Draws from torch's global generator, which a DataLoader seeds for each worker and epoch."""

    def __init__(self) -> None:
        pass

    def raw(self, count: int) -> NDArray[np.uint32]:
        return torch.randint(2**32, (count,), device="cpu").numpy().astype(np.uint32)


class Randomness:
    """The random sources that all nets of a run share."""

    def __init__(
        self, seed: int, replay_dropout: bool | None = None, rank: int = 0, ranks: int = 1
    ) -> None:
        self.seed, self.rank, self.ranks = seed, rank, ranks
        self.stream = RandomStream(seed)
        self.libc = LibcRandom()
        self._replay_dropout = replay_dropout
        self._generator: torch.Generator | None = None
        self._stored = b""  # The state that the next generator takes up.

    def __getstate__(self) -> dict[str, object]:
        """A GPU's generator could not be unpickled on a machine without one."""
        return vars(self) | {"_generator": None, "_stored": self.state().device_generator}

    def part_from_other_ranks(self) -> None:
        """Up to here all ranks have drawn alike: the same weights, and the same orders."""
        if self.rank:
            self.stream.reseed(int(self.stream.raw(1)[0]) + self.rank)
            self._generator = None

    def keep_mask(self, shape: Sequence[int], device: torch.device, probability: float) -> Tensor:
        """Caffe's own Dropout mask on the CPU; elsewhere, by default, one drawn on the device."""
        replays = self._replay_dropout
        if profile(device).replays_dropout if replays is None else replays:
            mask = self.stream.bernoulli(math.prod(shape), probability)
            return torch.from_numpy(mask).view(shape).to(device, non_blocking=True)
        drawn = torch.empty(shape, dtype=torch.bool, device=device)
        return drawn.bernoulli_(probability, generator=self._generator_on(device))

    def fill_uniform(self, tensor: Tensor) -> Tensor:
        return tensor.uniform_(generator=self._generator_on(tensor.device))

    def fill_normal(self, tensor: Tensor) -> Tensor:
        return tensor.normal_(generator=self._generator_on(tensor.device))

    def _generator_on(self, device: torch.device) -> torch.Generator | None:
        if device.type != "meta" and (self._generator is None or self._generator.device != device):
            self._generator = torch.Generator(device).manual_seed((self.seed + self.rank) % 2**63)
            stored, self._stored = self._stored, b""
            if stored:
                with suppress(RuntimeError):  # It does not fit a device of another kind.
                    self._generator.set_state(torch.tensor(list(stored), dtype=torch.uint8))
        return self._generator

    def state(self) -> RandomState:
        state = self.stream.state()
        state.libc_words.extend(self.libc.state())
        if self._generator is not None:
            state.device_generator = self._generator.get_state().numpy().tobytes()
        elif self._stored:
            state.device_generator = self._stored
        return state

    def restore(self, state: RandomState, device: torch.device) -> None:
        self.stream.restore(state)
        self.libc.restore(state.libc_words or LibcRandom().state())
        self._generator, self._stored = None, state.device_generator
        if self._stored:
            self._generator_on(device)
