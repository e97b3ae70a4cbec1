"""Pooling and normalisation."""

from typing import Any

import numpy as np

from caffelike.export.port.code import SOURCE_FORMS, Code, Var
from caffelike.export.port.syntax import Source, call, one_or_all

_DEFAULT_EPS = float(np.float32(1e-5))


@SOURCE_FORMS("Pooling")
def pooling(code: Code, layer: Any, x: Var) -> str:
    param, kind = layer.param, _kind(code, layer)
    rounds_up, has_mask = param.round_mode == param.CEIL, len(layer.spec.top) == 2
    stem = {"MAX": "MaxPool2d", "AVE": "AvgPool2d"}.get(kind)
    if stem and not has_mask and param.global_pooling:
        constructor = call(f"nn.Adaptive{stem}", 1)
    elif stem and not has_mask and _suits_torch(layer, rounds_up):
        constructor = call(
            f"nn.{stem}",
            one_or_all(layer.kernel),
            stride=(one_or_all(layer.stride), None),
            padding=(one_or_all(layer.pad), 0),
            ceil_mode=(rounds_up and max(layer.stride) > 1, False),
        )
    else:
        constructor = call(
            "CaffePool2d",
            kind,
            kernel=(layer.kernel, (0, 0)),
            stride=(layer.stride, (1, 1)),
            padding=(layer.pad, (0, 0)),
            ceil_mode=(rounds_up, True),
            return_indices=(has_mask, False),
        )
    return call(code.module(constructor, modal=not stem), x)


def _suits_torch(layer: Any, rounds_up: bool) -> bool:
    """At every input size. torch limits the padding, and never keeps an empty window."""
    return all(
        2 * pad <= kernel and (kernel >= stride or any(layer.pad) or not rounds_up)
        for kernel, stride, pad in zip(layer.kernel, layer.stride, layer.pad, strict=True)
    )


def _kind(code: Code, layer: Any) -> str:
    kind: str = layer.param.PoolMethod.Name(layer.param.pool)
    if kind == "STOCHASTIC":
        code.note("STOCHASTIC pooling draws from torch's generator, so its picks are not Caffe's.")
    return kind


@SOURCE_FORMS("SPP")
def spp(code: Code, layer: Any, x: Var) -> str:
    kind = _kind(code, layer)
    constructor = call("PyramidPool", kind, layer.param.pyramid_height)
    return call(code.module(constructor, modal=kind == "STOCHASTIC"), x)


@SOURCE_FORMS("BatchNorm")
def batch_norm(code: Code, layer: Any, x: Var) -> str:
    rank, learned = len(x.shape), sum(len(step.layer.declared) for step in code.absorbed)
    kind = {4: "nn.BatchNorm2d", 5: "nn.BatchNorm3d"}.get(rank, "nn.BatchNorm1d")
    options = {"eps": (layer.param.eps, _DEFAULT_EPS), "affine": (learned > 0, True)}
    fraction = float(str(np.float32(layer.param.moving_average_fraction)))
    momentum = Source(f"{1 - fraction:.7g}" if fraction < 1 else "None")
    module = code.module(
        call(kind, layer.channels, momentum=(momentum, "0.1"), **options),
        modal=True,
        identity=call(kind, layer.channels, **options),
        afterwards=["{}.bias = None"] * (learned == 1),
    )
    if 2 <= rank <= 5:
        return call(module, x)
    return f"{module}({x}.{'flatten(2)' if rank > 5 else 'reshape(-1, 1)'}).reshape_as({x})"


@SOURCE_FORMS("LRN")
def lrn(code: Code, layer: Any, x: Var) -> str:
    param = layer.param
    options = {"alpha": (param.alpha, None), "beta": (param.beta, None)}
    if layer.across:
        constructor = call("nn.LocalResponseNorm", param.local_size, **options, k=(param.k, 1))
    else:
        constructor = call("WithinChannelNorm", param.local_size, **options)
    return call(code.module(constructor), x)


@SOURCE_FORMS("MVN")
def mvn(code: Code, layer: Any, x: Var) -> str:
    y = Source(f"{x}[...{', None' * (4 - len(x.shape))}]" if len(x.shape) < 4 else x)
    axes = (1, 2, 3) if layer.param.across_channels else (2, 3)
    if not layer.param.normalize_variance:
        return f"{y} - {y}.mean({axes}, keepdim=True)"
    code.note("MVN has the true gradient. Caffe's is off by a term as small as `eps`.")
    return call("standardize", y, dim=(axes, None), eps=(layer.param.eps, None))
