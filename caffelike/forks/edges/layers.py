"""HED's and RCF's crops, losses and data layers."""

from collections.abc import Sequence

import numpy as np

from caffelike.data import Image
from caffelike.forks.edges.geometry import aligned_offsets
from caffelike.forks.edges.nn import balanced_sigmoid_loss
from caffelike.forks.segmentation.data_layers import LabelMapData, Pair, PairReader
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


class _HedReader(PairReader):
    def load(self, index: int) -> Pair:
        image, labels = super().load(index)
        return image, self.edges(labels)

    def edges(self, labels: Image) -> Image:
        """A pixel is an edge if most annotators drew one: OpenCV rounds the division by 255."""
        return labels > 127


class _RcfReader(_HedReader):
    def edges(self, labels: Image) -> Image:
        """A weaker edge keeps its share, by which the loss knows to leave it out."""
        return np.where(labels > 127, 1, labels * np.float32(1 / 255))


class _DssReader(_HedReader):
    def edges(self, labels: Image) -> Image:
        return labels > 127 if self.param.normalize else labels


class ImageLabelmapData(LabelMapData):
    """HED's. The label maps have the share of annotators who drew an edge, from 0 to 255."""

    size_line = "image_labelmap_data_layer.cpp:107"
    reader_type = _HedReader


@register_variant("ImageLabelmapData", dialect="rcf")
class RcfLabelmapData(ImageLabelmapData):
    reader_type = _RcfReader


@register_variant("ImageLabelmapData", lambda spec: spec.image_data_param.HasField("normalize"))
@register_variant("ImageLabelmapData", dialect="dss")
class DssLabelmapData(ImageLabelmapData):
    reader_type = _DssReader
