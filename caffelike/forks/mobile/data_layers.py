"""ImageData with the `new_dim` and `bicubic` of yihui-he/caffe-pro."""

from functools import partial
from typing import Any

import numpy as np

from caffelike.data import Image
from caffelike.layers.base import register_variant
from caffelike.layers.readers import ImageData
from caffelike.layers.sources import Source


@register_variant("ImageData", lambda spec: spec.image_data_param.HasField("bicubic"))
@register_variant("ImageData", lambda spec: spec.image_data_param.new_dim > 0)
class ShorterSideImageData(ImageData):
    ported: Any = Source.ported

    def ignored_fields(self) -> list[str]:
        unread = [] if self.param.new_dim else ["image_data_param.bicubic, without new_dim,"]
        return super().ignored_fields() + unread

    def loader(self) -> Any:
        load, param = super().loader(), self.param
        return partial(_resized, load, param.new_dim, param.bicubic) if param.new_dim else load


def _resized(load: Any, side: int, bicubic: bool, file: str, content: bytes | None = None) -> Image:
    import cv2  # It takes a while to import.

    from caffelike.data import images

    image = load(file, content=content)
    factor = np.float32(side) / np.float32(min(image.shape[1:]))
    # C rounds a half up, where Python rounds it to an even number.
    height, width = (int(float(factor * np.float32(n)) + 0.5) for n in image.shape[1:])
    return images.resize(image, height, width, cv2.INTER_CUBIC if bicubic else cv2.INTER_LINEAR)
