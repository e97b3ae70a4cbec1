"""Pooling over regions, each a row of (image, left, top, right, bottom)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def read_regions(features: Tensor, regions: Tensor) -> tuple[Tensor, Tensor]:
    """Each region's image, and its corners as (region, first or last, x or y)."""
    rows = regions.detach().reshape(-1, 5).float()
    return rows[:, 0].long().clamp(0, features.shape[0] - 1), rows[:, 1:].reshape(-1, 2, 2)


def round_away(values: Tensor) -> Tensor:
    """Halves go away from zero, where torch.round takes them to the even side."""
    return values.sign() * (values.abs().double() + 0.5).floor().float()


def bin_bounds(edges: Tensor, size: int, start: Tensor | int = 0) -> tuple[Tensor, Tensor]:
    """Each bin's first pixel, and the one after its last."""
    first, after = edges[:, :-1].floor() + start, edges[:, 1:].ceil() + start
    return first.nan_to_num().clamp(0, size).long(), after.nan_to_num().clamp(0, size).long()


def bin_members(first: Tensor, after: Tensor, size: int) -> Tensor:
    """Each bin's pixels, with the last repeated up to the length of the longest bin."""
    steps = torch.arange(max(1, int((after - first).max())))
    return torch.minimum(first[:, None] + steps, after[:, None] - 1).clamp(0, size - 1)


def roi_pool(features: Tensor, regions: Tensor, bins: Sequence[int], scale: float) -> Tensor:
    """The maximum in each bin. An empty bin gives 0."""
    _, channels, height, width = features.shape
    images, corners = read_regions(features, regions)
    # The bins are laid out on the host, since each region's size decides its work.
    first, last = round_away(corners * scale).cpu().unbind(1)
    lengths = (last - first + 1).clamp(min=1)
    (top, bottom), (left, right) = (
        bin_bounds(torch.arange(count + 1) * (lengths[:, [axis]] / count), size, first[:, [axis]])
        for axis, count, size in [(1, bins[0], height), (0, bins[1], width)]
    )
    pixels = features.permute(0, 2, 3, 1).reshape(-1, channels)
    winners = images.new_empty((len(images), *bins, channels))
    for region, image in enumerate(images.tolist()):
        rows = bin_members(top[region], bottom[region], height) + image * height
        columns = bin_members(left[region], right[region], width)
        places = (rows[:, None, :, None] * width + columns[:, None]).flatten(2).to(images)
        winners[region] = places.gather(2, pixels.detach()[places].max(2).indices)
    maxima = pixels.gather(0, winners.reshape(-1, channels)).reshape(winners.shape)
    is_empty = (bottom <= top)[:, :, None] | (right <= left)[:, None]
    return maxima.masked_fill(is_empty[..., None].to(images.device), 0).permute(0, 3, 1, 2)


def psroi_pool(features: Tensor, regions: Tensor, bins: int, scale: float) -> Tensor:
    """The mean in each bin, from channels of its own."""
    height, width = features.shape[2:]
    images, corners = read_regions(features, regions)
    first, last = round_away(corners).unbind(1)
    start = first * scale
    steps = ((last + 1) * scale - start).clamp(min=0.1) / bins
    edges = torch.arange(bins + 1, device=images.device) * steps[..., None] + start[..., None]
    top, bottom = (bound[:, :, None] for bound in bin_bounds(edges[:, 1], height))
    left, right = (bound[:, None] for bound in bin_bounds(edges[:, 0], width))
    # A box's sum comes from four entries of a table of running sums.
    table = F.pad(features.double().cumsum(2).cumsum(3), (1, 0, 1, 0))
    table = table.unflatten(1, (-1, bins, bins)).permute(0, 2, 3, 4, 5, 1)
    own = torch.arange(bins, device=images.device)
    at = images[:, None, None], own[:, None], own
    sums: Tensor = table[(*at, bottom, right)] - table[(*at, top, right)]
    sums = sums - table[(*at, bottom, left)] + table[(*at, top, left)]
    areas = ((bottom - top) * (right - left)).clamp(min=1)
    return (sums / areas[..., None]).to(features.dtype).permute(0, 3, 1, 2)
