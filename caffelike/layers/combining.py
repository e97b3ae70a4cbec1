"""Layers that join several blobs or values into one, or make several blobs of one."""

import operator
from functools import partial, reduce
from itertools import pairwise

import torch
from torch import Tensor

from caffelike.errors import require
from caffelike.formats.blobs import Shape
from caffelike.layers.base import (
    MANY,
    Content,
    Layer,
    Reads,
    SavedTensors,
    axis_or_legacy,
    canonical_axis,
)
from caffelike.layers.onnx_writer import END, Wire, Writer
from caffelike.layers.op import Op
from caffelike.nn.elementwise import largest_of, product, reduction, weighted_sum
from caffelike.nn.shaping import silence, split


class Eltwise(Layer):
    bottom_count = (2, MANY)
    runs_in_place = True
    suits_bfloat16 = True

    def configure(self) -> None:
        param, count = self.param, len(self.spec.bottom)
        require(len(param.coeff) in (0, count), "give one eltwise_param.coeff for each bottom")
        require(
            not (param.coeff and param.operation == param.PROD),
            "eltwise_param.coeff is for SUM, not PROD",
        )
        self.coefficients: list[float] = list(param.coeff) or [1] * count
        self.has_spare_top = param.operation == param.SUM
        # In place, Caffe's Eltwise is plainly broken, so there we keep the true gradient.
        if param.operation == param.PROD and not self.in_place:
            top = None if param.stable_prod_grad else Content.VALUES
            self.reads = Reads(Content.VALUES, top=top)

    def ignored_fields(self) -> list[str]:
        unused = self.param.coeff and self.param.operation == self.param.MAX
        return super().ignored_fields() + (["eltwise_param.coeff"] if unused else [])

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require(len(set(bottoms)) == 1, "the bottoms' shapes differ")
        return [bottoms[0]]

    def backward(self, saved: SavedTensors) -> list[Tensor] | None:
        if self.param.stable_prod_grad:
            return None
        return [saved.gradients[0] * saved.top / bottom for bottom in saved.bottoms]

    def lower(self, *bottoms: Shape) -> Op:
        param, is_pair = self.param, len(bottoms) == 2
        if param.operation == param.MAX:
            return Op(largest_of)
        if param.operation == param.PROD:
            return Op(operator.mul if is_pair else product)
        if is_pair and self.coefficients == [1, 1]:
            return Op(operator.add)
        return Op(weighted_sum, coefficients=tuple(param.coeff))

    def lower_for_port(self, *bottoms: Shape) -> Op:
        is_plain = self.param.operation == self.param.SUM and set(self.coefficients) == {1}
        return Op(operator.add) if is_plain else self.lower(*bottoms)

    def onnx(self, g: Writer, *bottoms: Wire) -> Wire:
        param = self.param
        kind = {param.SUM: "Add", param.PROD: "Mul", param.MAX: "Max"}[param.operation]
        factors = self.coefficients if kind == "Add" else [1] * len(bottoms)
        terms = (x * factor for x, factor in zip(bottoms, factors, strict=True))
        return reduce(partial(g.op, kind), terms)


class Concat(Layer):
    bottom_count = (1, MANY)
    suits_bfloat16 = True

    def configure(self) -> None:
        self.axis = axis_or_legacy(self.param, "concat_dim")
        self.runs_in_place = self.shares_memory = self.lends_gradient = len(self.spec.bottom) == 1

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        axis = canonical_axis(self.axis, bottoms[0], "concat_param.axis")
        outlines = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in bottoms}
        require(len(outlines) == 1, f"the bottoms differ beyond axis {axis}")
        length = sum(shape[axis] for shape in bottoms)
        return [(*bottoms[0][:axis], length, *bottoms[0][axis + 1 :])]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(torch.cat, dim=self.axis)

    def onnx(self, g: Writer, *bottoms: Wire) -> Wire:
        return g.op("Concat", *bottoms, axis=self.axis)


class Slice(Layer):
    top_count = (1, MANY)

    def configure(self) -> None:
        self.axis = axis_or_legacy(self.param, "slice_dim")
        self.runs_in_place = self.shares_memory = self.lends_gradient = len(self.spec.top) == 1
        require(
            len(self.param.slice_point) in (0, len(self.spec.top) - 1),
            "give one slice_param.slice_point fewer than there are tops, or none",
        )

    def top_shapes(self, shape: Shape) -> list[Shape]:
        axis, count = canonical_axis(self.axis, shape, "slice_param.axis"), len(self.spec.top)
        if points := list(self.param.slice_point):
            lengths = [end - start for start, end in pairwise([0, *points, shape[axis]])]
            rises = min(lengths[:-1]) > 0 <= lengths[-1]
            require(rises, f"slice_param.slice_point must rise from 1 to at most {shape[axis]}")
        else:
            require(shape[axis] % count == 0, f"{count} tops do not divide {shape[axis]} evenly")
            lengths = [shape[axis] // count] * count
        return [(*shape[:axis], length, *shape[axis + 1 :]) for length in lengths]

    def lower(self, *bottoms: Shape) -> Op:
        parts = list(self.param.slice_point) or len(self.spec.top)
        if parts == 1:
            return Op(Tensor.clone)
        return Op(Tensor.tensor_split, parts, dim=self.axis)

    def onnx(self, g: Writer, x: Wire) -> list[Wire]:
        count, length = len(self.spec.top), g.length(x, self.axis)
        if isinstance(length, int):
            lengths = [top[self.axis] for top in self.top_shapes(x.shape)]
            return g.ops("Split", count, x, lengths, axis=self.axis)
        points = self.param.slice_point or [length // count * part for part in range(1, count)]
        bounds = pairwise([0, *points, END])
        return [g.op("Slice", x, [start], [stop], [self.axis]) for start, stop in bounds]


class Split(Layer):
    top_count = (1, MANY)
    suits_bfloat16 = True
    shares_memory = True

    def lower(self, *bottoms: Shape) -> Op:
        return Op(split, len(self.spec.top))


class Silence(Layer):
    bottom_count, top_count = (1, MANY), (0, 0)

    def lower(self, *bottoms: Shape) -> Op:
        return Op(silence)


class Reduction(Layer):
    """Over all axes from `axis` on."""

    def configure(self) -> None:
        if self.param.operation in (self.param.ASUM, self.param.SUMSQ):
            self.reads = Reads(Content.VALUES)

    def top_shapes(self, shape: Shape) -> list[Shape]:
        return [shape[: canonical_axis(self.param.axis, shape, "reduction_param.axis")]]

    def lower(self, *bottoms: Shape) -> Op:
        param = self.param
        operation = param.ReductionOp.Name(param.operation)
        return Op(reduction, operation, axis=param.axis, coefficient=param.coeff)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        param = self.param
        kind = {"SUM": "Sum", "ASUM": "L1", "SUMSQ": "SumSquare", "MEAN": "Mean"}
        name = "Reduce" + kind[param.ReductionOp.Name(param.operation)]
        return g.reduce(name, x, range(x.rank)[param.axis :], keep=False) * float(param.coeff)
