"""transform_param: (pixel - mean) * scale, cropped and mirrored."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelike import glog
from caffelike.data import Image
from caffelike.errors import InputError, error_context, require
from caffelike.formats import binary
from caffelike.formats.blobs import Array, Shape, describe
from caffelike.formats.schema import TransformationParameter
from caffelike.paths import Paths
from caffelike.randomness.stream import RandomStream

Window = tuple[slice, ...]
_FORCE_COLOR = "; if the records are encoded images, set force_color: true in transform_param"


def channel_advice(found: int, expected: int) -> str:
    """The end of a message. Without force_color, each image file keeps its own channels."""
    return _FORCE_COLOR if found != expected and {found, expected} <= {1, 3, 4} else ""


class ImageTransform:
    """(image - mean) * scale, cropped and mirrored. As in Caffe, it mirrors in testing too."""

    def __init__(
        self,
        mean_values: Sequence[float] = (),
        mean_image: Array | None = None,
        scale: float = 1,
        crop: int = 0,
        random_crop: bool = False,
        mirror: bool = False,
    ) -> None:
        self.channel_means = np.array(mean_values, np.float32).reshape(-1, 1, 1)
        self.mean_image, self.scale = mean_image, np.float32(scale)
        self.crop, self.random_crop, self.mirror = crop, random_crop, mirror
        self.draws_per_image = mirror + 2 * random_crop

    def place(self, sizes: NDArray[np.int64], draws: NDArray[Any]) -> NDArray[np.int64]:
        """For each image's height and width: its top row, left column, and whether to mirror.

        An image's row of random whole numbers decides, in this order: mirroring, top, left.
        """
        slack = sizes - (self.crop or sizes)
        if slack.min() < 0:
            raise ValueError(f"an image is smaller than the crop of {self.crop}")
        corners = draws[:, -2:] % (slack + 1) if self.random_crop else slack // 2
        mirrored = draws[:, :1] % 2 if self.mirror else np.zeros_like(corners[:, :1])
        return np.concatenate([corners, mirrored], 1, dtype=np.int64)

    def apply(self, images: Sequence[Image], draws: NDArray[Any]) -> Array:
        if self.crop or self.mirror:
            placements = self.place(np.array([image.shape[1:] for image in images]), draws)
            windows = list(map(self._window, images, placements.tolist()))
            images = [image[window] for image, window in zip(images, windows, strict=True)]
        else:
            windows = [()] * len(images)
        batch = np.array(images, np.float32)
        if self.mean_image is not None:
            for image, window in zip(batch, windows, strict=True):
                image -= self.mean_image[window]
        elif len(self.channel_means):
            batch -= self.channel_means
        if self.scale != 1:
            batch *= self.scale
        return batch

    def _window(self, image: Image, placement: list[int]) -> Window:
        top, left, mirrored = placement
        rows, columns = self.crop or image.shape[1], self.crop or image.shape[2]
        if mirrored:
            across = slice(left + columns - 1, left - 1 if left else None, -1)
        else:
            across = slice(left, left + columns)
        return slice(None), slice(top, top + rows), across


class Transform(ImageTransform):
    """As a layer states it, drawing from Caffe's random stream."""

    # Whether it is no more than crop, mirror, mean and scale, which a device can do as well.
    is_plain = True

    def __init__(self, param: TransformationParameter, training: bool, paths: Paths) -> None:
        crop = param.crop_size
        random_crop = training and crop > 0
        super().__init__(list(param.mean_value), None, param.scale, crop, random_crop, param.mirror)
        # How encoded images are decoded. None leaves them the channels that they have.
        self.colour: bool | None = param.force_color or (False if param.force_gray else None)
        self.is_random = self.draws_per_image > 0
        if param.HasField("mean_file"):
            require(not param.mean_value, "transform_param takes mean_file or mean_value, not both")
            with error_context("transform_param.mean_file"):
                path = paths.find(param.mean_file)
                glog.say("data_transformer.cpp:25", f"Loading mean file from: {path}")
                mean = binary.read_array(path)
                require(2 <= mean.ndim <= 4 and mean.size, f"{path} holds no image")
            # Caffe counts from the batch axis, and takes missing axes at the end as 1.
            self.mean_image = mean.reshape(mean.shape + (1,) * (4 - mean.ndim))[0]

    def output_shape(self, shape: Shape) -> Shape:
        """Check that an image of this shape can be transformed, and give the result's."""
        channels, height, width = shape
        if self.crop > min(height, width):
            raise InputError(f"transform_param.crop_size {self.crop} exceeds {height} x {width}")
        if self.mean_image is not None and self.mean_image.shape != shape:
            raise InputError(
                f"transform_param.mean_file is {describe(self.mean_image.shape)}, "
                f"but the image is {describe(shape)}"
                + channel_advice(channels, len(self.mean_image))
            )
        self.check_mean_values(shape)
        return (channels, self.crop, self.crop) if self.crop else shape

    def check_mean_values(self, shape: Shape) -> None:
        if (count := len(self.channel_means)) not in (0, 1, shape[0]):
            raise InputError(
                f"transform_param.mean_value is given for {count} channels, "
                f"but the image is {describe(shape)}{channel_advice(shape[0], count)}"
            )

    def placements(self, sizes: NDArray[np.int64], stream: RandomStream) -> NDArray[np.int64]:
        return self.place(sizes, self._draws(len(sizes), stream))

    def __call__(self, images: Sequence[Image], stream: RandomStream, /) -> Array:
        return self.apply(images, self._draws(len(images), stream))

    def _draws(self, count: int, stream: RandomStream) -> NDArray[Any]:
        if not self.draws_per_image:
            return np.empty((count, 0), np.uint32)
        return stream.raw(count * self.draws_per_image).reshape(count, -1)
