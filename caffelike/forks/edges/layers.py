"""HED's and RCF's crops, losses and data layers."""

from collections.abc import Sequence

from caffelike.forks.edges.geometry import aligned_offsets
from caffelike.forks.edges.nn import balanced_sigmoid_loss
from caffelike.forks.segmentation.data_layers import LabelMapData
from caffelike.formats.blobs import Shape
from caffelike.formats.schema import LayerParameter
from caffelike.layers.base import register_variant
from caffelike.layers.losses import SigmoidCrossEntropyLoss
from caffelike.layers.op import Op
from caffelike.layers.shaping import Crop


@register_variant("Crop", dialect="hed")
@register_variant("Crop", dialect="fcn")
class AlignedCrop(Crop):
    """Without crop_param, it cuts out the part that lies over its second bottom."""

    @staticmethod
    def spell_out(spec: LayerParameter, earlier: Sequence[LayerParameter]) -> None:
        if len(spec.bottom) == 2 and not spec.HasField("crop_param"):
            spec.crop_param.offset[:] = aligned_offsets(spec, earlier)


@register_variant("SigmoidCrossEntropyLoss", dialect="hed")
class HEDLoss(SigmoidCrossEntropyLoss):
    """Weighs edges and the rest alike, however few the edges are."""

    blocks = ()  # type: ignore[assignment]
    gradient_note = "HED gives a gradient, but no loss, to targets other than 0 and 1"

    def lower(self, *bottoms: Shape) -> Op:
        return Op(balanced_sigmoid_loss, pulls_others=True)


@register_variant("SigmoidCrossEntropyLoss", dialect="rcf")
class RCFLoss(SigmoidCrossEntropyLoss):
    """Balanced too. It ignores the label 2, which marks where the annotators disagree."""

    blocks = ()  # type: ignore[assignment]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(balanced_sigmoid_loss, negative_weight=1.1)


class AutoCrop(AlignedCrop):
    """RCF's name for HED's Crop."""


class ImageLabelmapData(LabelMapData):
    """HED's. The label maps have the share of annotators who drew an edge, from 0 to 255."""

    size_line = "image_labelmap_data_layer.cpp:107"
    transform_type = "HedTransform"


@register_variant("ImageLabelmapData", dialect="rcf")
class RcfLabelmapData(ImageLabelmapData):
    transform_type = "RcfTransform"


@register_variant("ImageLabelmapData", lambda spec: spec.image_data_param.HasField("normalize"))
@register_variant("ImageLabelmapData", dialect="dss")
class DssLabelmapData(ImageLabelmapData):
    transform_type = "DssTransform"
