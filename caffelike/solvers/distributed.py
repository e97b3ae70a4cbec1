"""Several processes that train one net, each on its own share of the records."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from caffelike.errors import MachineError
from caffelike.solvers import watchdog

Item = TypeVar("Item")

# The others wait this long for rank 0's tests and snapshots. The watchdog notices a lost rank.
_TIMEOUT = timedelta(hours=6)
_JOIN_SECONDS = 600
_BUCKET_VALUES = 1 << 22


class ProcessGroup:
    """Of one process, unless the environment has torchrun's RANK and WORLD_SIZE."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    @classmethod
    @contextmanager
    def joined(cls, device: torch.device) -> Iterator["ProcessGroup"]:
        rank, size = (int(os.environ.get(name, 0)) for name in ("RANK", "WORLD_SIZE"))
        if size < 2:
            yield cls()
            return
        store = os.environ.get("CAFFELIKE_RENDEZVOUS")
        group = cls.meeting_at(store or "env://", rank, size, device)
        with _joining():
            # Our own launcher, which gives the store, watches its ranks itself.
            connections = [] if store else watchdog.connect(rank, size, group.gather)
        with watchdog.watching(connections) if connections else nullcontext():
            yield group
            group.any(False)  # Nobody leaves while rank 0 may still need them.
        dist.destroy_process_group()

    @classmethod
    def meeting_at(cls, store: str, rank: int, size: int, device: torch.device) -> "ProcessGroup":
        """It takes the place of an earlier group of this process."""
        if size > 1:
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            if store.startswith("file:") and sys.platform == "linux":
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # All are on this machine.
            if dist.is_initialized():
                dist.destroy_process_group()
            with _joining():
                dist.init_process_group(backend, store, _TIMEOUT, size, rank)
        return cls(rank, size)

    def any(self, *flags: bool) -> Sequence[bool]:
        if self.size == 1:
            return flags
        counts = torch.tensor(flags, dtype=torch.int32)
        with _reporting():
            dist.all_reduce(counts)
        return list(map(bool, counts.tolist()))

    def mean(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        total = tensor.detach() / self.size
        with _reporting():
            dist.all_reduce(total)
        return total

    def first(self, tensor: Tensor) -> Tensor:
        """Overwrite it with that of rank 0."""
        with _reporting():
            dist.broadcast(tensor, 0)
        return tensor

    def gather(self, item: Item) -> list[Item]:
        """Every rank's item, for every rank."""
        items = [item] * self.size
        if self.size > 1:
            with _reporting():
                dist.all_gather_object(items, item)
        return items


@contextmanager
def _joining() -> Iterator[None]:
    late = f"not all ranks have joined after {_JOIN_SECONDS} seconds"
    with watchdog.deadline(_JOIN_SECONDS, late), _reporting():
        yield


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, OSError) as error:
        detail = str(error).partition("\n")[0]
        raise MachineError(f"{watchdog.LOST}: {detail}") from None


class Reducer:
    """Averages gradients over the ranks, a bucket at a time while the backward pass goes on.

    DDP needs each pass to go through its own `forward` and autograd's hooks. A replayed pass does
    neither, so DDP could only be a second way beside this one.
    """

    def __init__(self, weights: Sequence[Tensor], group: ProcessGroup) -> None:
        self._size = group.size
        self._buckets: list[list[Tensor]] = []
        room = 0
        for weight in filter(lambda weight: weight.requires_grad, reversed(weights)):
            if room <= 0:
                self._buckets.append([])
                room = _BUCKET_VALUES
            self._buckets[-1].append(weight)
            room -= weight.numel()
            weight.register_post_accumulate_grad_hook(
                partial(self._arrived, len(self._buckets) - 1)
            )
        self._awaited: list[int] = []
        self._sent: list[tuple[Tensor, Any]] = []

    def expect(self) -> None:
        """The backward pass that follows is the iteration's last."""
        self._awaited = list(map(len, self._buckets))

    def _arrived(self, bucket: int, weight: Tensor) -> None:
        if self._awaited:
            self._awaited[bucket] -= 1
            # All ranks must send in one order.
            while len(self._sent) < len(self._buckets) and not self._awaited[len(self._sent)]:
                self._send_next()

    def _send_next(self) -> None:
        weights = self._buckets[len(self._sent)]
        parts = [(torch.zeros_like(w) if w.grad is None else w.grad).reshape(-1) for w in weights]
        flat = torch.cat(parts).div_(self._size)
        with _reporting():
            self._sent.append((flat, dist.all_reduce(flat, async_op=True)))

    def finish(self) -> None:
        while len(self._sent) < len(self._buckets):
            self._send_next()
        for weights, (flat, work) in zip(self._buckets, self._sent, strict=True):
            with _reporting():
                work.wait()
            for weight, mean in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
                weight.grad = mean.view(weight.shape)
        self._awaited, self._sent = [], []
