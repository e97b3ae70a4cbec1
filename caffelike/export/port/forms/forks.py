"""The forks' layers, but for those that deal in boxes."""

from typing import Any

from caffelike.errors import require
from caffelike.export.plan import measures_batches
from caffelike.export.port.code import SOURCE_FORMS, Code, Var
from caffelike.export.port.forms.elementwise import dropout
from caffelike.export.port.forms.spatial import batch_norm
from caffelike.export.port.forms.weighted import convolution
from caffelike.export.port.syntax import Source, call, literal
from caffelike.export.project import MODEL_ALONE

SOURCE_FORMS("ConvolutionDepthwise", "DepthwiseConvolution")(convolution)


@SOURCE_FORMS("Permute")
def permute(code: Code, layer: Any, x: Var) -> str:
    return call(f"{x}.permute", *layer.order)


@SOURCE_FORMS("Normalize")
def normalize(code: Code, layer: Any, x: Var) -> str:
    options = {"dim": (tuple(layer.axes), None), "eps": (layer.param.eps, None)}
    return call(code.module(call("Normalize", layer.declared[0].shape, **options)), x)


@SOURCE_FORMS("ReLU6")
def relu6(code: Code, layer: Any, x: Var) -> str:
    slope, positive = layer.param.negative_slope, call("F.relu6", x)
    return f"torch.where({x} > 0, {positive}, {literal(slope)} * {x})" if slope else positive


@SOURCE_FORMS("ShuffleChannel")
def shuffle_channel(code: Code, layer: Any, x: Var) -> str:
    return call("shuffle_channels", x, groups=(layer.param.group, None))


@SOURCE_FORMS("Axpy")
def axpy(code: Code, layer: Any, a: Var, x: Var, y: Var) -> str:
    factors = a if len(a.shape) == 4 else f"{a}.flatten(1)[..., None, None]"
    return f"{factors} * {x} + {y}"


@SOURCE_FORMS("Reorg")
def reorg(code: Code, layer: Any, x: Var) -> str:
    return call("reorg", x, stride=(layer.param.stride, None), reverse=(layer.param.reverse, False))


@SOURCE_FORMS("ForkDropout")
def fork_dropout(code: Code, layer: Any, x: Var) -> str:
    y = dropout(code, layer, x)
    return y if layer.param.scale_train else f"{y} * {literal(layer.kept)}"


@SOURCE_FORMS("Upsample")
def upsample(code: Code, layer: Any, values: Var, mask: Var) -> str:
    param = layer.param
    sides = [(2, param.scale_h, param.pad_out_h), (3, param.scale_w, param.pad_out_w)]
    scaled = tuple(
        Source(f"{mask}.shape[{axis}] * {scale or param.scale}" + " - 1" * pad)
        for axis, scale, pad in sides
    )
    return call("unpool", values, mask, layer.sizes if param.upsample_h else scaled)


@SOURCE_FORMS("Interp")
def interp(code: Code, layer: Any, x: Var, pattern: Var | None = None) -> str:
    param = layer.param
    window = f"{-param.pad_beg or ''}:{param.pad_end or ''}"
    y = x if window == ":" else Source(f"{x}[..., {window}, {window}]")
    if pattern is None and layer.goes_by_factor:
        return call("zoomed", y, zoom=(param.zoom_factor, 1), shrink=(param.shrink_factor, 1))
    size = Source(f"{pattern}.shape[2:]") if pattern else layer.sizes
    return call("F.interpolate", y, size, mode=("bilinear", None), align_corners=(True, None))


@SOURCE_FORMS("GroupedBatchNorm")
def grouped_batch_norm(code: Code, layer: Any, x: Var) -> str:
    require(
        not measures_batches(layer),
        f"a port cannot take statistics in groups of stats_batch_size; {MODEL_ALONE}",
    )
    return batch_norm(code, layer, x)


@SOURCE_FORMS("NVBatchNorm", "RunningBN")
def running_norm(code: Code, layer: Any, x: Var) -> str:
    is_pspnets, param = layer.spec.type == "BN", layer.param
    kind, shape = "RunningNorm" if is_pspnets else "NVCaffeNorm", layer.declared[0].shape
    decay = param.momentum if is_pspnets else param.moving_average_fraction
    module = code.module(
        call(kind, shape, eps=(layer.eps, None), decay=(decay, None)),
        modal=True,
        identity=call(kind, shape, layer.eps),
    )
    return call(module, x)


@SOURCE_FORMS("BN")
def segnet_norm(code: Code, layer: Any, x: Var) -> str:
    y = Source(f"{x}[...{', None' * (4 - len(x.shape))}]" if len(x.shape) < 4 else x)
    shape = layer.declared[0].shape
    if layer.param.bn_mode == layer.param.INFERENCE:
        return call(code.module(call("Scale", shape, axis=(0, 1), bias=(True, False))), y)
    return call(code.module(call("SegNetNorm", shape[1])), y)


@SOURCE_FORMS("SmoothL1Loss")
def smooth_l1_loss(code: Code, layer: Any, *bottoms: Var) -> str:
    return call("smooth_l1_loss", *bottoms, sigma=(layer.param.sigma, 1))


@SOURCE_FORMS("CenterLoss")
def center_loss(code: Code, layer: Any, x: Var, labels: Var) -> str:
    return call(code.module(call("CenterLoss", *layer.declared[0].shape)), x, labels)
