"""Caffe's losses and accuracy. Labels are floats of any shape, as its blobs are."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F


def by_class(scores: Tensor, labels: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The scores as (items, classes, positions), and labels as (items, positions)."""
    scores = scores.reshape(math.prod(scores.shape[:axis]), scores.shape[axis], -1)
    return scores, labels.reshape(len(scores), -1).long()


def normalized_sum(terms: Tensor, counted: Tensor, normalization: str) -> Tensor:
    total = torch.where(counted, terms, 0).sum()
    if normalization == "VALID":
        return total / counted.sum().clamp(min=1)
    divisors = {"FULL": terms.numel(), "BATCH_SIZE": len(terms), "NONE": 1}
    return total / max(1, divisors[normalization])


def softmax_loss(
    scores: Tensor,
    labels: Tensor,
    axis: int = 1,
    ignore_label: int = -100,
    normalization: str = "VALID",
    class_weights: list[float] | None = None,
) -> Tensor:
    scores, labels = by_class(scores, labels, axis)
    terms = F.cross_entropy(scores, labels, ignore_index=ignore_label, reduction="none")
    # Caffe caps the value of each term, but not its gradient.
    capped = terms.detach().clamp(max=-math.log(torch.finfo(torch.float32).tiny))
    terms = capped + (terms - terms.detach())
    if class_weights:
        classes = labels.masked_fill(labels == ignore_label, 0)
        terms = terms * scores.new_tensor(class_weights)[classes]
    return normalized_sum(terms, labels != ignore_label, normalization)


def infogain_loss(
    scores: Tensor,
    labels: Tensor,
    gains: Tensor,
    axis: int = 1,
    ignore_label: int = -100,
    normalization: str = "VALID",
) -> Tensor:
    scores, labels = by_class(scores, labels, axis)
    counted = labels != ignore_label
    rows = gains.detach().to(scores).reshape(scores.shape[1], -1)[labels * counted]
    logs = F.log_softmax(scores, dim=1)
    logs = logs.detach().clamp(min=math.log(1e-20)) + (logs - logs.detach())
    return normalized_sum(-(rows.mT * logs).sum(1), counted, normalization)


def sigmoid_loss(
    scores: Tensor,
    targets: Tensor,
    ignore_label: int = -100,
    normalization: str = "BATCH_SIZE",
) -> Tensor:
    targets = targets.detach().reshape(scores.shape)
    terms = F.binary_cross_entropy_with_logits(scores, targets, reduction="none")
    return normalized_sum(terms, targets.long() != ignore_label, normalization)


def euclidean_loss(first: Tensor, second: Tensor) -> Tensor:
    return (first - second.reshape(first.shape)).square().sum() / (2 * len(first))


def multinomial_loss(probabilities: Tensor, labels: Tensor) -> Tensor:
    logs = probabilities.reshape(len(probabilities), -1).clamp(min=1e-20).log()
    return F.nll_loss(logs, labels.flatten().long())


def hinge_loss(scores: Tensor, labels: Tensor, power: int = 1) -> Tensor:
    """Each class against all others."""
    scores = scores.reshape(len(scores), -1)
    signs = 1 - 2 * F.one_hot(labels.flatten().long(), scores.shape[1])
    return F.relu(1 + signs * scores).pow(power).sum() / len(scores)


def contrastive_loss(
    first: Tensor, second: Tensor, alike: Tensor, margin: float, legacy: bool = False
) -> Tensor:
    gaps = (first - second.reshape(first.shape)).reshape(len(first), -1)
    squares = gaps.square().sum(1)
    if legacy:
        apart = F.relu(margin - squares)
    else:  # Caffe's gradient divides by the distance plus 1e-4.
        distances = squares.detach().sqrt()
        short = F.relu(margin - distances)
        apart = short**2 - short / (distances + 1e-4) * (squares - squares.detach())
    terms = torch.where(alike.flatten().long() != 0, squares, apart)
    return terms.sum() / (2 * len(first))


def top_k_accuracy(
    scores: Tensor, labels: Tensor, k: int = 1, axis: int = 1, ignore_label: int = -100
) -> Tensor:
    """Ties count against the label."""
    scores, labels = by_class(scores, labels, axis)
    counted = labels != ignore_label
    beaten = (scores < scores.gather(1, (labels * counted)[:, None])).sum(1)
    return normalized_sum((scores.shape[1] - beaten <= k).float(), counted, "VALID")


def per_class_accuracy(
    scores: Tensor, labels: Tensor, k: int = 1, axis: int = 1, ignore_label: int = -100
) -> Tensor:
    alone = (
        torch.where(labels.long() == label, labels, ignore_label)
        for label in range(scores.shape[axis])
    )
    return torch.stack([top_k_accuracy(scores, a, k, axis, ignore_label) for a in alone])
