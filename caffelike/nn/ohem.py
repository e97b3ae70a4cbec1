"""R-FCN's online hard example mining: a loss for each region, and picking the worst."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.nn.elementwise import with_gradient_of
from caffelike.nn.losses import SMALLEST_NORMAL, by_class, softmax_loss
from caffelike.nn.shaping import with_four_axes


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
