"""The batch normalisation of SegNet, PSPNet, NVCaffe and Intel's Caffe."""

from typing import Any

from caffelike import hooks
from caffelike.formats.kinds import LEARNED, declare
from caffelike.formats.recognition import LayerSpec

declare(LEARNED, "BN")
hooks.STORED_BLOCKS["BN"] = "bn_param", [45]


def _inherit_stats_batch_size(layer: LayerSpec, net: Any) -> None:
    if net.bn_stats_batch_size and layer.type == "BatchNorm":
        param = layer.batch_norm_param
        param.stats_batch_size = param.stats_batch_size or net.bn_stats_batch_size


hooks.FIELD_TRANSLATIONS.append(_inherit_stats_batch_size)
