"""Fast and Faster R-CNN, R-FCN and bottom-up-attention."""

from dataclasses import replace

from caffelike import hooks
from caffelike.formats.kinds import LOSS, PLAIN, declare
from caffelike.formats.recognition import Layers, LayerSpec, declare_dialect

hooks.LAYER_MODULES.append(f"{__name__}.proposal")
declare(PLAIN, "BoxAnnotatorOHEM PSROIPooling ROIPooling")
declare(LOSS, "SmoothL1Loss SoftmaxWithLossOHEM")
declare(replace(LOSS, fork_blocks=("loss_param",)), "SmoothL1LossOHEM")
hooks.STORED_BLOCKS["PSROIPooling"] = "psroi_pooling_param", [148, 149, 220]
hooks.STORED_BLOCKS["ROIPooling"] = "roi_pooling_param", [147, 204, 8266711]
hooks.STORED_BLOCKS["SmoothL1Loss"] = "smooth_l1_loss_param", [148, 150, 8266712]


def _bottom_up_attention(layer: LayerSpec, net: Layers) -> str | None:
    samples_regions = layer.python_param.layer == "ProposalTargetLayer"
    return "gives attr_labels" if samples_regions and "attr_labels" in layer.top else None


declare_dialect("bottom-up-attention", "peteanderson80/bottom-up-attention", _bottom_up_attention)
