"""From an image to a net's input, as a data layer does it in TEST, or as a script did."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from caffelike.data import images
from caffelike.formats.blobs import Array


@dataclass(frozen=True)
class Preparation:
    """The fields are those of `Preprocessing`, with nothing left unknown."""

    # Of the net's input.
    channels: int
    height: int
    width: int
    resize: tuple[int, ...]
    mean: Array
    scale: float | tuple[float, ...]
    interpolation: str
    options: Collection[str]
    padding: tuple[float, ...]
    # Whether it gives the four corners and the centre, and then those five mirrored.
    oversamples: bool = False

    def of_file(self, path: str) -> Array:
        """A batch of the image's crops."""
        crops = self.prepare(images.read(path, self.channels == 3).transpose(1, 2, 0))
        return np.ascontiguousarray(crops if self.oversamples else crops[None])

    # A port gets this method as a function, with the branches that its net takes.
    def prepare(self, image: np.ndarray) -> np.ndarray:
        if "RGB" in self.options:
            image = image[..., ::-1]
        if "central square" in self.options:
            side = min(image.shape[:2])
            image = image[(image.shape[0] - side) // 2 :, (image.shape[1] - side) // 2 :]
            image = image[:side, :side]
        if "any size" not in self.options:
            if len(self.resize) == 2 and not self.padding:
                height, width = self.resize
            else:
                rows, columns = image.shape[1::-1] if self._is_transposed else image.shape[:2]
                if self.padding:
                    factor = min(self.resize[0] / rows, self.resize[1] / columns)
                else:
                    factor = self.resize[0] / min(rows, columns) if self.resize else 1
                    factor = max(factor, self.height / rows, self.width / columns)  # The crop fits.
                if "size rounded down" in self.options:
                    height, width = int(rows * factor + 1e-6), int(columns * factor + 1e-6)
                else:
                    height, width = round(rows * factor), round(columns * factor)
                if self.padding:
                    height, width = max(height, 1), max(width, 1)
            size = (height, width) if self._is_transposed else (width, height)
            if "floats" in self.options:
                image = image.astype(np.float32)
            if self.interpolation.startswith("cv2."):
                image = cv2.resize(image, size, interpolation=getattr(cv2, self.method))
            if self.interpolation.startswith("PIL."):
                from PIL.Image import Resampling, fromarray

                picture = fromarray(image.reshape(len(image), -1) if self.channels == 1 else image)
                image = np.asarray(picture.resize(size, Resampling[self.method]))
            if self.interpolation == "skimage":
                image = resize_as_skimage(image, *size)
            if self.interpolation == "skimage 0.13":
                image = resize_as_old_skimage(image, *size)
        planes = np.atleast_3d(image).transpose(2, 0, 1).astype(np.float32, order="C")
        if self._is_transposed:
            planes = planes.swapaxes(1, 2)
        if self.padding:
            top, left = (self.resize[0] - height) // 2, (self.resize[1] - width) // 2
            canvas = np.zeros((self.channels, *self.resize), np.float32)
            canvas[...] = np.reshape(self.padding, (-1, 1, 1))
            canvas[:, top : top + height, left : left + width] = planes
            planes, (height, width) = canvas, self.resize
        if self._crops_mean:
            planes -= self.mean
        if self._crops:
            if "offset rounded up" in self.options:
                top, left = height // 2 - self.height // 2, width // 2 - self.width // 2
            else:
                top, left = (height - self.height) // 2, (width - self.width) // 2
            if self.oversamples:
                planes = self._ten_crops(planes, top, left)
            else:
                planes = planes[:, top : top + self.height, left : left + self.width]
        if not self._crops_mean:
            planes = planes - self.mean
        return planes * np.array(self.scale, np.float32).reshape(-1, 1, 1)

    @property
    def _is_transposed(self) -> bool:
        return "transposed" in self.options

    @property
    def method(self) -> str:
        return self.interpolation.rpartition(".")[2]

    @property
    def _crops(self) -> bool:
        is_whole = self.resize == (self.height, self.width) and not self.oversamples
        return not is_whole and "any size" not in self.options

    @property
    def _crops_mean(self) -> bool:
        """A data layer's mean image has the size before the crop, and a script's that after it."""
        return self.mean.shape[1:] not in ((1, 1), (self.height, self.width))

    def _ten_crops(self, planes: Array, top: int, left: int) -> Array:
        rows, columns = planes.shape[1] - self.height, planes.shape[2] - self.width
        places = [(0, 0), (0, columns), (rows, 0), (rows, columns), (top, left)]
        crops = np.stack([planes[:, y : y + self.height, x : x + self.width] for y, x in places])
        return np.concatenate([crops, crops[..., ::-1]])


def resize_as_skimage(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """As `caffe.io.resize_image` with today's scikit-image, which blurs what it shrinks."""
    y, x = np.maximum((np.divide(image.shape[:2], (height, width)) - 1) / 2, 0)
    kernel = 2 * int(4 * x + 0.5) + 1, 2 * int(4 * y + 0.5) + 1
    blurred = cv2.GaussianBlur(image.astype(np.float32), kernel, x, sigmaY=y)
    return bilinear(blurred, height, width, mode="reflect")


def resize_as_old_skimage(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """As `caffe.io.resize_image` in 2017, which gave an enlarged image a dark border."""
    return bilinear(image.astype(np.float32), height, width, constant_values=image.min())


def bilinear(image: np.ndarray, height: int, width: int, **border: Any) -> np.ndarray:
    image = np.pad(np.atleast_3d(image), [(1, 1), (1, 1), (0, 0)], **border)
    for size in height, width:
        share, low = np.modf((np.arange(size) + 0.5) * (len(image) - 2) / size + 0.5)
        before, after = image[low.astype(int)], image[low.astype(int) + 1]
        image = (before + (after - before) * share[:, None, None]).swapaxes(0, 1)
    return image
