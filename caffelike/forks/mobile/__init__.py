"""Single layers that came with MobileNet, ShuffleNet, SENet, YOLOv2 and center loss."""

from dataclasses import replace
from typing import TYPE_CHECKING

from caffelike import hooks
from caffelike.errors import require
from caffelike.formats.kinds import CONVOLUTION, LOSS, PLAIN, declare

if TYPE_CHECKING:
    from caffelike.formats.schema import LayerParameter, NetParameter

declare(PLAIN, "Axpy ReLU6 Reorg ShuffleChannel")
declare(CONVOLUTION, "ConvolutionDepthwise DepthwiseConvolution")
declare(replace(LOSS, has_weights=True), "CenterLoss")
hooks.STORED_BLOCKS["CenterLoss"] = "center_loss_param", [211]
hooks.STORED_BLOCKS["Reorg"] = "reorg_param", [149]


def _ceil_mode_as_round_mode(layer: "LayerParameter", net: "NetParameter") -> None:
    pooling = layer.pooling_param
    if pooling.HasField("ceil_mode"):
        mode = pooling.CEIL if pooling.ceil_mode else pooling.FLOOR
        require(
            pooling.round_mode == mode or not pooling.HasField("round_mode"),
            f"layer {layer.name!r}: ceil_mode and round_mode disagree",
        )
        pooling.round_mode = mode


hooks.FIELD_TRANSLATIONS.append(_ceil_mode_as_round_mode)
