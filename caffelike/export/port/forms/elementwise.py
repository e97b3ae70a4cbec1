"""Functions of each value, and of the values in one place of several blobs."""

from functools import reduce
from typing import Any

from caffelike.export.port.code import SOURCE_FORMS, Code, Var
from caffelike.export.port.syntax import call, literal

_FUNCTIONS = {
    "Sigmoid": "torch.sigmoid",
    "TanH": "torch.tanh",
    "AbsVal": "torch.abs",
    "BNLL": "F.softplus",
}


@SOURCE_FORMS(*_FUNCTIONS)
def function(code: Code, layer: Any, x: Var) -> str:
    return call(_FUNCTIONS[layer.spec.type], x)


@SOURCE_FORMS("ReLU")
def relu(code: Code, layer: Any, x: Var) -> str:
    slope = layer.param.negative_slope
    return call("F.leaky_relu", x, slope) if slope else call("F.relu", x)


@SOURCE_FORMS("PReLU")
def prelu(code: Code, layer: Any, x: Var) -> str:
    return call(code.module(call("nn.PReLU", *layer.declared[0].shape), layout="flat"), x)


@SOURCE_FORMS("ELU")
def elu(code: Code, layer: Any, x: Var) -> str:
    return call("F.elu", x, alpha=(layer.param.alpha, 1))


@SOURCE_FORMS("Swish")
def swish(code: Code, layer: Any, x: Var) -> str:
    beta = layer.param.beta
    return call("F.silu", x) if beta == 1 else f"{x} * torch.sigmoid({_times(beta, x)})"


@SOURCE_FORMS("Softmax")
def softmax(code: Code, layer: Any, x: Var) -> str:
    return f"F.softmax({x}, dim={layer.param.axis})"


@SOURCE_FORMS("Dropout")
def dropout(code: Code, layer: Any, x: Var) -> str:
    if layer.kept < 1:
        code.note("Dropout draws its masks from torch's generator, so they are not Caffe's.")
    return call(code.module(call("nn.Dropout", layer.param.dropout_ratio), modal=True), x)


def _times(factor: float, term: str) -> str:
    return f"{'-' * (factor < 0)}{term}" if abs(factor) == 1 else f"{literal(factor)} * {term}"


def _sum(terms: list[str]) -> str:
    return " + ".join(terms).replace("+ -", "- ")


def _shifted(param: Any, x: Var) -> str:
    return _sum([_times(param.scale, x), *[literal(param.shift)] * (param.shift != 0)])


@SOURCE_FORMS("Power")
def power(code: Code, layer: Any, x: Var) -> str:
    base = _shifted(layer.param, x)
    return base if layer.param.power == 1 else f"torch.pow({base}, {literal(layer.param.power)})"


@SOURCE_FORMS("Exp")
def exp(code: Code, layer: Any, x: Var) -> str:
    base, exponent = layer.param.base, _shifted(layer.param, x)
    return f"torch.exp({exponent})" if base == -1 else f"torch.pow({literal(base)}, {exponent})"


@SOURCE_FORMS("Log")
def log(code: Code, layer: Any, x: Var) -> str:
    natural = f"torch.log({_shifted(layer.param, x)})"
    return (
        natural if layer.param.base == -1 else f"{natural} / {call('math.log', layer.param.base)}"
    )


@SOURCE_FORMS("Threshold")
def threshold(code: Code, layer: Any, x: Var) -> str:
    return f"{x}.gt({literal(layer.param.threshold)}).float()"


@SOURCE_FORMS("Clip")
def clip(code: Code, layer: Any, x: Var) -> str:
    return call("clip_between", x, layer.param.min, layer.param.max)


@SOURCE_FORMS("Eltwise")
def eltwise(code: Code, layer: Any, *bottoms: Var) -> str:
    param = layer.param
    if param.operation == param.MAX:
        code.note("Where a maximum's operands tie, torch splits the gradient; Caffe picks one.")
        return reduce(lambda left, right: f"torch.maximum({left}, {right})", map(str, bottoms))
    if param.operation == param.PROD:
        return " * ".join(bottoms)
    return _sum(list(map(_times, layer.coefficients, bottoms)))


@SOURCE_FORMS("Scale", "Bias")
def broadcasting(code: Code, layer: Any, x: Var, second: Var | None = None) -> str:
    shape, kind = layer.operand_shape, layer.spec.type
    size = shape[0] if len(shape) == 1 else shape
    axis = layer.param.axis % len(x.shape) if shape else 0
    if second is None:
        biased = kind == "Scale" and layer.param.bias_term
        return call(code.module(call(kind, size, axis=(axis, 1), bias=(biased, False))), x)
    added = len(layer.aligned) - len(shape) if shape else 0
    operand = f"{second}[...{', None' * added}]" if added else second
    y = f"{x} {'*' if kind == 'Scale' else '+'} {operand}"
    return f"{code.module(call('Bias', size, axis=(axis, 1)))}({y})" if layer.declared else y


@SOURCE_FORMS("Reduction")
def reduction(code: Code, layer: Any, x: Var) -> str:
    param = layer.param
    methods = {"SUM": "sum", "ASUM": "abs().sum", "SUMSQ": "square().sum", "MEAN": "mean"}
    method = methods[param.ReductionOp.Name(param.operation)]
    return _times(param.coeff, f"{x}.flatten({param.axis}).{method}(-1)")


@SOURCE_FORMS("DummyData")
def constants(code: Code, layer: Any) -> list[str]:
    """DummyData that is not constant is one of the net's inputs."""
    return [
        call(code.module(call("Constant", shape, filler.value)))
        for filler, shape in zip(layer.fillers, layer.shapes, strict=True)
    ]
