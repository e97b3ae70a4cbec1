"""NVCaffe's and Intel's random resizing, by their formulas but with draws of our own."""

import math
from collections.abc import Sequence
from typing import Any

import cv2

from caffelike.data import Image, images
from caffelike.data.transform import Transform
from caffelike.errors import require
from caffelike.formats.blobs import Array, Shape, describe
from caffelike.formats.schema import TransformationParameter
from caffelike.paths import Paths
from caffelike.randomness.stream import RandomStream


class ResizingTransform(Transform):
    """Sizes differ by then, so the mean image is cropped at its centre and taken off last."""

    is_plain = False

    def __init__(self, param: TransformationParameter, training: bool, paths: Paths) -> None:
        super().__init__(param, training, paths)
        self.param, self.is_random = param, True
        crop, intel = self.crop, param.random_aspect_ratio_param
        require(crop, "random resizing needs a transform_param.crop_size")
        require(
            param.img_rand_resize_lower <= param.img_rand_resize_upper
            and param.random_resize_param.min_size <= (param.random_resize_param.max_size or 2**32)
            and 0 < intel.min_area_ratio <= intel.max_area_ratio <= 1
            and 0 < intel.aspect_ratio_change < math.inf,
            "a range of transform_param's random resizing is empty",
        )
        if self.mean_image is not None:
            require(min(self.mean_image.shape[1:]) >= crop, "mean_file is smaller than the crop")
            self.mean_image = self.mean_image[self._centre(self.mean_image)]

    def _centre(self, image: Image) -> tuple[slice, ...]:
        starts = ((size - self.crop) // 2 for size in image.shape[1:])
        return slice(None), *(slice(start, start + self.crop) for start in starts)

    def output_shape(self, shape: Shape) -> Shape:
        return super().output_shape((shape[0], self.crop, self.crop))

    def __call__(self, pictures: Sequence[Image], stream: RandomStream) -> Array:
        return super().__call__(
            [self._crop(picture, _Draws(stream)) for picture in pictures], stream
        )

    def _crop(self, image: Image, draw: "_Draws") -> Image:
        if self.param.HasField("random_resize_param"):
            image = _shorter_side(image, self.param.random_resize_param, draw)
        elif self.param.HasField("random_aspect_ratio_param"):
            image = _random_area(image, self.param.random_aspect_ratio_param, self.crop, draw)
        else:
            image = _stretched(image, self.param, draw)
        require(
            min(image.shape[1:]) >= self.crop,
            f"an image is {describe(image.shape)} after resizing, smaller than crop_size",
        )
        if not self.random_crop:
            return image[self._centre(image)]
        top, left = (draw.whole(0, size - self.crop) for size in image.shape[1:])
        return image[:, top : top + self.crop, left : left + self.crop]


class _Draws:
    def __init__(self, stream: RandomStream) -> None:
        self._stream = stream

    def between(self, low: float, high: float) -> float:
        return low + (high - low) * int(self._stream.raw(1)[0]) / 2**32

    def whole(self, low: int, high: int) -> int:
        return low + int(self.between(0, high - low + 1))


def _stretched(image: Image, param: TransformationParameter, draw: _Draws) -> Image:
    old = image.shape[1:]
    lower, upper = param.img_rand_resize_lower, param.img_rand_resize_upper
    shorter = draw.whole(lower, upper) if lower else min(old)
    height, width = (size * shorter / min(old) for size in old)
    if param.rand_resize_ratio_lower >= 1 and param.rand_resize_ratio_upper > 1:
        longer = shorter * draw.between(
            param.rand_resize_ratio_lower, param.rand_resize_ratio_upper
        )
        is_wide = draw.whole(0, 1) if height == width else width > height
        height, width = (shorter, longer) if is_wide else (longer, shorter)
    height *= draw.between(param.vertical_stretch_lower, param.vertical_stretch_upper)
    width *= draw.between(param.horizontal_stretch_lower, param.horizontal_stretch_upper)
    require(math.isfinite(height * width), "transform_param's stretches must be finite")
    new = [max(param.crop_size, round(size)) for size in (height, width)]
    new = new if param.allow_upscale else list(map(min, new, old))
    shrinks = new[0] <= old[0] and new[1] <= old[1]
    method = param.interpolation_algo_down if shrinks else param.interpolation_algo_up
    return images.resize(image, new[0], new[1], method)  # Its numbers are OpenCV's.


def _method(block: Any, draw: _Draws) -> int:
    modes = block.resize_param.interp_mode
    name = block.resize_param.Mode.Name(modes[draw.whole(0, len(modes) - 1)]) if modes else "LINEAR"
    return int(getattr(cv2, f"INTER_{name}"))


def _with_shorter_side(image: Image, shorter: int, method: int) -> Image:
    height, width = (size * shorter // min(image.shape[1:]) for size in image.shape[1:])
    return images.resize(image, height, width, method)


def _shorter_side(image: Image, block: Any, draw: _Draws) -> Image:
    sides = image.shape[1:]
    low, high = sorted([block.min_size or min(sides), block.max_size or max(sides)])
    return _with_shorter_side(image, draw.whole(low, high), _method(block, draw))


def _random_area(image: Image, block: Any, crop: int, draw: _Draws) -> Image:
    (_, height, width), change = image.shape, block.aspect_ratio_change
    for _ in range(min(block.max_attempt, 1000)):
        side = math.sqrt(draw.between(block.min_area_ratio, block.max_area_ratio) * height * width)
        stretch = draw.between(change, 1 / change) ** (2 * draw.whole(0, 1) - 1)
        rows, columns = int(side * stretch), int(side / stretch)
        if 0 < rows <= height and 0 < columns <= width:
            top, left = draw.whole(0, height - rows), draw.whole(0, width - columns)
            part = image[:, top : top + rows, left : left + columns]
            return images.resize(part, crop, crop, _method(block, draw))
    return _with_shorter_side(image, crop, _method(block, draw))
