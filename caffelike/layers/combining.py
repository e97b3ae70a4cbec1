"""Layers that join several blobs into one, or make several of one."""

from functools import reduce
from itertools import pairwise

import torch
from torch import Tensor

from caffelike.errors import require
from caffelike.formats.blobs import Shape
from caffelike.layers.base import (
    MANY,
    Found,
    Layer,
    Trait,
    axis_or_legacy,
    canonical_axis,
    listed,
    register,
)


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
        require(len(set(bottoms)) == 1, f"the bottoms' shapes differ: {listed(bottoms)}")
        return [bottoms[0]]

    @property
    def _multiplies(self) -> bool:
        """In place, Caffe's Eltwise is plainly broken, so there we keep the true gradient."""
        return self.param.operation == self.param.PROD and not self.in_place

    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.VALUES if self._multiplies else None

    def reads_top(self) -> Trait | None:
        return Trait.VALUES if self._multiplies and not self.param.stable_prod_grad else None

    def backward(self, found: Found) -> list[Tensor] | None:
        if self.param.stable_prod_grad:
            return None
        return [found.gradients[0] * found.top / bottom for bottom in found.bottoms]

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
        self.axis = axis_or_legacy(self.param, "concat_dim")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        axis = canonical_axis(self.axis, bottoms[0], "concat_param.axis")
        outlines = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in bottoms}
        require(len(outlines) == 1, f"the bottoms differ beyond axis {axis}: {listed(bottoms)}")
        length = sum(shape[axis] for shape in bottoms)
        return [(*bottoms[0][:axis], length, *bottoms[0][axis + 1 :])]

    def shares_memory(self) -> bool:
        return len(self.spec.bottom) == 1

    def lends_gradient(self) -> bool:
        return self.shares_memory()

    def forward(self, *bottoms: Tensor) -> Tensor:
        return torch.cat(bottoms, self.axis)


@register
class Slice(Layer):
    blocks = ("slice_param",)
    top_count = (1, MANY)

    def configure(self) -> None:
        self.axis = axis_or_legacy(self.param, "slice_dim")
        require(
            len(self.param.slice_point) in (0, len(self.spec.top) - 1),
            "give one slice_param.slice_point fewer than there are tops, or none",
        )

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        [shape], count = bottoms, len(self.spec.top)
        axis = canonical_axis(self.axis, shape, "slice_param.axis")
        if points := list(self.param.slice_point):
            self.lengths = [end - start for start, end in pairwise([0, *points, shape[axis]])]
            require(
                min(self.lengths[:-1]) > 0 <= self.lengths[-1],
                f"slice_param.slice_point must rise from 1 to at most {shape[axis]}",
            )
        else:
            require(shape[axis] % count == 0, f"{count} tops do not divide {shape[axis]} evenly")
            self.lengths = [shape[axis] // count] * count
        return [(*shape[:axis], length, *shape[axis + 1 :]) for length in self.lengths]

    def shares_memory(self) -> bool:
        return len(self.spec.top) == 1

    def lends_gradient(self) -> bool:
        return self.shares_memory()

    def forward(self, x: Tensor) -> list[Tensor]:
        return list(x.split(self.lengths, self.axis))


@register
class Split(Layer):
    top_count = (1, MANY)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [bottoms[0]] * len(self.spec.top)

    def shares_memory(self) -> bool:
        return True

    def forward(self, x: Tensor) -> list[Tensor]:
        return [x] * len(self.spec.top)


@register
class Silence(Layer):
    bottom_count, top_count = (1, MANY), (0, 0)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return []

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        return []
