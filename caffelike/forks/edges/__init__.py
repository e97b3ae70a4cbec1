"""HED and its heirs RCF and DSS, and the first fork of FCN, whose Crop HED took over."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from caffelike import hooks
from caffelike.errors import InputError, require
from caffelike.formats.kinds import IMAGE_DATA, KINDS, PLAIN, declare
from caffelike.formats.recognition import BVLC, Inferred, Layers, LayerSpec, declare_dialect

# The number of that field in the models which DSS's Caffe wrote.
_DSS_NORMALIZE = 17

declare(PLAIN, "AutoCrop")
declare(replace(IMAGE_DATA, source="image pairs"), "ImageLabelmapData")


def _dss(layer: LayerSpec, net: Layers) -> str | None:
    from google.protobuf.unknown_fields import UnknownFieldSet

    if layer.type != "ImageLabelmapData":
        return None
    param = layer.image_data_param
    unknown = UnknownFieldSet(param)
    is_stored = any(unknown[at].field_number == _DSS_NORMALIZE for at in range(len(unknown)))
    return "has DSS's normalize" if is_stored or param.HasField("normalize") else None


def _refuse_stray_normalize(layer: LayerSpec, net: object) -> None:
    require(
        layer.type == "ImageLabelmapData" or not layer.image_data_param.HasField("normalize"),
        f"layer {layer.name!r}: {layer.type} does not support normalize",
    )


def _is_labelmap_of_hed(layer: LayerSpec, net: Layers) -> bool:
    return layer.type == "ImageLabelmapData" and not any(_dss(other, net) for other in net)


def _rcf(layer: LayerSpec, net: Layers) -> str | None:
    if layer.type == "AutoCrop":
        return "is an AutoCrop"
    if _is_labelmap_of_hed(layer, net) and any(
        other.HasField("crop_param") or other.convolution_param.dilation for other in net
    ):
        return "is an ImageLabelmapData, in a net with fields that HED's Caffe lacks"
    return None


def _hed(layer: LayerSpec, net: Layers) -> str | None:
    return "is an ImageLabelmapData" if _is_labelmap_of_hed(layer, net) else None


def _is_undecided_crop(layer: LayerSpec, dialects: Mapping[str, str]) -> bool:
    """RCF's and DSS's Crop is BVLC's."""
    is_bare = layer.type == "Crop" and len(layer.bottom) == 2 and not layer.HasField("crop_param")
    is_open = is_bare and not layer.dialect and not KINDS["Crop"].is_plugin
    return is_open and dialects.keys().isdisjoint({BVLC, "rcf", "dss"})


def _warnings(layers: Layers, dialects: Mapping[str, str]) -> Iterator[str]:
    loss = next((layer for layer in layers if layer.type == "SigmoidCrossEntropyLoss"), None)
    if shifted := list(_shifted_crops(layers, dialects)):
        (name, offsets), more = shifted[0], f" (and {len(shifted) - 1} more)" * (len(shifted) > 1)
        hed = "--dialect hed" + (", which also balances the loss," if loss else "")
        yield (
            f"layer {name!r}{more}: this Crop has no crop_param, so it cuts at 0, as in "
            f"BVLC Caffe. The forks of HED and FCN align its bottoms, and cut at {offsets}; "
            f"choose with --dialect bvlc, {hed} or --dialect fcn"
        )
    is_guess = isinstance(dialects.get("hed"), Inferred)
    if loss and is_guess and not any(layer.type == "Crop" for layer in layers):
        yield (
            f"layer {loss.name!r}: the net could be HED's or RCF's, whose losses and "
            "labels differ, and is read as HED's; choose with --dialect hed or --dialect rcf"
        )


def _shifted_crops(layers: Layers, dialects: Mapping[str, str]) -> Iterator[tuple[str, list[int]]]:
    from caffelike.forks.edges.geometry import aligned_offsets  # It imports protobuf.

    for index, layer in enumerate(layers):
        with suppress(InputError):  # Then the forks could not run it.
            is_open = _is_undecided_crop(layer, dialects)
            if is_open and any(offsets := aligned_offsets(layer, layers[:index])):
                yield layer.name, offsets


declare_dialect("dss", "Andrew-Qibin/caffe_dss", _dss)
declare_dialect("rcf", "yun-liu/RCF", _rcf)
declare_dialect("hed", "s9xie/hed", _hed)
declare_dialect("fcn", "longjon/caffe")
hooks.FIELD_TRANSLATIONS.append(_refuse_stray_normalize)
hooks.V1_DIALECTS["Crop"] = "fcn"
hooks.UNDECIDED_TYPES["Crop"] = _is_undecided_crop
hooks.DIALECT_WARNINGS.append(_warnings)
