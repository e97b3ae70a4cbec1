"""Single layers that came with MobileNet, ShuffleNet, SENet, YOLOv2, caffe-pro and others."""

from dataclasses import replace
from typing import Any

from caffelike import hooks
from caffelike.errors import require
from caffelike.formats.kinds import CONVOLUTION, LOSS, PLAIN, declare
from caffelike.formats.recognition import LayerSpec

declare(PLAIN, "Axpy ReLU6 Reorg ShuffleChannel")
declare(CONVOLUTION, "ConvolutionDepthwise DepthwiseConvolution")
declare(replace(LOSS, has_weights=True), "CenterLoss")
declare(replace(LOSS, predictions=2), "WeightedEuclideanLoss")
hooks.STORED_BLOCKS["CenterLoss"] = "center_loss_param", [211]
hooks.STORED_BLOCKS["Reorg"] = "reorg_param", [149]


def _ceil_mode_as_round_mode(layer: LayerSpec, net: Any) -> None:
    pooling = layer.pooling_param
    if pooling.HasField("ceil_mode"):
        mode = pooling.CEIL if pooling.ceil_mode else pooling.FLOOR
        require(
            pooling.round_mode == mode or not pooling.HasField("round_mode"),
            f"layer {layer.name!r}: ceil_mode and round_mode disagree",
        )
        pooling.round_mode = mode


def _check_new_dim(layer: LayerSpec, net: Any) -> None:
    """Other forks' layers have the same block, and would pass over the field."""
    from caffelike.formats.dialect import added_fields

    if layer.image_data_param.new_dim:
        others = added_fields(layer.transform_param)
        others += ["new_height"] if layer.image_data_param.new_height else []
        others += [] if layer.type == "ImageData" else [layer.type]
        require(not others, f"layer {layer.name!r}: new_dim does not go with {', '.join(others)}")


hooks.FIELD_TRANSLATIONS += [_ceil_mode_as_round_mode, _check_new_dim]
