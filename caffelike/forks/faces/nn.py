"""AMSoftmax's cosines and margins."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from caffelike.nn.elementwise import with_gradient_of
from caffelike.nn.shaping import with_four_axes

UNIT_EPS = 1e-6


def lengths_of(x: Tensor, order: int = 2) -> Tensor:
    """Of each vector along the channels, in the L1 or L2 norm."""
    if order == 1:
        return x.abs().sum(1, keepdim=True) + UNIT_EPS
    return (x.square().sum(1, keepdim=True) + UNIT_EPS).sqrt()


def to_unit(x: Tensor) -> Tensor:
    """With the epsilon of the fork's GPU code, so that a second time changes nothing."""
    return x * (x.square().sum(1, keepdim=True) + 1e-12).rsqrt()


def unit_features(
    x: Tensor, order: int = 2, with_lengths: bool = False, detach_lengths: bool = True
) -> Tensor | tuple[Tensor, Tensor]:
    x = with_four_axes(x)
    lengths = lengths_of(x, order)
    if with_lengths:
        return x / lengths, lengths.detach() if detach_lengths else lengths
    return x / lengths


def scale_vectors(x: Tensor, factors: Tensor) -> Tensor:
    """A factor for each vector along the channels."""
    return x * factors.reshape(len(x), 1, *x.shape[2:])


class UnitLinear(nn.Linear):
    """Each training pass first scales the stored rows to length 1, which no gradient sees."""

    def forward(self, x: Tensor) -> Tensor:
        rows = to_unit(self.weight.detach())
        if self.training and torch.is_grad_enabled():
            self.weight.detach().copy_(rows)
        return F.linear(x, with_gradient_of(rows, self.weight), self.bias)


class Margin(nn.Module):
    """In training, adds `bias` to each label's score wherever the sum stays positive.

    With `annealing`, which is (gamma, power, least, most), the bias moves from pass to pass.
    """

    def __init__(
        self,
        bias: float,
        annealing: tuple[float, float, float, float] | None = None,
        passes: int = 0,
        with_bias: bool = False,
    ) -> None:
        super().__init__()
        self.base, self.annealing, self.with_bias = bias, annealing, with_bias
        self.first_pass = passes
        self.carried: dict[bool, Tensor] = {}  # The number of training passes so far.

    def next_bias(self) -> float:
        if not self.annealing:
            return self.base
        gamma, power, least, most = self.annealing
        passes = self.carried.get(True, torch.tensor([0]))
        self.carried = {True: passes + 1}
        growth = (1 + gamma * (self.first_pass + passes.double())) ** power
        return float((self.base + growth - 1).clamp(least, most))

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        bias = scores.new_full((1,), self.next_bias() if self.training else 0)
        if self.training:
            rows, own = scores.flatten(1), labels.reshape(-1, 1).long()
            shifts = torch.where(rows.detach().gather(1, own) > -bias, bias, 0)
            scores = rows.scatter_add(1, own, shifts).reshape(scores.shape)
        return (scores, bias) if self.with_bias else scores
