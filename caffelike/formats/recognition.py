"""The forks that keep a type's name and change its meaning, and the signs that show each.

What a type means in a dialect is said in that type's file, by `register_variant`.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from typing import TYPE_CHECKING, NamedTuple

from caffelike.errors import require_choice

if TYPE_CHECKING:  # The command line reads the names, and must start quickly.
    from caffelike.formats.schema import LayerParameter, NetParameter

Layers = Sequence["LayerParameter"]

BVLC = "bvlc"
VARIABLE = "CAFFELIKE_DIALECT"
_chosen: ContextVar[str | None] = ContextVar("dialect", default=None)


class Dialect(NamedTuple):
    fork: str
    # What about a layer, among those of its net, only this fork runs.
    sign: Callable[["LayerParameter", Layers], str | None]


def _rcf(layer: "LayerParameter", net: Layers) -> str | None:
    if layer.type == "AutoCrop":
        return "is an AutoCrop"
    if layer.type == "ImageLabelmapData" and any(
        other.HasField("crop_param") or other.convolution_param.dilation for other in net
    ):
        return "is an ImageLabelmapData, in a net with fields that HED's Caffe lacks"
    return None


def _hed(layer: "LayerParameter", net: Layers) -> str | None:
    return "is an ImageLabelmapData" if layer.type == "ImageLabelmapData" else None


def _textboxes(layer: "LayerParameter", net: Layers) -> str | None:
    if layer.type not in ("DetectionOutput", "MultiBoxLoss") or len(layer.bottom) < 3:
        return None
    shared = (
        layer.detection_output_param.share_location and layer.multibox_loss_param.share_location
    )
    offsets = sum(_outputs(head) for head in _origins(layer.bottom[0], net))
    boxes = sum(map(_box_count, _origins(layer.bottom[2], net)))
    if shared and boxes and offsets == 2 * 4 * boxes:
        return "gets offsets for twice as many boxes as SSD's PriorBox makes"
    return None


def _box_count(layer: "LayerParameter") -> int:
    param = layer.prior_box_param
    ratios = {1.0, *param.aspect_ratio, *(1 / r for r in param.aspect_ratio if r and param.flip)}
    return len({round(ratio, 5) for ratio in ratios}) * len(param.min_size) + len(param.max_size)


def _outputs(layer: "LayerParameter") -> int:
    return int(layer.convolution_param.num_output or layer.inner_product_param.num_output)


def _origins(blob: str, net: Layers) -> Iterator["LayerParameter"]:
    """The layers that make a blob's values, before they are rearranged and joined."""
    writers = {top: layer for layer in reversed(net) for top in layer.top}
    waiting = [blob]
    while waiting:
        if (layer := writers.pop(waiting.pop(), None)) is None:
            continue
        if layer.type in ("Concat", "Flatten", "Permute", "Reshape"):
            waiting += layer.bottom
        else:
            yield layer


def _refinedet(layer: "LayerParameter", net: Layers) -> str | None:
    most = {"DetectionOutput": 4, "MultiBoxLoss": 4}.get(layer.type, len(layer.bottom))
    return f"has {len(layer.bottom)} bottoms" if len(layer.bottom) > most else None


def _darknet(layer: "LayerParameter", net: Layers) -> str | None:
    is_nearest = layer.type == "Upsample" and len(layer.bottom) == 1
    return "is an Upsample without a mask" if is_nearest else None


def _posenet(layer: "LayerParameter", net: Layers) -> str | None:
    if layer.type != "Data" or len(layer.top) != 2:
        return None
    for reader in (other for other in net if layer.top[1] in other.bottom):
        param = reader.slice_param
        axis = param.slice_dim if param.HasField("slice_dim") else param.axis
        if reader.type == "Slice" and axis == 1 and len(reader.top) > 1:
            return f"has labels that {reader.name!r} slices into columns"
        if reader.type == "EuclideanLoss":
            sides = (side for blob in reader.bottom for side in _origins(blob, net))
            if (count := max(map(_outputs, sides), default=0)) > 1:
                return f"has labels that {reader.name!r} compares with {count} values each"
    return None


def _bottom_up_attention(layer: "LayerParameter", net: Layers) -> str | None:
    samples_regions = layer.python_param.layer == "ProposalTargetLayer"
    return "gives attr_labels" if samples_regions and "attr_labels" in layer.top else None


def _amsoftmax(layer: "LayerParameter", net: Layers) -> str | None:
    if layer.inner_product_param.normalize or layer.HasField("normalize_param"):
        return "normalizes as only this fork does"
    return f"is a {layer.type}" if layer.type in ("Flip", "LabelSpecificAdd") else None


# Of two that change the same type, the first wins.
DIALECTS = {
    "rcf": Dialect("yun-liu/RCF", _rcf),
    "hed": Dialect("s9xie/hed", _hed),
    "fcn": Dialect("longjon/caffe", lambda layer, net: None),
    "textboxes": Dialect("MhLiao/TextBoxes", _textboxes),
    "refinedet": Dialect("sfzhang15/RefineDet", _refinedet),
    "darknet": Dialect("conversions from darknet", _darknet),
    "amsoftmax": Dialect("happynear/caffe-windows", _amsoftmax),
    "posenet": Dialect("alexgkendall/caffe-posenet", _posenet),
    "bottom-up-attention": Dialect("peteanderson80/bottom-up-attention", _bottom_up_attention),
}
NAMES = [BVLC, *DIALECTS]


def recognise(net: Layers) -> dict[str, str]:
    """The dialects that the layers show, each with its reason. A stated one comes first."""
    found: dict[str, str] = {}
    for layer in net:
        if layer.dialect:
            require_choice(f"layer {layer.name!r}: dialect", layer.dialect, NAMES)
            found.setdefault(layer.dialect, f"layer {layer.name!r} says so")
    for name, dialect in DIALECTS.items():
        for layer in net:
            if name not in found and (sign := dialect.sign(layer, net)):
                found[name] = f"layer {layer.name!r} {sign}"
    return found


def without_needless_marks(net: "NetParameter") -> "NetParameter":
    """A net that shows its dialect anyway is written without our field, which no Caffe parses."""
    if not any(layer.dialect for layer in net.layer):
        return net
    bare = deepcopy(net)
    for layer in bare.layer:
        layer.ClearField("dialect")
    shown = next(iter(recognise(bare.layer)), BVLC)
    for marked, layer in zip(net.layer, bare.layer, strict=True):
        # A Crop with its offsets written out means the same in every dialect.
        if marked.dialect not in ("", shown) and not layer.HasField("crop_param"):
            layer.dialect = marked.dialect
    return bare


def chosen_dialect() -> str | None:
    """The user's choice. The variable reaches shims, scripts and their child processes."""
    if name := _chosen.get():
        return name
    if name := os.environ.get(VARIABLE):
        require_choice(VARIABLE, name, NAMES)
    return name or None


@contextmanager
def choosing_dialect(name: str | None) -> Iterator[None]:
    if name is not None:
        require_choice("dialect", name, NAMES)
    token = _chosen.set(name or _chosen.get())
    try:
        yield
    finally:
        _chosen.reset(token)
