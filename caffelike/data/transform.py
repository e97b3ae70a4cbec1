"""transform_param: (pixel - mean) * scale, cropped and mirrored."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from caffelike import glog
from caffelike.data import Image
from caffelike.errors import InputError, blame, require
from caffelike.formats import binary
from caffelike.formats.blobs import Array, Shape, describe
from caffelike.formats.schema import TransformationParameter
from caffelike.paths import Paths
from caffelike.randomness.stream import RandomStream

Window = tuple[slice, ...]


class Transform:
    # Whether it is no more than crop, mirror, mean and scale, which a device can do as well.
    is_plain = True

    def __init__(self, param: TransformationParameter, training: bool, paths: Paths) -> None:
        self.crop: int = param.crop_size
        self.mirror: bool = param.mirror
        # How encoded images are decoded. None leaves them the channels that they have.
        self.colour: bool | None = param.force_color or (False if param.force_gray else None)
        self.scale = np.float32(param.scale)
        self.random_crop = training and self.crop > 0
        self.draws_per_image = self.mirror + 2 * self.random_crop
        self.is_random = self.draws_per_image > 0
        self.channel_means = np.array(list(param.mean_value), np.float32).reshape(-1, 1, 1)
        self.mean_image: Array | None = None
        if param.HasField("mean_file"):
            require(not param.mean_value, "transform_param takes mean_file or mean_value, not both")
            with blame("transform_param.mean_file"):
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
            )
        if len(self.channel_means) not in (0, 1, channels):
            raise InputError(f"give transform_param.mean_value once, or for {channels} channels")
        return (channels, self.crop, self.crop) if self.crop else shape

    def placements(self, sizes: NDArray[np.int64], stream: RandomStream) -> NDArray[np.int64]:
        """For each image's height and width: its top row, left column, and whether to mirror.

        An image's draws decide, in this order: mirroring (in TEST too), top row, left column.
        """
        draws = stream.raw(len(sizes) * self.draws_per_image).reshape(len(sizes), -1)
        slack = sizes - (self.crop or sizes)
        corners = draws[:, -2:] % (slack + 1) if self.random_crop else slack // 2
        mirrored = draws[:, :1] % 2 if self.mirror else np.zeros_like(corners[:, :1])
        return np.concatenate([corners, mirrored], 1, dtype=np.int64)

    def __call__(self, images: Sequence[Image], stream: RandomStream, /) -> Array:
        if self.crop or self.mirror:
            placements = self.placements(np.array([image.shape[1:] for image in images]), stream)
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
