"""What the back ends have in common."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

Function = Callable[..., Sequence[Tensor]]
# Takes a function, arguments like those to come, and all other tensors that it reads or changes.
# The arguments become the result's own, and each call may write over the last one's results.
Backend = Callable[[Function, Sequence[Tensor], Sequence[Tensor]], Function]


@contextmanager
def preserved(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Capturing runs the function, which must leave no trace. Gives the values from before."""
    copies = [tensor.detach().clone() for tensor in tensors]
    try:
        yield copies
    finally:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.data.copy_(copy)  # Autograd may have saved it, and must see no change.


def counting(like: Tensor) -> Tensor:
    """Varied values without a draw from any generator."""
    return torch.arange(like.numel(), device=like.device).view(like.shape)


def replaying(
    calls: Sequence[Callable[[], object]], arguments: Sequence[Tensor], results: Sequence[Tensor]
) -> Function:
    """`calls` work on fixed buffers, from `arguments` to `results`."""

    def replay(*new: Tensor) -> Sequence[Tensor]:
        for own, given in zip(arguments, new, strict=True):
            if given is not own:
                own.copy_(given)
        for call in calls:
            call()
        return results

    return replay
