"""What HED, RCF and bottom-up-attention put in the place of Caffe's own losses."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.nn.elementwise import with_gradient_of
from caffelike.nn.losses import SMALLEST_NORMAL, as_rows, normalized_sum


def balanced_sigmoid_loss(
    scores: Tensor, targets: Tensor, negative_weight: float = 1, pulls_others: bool = False
) -> Tensor:
    """In each item, the ones count by the share of zeros, and the zeros by the share of ones.

    Other targets add nothing to the loss. With `pulls_others` they still get a whole gradient.
    """
    rows = as_rows(scores)
    targets = targets.detach().reshape(rows.shape)
    ones, zeros = (targets == 1).to(rows.dtype), (targets == 0).to(rows.dtype)
    positives, negatives = ones.sum(1, keepdim=True), zeros.sum(1, keepdim=True)
    counted = (positives + negatives).clamp(min=1)
    weights = ones * (negatives / counted) + zeros * (negative_weight * positives / counted)
    terms = F.binary_cross_entropy_with_logits(rows, targets, reduction="none")
    loss = (terms * weights).sum()
    if pulls_others:
        loss = with_gradient_of(loss, loss + (terms * (1 - ones - zeros)).sum())
    return loss / rows.shape[0]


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
