"""A Euclidean loss with a weight for each squared difference."""

from torch import Tensor


def weighted_euclidean_loss(first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
    squares = (first.flatten() - second.flatten()).square()
    return (weights.detach().flatten() * squares).sum() / (2 * first.shape[0])
