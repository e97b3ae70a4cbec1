"""The generators of a run: Caffe's stream, cuRAND's, libc's, and torch's on the device."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from caffelike.devices import profile
from caffelike.errors import require
from caffelike.formats.schema import RandomState
from caffelike.randomness.curand import CurandStream
from caffelike.randomness.libc import LibcRandom
from caffelike.randomness.stream import RandomStream

_REMEMBERED_DRAWS = 1024


def is_in_backward() -> bool:
    """A forward pass that runs now is being repeated by torch.utils.checkpoint."""
    return bool(ModuleTracker().is_bw)


class TorchStream(RandomStream):
    """Draws from torch's global generator, which a DataLoader seeds for each worker and epoch."""

    def __init__(self) -> None:
        pass

    def raw(self, count: int) -> NDArray[np.uint32]:
        return torch.randint(2**32, (count,), device="cpu").numpy().astype(np.uint32)


class Randomness:
    """The random sources that all nets of a run share.

    Masks are Caffe's: cuRAND's in `gpu_mode`, which is Caffe's mode and not our device, and else
    the CPU's. A run that is not seeded has no numbers to match, so on a GPU it takes torch's
    masks, which are faster. `replay_dropout` demands the CPU's masks, or if False torch's.
    """

    # Whether Dropout, STOCHASTIC pooling and plug-ins draw as torch's own modules do.
    follows_torch = False

    def __init__(
        self, seed: int, replay_dropout: bool | None = None, rank: int = 0, ranks: int = 1
    ) -> None:
        self.seed, self.rank, self.ranks = seed, rank, ranks
        self.gpu_mode, self.is_seeded = False, True
        self.stream = RandomStream(seed)
        # A run that resumes from a snapshot without this stream keeps the masks that it had.
        self._curand: CurandStream | None = CurandStream(seed)
        self.libc = LibcRandom()
        self._replay_dropout = replay_dropout
        self._generator: torch.Generator | None = None
        self._stored = b""  # The state that the next generator takes up.

    def __getstate__(self) -> dict[str, object]:
        """A GPU's generator could not be unpickled on a machine without one."""
        return vars(self) | {"_generator": None, "_stored": self._generator_state()}

    def reseed(self, seed: int) -> None:
        """Caffe's set_random_seed, which does not reach libc."""
        self.seed, self.is_seeded = seed, True
        self.stream.reseed(seed)
        self._curand, self._generator, self._stored = CurandStream(seed), None, b""

    def part_from_other_ranks(self) -> None:
        """Up to here all ranks have drawn alike: the same weights, and the same orders."""
        if self.rank:
            self.stream.reseed(int(self.stream.raw(1)[0]) + self.rank)
            self._generator = None
            if self._curand:
                self._curand = CurandStream(self._curand.seed + self.rank, self._curand.offset)

    def drawing(self) -> AbstractContextManager[None]:
        """Surrounds each draw that a layer makes during a pass."""
        return nullcontext()

    def recall(self, value: Any) -> Any:
        """`value`, or in a pass that is repeated, the value that was given the first time."""
        return value

    def mask_generator(self, device: torch.device) -> Literal["CPU", "cuRAND", "torch"]:
        if self._replay_dropout is not None:
            return "CPU" if self._replay_dropout else "torch"
        if not (self.is_seeded and self._curand) and not profile(device).replays_dropout:
            return "torch"
        return "cuRAND" if self.gpu_mode and self._curand else "CPU"

    def keep_mask(self, shape: Sequence[int], device: torch.device, ratio: float) -> Tensor:
        generator = self.mask_generator(device)
        if generator == "torch":
            drawn = torch.empty(shape, dtype=torch.bool, device=device)
            return drawn.bernoulli_(1 - ratio, generator=self._generator_on(device))
        if self._curand and generator == "cuRAND":
            return self._curand.keep_mask(math.prod(shape), ratio, device).view(shape)
        mask = self.stream.bernoulli(math.prod(shape), 1 - ratio)
        return torch.from_numpy(mask).view(shape).to(device, non_blocking=True)

    def fill_uniform(self, tensor: Tensor) -> Tensor:
        """For STOCHASTIC pooling. Caffe has it only on a GPU, so either mode takes cuRAND's."""
        if self._curand and self.mask_generator(tensor.device) != "torch":
            return tensor.copy_(self._curand.uniform(tensor.numel(), tensor.device).view_as(tensor))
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
        if self._curand:
            state.curand_seed, state.curand_offset = self._curand.seed, self._curand.offset
        if generator := self._generator_state():
            state.device_generator = generator
        return state

    def _generator_state(self) -> bytes:
        if self._generator is None:
            return self._stored
        return self._generator.get_state().numpy().tobytes()

    def restore(self, state: RandomState, device: torch.device) -> None:
        self.stream.restore(state)
        self.libc.restore(state.libc_words or LibcRandom().state())
        self._curand = None
        if state.HasField("curand_seed"):
            self._curand = CurandStream(state.curand_seed, state.curand_offset)
        self._generator, self._stored = None, state.device_generator
        if self._stored:
            self._generator_on(device)


class TorchRandomness(Randomness):
    """For a library net without a seed. All that it draws follows torch's generator."""

    follows_torch = True

    def __init__(self) -> None:
        super().__init__(_draw_from_torch())
        self.libc.restore(TorchStream().raw(len(self.libc.state())).tolist())

    def drawing(self) -> AbstractContextManager[None]:
        self.stream.reseed(_draw_from_torch())
        return nullcontext()


class RepeatableRandomness(Randomness):
    """For a library net with a seed. It draws Caffe's numbers, and repeats them whenever torch's
    generator is rewound, which is how torch.utils.checkpoint repeats a pass."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._earlier: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_earlier": {}}

    def recall(self, value: Any) -> Any:
        key = _draw_from_torch()
        require(
            key in self._earlier or not is_in_backward(),
            "its random numbers cannot be repeated for torch.utils.checkpoint; "
            "leave preserve_rng_state on, or load the net without a seed",
        )
        found = self._earlier.setdefault(key, value)
        if len(self._earlier) > _REMEMBERED_DRAWS:
            del self._earlier[next(iter(self._earlier))]
        return found

    @contextmanager
    def drawing(self) -> Iterator[None]:
        now = self._positions()
        first = self.recall(now)
        if first is now:
            yield
            return
        self._seek(first)
        try:
            yield
        finally:
            self._seek(now)

    def _positions(self) -> tuple[Any, ...]:
        """Unlike `state`, this is quick enough for every draw."""
        return self.stream.position, copy.copy(self._curand), self._generator_state()

    def _seek(self, positions: tuple[Any, ...]) -> None:
        self.stream.position, curand, self._stored = positions
        self._curand, self._generator = copy.copy(curand), None


def _draw_from_torch() -> int:
    return int(torch.randint(2**62, (), device="cpu"))
