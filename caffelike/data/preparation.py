"""From an image file to a net's input, as a data layer does it in TEST. Ports copy this."""

from dataclasses import dataclass

import numpy as np

from caffelike.data import images
from caffelike.formats.blobs import Array


@dataclass(frozen=True)
class Preparation:
    """Resizes an image, subtracts the mean, scales and crops. Colours are BGR, from 0 to 255."""

    # The channels, height and width that the net takes.
    shape: tuple[int, ...]
    # A height and a width, or the shorter side alone, or nothing for an image's own size.
    resize: tuple[int, ...]
    mean: Array
    scale: float

    def crops(self, path: str, oversample: bool = False) -> Array:
        """The centre; to oversample, also the four corners, and all five mirrored."""
        channels, height, width = self.shape
        image = images.read(path, channels == 3)
        image = images.resize(image, *self._size(*image.shape[1:]))
        image = (image.astype(np.float32, order="C") - self.mean) * np.float32(self.scale)
        rows, columns = image.shape[1] - height, image.shape[2] - width
        places = [(rows // 2, columns // 2)]
        if oversample:
            places += [(0, 0), (0, columns), (rows, 0), (rows, columns)]
        crops = np.stack([image[:, y : y + height, x : x + width] for y, x in places])
        return np.concatenate([crops, crops[..., ::-1]]) if oversample else crops

    def _size(self, height: int, width: int) -> tuple[int, int]:
        if len(self.resize) == 2:
            return self.resize[0], self.resize[1]
        factor = self.resize[0] / min(height, width) if self.resize else 1
        factor = max(factor, self.shape[1] / height, self.shape[2] / width)  # The crop must fit.
        return round(height * factor), round(width * factor)
