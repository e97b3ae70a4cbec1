"""Functions of each value, and of the values in one place of several blobs."""

from functools import reduce
from typing import Any

import numpy as np

from caffelike.errors import require
from caffelike.export.to_onnx.writer import ONNX_FORMS, Wire, Writer

_RENAMED = {"Sigmoid": "Sigmoid", "TanH": "Tanh", "AbsVal": "Abs", "BNLL": "Softplus"}


@ONNX_FORMS(*_RENAMED)
def renamed(g: Writer, layer: Any, x: Wire) -> str:
    return g.op(_RENAMED[layer.spec.type], x)


@ONNX_FORMS("ReLU")
def relu(g: Writer, layer: Any, x: Wire) -> str:
    slope = layer.param.negative_slope
    return g.op("LeakyRelu", x, alpha=slope) if slope else g.op("Relu", x)


@ONNX_FORMS("PReLU")
def prelu(g: Writer, layer: Any, x: Wire) -> str:
    return g.op("PRelu", x, *g.weights(slope=layer.blobs()[0].reshape(-1, *[1] * (x.rank - 2))))


@ONNX_FORMS("ELU")
def elu(g: Writer, layer: Any, x: Wire) -> str:
    return g.op("Elu", x, alpha=layer.param.alpha)


@ONNX_FORMS("Swish")
def swish(g: Writer, layer: Any, x: Wire) -> str:
    return g.op("Mul", x, g.op("Sigmoid", g.affine(x, layer.param.beta)))


@ONNX_FORMS("Softmax")
def softmax(g: Writer, layer: Any, x: Wire) -> str:
    return g.op("Softmax", x, axis=layer.param.axis)


@ONNX_FORMS("Dropout")
def dropout(g: Writer, layer: Any, x: Wire) -> str:
    require(
        layer.kept == 1 or not layer.in_train_phase,
        "with phase: TRAIN this Dropout is random, which an export cannot be",
    )
    return x.name if layer.in_place else g.op("Identity", x)


@ONNX_FORMS("Power")
def power(g: Writer, layer: Any, x: Wire) -> str:
    base = g.affine(x, layer.param.scale, layer.param.shift)
    return base if layer.param.power == 1 else g.op("Pow", base, layer.param.power)


@ONNX_FORMS("Exp")
def exp(g: Writer, layer: Any, x: Wire) -> str:
    return g.op("Exp", g.affine(x, layer.param.scale * layer.rate, layer.param.shift * layer.rate))


@ONNX_FORMS("Log")
def log(g: Writer, layer: Any, x: Wire) -> str:
    return g.affine(g.op("Log", g.affine(x, layer.param.scale, layer.param.shift)), 1 / layer.rate)


@ONNX_FORMS("Threshold")
def threshold(g: Writer, layer: Any, x: Wire) -> str:
    return g.cast(g.op("Greater", x, layer.param.threshold))


@ONNX_FORMS("Clip")
def clip(g: Writer, layer: Any, x: Wire) -> str:
    return g.op("Clip", x, layer.param.min, layer.param.max)


@ONNX_FORMS("Eltwise")
def eltwise(g: Writer, layer: Any, *bottoms: Wire) -> str:
    param = layer.param
    kind = {param.SUM: "Add", param.PROD: "Mul", param.MAX: "Max"}[param.operation]
    factors = layer.coefficients if kind == "Add" else [1] * len(bottoms)
    return reduce(lambda left, right: g.op(kind, left, right), map(g.affine, bottoms, factors))


@ONNX_FORMS("Scale", "Bias")
def broadcasting(g: Writer, layer: Any, x: Wire, second: Wire | None = None) -> str:
    """Caffe aligns the operand's first axis, and ONNX its last."""
    rank = len(layer.operand_shape)
    added = list(range(rank, len(layer.aligned))) if rank else []
    operands = [g.op("Unsqueeze", second, added) if added else second.name] if second else []
    for blob, tensor in zip(layer.declared, layer.blobs(), strict=True):
        operands += g.weights(**{blob.name: tensor.reshape(layer.aligned if rank else ())})
    y, kinds = x.name, ["Mul", "Add"] if layer.spec.type == "Scale" else ["Add"]
    for kind, operand in zip(kinds, operands, strict=False):
        y = g.op(kind, y, operand)
    return y


@ONNX_FORMS("Reduction")
def reduction(g: Writer, layer: Any, x: Wire) -> str:
    param = layer.param
    kind = {"SUM": "Sum", "ASUM": "L1", "SUMSQ": "SumSquare", "MEAN": "Mean"}
    name = "Reduce" + kind[param.ReductionOp.Name(param.operation)]
    return g.affine(g.reduce(name, x, range(x.rank)[param.axis :], keep=False), param.coeff)


@ONNX_FORMS("DummyData")
def constants(g: Writer, layer: Any) -> list[str]:
    """Only constant DummyData stays in a deploy net."""
    return [
        g.op("Identity", np.full(shape, filler.value, np.float32))
        for filler, shape in zip(layer.fillers, layer.shapes, strict=True)
    ]
