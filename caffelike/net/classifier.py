"""Running a deploy net on image files."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from caffelike.data import images
from caffelike.errors import InputError, error_context, require
from caffelike.formats import binary
from caffelike.formats.blobs import Array, Shape, describe
from caffelike.net.module import Net


def read_mean(path: str) -> Array:
    """A .binaryproto or .npy file of a mean image, or of a value for each channel."""
    if path.endswith(".npy"):
        with error_context(path):
            try:
                mean: Array = np.load(path).astype(np.float32)
            except (ValueError, EOFError):
                raise InputError("this is not a NumPy array of numbers") from None
    else:
        mean = binary.read_array(path)
    require(
        mean.ndim and mean.size == math.prod(mean.shape[-3:]) > 0,
        f"{path} is {describe(mean.shape)}, which is not one image",
    )
    return mean.reshape(-1, 1, 1) if mean.ndim == 1 else mean.reshape(-1, *mean.shape[-2:])


@dataclass
class Classifier:
    """Prepares images as a data layer does in TEST: resize, subtract the mean, scale, crop."""

    net: Net
    mean: Array
    scale: float = 1
    # Before cropping. By default that of a mean image, or else of the net's input.
    size: Shape | None = None
    oversample: bool = False
    blob: str | None = None

    def __post_init__(self) -> None:
        graph = self.net.graph
        require(
            len(graph.inputs) == 1
            and len(shape := graph.inputs[0].shape) == 4
            and shape[1] in (1, 3),
            f"{graph.source}: it needs one input, of grey or colour images, as a deploy net has",
        )
        self._channels, self.crop = graph.inputs[0].shape[1], graph.inputs[0].shape[2:]
        self._size = self.size or (self.mean.shape[1:] if self.mean[0].size > 1 else self.crop)
        require(
            len(self.mean) in (1, self._channels) and self.mean.shape[1:] in ((1, 1), self._size),
            f"the mean is {describe(self.mean.shape)}, "
            f"but the images are {describe((self._channels, *self._size))}",
        )
        self.slack = [size - crop for size, crop in zip(self._size, self.crop, strict=True)]
        require(
            min(self.slack) >= 0,
            f"images of {describe(self._size)} are smaller than the input, {describe(self.crop)}",
        )
        written = [top for step in graph.steps for top in step.tops if top in graph.outputs]
        require(written or self.blob, f"{graph.source}: it has no output")
        self._blob = self.blob or written[-1].name

    def scores(self, path: str) -> Array:
        height, width = self._size
        image = images.read(path, self._channels == 3, (height, width))
        crops = np.stack(self._crops((image - self.mean) * np.float32(self.scale)))
        with torch.no_grad():
            inputs = {self.net.input_names[0]: torch.from_numpy(crops).to(self.net.placement)}
            result = self.net.inspect(inputs, [self._blob])[self._blob]
        require(
            result.ndim > 1 and result.numel() == len(crops) * result.shape[1],
            f"{self._blob!r} is {describe(result.shape)}, not one score for each class",
        )
        return result.flatten(1).mean(0).cpu().numpy()

    def _crops(self, image: Array) -> Sequence[Array]:
        """The centre; to oversample, also the four corners, and all five mirrored."""
        (rows, columns), (height, width) = self.slack, self.crop
        corners = [(top, left) for top in (0, rows) for left in (0, columns)] * self.oversample
        crops = [
            image[:, top : top + height, left : left + width]
            for top, left in [*corners, (rows // 2, columns // 2)]
        ]
        return crops + [crop[:, :, ::-1] for crop in crops] * self.oversample
