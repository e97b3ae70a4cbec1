"""What the edge detectors HED and RCF mean by Crop and SigmoidCrossEntropyLoss."""

from collections.abc import Sequence

from caffelike.formats.geometry import aligned_offsets
from caffelike.formats.schema import LayerParameter
from caffelike.layers.base import register_variant
from caffelike.layers.shaping import Crop


@register_variant("Crop", dialect="hed")
@register_variant("Crop", dialect="fcn")
class AlignedCrop(Crop):
    """Without crop_param, it cuts out the part that lies over its second bottom."""

    @staticmethod
    def spell_out(spec: LayerParameter, earlier: Sequence[LayerParameter]) -> None:
        if len(spec.bottom) == 2 and not spec.HasField("crop_param"):
            spec.crop_param.offset[:] = aligned_offsets(spec, earlier)
