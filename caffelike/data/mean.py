"""A database's mean image."""

from collections.abc import Iterable

import numpy as np

from caffelike.data import Image
from caffelike.formats.blobs import Array
from caffelike.randomness.colour import ColourStatistics

# Up to so many images of bytes, single precision holds their sum exactly, in any order.
_MOST_EXACT = 2**24 // 255
_MOST_IN_16_BITS = 2**16 // 255


def mean_image(groups: Iterable[Image], colours: ColourStatistics | None = None) -> Array:
    """As if summed in order and in single precision, so that the result is Caffe's to the bit."""
    total: Array = np.zeros(0, np.float32)
    count, is_exact = 0, True
    for images in groups:
        total = total if count else np.zeros(images.shape[1:], np.float32)
        count += len(images)
        is_exact &= images.dtype == np.uint8 and count <= _MOST_EXACT
        is_summed = is_exact and 1 < len(images) <= _MOST_IN_16_BITS
        for image in [images.sum(0, np.uint16)] if is_summed else images:
            total += image
        if colours is not None:
            for image in images:
                colours.add(image)
    return total / np.float32(count)
