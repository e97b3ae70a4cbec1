"""Functions that rearrange or pick values."""

import torch
from torch import Tensor


def with_four_axes(x: Tensor) -> Tensor:
    """As Caffe's older layers see a blob: filled up with axes of one at the end."""
    return x.reshape((*x.shape, *[1] * (4 - x.ndim)))


def split(x: Tensor, count: int) -> list[Tensor]:
    return [x] * count


def silence(*tensors: Tensor) -> list[Tensor]:
    return []


def reshape(x: Tensor, dims: list[int], start: int = 0, stop: int | None = None) -> Tensor:
    """The axes from `start` to `stop` become `dims`, in which 0 keeps a length."""
    middle = [x.shape[start + index] if dim == 0 else dim for index, dim in enumerate(dims)]
    lengths = list(x.shape[:start]) + middle + list(x.shape[x.ndim if stop is None else stop :])
    if x.numel() == 0:  # torch cannot tell what -1 stands for beside a 0.
        lengths = [0 if length == -1 else length for length in lengths]
    return x.reshape(lengths)


def crop_like(x: Tensor, pattern: Tensor, offsets: list[int]) -> Tensor:
    """Cut the last axes of `x` to the lengths of those of `pattern`."""
    for axis, offset in enumerate(offsets, start=x.ndim - len(offsets)):
        x = x.narrow(axis, offset, pattern.shape[axis])
    return x


def argmax(x: Tensor, k: int = 1, axis: int | None = None, with_values: bool = False) -> Tensor:
    """The indices of the k largest values, as floats. Of equal ones, Caffe puts the last first.

    `with_values` gives the values instead or, without an axis, in a second channel.
    """
    rows, dim = (x.unsqueeze(-1).flatten(1), 1) if axis is None else (x, axis)
    flipped = rows.detach().flip(dim)
    if k == 1:
        values, from_end = flipped.max(dim, keepdim=True)
    else:
        ranked = flipped.sort(dim=dim, descending=True, stable=True)
        values, from_end = ranked.values.narrow(dim, 0, k), ranked.indices.narrow(dim, 0, k)
    indices = (rows.shape[dim] - 1 - from_end).to(x.dtype)
    if axis is not None:
        return values if with_values else indices
    channels = torch.stack([indices, values] if with_values else [indices], 1)
    return channels.reshape((*channels.shape, *[1] * (x.ndim - 3)))


def reindex(items: Tensor, indices: Tensor) -> Tensor:
    return items.index_select(0, indices.long())


def filtered(*tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
    """The items at which the last tensor is not zero."""
    kept = tensors[-1].flatten().nonzero()[:, 0]
    batches = [batch.index_select(0, kept) for batch in tensors[:-1]]
    return tuple(batches) if len(batches) > 1 else batches[0]
