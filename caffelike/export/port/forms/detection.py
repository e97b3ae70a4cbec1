"""The forks' layers that deal in boxes."""

import math
from typing import Any

from caffelike.export.fork_settings import stated_pair
from caffelike.export.port.code import SOURCE_FORMS, Code, Var
from caffelike.export.port.syntax import call
from caffelike.forks.proposal import OVERLAP, SMALLEST_SIDE


@SOURCE_FORMS("PriorBox")
def prior_box(code: Code, layer: Any, cells: Var, image: Var) -> str:
    param = layer.param
    constructor = call(
        "PriorBox",
        sizes=(layer.sizes, None),
        variances=(list(param.variance) or [0.1], None),
        offset=(param.offset, 0.5),
        clip=(param.clip, False),
        image_size=(stated_pair(param, "img_size", "img"), None),
        step=(stated_pair(param, "step", "step"), None),
    )
    return call(code.module(constructor), cells, image)


@SOURCE_FORMS("DetectionOutput")
def detection_output(code: Code, layer: Any, *bottoms: Var) -> str:
    param, nms = layer.param, layer.param.nms_param
    codings = param.DESCRIPTOR.fields_by_name["code_type"].enum_type.values_by_number
    constructor = call(
        "DetectionOutput",
        classes=(param.num_classes, None),
        coding=(codings[param.code_type].name, None),
        overlap=(nms.nms_threshold, None),
        eta=(nms.eta, 1),
        background=(param.background_label_id, 0),
        threshold=(layer.threshold, -math.inf),
        top_k=(max(nms.top_k, -1), -1),
        keep_top_k=(max(param.keep_top_k, -1), -1),
        use_variances=(not param.variance_encoded_in_target, True),
    )
    return call(code.module(constructor), *bottoms)


@SOURCE_FORMS("Proposal")
def proposal(code: Code, layer: Any, *bottoms: Var) -> str:
    constructor = call(
        "Proposal",
        anchors=(list(map(tuple, layer.anchors.tolist())), None),
        stride=(layer.stride, None),
        overlap=(OVERLAP, None),
        smallest=(SMALLEST_SIDE, None),
        limits=(layer.limits, None),
    )
    return call(code.module(constructor), *bottoms) + "[0]" * (len(layer.spec.top) == 1)


@SOURCE_FORMS("ROIPooling")
def roi_pooling(code: Code, layer: Any, *bottoms: Var) -> str:
    scale = layer.param.spatial_scale
    return call("roi_pool", *bottoms, bins=(layer.bins, None), scale=(scale, None))


@SOURCE_FORMS("PSROIPooling")
def psroi_pooling(code: Code, layer: Any, *bottoms: Var) -> str:
    bins, scale = layer.param.group_size, layer.param.spatial_scale
    return call("psroi_pool", *bottoms, bins=(bins, None), scale=(scale, None))
