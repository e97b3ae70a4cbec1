"""Layers that pick values or items by what a blob holds."""

import math

import torch
from torch import Tensor

from caffelike.errors import require
from caffelike.formats.blobs import Shape, describe
from caffelike.layers.base import MANY, Layer, Trait, canonical_axis, listed, register
from caffelike.layers.indices import IndexGuard


@register
class ArgMax(Layer):
    blocks = ("argmax_param",)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        [shape], param = bottoms, self.param
        if param.HasField("axis"):
            axis = canonical_axis(param.axis, shape, "argmax_param.axis")
            choices, self.shape = shape[axis], (*shape[:axis], param.top_k, *shape[axis + 1 :])
        else:
            require(shape, "the bottom is a scalar")
            choices = math.prod(shape[1:])
            self.shape = (shape[0], 1 + param.out_max_val, param.top_k) + (1,) * (len(shape) - 3)
        require(1 <= param.top_k <= choices, f"argmax_param.top_k must be from 1 to {choices}")
        return [self.shape]

    def has_gradient(self, bottom: int) -> bool:
        return False

    def forward(self, x: Tensor) -> Tensor:
        param, x = self.param, x.detach()
        if param.HasField("axis"):
            values, indices = self._largest(x, param.axis)
            return values if param.out_max_val else indices
        values, indices = self._largest(x.unsqueeze(-1).flatten(1), 1)
        return (torch.cat([indices, values], 1) if param.out_max_val else indices).reshape(
            self.shape
        )

    def _largest(self, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """Of equal values Caffe takes the last, and torch the first."""
        if self.param.top_k == 1:
            values, from_end = x.flip(axis).max(axis, keepdim=True)
        else:
            ranked = x.flip(axis).sort(dim=axis, descending=True, stable=True)
            values, from_end = (part.narrow(axis, 0, self.param.top_k) for part in ranked)
        return values, (x.shape[axis] - 1 - from_end).to(x.dtype)


@register
class BatchReindex(Layer):
    bottom_count = (2, 2)

    def configure(self) -> None:
        self.guard = IndexGuard("index", "items of the batch")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        items, indices = bottoms
        require(
            len(indices) == 1 and min(items[:1], default=0) > 0,
            f"it takes a batch and one axis of indices, but the bottoms are {listed(bottoms)}",
        )
        return [indices + items[1:]]

    def has_gradient(self, bottom: int) -> bool:
        return bottom == 0

    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.VALUES if index == 1 else None

    def forward(self, items: Tensor, indices: Tensor) -> Tensor:
        return items.index_select(0, self.guard.admit(indices.long(), len(items)))

    def verify(self) -> None:
        self.guard.verify()


@register
class Filter(Layer):
    """Keeps the items at which the last bottom is not zero. At set-up, that counts as all."""

    bottom_count, top_count = (2, MANY), (1, MANY)
    is_recordable = False

    def configure(self) -> None:
        require(
            len(self.spec.top) == len(self.spec.bottom) - 1,
            "give one top for each bottom but the last",
        )

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        *batches, selector = bottoms
        require(
            selector and math.prod(selector[1:]) == 1,
            f"the last bottom is {describe(selector)}, but must hold one value for each item",
        )
        require(
            all(batch[:1] == selector[:1] for batch in batches),
            f"the bottoms' batch sizes differ: {listed(bottoms)}",
        )
        return batches

    def has_gradient(self, bottom: int) -> bool:
        return bottom < len(self.spec.top)

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        kept = bottoms[-1].flatten().nonzero()[:, 0]
        return [batch.index_select(0, kept) for batch in bottoms[:-1]]
