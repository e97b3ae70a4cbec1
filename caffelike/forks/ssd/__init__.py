"""SSD, with RefineDet and TextBoxes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from caffelike import hooks
from caffelike.forks.signs import origins, output_count
from caffelike.forks.ssd import solver  # noqa: F401
from caffelike.formats.kinds import DATA, LEARNED, LOSS, METRIC, PLAIN, declare
from caffelike.formats.recognition import Layers, LayerSpec, declare_dialect

hooks.LAYER_MODULES += [f"{__name__}.training", f"{__name__}.data_layers"]
declare(PLAIN, "DetectionOutput Permute PriorBox")
declare(LEARNED, "Normalize")
declare(replace(LOSS, predictions=3), "MultiBoxLoss")
declare(METRIC, "DetectionEvaluate")
declare(replace(DATA, fork_blocks=("transform_param",)), "AnnotatedData")
hooks.STORED_BLOCKS["DetectionOutput"] = "detection_output_param", [204]
hooks.STORED_BLOCKS["MultiBoxLoss"] = "multibox_loss_param", [201]
hooks.STORED_BLOCKS["Normalize"] = "norm_param", [206]
hooks.STORED_BLOCKS["Permute"] = "permute_param", [202, 224]
hooks.STORED_BLOCKS["PriorBox"] = "prior_box_param", [203]


def _textboxes(layer: LayerSpec, net: Layers) -> str | None:
    if layer.type not in ("DetectionOutput", "MultiBoxLoss") or len(layer.bottom) < 3:
        return None
    shared = (
        layer.detection_output_param.share_location and layer.multibox_loss_param.share_location
    )
    offsets = sum(output_count(head) for head in origins(layer.bottom[0], net))
    boxes = sum(map(_box_count, origins(layer.bottom[2], net)))
    if shared and boxes and offsets == 2 * 4 * boxes:
        return "gets offsets for twice as many boxes as SSD's PriorBox makes"
    return None


def _box_count(layer: LayerSpec) -> int:
    param = layer.prior_box_param
    ratios = {1.0, *param.aspect_ratio, *(1 / r for r in param.aspect_ratio if r and param.flip)}
    return len({round(ratio, 5) for ratio in ratios}) * len(param.min_size) + len(param.max_size)


def _refinedet(layer: LayerSpec, net: Layers) -> str | None:
    most = {"DetectionOutput": 4, "MultiBoxLoss": 4}.get(layer.type, len(layer.bottom))
    return f"has {len(layer.bottom)} bottoms" if len(layer.bottom) > most else None


def _training_only_fields(transform: Any) -> Iterator[str]:
    """Those that only augment, and the resizing where that is to the input's size."""
    yield from ("distort_param", "expand_param", "emit_constraint")
    resize = transform.resize_param
    if resize.resize_mode == resize.WARP and not (transform.crop_size or transform.crop_h):
        yield "resize_param"


hooks.TRAINING_ONLY_FIELDS.append(_training_only_fields)
declare_dialect("textboxes", "MhLiao/TextBoxes", _textboxes)
declare_dialect("refinedet", "sfzhang15/RefineDet", _refinedet)
