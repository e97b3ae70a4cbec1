"""Proposing, pooling and mining regions. A region is a row of (image, left, top, right, bottom)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from caffelike.forks.boxes import best_first, cell_positions, move_boxes, suppress
from caffelike.nn.elementwise import with_gradient_of
from caffelike.nn.losses import SMALLEST_NORMAL, by_class, normalized_sum, softmax_loss
from caffelike.nn.shaping import with_four_axes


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


def softmax_losses(
    scores: Tensor,
    labels: Tensor,
    axis: int = 1,
    ignore_label: int | None = None,
    normalization: str = "VALID",
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the probabilities, and each label's own loss."""
    loss, probabilities = softmax_loss(
        scores, labels, None, axis, ignore_label, normalization, with_probabilities=True
    )
    arranged, indices, counted = by_class(probabilities, labels, axis, ignore_label)
    terms = -arranged.gather(1, indices).clamp(min=SMALLEST_NORMAL).log()
    return loss, probabilities, (terms if counted is None else terms * counted).view(labels.shape)


def smooth_l1_losses(
    found: Tensor,
    wanted: Tensor,
    weights: Tensor | None = None,
    normalization: str | float = "VALID",
    with_terms: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The loss, and perhaps its sum over each region's channels. A number is its own divisor.

    The gradient leaves out the weights' own factor, which is the same for weights of 0 and 1.
    """
    errors = with_four_axes(found - wanted.reshape(found.shape))
    if weights is not None:
        errors = with_gradient_of(errors * weights.reshape(errors.shape), errors)
    terms = F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none").sum(1, True)
    if isinstance(normalization, str):
        normalization = {"BATCH_SIZE": len(terms), "NONE": 1}.get(normalization, terms.numel())
    loss = terms.sum() / max(1, normalization)
    return (loss, terms.detach()) if with_terms else loss


def hardest_regions(
    regions: Tensor, losses: Tensor, labels: Tensor, weights: Tensor, most: int, ignore_label: int
) -> tuple[Tensor, Tensor]:
    """The labels and box weights, kept only for the `most` regions of each image that lose most."""
    weights = with_four_axes(weights.detach())
    shape = (len(weights), 1, *weights.shape[2:])
    worst_first = losses.flatten().argsort(descending=True, stable=True)
    images, by_image = regions[:, 0].flatten().long()[worst_first].sort(stable=True)
    ranks = torch.arange(math.prod(shape), device=images.device)
    ranks = ranks - torch.searchsorted(images, images)
    is_kept = (ranks.scatter(0, worst_first[by_image], ranks) < most).view(shape)
    return torch.where(is_kept, labels.detach().reshape(shape), ignore_label), weights * is_kept


class Proposal(nn.Module):
    """The best regions of one image, as rows of (0, box), and perhaps their scores.

    `info` is the image's height, width and scale. `limits` are the most boxes
    before and after suppression.
    """

    def __init__(
        self,
        anchors: Sequence[Sequence[float]],
        stride: float,
        overlap: float,
        smallest: float,
        limits: Sequence[int],
        with_scores: bool = False,
    ) -> None:
        super().__init__()
        self.anchors, self.stride, self.overlap = anchors, stride, overlap
        self.smallest, self.limits, self.with_scores = smallest, limits, with_scores

    def forward(self, scores: Tensor, deltas: Tensor, info: Tensor) -> Tensor | tuple[Tensor, ...]:
        floats, (before, after) = scores.new_tensor, self.limits
        likely = scores.detach()[0, len(self.anchors) :].permute(1, 2, 0).flatten()
        steps = deltas.detach()[0].permute(1, 2, 0).reshape(-1, 4)
        shifts = cell_positions(scores).repeat(1, 1, 2) * self.stride
        boxes = move_boxes((shifts + floats(self.anchors)).reshape(-1, 4), steps)
        height, width, scale = info.detach().flatten()[:3].tolist()
        boxes = boxes.clamp(max=floats([width - 1, height - 1] * 2)).clamp(min=0)
        covered = boxes + floats([0, 0, 1, 1])  # A box includes its last pixel.
        sides = covered[:, 2:] - covered[:, :2]
        large = (sides >= self.smallest * scale).all(1).nonzero()[:, 0]
        order = large[best_first(likely[large], before)]
        kept = order[suppress(covered[order], self.overlap, most=after)]
        regions = F.pad(boxes[kept], (1, 0))
        return (regions, likely[kept, None]) if self.with_scores else regions


def multi_label_softmax_loss(
    scores: Tensor,
    labels: Tensor,
    axis: int = 1,
    ignore_label: int | None = None,
    normalization: str = "VALID",
    with_probabilities: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Each position has a row of labels, and its term is the mean over those not ignored."""
    items, positions = math.prod(scores.shape[:axis]), math.prod(scores.shape[axis + 1 :])
    logs = F.log_softmax(scores.reshape(items, scores.shape[axis], positions), 1)
    indices = labels.detach().reshape(items, positions, -1).mT.long()
    counted = torch.ones_like(indices) > 0 if ignore_label is None else indices != ignore_label
    terms = -logs.gather(1, indices * counted)
    terms.detach().clamp_(max=-math.log(SMALLEST_NORMAL))
    counts = counted.sum(1, keepdim=True)
    means = torch.where(counted, terms, 0).sum(1, keepdim=True) / counts.clamp(min=1)
    loss = normalized_sum(means, counts > 0, normalization)
    return (loss, logs.detach().exp().reshape(scores.shape)) if with_probabilities else loss


class UnscaledDropout(nn.Dropout):
    """Scales down in evaluation, where torch's scales up in training."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * (1 - self.p)


def smooth_l1_loss(found: Tensor, wanted: Tensor, *weights: Tensor, sigma: float = 1) -> Tensor:
    """The first of `weights` weighs the differences, and the second the terms."""
    inside, outside, *_ = *(weight.detach().reshape(found.shape) for weight in weights), 1, 1
    errors = (found - wanted.reshape(found.shape)) * inside
    terms = F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=sigma**-2)
    return (terms * outside).sum() / found.shape[0]
