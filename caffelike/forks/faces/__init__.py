"""AMSoftmax, for face recognition."""

from caffelike.formats.kinds import PLAIN, declare
from caffelike.formats.recognition import Layers, LayerSpec, declare_dialect

declare(PLAIN, "ChannelScale Flip LabelSpecificAdd")


def _amsoftmax(layer: LayerSpec, net: Layers) -> str | None:
    if layer.inner_product_param.normalize or layer.HasField("normalize_param"):
        return "normalizes as only this fork does"
    return f"is a {layer.type}" if layer.type in ("Flip", "LabelSpecificAdd") else None


declare_dialect("amsoftmax", "happynear/caffe-windows", _amsoftmax)
