"""Images with a label for each pixel, as DeepLab, SegNet, HED and RCF read them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from caffelike.data import Image, images
from caffelike.data.batches import Allocator, Batch, Position, Share, in_parallel
from caffelike.data.epochs import Epochs
from caffelike.data.transform import Transform
from caffelike.errors import error_context, require
from caffelike.formats.blobs import Array, Shape, describe
from caffelike.formats.schema import LayerParameter, copy_of
from caffelike.paths import Paths
from caffelike.randomness.stream import RandomStream

Pair = tuple[Image, Image]
# Gives a whole number below its argument.
Draw = Callable[[int], int]


class PairTransform(Transform):
    """`Transform` subtracts the mean and scales. A subclass crops and mirrors both of a pair."""

    is_plain = False
    resizes_labels = cv2.INTER_LINEAR
    # The labels have so many times fewer rows and columns.
    factor = 1

    def __init__(self, spec: LayerParameter, param: Any, training: bool, paths: Paths) -> None:
        plain = copy_of(spec.transform_param)
        self.window: Shape = (plain.crop_size, plain.crop_size)
        self.flips, self.param, self.training = plain.mirror, param, training
        plain.crop_size, plain.mirror = 0, False
        super().__init__(plain, training, paths)
        self.configure(spec.transform_param)

    def configure(self, transform: Any) -> None:
        self.is_random = self.flips or all(self.window)

    def load(self, image_file: str, label_file: str) -> Pair:
        image, labels = images.read(image_file, self.param.is_color), images.read(label_file, False)
        if all(size := (self.param.new_height, self.param.new_width)):
            image = images.resize(image, *size)
            height, width = (side // self.factor for side in size)
            labels = images.resize(labels, height, width, self.resizes_labels)
        require(
            labels.shape[1:] == (fitting := tuple(side // self.factor for side in image.shape[1:])),
            f"{label_file} is {describe(labels.shape[1:])}, "
            f"but {image_file} needs labels of {describe(fitting)}",
        )
        return image, labels

    def both(self, image: Image, labels: Image, draw: Draw) -> Pair:
        raise NotImplementedError

    def centred(self, image: Image) -> Array:
        self.output_shape(image.shape)
        result: Array = self.apply([image], np.empty(0))[0]
        return result

    def cropped(self, pair: Pair, draw: Draw) -> Pair:
        if not all(self.window):
            return pair
        size, (height, width) = pair[0].shape[1:], self.window
        require(
            height <= size[0] and width <= size[1],
            f"a crop of {describe(self.window)} exceeds its {describe(size)}",
        )
        top, left = draw(size[0] - height + 1), draw(size[1] - width + 1)
        window = np.s_[:, top : top + height, left : left + width]
        return pair[0][window], pair[1][window]


def _mirrored(pair: Pair, flips: int) -> Pair:
    return (pair[0][..., ::-1], pair[1][..., ::-1]) if flips else pair


class HedTransform(PairTransform):
    """It crops at random in TEST too. A pixel is an edge if most annotators drew one."""

    def both(self, image: Image, labels: Image, draw: Draw) -> Pair:
        flips = self.flips and draw(2)
        return _mirrored(self.cropped((self.centred(image), self.edges(labels)), draw), flips)

    def edges(self, labels: Image) -> Image:
        return labels > 127


class RcfTransform(HedTransform):
    def edges(self, labels: Image) -> Image:
        """A weaker edge keeps its share, by which the loss knows to leave it out."""
        return np.where(labels > 127, 1, labels * np.float32(1 / 255))


class DssTransform(HedTransform):
    def edges(self, labels: Image) -> Image:
        """OpenCV rounds the division by 255."""
        return labels > 127 if self.param.normalize else labels


class SegNetTransform(PairTransform):
    """It mirrors before it crops, and crops at random in TEST too."""

    resizes_labels = cv2.INTER_NEAREST

    def configure(self, transform: Any) -> None:
        self.window, self.flips = (self.param.crop_height, self.param.crop_width), self.param.mirror
        self.factor = self.param.label_divide_factor
        super().configure(transform)

    def both(self, image: Image, labels: Image, draw: Draw) -> Pair:
        image, labels = self.cropped(_mirrored((image, labels), self.flips and draw(2)), draw)
        return self.centred(image), labels


class DeepLabTransform(PairTransform):
    """An image that is smaller than the crop is filled up with the mean and with ignore_label."""

    def configure(self, transform: Any) -> None:
        self.scales = np.array(transform.scale_factors, np.float32)
        if transform.crop_height:
            self.window = transform.crop_height, transform.crop_width
        self.is_random = self.flips or len(self.scales) > 0 or (self.training and all(self.window))

    def load(self, image_file: str, label_file: str) -> Pair:
        """Without PIXEL labels, `label_file` is the label of all pixels."""
        param = self.param
        if param.label_type == param.PIXEL:
            return super().load(image_file, label_file)
        image = images.read(image_file, param.is_color, (param.new_height, param.new_width))
        return image, np.full((1, *image.shape[1:]), _byte(int(label_file)))

    def both(self, image: Image, labels: Image, draw: Draw) -> Pair:
        flips = self.flips and draw(2)
        if len(self.scales):
            scale = self.scales[draw(len(self.scales))]
            height, width = (max(1, int(np.float32(side) * scale)) for side in image.shape[1:])
            image = images.resize(image, height, width)
            labels = images.resize(labels, height, width, cv2.INTER_NEAREST)
        lacking = np.maximum(np.subtract(self.window, image.shape[1:]), 0)
        ends = [(0, 0), (0, lacking[0]), (0, lacking[1])]
        image = np.pad(self.centred(image), ends)
        labels = np.pad(labels, ends, constant_values=_byte(self.param.ignore_label))
        place = draw if self.training else lambda places: (places - 1) // 2
        return _mirrored(self.cropped((image, labels), place), flips)


def _byte(label: int) -> np.uint8:
    return np.uint8(min(max(label, 0), 255))


class PairReader:
    """A row of a batch's labels has the image's own height and width after the label map."""

    def __init__(self, files: Sequence[tuple[str, str]], transform: PairTransform) -> None:
        self.files, self._transform, self._stream = files, transform, RandomStream(0)
        self._epochs = Epochs(len(files), transform.param.shuffle)

    def prepare(self, share: Share, allocate_raw: Allocator | None) -> None:
        self._share = share

    def seek(self, position: Position) -> None:
        self._epochs.seek(position)
        if position.transform is not None:
            self._stream.restore(position.transform)

    def __len__(self) -> int:
        return len(self.files)

    def item(self, index: int, stream: RandomStream) -> tuple[Array, Any]:
        return self._transformed(index, self._load(index), stream)

    def read(self) -> Batch:
        chosen = self._epochs.take(self._transform.param.batch_size, self._share)
        loaded = zip(chosen, in_parallel(self._load, chosen), strict=True)
        items = [self._transformed(index, pair, self._stream) for index, pair in loaded]
        for index, (image, _) in zip(chosen, items, strict=True):
            require(
                image.shape == (shape := items[0][0].shape),
                f"{self.files[index][0]}: it is {describe(image.shape)}, "
                f"but its batch is {describe(shape)}",
            )
        state = self._stream.state() if self._transform.is_random else None
        pixels, labels = map(np.array, zip(*items, strict=True))
        return Batch(pixels, labels, replace(self._epochs.position, transform=state))

    def _load(self, index: int) -> Pair:
        return self._transform.load(*self.files[index])

    def _transformed(self, index: int, pair: Pair, stream: RandomStream) -> tuple[Array, Array]:
        with error_context(self.files[index][0]):
            image, labels = self._transform.both(*pair, lambda n: int(stream.raw(1)[0]) % n)
        size = np.minimum(pair[0].shape[1:], image.shape[1:])
        return np.ascontiguousarray(image), np.concatenate([labels.ravel(), size], dtype=np.float32)
