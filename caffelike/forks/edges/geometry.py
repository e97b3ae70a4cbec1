"""Where one blob of a net lies over another, from the layers' kernels, strides and pads."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from caffelike.errors import require
from caffelike.formats.schema import LayerParameter

_WINDOWS = {"Convolution", "ConvolutionDepthwise", "DepthwiseConvolution", "Im2col"}
# These change or lose the places in a plane, in a way that no stride and shift describes.
_SCRAMBLING = {
    *("Flatten", "InnerProduct", "Interp", "Permute", "Reorg", "Reshape", "SPP", "Upsample"),
}


def aligned_offsets(crop: LayerParameter, earlier: Sequence[LayerParameter]) -> list[int]:
    """The row and column of a layer's first bottom that lie over the corner of its second."""
    first, second = (_lineage(blob, earlier) for blob in crop.bottom[:2])
    common = next((blob for blob in second if blob in first), None)
    require(common, "its bottoms cannot be aligned, since they do not stem from one blob")
    offsets = []
    for side in "hw":
        (step, start), (other_step, other_start) = (
            _places(lineage[str(common)], side) for lineage in (first, second)
        )
        require(
            step == other_step,
            f"its bottoms cannot be aligned, since their scales differ by {other_step / step}",
        )
        offset = (other_start - start) / step
        require(
            offset >= 0 and offset.denominator == 1,
            f"aligning its bottoms needs a crop at {float(offset):g}; change the padding",
        )
        offsets.append(int(offset))
    return offsets


def _lineage(blob: str, layers: Sequence[LayerParameter]) -> dict[str, list[LayerParameter]]:
    """A blob and its ancestors by first bottoms, each with the layers that lead from it."""
    lineage: dict[str, list[LayerParameter]] = {blob: []}
    for layer in reversed(layers):
        if blob in layer.top and layer.bottom and blob not in layer.bottom:
            blob, lineage[layer.bottom[0]] = layer.bottom[0], [layer, *lineage[blob]]
    return lineage


def _places(layers: Sequence[LayerParameter], side: str) -> tuple[Fraction, Fraction]:
    """Place x of the last layer's top lies over place step * x + start of the first's bottom."""
    step, start = Fraction(1), Fraction(0)
    for layer in layers:
        stride, shift = _map_back(layer, side)
        step, start = step * stride, start + step * shift
    return step, start


def _map_back(layer: LayerParameter, side: str) -> tuple[Fraction, Fraction]:
    require(
        layer.type not in _SCRAMBLING,
        f"its bottoms cannot be aligned through the {layer.type} {layer.name!r}",
    )
    if layer.type in ("Crop", "AutoCrop"):
        offsets = list(layer.crop_param.offset) or [0]
        is_cut = layer.crop_param.axis % 4 <= (2 if side == "h" else 3)
        return Fraction(1), Fraction(offsets[-2:][-(side == "w")] if is_cut else 0)
    if layer.type not in (*_WINDOWS, "Deconvolution", "Pooling"):
        return Fraction(1), Fraction(0)
    param = layer.pooling_param if layer.type == "Pooling" else layer.convolution_param
    kernel, stride = _length(param, "kernel_size", side, 1), _length(param, "stride", side, 1)
    require(stride, f"the stride of {layer.name!r} must be positive")
    reach = Fraction((kernel - 1) * _length(param, "dilation", side, 1), 2)
    middle = reach - _length(param, "pad", side, 0)
    if layer.type == "Deconvolution":
        return Fraction(1, stride), -middle / stride
    return Fraction(stride), middle


def _length(param: Any, field: str, side: str, default: int) -> int:
    sided = f"{field.removesuffix('_size')}_{side}"
    if hasattr(param, sided) and param.HasField(sided):
        return int(getattr(param, sided))
    value = getattr(param, field, default)
    values = [value] if isinstance(value, int) else list(value) or [default]
    return int(values[-(side == "w")])
