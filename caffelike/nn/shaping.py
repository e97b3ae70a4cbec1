"""Functions that rearrange or pick values."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def with_four_axes(x: Tensor) -> Tensor:
    """As Caffe's older layers see a blob: filled up with axes of one at the end."""
    return x.reshape((*x.shape, *[1] * (4 - x.ndim)))


def split(x: Tensor, count: int) -> list[Tensor]:
    return [x] * count


def silence(*tensors: Tensor) -> list[Tensor]:
    return []


def reshape(x: Tensor, dims: Sequence[int], start: int = 0, stop: int | None = None) -> Tensor:
    """The axes from `start` to `stop` become `dims`, in which 0 keeps a length."""
    middle = [dim or x.shape[start + index] for index, dim in enumerate(dims)]
    lengths = [*x.shape[:start], *middle, *x.shape[x.ndim if stop is None else stop :]]
    if not x.numel():  # torch cannot tell what -1 stands for beside a 0.
        lengths = [0 if length == -1 else length for length in lengths]
    return x.reshape(lengths)


def crop_like(x: Tensor, pattern: Tensor, offsets: Sequence[int]) -> Tensor:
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


def shuffle_channels(x: Tensor, groups: int) -> Tensor:
    return torch.unflatten(x, 1, (groups, -1)).transpose(1, 2).flatten(1, 2)


def reorg(x: Tensor, stride: int, reverse: bool = False) -> Tensor:
    """YOLO's. It has the shapes of F.pixel_unshuffle, but another order."""
    items, _, height, width = x.shape
    if reverse:
        x = x.reshape(items, stride, stride, -1, height, width).permute(0, 3, 4, 1, 5, 2)
        return x.reshape(items, -1, height * stride, width * stride)
    x = x.reshape(items, -1, height, stride, width, stride).permute(0, 3, 5, 1, 2, 4)
    return x.reshape(items, -1, height // stride, width // stride)


def unpooled_size(sizes: Sequence[int], scale: Sequence[int], cut: Sequence[int]) -> list[int]:
    return [size * times - less for size, times, less in zip(sizes, scale, cut, strict=True)]


def unpool(
    x: Tensor,
    mask: Tensor,
    size: Sequence[int] | None = None,
    scale: Sequence[int] = (2, 2),
    cut: Sequence[int] = (0, 0),
) -> Tensor:
    """Put each value at the place in its plane that the mask names."""
    height, width = size or unpooled_size(x.shape[2:], scale, cut)
    planes = x.new_zeros((*x.shape[:2], height * width))
    planes = planes.scatter(2, mask.flatten(2).long(), x.flatten(2))
    return planes.reshape(*x.shape[:2], height, width)


def zoomed_size(sizes: Sequence[int], zoom: int, shrink: int) -> list[int]:
    """The factors apply to the gaps between pixels, so that the corners stay."""
    return [(size - 1) // shrink * zoom + 1 for size in sizes]


def interpolate(
    x: Tensor,
    pattern: Tensor | None = None,
    size: Sequence[int] | None = None,
    zoom: int = 1,
    shrink: int = 1,
    cut: Sequence[int] = (0, 0),
) -> Tensor:
    """Bilinear, from corner to corner, after `cut` pixels go from the start and the end."""
    x = x[:, :, cut[0] : x.shape[2] - cut[1], cut[0] : x.shape[3] - cut[1]]
    if pattern is not None:
        size = pattern.shape[2:]
    size = size or zoomed_size(x.shape[2:], zoom, shrink)
    return F.interpolate(x, list(size), mode="bilinear", align_corners=True)
