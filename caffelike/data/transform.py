"""transform_param: (pixel - mean) * scale, cropped and mirrored."""

from collections.abc import Sequence

import numpy as np

from caffelike import glog
from caffelike.data.datum import Image
from caffelike.errors import InputError, blame, require
from caffelike.formats import binary
from caffelike.formats.blobs import Array, Shape, describe
from caffelike.formats.schema import TransformationParameter
from caffelike.paths import Paths
from caffelike.randomness.stream import RandomStream

Window = tuple[slice, ...]


class Transform:
    def __init__(self, param: TransformationParameter, training: bool, paths: Paths) -> None:
        self.crop: int = param.crop_size
        self.mirror: bool = param.mirror
        require(
            not (param.force_color and param.force_gray),
            "transform_param takes force_color or force_gray, not both",
        )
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

    def __call__(self, images: Sequence[Image], stream: RandomStream, /) -> Array:
        if self.crop or self.mirror:
            draws = stream.raw(len(images) * self.draws_per_image).reshape(len(images), -1)
            windows = list(map(self._window, images, draws.tolist()))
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

    def _window(self, image: Image, draws: list[int]) -> Window:
        """An image's draws decide, in this order: mirroring (in TEST too), top row, left column."""
        _, height, width = image.shape
        rows, columns = self.crop or height, self.crop or width
        if self.random_crop:
            top, left = draws[-2] % (height - rows + 1), draws[-1] % (width - columns + 1)
        else:
            top, left = (height - rows) // 2, (width - columns) // 2
        if self.mirror and draws[0] % 2:
            across = slice(left + columns - 1, left - 1 if left else None, -1)
        else:
            across = slice(left, left + columns)
        return slice(None), slice(top, top + rows), across
