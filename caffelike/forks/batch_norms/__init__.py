"""The batch normalisation of SegNet, PSPNet, NVCaffe and Intel's Caffe."""

from typing import TYPE_CHECKING

from caffelike import hooks
from caffelike.formats.kinds import LEARNED, declare

if TYPE_CHECKING:
    from caffelike.formats.schema import LayerParameter, NetParameter

declare(LEARNED, "BN")
hooks.STORED_BLOCKS["BN"] = "bn_param", [45]


def _inherit_stats_batch_size(layer: "LayerParameter", net: "NetParameter") -> None:
    if net.bn_stats_batch_size and layer.type == "BatchNorm":
        param = layer.batch_norm_param
        param.stats_batch_size = param.stats_batch_size or net.bn_stats_batch_size


hooks.FIELD_TRANSLATIONS.append(_inherit_stats_batch_size)
