"""Caffe's losses and accuracy. Labels may be floats of any shape, as its blobs are."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.nn.elementwise import with_gradient_of

# Caffe takes the logarithm of no less than these.
SMALLEST_NORMAL = 2.0**-126
SMALLEST_PROBABILITY = 1e-20


def by_class(
    scores: Tensor, labels: Tensor, axis: int, ignore_label: int | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Scores as (items, classes, positions); class indices, and which of them count, to match."""
    items, positions = math.prod(scores.shape[:axis]), math.prod(scores.shape[axis + 1 :])
    scores = scores.reshape(items, scores.shape[axis], positions)
    indices = labels.detach().reshape(items, 1, positions).long()
    if ignore_label is None:
        return scores, indices, None
    counted = indices != ignore_label
    return scores, indices * counted, counted


def normalized_sum(terms: Tensor, counted: Tensor | None, normalization: str) -> Tensor:
    if counted is not None:
        terms = torch.where(counted, terms, 0)
        if normalization == "VALID":
            return terms.sum() / counted.sum().clamp(min=1)
    divisor = {"BATCH_SIZE": terms.shape[0], "NONE": 1}.get(normalization, terms.numel())
    return terms.sum() / max(1, divisor)


def softmax_loss(
    scores: Tensor,
    labels: Tensor,
    gains: Tensor | None = None,
    axis: int = 1,
    ignore_label: int | None = None,
    normalization: str = "VALID",
    class_weights: Tensor | None = None,
    with_probabilities: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The value of each term is capped, but its gradient is not."""
    arranged, indices, counted = by_class(scores, labels, axis, ignore_label)
    # torch is several times faster along the last axis.
    is_flat = arranged.shape[2] == 1
    logs = F.log_softmax(arranged.mT, 2).mT if is_flat else F.log_softmax(arranged, 1)
    if gains is None:
        terms = -logs.gather(1, indices)
        terms.detach().clamp_(max=-math.log(SMALLEST_NORMAL))
    else:  # As in InfogainLoss, a label's row says how much each class counts.
        rows = gains.detach().to(logs).reshape(logs.shape[1], -1)[indices[:, 0]]
        capped = logs.clone()
        capped.detach().clamp_(min=math.log(SMALLEST_PROBABILITY))
        terms = -(rows.mT * capped).sum(1, keepdim=True)
    if class_weights is not None:
        terms = terms * class_weights.to(terms)[indices]
    loss = normalized_sum(terms, counted, normalization)
    return (loss, logs.detach().exp().reshape(scores.shape)) if with_probabilities else loss


def sigmoid_loss(
    scores: Tensor,
    targets: Tensor,
    ignore_label: int | None = None,
    normalization: str = "BATCH_SIZE",
) -> Tensor:
    targets = targets.detach().reshape(scores.shape)
    terms = F.binary_cross_entropy_with_logits(scores, targets, reduction="none")
    counted = None if ignore_label is None else targets.long() != ignore_label
    return normalized_sum(terms, counted, normalization)


def euclidean_loss(first: Tensor, second: Tensor) -> Tensor:
    return F.mse_loss(first, second.reshape(first.shape), reduction="sum") / (2 * first.shape[0])


def as_rows(x: Tensor) -> Tensor:
    return x.unsqueeze(-1).flatten(1)


def multinomial_loss(probabilities: Tensor, labels: Tensor) -> Tensor:
    chosen = as_rows(probabilities).gather(1, labels.reshape(-1, 1).long())
    floored = with_gradient_of(chosen.clamp(min=SMALLEST_PROBABILITY), chosen)
    return -floored.log().sum() / chosen.shape[0]


def hinge_loss(scores: Tensor, labels: Tensor, squared: bool = False) -> Tensor:
    """Each class against all others."""
    rows = as_rows(scores)
    signs = torch.ones_like(rows).scatter_(1, labels.reshape(-1, 1).long(), -1)
    shortfalls = F.relu(1 + rows * signs)
    return (shortfalls.square() if squared else shortfalls).sum() / rows.shape[0]


def contrastive_loss(
    first: Tensor, second: Tensor, alike: Tensor, margin: float, legacy: bool = False
) -> Tensor:
    squares = as_rows(first - second.reshape(first.shape)).square().sum(1)
    if legacy:
        apart = F.relu(margin - squares)
    else:  # Caffe's gradient divides by the distance plus 1e-4.
        distances = squares.clamp(min=torch.finfo(squares.dtype).tiny).sqrt()
        gaps = F.relu(margin - distances)
        slopes = -gaps / (distances + 1e-4)
        # The mean of the slopes at both ends makes the second derivative right too.
        change = (slopes.detach() + slopes) / 2 * (squares - squares.detach())
        apart = with_gradient_of(gaps.square(), change)
    return torch.where(alike.flatten().long() != 0, squares, apart).sum() / (2 * first.shape[0])


def top_k_accuracy(
    scores: Tensor,
    labels: Tensor,
    k: int = 1,
    axis: int = 1,
    ignore_label: int | None = None,
    per_class: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Ties count against the label, and so does NaN."""
    arranged, indices, counted = by_class(scores.detach(), labels, axis, ignore_label)
    classes = arranged.shape[1]
    beaten = (arranged < arranged.gather(1, indices)).sum(1, keepdim=True)
    trials = torch.ones_like(indices) if counted is None else counted.long()
    hits = (classes - beaten <= k) * trials
    overall = hits.sum().to(scores.dtype) / trials.sum().clamp(min=1)
    if not per_class:
        return overall
    class_hits, class_trials = (
        indices.new_zeros(classes).index_add_(0, indices.flatten(), tally.flatten())
        for tally in (hits, trials)
    )
    return overall, class_hits.to(scores.dtype) / class_trials.clamp(min=1)
