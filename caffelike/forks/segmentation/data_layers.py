"""Data layers with a label for each pixel."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from caffelike import glog
from caffelike.data import Image, lists
from caffelike.data.batches import Allocator, Batch, Epochs, Position, Share, in_parallel
from caffelike.data.transform import Transform
from caffelike.errors import error_context, require
from caffelike.formats.blobs import Array, Shape, describe
from caffelike.formats.dialect import added_fields
from caffelike.formats.schema import copy_of
from caffelike.layers.readers import ImageData
from caffelike.layers.sources import GivenShapes, Source
from caffelike.randomness.generators import Randomness
from caffelike.randomness.stream import RandomStream

Pair = tuple[Image, Image]
# Gives a whole number below its argument.
Draw = Callable[[int], int]
_NEAREST, _LINEAR = 0, 1  # As in OpenCV, which is imported late since that takes a while.


class PairReader:
    """Crops and mirrors an image and its labels alike. `transform` does the rest to the image.

    A row of a batch's labels has the image's own height and width after the label map.
    """

    resizes_labels = _LINEAR
    _has_warned = False

    def __init__(self, layer: "LabelMapData", files: list[tuple[str, str]]) -> None:
        self.files, self.param, self.transform = files, layer.param, layer.transform
        self.window, self.flips, self.factor = layer.window, layer.flips, layer.factor
        self._epochs, self._stream = Epochs(len(files), layer.param.shuffle), RandomStream(0)

    def prepare(self, share: Share, allocate_raw: Allocator | None) -> None:
        self._share = share

    def seek(self, position: Position) -> None:
        self._epochs.seek(position)
        if position.transform is not None:
            self._stream.restore(position.transform)

    def __len__(self) -> int:
        return len(self.files)

    def item(self, index: int, stream: RandomStream) -> tuple[Array, Any]:
        return self._transformed(index, self.load(index), stream)

    def read(self) -> Batch:
        chosen = self._epochs.take(self.param.batch_size, self._share)
        loaded = zip(chosen, in_parallel(self.load, chosen), strict=True)
        items = [self._transformed(index, pair, self._stream) for index, pair in loaded]
        for index, (image, _) in zip(chosen, items, strict=True):
            require(
                image.shape == (shape := items[0][0].shape),
                f"{self.files[index][0]}: it is {describe(image.shape)}, "
                f"but its batch is {describe(shape)}",
            )
        state = self._stream.state() if self.transform.is_random else None
        pixels, labels = map(np.array, zip(*items, strict=True))
        return Batch(pixels, labels, replace(self._epochs.position, transform=state))

    def load(self, index: int) -> Pair:
        from caffelike.data import images

        image_file, label_file = self.files[index]
        pictures = images.read_both_ways(image_file, self.param.is_color)
        pairs = list(product(pictures, images.read_both_ways(label_file, False)))
        # The forks follow EXIF tags only since OpenCV 3.1, so labels are drawn in both ways.
        aligned = [pair for pair in pairs if not _is_crosswise(*pair)]
        image, labels = (aligned or pairs)[0]
        if len(aligned) == len(pairs) == 2 and not self._has_warned:
            self._has_warned = True
            glog.warn(
                f"an EXIF tag turns only one of {image_file} and {label_file}, and is followed, as "
                "since OpenCV 3.1; remove such tags if the labels lie on the pixels as stored"
            )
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

    def _transformed(self, index: int, pair: Pair, stream: RandomStream) -> tuple[Array, Array]:
        flips = self.flips and stream.raw(1)[0] % 2
        with error_context(self.files[index][0]):
            image, labels = self.both(*pair, flips, lambda n: int(stream.raw(1)[0]) % n)
        size = np.minimum(pair[0].shape[1:], image.shape[1:])
        return np.ascontiguousarray(image), np.concatenate([labels.ravel(), size], dtype=np.float32)

    def both(self, image: Image, labels: Image, flips: bool, draw: Draw) -> Pair:
        return _mirrored(self.cropped((self.centred(image), labels), draw), flips)

    def centred(self, image: Image) -> Array:
        self.transform.output_shape(image.shape)
        result: Array = self.transform.apply([image], np.empty(0))[0]
        return result

    def cropped(self, pair: Pair, draw: Draw) -> Pair:
        if not all(self.window):
            return pair
        size, (height, width) = pair[0].shape[1:], self.window
        fits = height <= size[0] and width <= size[1]
        require(fits, f"a crop of {describe(self.window)} exceeds its {describe(size)}")
        top, left = draw(size[0] - height + 1), draw(size[1] - width + 1)
        window = np.s_[:, top : top + height, left : left + width]
        return pair[0][window], pair[1][window]


def _is_crosswise(image: Image, labels: Image) -> bool:
    """Whether one is tall and the other wide."""
    return bool((image.shape[1] - image.shape[2]) * (labels.shape[1] - labels.shape[2]) < 0)


def _mirrored(pair: Pair, flips: bool) -> Pair:
    return (pair[0][..., ::-1], pair[1][..., ::-1]) if flips else pair


class LabelMapData(ImageData):
    """Each line of `source` names an image and its labels. It crops at random in TEST too."""

    ported: Any = Source.ported
    reader_type: ClassVar[type[PairReader]]
    # The labels have so many times fewer rows and columns.
    factor = 1

    def configure(self) -> None:
        super().configure()
        self.window: Shape = (self.spec.transform_param.crop_size,) * 2
        self.flips: bool = self.spec.transform_param.mirror

    def make_transform(self) -> Transform:
        """Only the mean and the scale."""
        param = copy_of(self.spec.transform_param)
        param.crop_size, param.mirror = 0, False
        transform = Transform(param, self.in_train_phase, self.paths)
        transform.is_random = self.is_random()
        return transform

    def is_random(self) -> bool:
        return self.flips or all(self.window)

    def open(self) -> Shape:
        source = self.find_source()
        glog.note(f"Opening file {source}")
        # As in the forks, a name cannot have spaces in it.
        rows = {place: line.split() for place, line in lists.numbered_lines(source)}
        labels = self.labels_of(rows, source)
        files = self.find_images([row[0] for row in rows.values()], source)
        self.reader = self.reader_type(self, list(zip(files, labels, strict=True)))
        glog.note(f"A total of {len(self.reader)} images.")
        return self.reader.item(0, RandomStream(0))[0].shape

    def labels_of(self, rows: dict[str, list[str]], source: str) -> Sequence[str]:
        for place, (name, *others) in rows.items():
            require(others, f"{place}: {name!r} must have an image's file and its label map's")
        return self.find_images([row[1] for row in rows.values()], source)

    def beside(self, images: Shape) -> list[Shape]:
        """The shapes of the other tops, for a batch of images or for one."""
        *batch, _, height, width = images
        return [(*batch, 1, height // self.factor, width // self.factor), (*batch, 1, 1, 2)]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        images = super().top_shapes()[0]
        return [images, *self.beside(images)][: len(self.spec.top)]

    def shapes_with(self, given: GivenShapes, found: list[Shape] | None) -> list[Shape] | None:
        shapes = super().shapes_with(given, found)
        if shapes is None or len(shapes[0]) != 4:
            return shapes
        return [shapes[0], *map(given.get, self.spec.top[1:], self.beside(shapes[0]))]

    def stated_shape(self, given: Shape | None) -> Shape | None:
        if not all(self.window) or (given and len(given) != 3):
            return super().stated_shape(given)
        colours = given[0] if given else 3 if self.param.is_color else 1
        return self.param.batch_size, colours, *self.window

    def _unpacked(self, images: Any, *packed: Any) -> list[Any]:
        shapes = self.beside(images.shape)
        parts = [part for rows in packed for part in (rows[..., :-2], rows[..., -2:])]
        return [images, *(part.reshape(shape) for part, shape in zip(parts, shapes, strict=False))]

    def forward(self) -> list[Tensor]:
        tops = self._unpacked(*super().forward())[: len(self.spec.top)]
        return [top.contiguous() for top in tops]

    def item(self, index: int) -> Any:
        return self._unpacked(*super().item(index))


class _DeepLabReader(PairReader):
    """An image that is smaller than the crop is filled up with the mean and with ignore_label."""

    def __init__(self, layer: LabelMapData, files: list[tuple[str, str]]) -> None:
        super().__init__(layer, files)
        self.scales = np.array(layer.spec.transform_param.scale_factors, np.float32)
        self.training = layer.in_train_phase

    def load(self, index: int) -> Pair:
        """Without PIXEL labels, the second word is the label of all pixels."""
        from caffelike.data import images

        param, (file, label) = self.param, self.files[index]
        if param.label_type == param.PIXEL:
            return super().load(index)
        image = images.read(file, param.is_color, (param.new_height, param.new_width))
        return image, np.full((1, *image.shape[1:]), _byte(int(label)))

    def both(self, image: Image, labels: Image, flips: bool, draw: Draw) -> Pair:
        from caffelike.data import images

        if len(self.scales):
            scale = self.scales[draw(len(self.scales))]
            height, width = (max(1, int(np.float32(side) * scale)) for side in image.shape[1:])
            image = images.resize(image, height, width)
            labels = images.resize(labels, height, width, _NEAREST)
        lacking = np.maximum(np.subtract(self.window, image.shape[1:]), 0)
        ends = [(0, 0), (0, lacking[0]), (0, lacking[1])]
        image = np.pad(self.centred(image), ends)
        labels = np.pad(labels, ends, constant_values=_byte(self.param.ignore_label))
        place = draw if self.training else lambda places: (places - 1) // 2
        return _mirrored(self.cropped((image, labels), place), flips)


def _byte(label: int) -> np.uint8:
    return np.uint8(min(max(label, 0), 255))


class ImageSegData(LabelMapData):
    """DeepLab's. A third top has each image's height and width before it was filled up."""

    top_count = (1, 3)
    size_line = "image_seg_data_layer.cpp:138"
    reader_type = _DeepLabReader

    def configure(self) -> None:
        super().configure()
        transform = self.spec.transform_param
        others = set(added_fields(transform)) - {"scale_factors", "crop_height", "crop_width"}
        require(not others, f"ImageSegData does not support {', '.join(sorted(others))}")
        require(not transform.mean_file, "it takes transform_param.mean_value, not mean_file")
        if any(window := (transform.crop_height, transform.crop_width)):
            self.window, is_whole = window, all(window) and not transform.crop_size
            require(is_whole, "transform_param takes crop_size, or both crop_height and crop_width")
        are_positive = all(0 < factor < math.inf for factor in transform.scale_factors)
        require(are_positive, "transform_param.scale_factors must be positive")

    def is_random(self) -> bool:
        scales = self.spec.transform_param.scale_factors
        return bool(self.flips or scales or (self.in_train_phase and all(self.window)))

    def labels_of(self, rows: dict[str, list[str]], source: str) -> Sequence[str]:
        if self.param.label_type == self.param.PIXEL:
            return super().labels_of(rows, source)
        if self.param.label_type != self.param.IMAGE:
            return [str(self.param.ignore_label)] * len(rows)
        labels = [row[1] if len(row) > 1 else "0" for row in rows.values()]
        for label in labels:
            advice = "label maps need label_type: PIXEL"
            require(label.isdecimal(), f"{source}: {label!r} is not a class; {advice}")
        return labels


class _SegNetReader(PairReader):
    resizes_labels = _NEAREST

    def both(self, image: Image, labels: Image, flips: bool, draw: Draw) -> Pair:
        """It mirrors before it crops."""
        image, labels = self.cropped(_mirrored((image, labels), flips), draw)
        return self.centred(image), labels


class DenseImageData(LabelMapData):
    """SegNet's, with ENet's label_divide_factor."""

    blocks = ("dense_image_data_param", "transform_param", "data_param")
    size_line = "dense_image_data_layer.cpp:111"
    reader_type = _SegNetReader

    def configure(self) -> None:
        super().configure()
        require(
            not (self.flips or any(self.window)),
            "transform_param would mirror and crop images and labels apart; "
            "give mirror, crop_height and crop_width in dense_image_data_param",
        )
        self.window = window = self.param.crop_height, self.param.crop_width
        self.flips, self.factor = self.param.mirror, self.param.label_divide_factor
        require(any(window) == all(window), "give both crop_height and crop_width")
        require(self.factor > 0, "label_divide_factor must be positive")
        require(self.factor == 1 or not any(window), "label_divide_factor cannot go with a crop")

    def unread(self, block: str, names: tuple[str, ...]) -> list[str]:
        return super().unread(block, ("mean_file",) if block == self.blocks[0] else names)

    def start(self, randomness: Randomness, device: torch.device) -> None:
        """SegNet seeds neither its transform nor its thread, so the fillers get those draws."""
        before = randomness.stream.state()
        super().start(randomness, device)
        randomness.stream.restore(before)
        randomness.stream.raw(self.param.shuffle + bool(self.param.rand_skip))
