"""Convolutions, dense layers, tables and recurrent layers."""

from collections.abc import Callable
from typing import Any

from caffelike.export.port.code import SOURCE_FORMS, Code, Var
from caffelike.export.port.syntax import Source, call, one_or_all


@SOURCE_FORMS("Convolution", "Deconvolution")
def convolution(code: Code, layer: Any, *bottoms: Var) -> list[str]:
    param, axes, transposed = layer.param, len(layer.kernel), layer.spec.type == "Deconvolution"
    options = {"groups": (param.group, 1), "bias": (param.bias_term, True)}
    if 1 <= axes <= 3:
        constructor = call(
            f"nn.Conv{'Transpose' * transposed}{axes}d",
            layer.channels,
            param.num_output,
            one_or_all(layer.kernel),
            stride=(one_or_all(layer.stride), 1),
            padding=(one_or_all(layer.pad), 0),
            dilation=(one_or_all(layer.dilation), 1),
            **options,
        )
    else:
        geometry = (layer.declared[0].shape, layer.stride, layer.pad, layer.dilation)
        constructor = call("ConvNd", *geometry, **options, transposed=(transposed, False))
    module = code.module(constructor)
    return [_slide(code, layer, x, lambda y: call(module, y)) for x in bottoms]


@SOURCE_FORMS("Im2col")
def im2col(code: Code, layer: Any, x: Var) -> str:
    geometry = (layer.kernel, layer.stride, layer.pad, layer.dilation)
    return _slide(code, layer, x, lambda y: call("unfold_columns", y, *geometry))


def _slide(code: Code, layer: Any, x: Var, apply: Callable[[Source], str]) -> str:
    """torch takes one batch axis."""
    axis = layer.axis
    y = Source({0: f"{x}[None]", 1: x}.get(axis, f"{x}.flatten(0, {axis - 1})"))
    if layer.spec.type != "Deconvolution" and any(layer.overhang):
        code.note("A kernel larger than its input is padded for the prototxt's input size only.")
        y = call("F.pad", y, layer.overhang)
    return apply(y) + {0: "[0]", 1: ""}.get(axis, f".unflatten(0, {x}.shape[:{axis}])")


@SOURCE_FORMS("InnerProduct")
def inner_product(code: Code, layer: Any, x: Var) -> str:
    param = layer.param
    is_shared = any(spec.name for spec in layer.spec.param[:1])
    kind = "TransposedLinear" if param.transpose and is_shared else "nn.Linear"
    module = code.module(
        call(kind, layer.inputs, param.num_output, bias=(param.bias_term, True)),
        layout="transposed" * (param.transpose and not is_shared),
    )
    axis = param.axis % len(x.shape)
    return f"{module}({x})" if axis == len(x.shape) - 1 else f"{module}({x}.flatten({axis}))"


@SOURCE_FORMS("Embed")
def embed(code: Code, layer: Any, indices: Var) -> str:
    kind = "BiasedEmbedding" if layer.param.bias_term else "nn.Embedding"
    return f"{code.module(call(kind, *layer.declared[0].shape))}({indices}.long())"


@SOURCE_FORMS("Parameter")
def parameter(code: Code, layer: Any) -> str:
    return code.module(call("nn.Parameter", call("torch.zeros", layer.declared[0].shape)))


@SOURCE_FORMS("LSTM", "RNN")
def recurrent(code: Code, layer: Any, x: Var, cont: Var, *others: Var) -> str:
    sizes = (layer.inputs, layer.width)
    module = code.module(call(f"Caffe{layer.spec.type}", *sizes, static_size=(layer.statics, 0)))
    static = others[0] if layer.has_static else None
    return call(module, x, cont, *others[layer.has_static :], static=(static, None))


@SOURCE_FORMS("LSTMUnit")
def lstm_unit(code: Code, layer: Any, *bottoms: Var) -> str:
    return call("lstm_step", *bottoms)
