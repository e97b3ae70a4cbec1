"""The conversions from darknet, and MobileNet-YOLO."""

from caffelike.formats.kinds import PLAIN, declare
from caffelike.formats.recognition import Layers, LayerSpec, declare_dialect

declare(PLAIN, "YoloDetectionOutput Yolov3DetectionOutput")


def _darknet(layer: LayerSpec, net: Layers) -> str | None:
    is_nearest = layer.type == "Upsample" and len(layer.bottom) == 1
    return "is an Upsample without a mask" if is_nearest else None


declare_dialect("darknet", "conversions from darknet", _darknet)
