"""HED's and RCF's class-balanced loss."""

from torch import Tensor
from torch.nn import functional as F

from caffelike.nn.elementwise import with_gradient_of
from caffelike.nn.losses import as_rows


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
