"""Layers that join several blobs into one, or hand one on to several."""

from functools import reduce

import torch
from torch import Tensor

from caffelike.errors import require
from caffelike.formats.blobs import Shape, describe
from caffelike.layers.base import MANY, Layer, Trait, canonical_axis, register


@register
class Eltwise(Layer):
    blocks = ("eltwise_param",)
    bottom_count = (2, MANY)
    runs_in_place = True

    def configure(self) -> None:
        param, count = self.param, len(self.spec.bottom)
        require(len(param.coeff) in (0, count), "give one eltwise_param.coeff for each bottom")
        require(
            not (param.coeff and param.operation == param.PROD),
            "eltwise_param.coeff is for SUM, not PROD",
        )
        self.coefficients: list[float] = list(param.coeff) or [1] * count

    def ignored_fields(self) -> list[str]:
        unused = self.param.coeff and self.param.operation == self.param.MAX
        return super().ignored_fields() + (["eltwise_param.coeff"] if unused else [])

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require(len(set(bottoms)) == 1, f"the bottoms' shapes differ: {_listed(bottoms)}")
        return [bottoms[0]]

    def backward_reads(self) -> tuple[Trait | None, Trait | None]:
        if self.param.operation != self.param.PROD:
            return None, None
        return Trait.VALUES, None if self.param.stable_prod_grad else Trait.VALUES

    def forward(self, first: Tensor, *others: Tensor) -> Tensor:
        if self.param.operation == self.param.PROD:
            return reduce(torch.mul, others, first)
        if self.param.operation == self.param.MAX:
            # A tie's whole gradient goes to the second bottom, or else to the earliest.
            best = torch.where(first > others[0], first, others[0])
            for other in others[1:]:
                best = torch.where(other > best, other, best)
            return best
        total = first if self.coefficients[0] == 1 else first * self.coefficients[0]
        for other, coefficient in zip(others, self.coefficients[1:], strict=True):
            total = torch.add(total, other, alpha=coefficient)
        return total


@register
class Concat(Layer):
    blocks = ("concat_param",)
    bottom_count = (1, MANY)

    def configure(self) -> None:
        legacy = self.param.HasField("concat_dim")
        require(
            not (legacy and self.param.HasField("axis")),
            "concat_param takes axis or concat_dim, not both",
        )
        self.axis: int = self.param.concat_dim if legacy else self.param.axis

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        axis = canonical_axis(self.axis, bottoms[0], "concat_param.axis")
        outlines = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in bottoms}
        require(len(outlines) == 1, f"the bottoms differ beyond axis {axis}: {_listed(bottoms)}")
        length = sum(shape[axis] for shape in bottoms)
        return [(*bottoms[0][:axis], length, *bottoms[0][axis + 1 :])]

    def shares_memory(self) -> bool:
        return len(self.spec.bottom) == 1

    def forward(self, *bottoms: Tensor) -> Tensor:
        return torch.cat(bottoms, self.axis)


@register
class Split(Layer):
    top_count = (1, MANY)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [bottoms[0]] * len(self.spec.top)

    def shares_memory(self) -> bool:
        return True

    def forward(self, x: Tensor) -> list[Tensor]:
        return [x] * len(self.spec.top)


def _listed(shapes: tuple[Shape, ...]) -> str:
    return ", ".join(map(describe, shapes))
