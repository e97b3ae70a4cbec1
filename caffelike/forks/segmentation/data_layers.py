"""Data layers with a label for each pixel."""

import math
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from caffelike import glog
from caffelike.data import lists
from caffelike.errors import require
from caffelike.formats.blobs import Shape
from caffelike.formats.dialect import added_fields
from caffelike.layers.readers import ImageData
from caffelike.layers.sources import GivenShapes, Source
from caffelike.randomness.generators import Randomness
from caffelike.randomness.stream import RandomStream

if TYPE_CHECKING:  # OpenCV takes a while to import.
    from caffelike.forks.segmentation.label_maps import PairTransform


def read_rows(path: str, columns: int, wanted: str) -> list[list[str]]:
    """The words of each line. As in the forks, a name cannot have spaces in it."""
    rows = []
    for at, line in enumerate(lists.read_text(path).split("\n"), start=1):
        if words := line.split():
            require(len(words) >= columns, f"{path}:{at}: {line.strip()!r} must have {wanted}")
            rows.append(words)
    return rows


class LabelMapData(ImageData):
    """Each line of `source` names an image and its labels."""

    ported: Any = Source.ported
    # The name of its class in label_maps.py.
    transform_type: ClassVar[str]
    transform: "PairTransform"
    factor = 1

    def make_transform(self) -> "PairTransform":
        from caffelike.forks.segmentation import label_maps

        kind: type[PairTransform] = getattr(label_maps, self.transform_type)
        return kind(self.spec, self.param, self.in_train_phase, self.paths)

    def open(self) -> Shape:
        from caffelike.forks.segmentation.label_maps import PairReader

        source = self.find_source()
        glog.note(f"Opening file {source}")
        self.reader = PairReader(self.read_list(source), self.transform)
        glog.note(f"A total of {len(self.reader)} images.")
        return self.reader.item(0, RandomStream(0))[0].shape

    def read_list(self, source: str) -> list[tuple[str, str]]:
        rows = read_rows(source, 2, "an image's file and its label map's")
        images, labels = (self.find_images([row[at] for row in rows], source) for at in (0, 1))
        return list(zip(images, labels, strict=True))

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
        shape, window = super().stated_shape(given), self.window()
        if not all(window):
            return shape
        colours = shape[1] if shape else 3 if self.param.is_color else 1
        return given if given and len(given) != 3 else (self.param.batch_size, colours, *window)

    def window(self) -> Shape:
        """A crop's height and width, if another field than crop_size gives them."""
        return 0, 0

    def _unpacked(self, images: Any, *packed: Any) -> list[Any]:
        shapes = self.beside(images.shape)
        parts = [part for rows in packed for part in (rows[..., :-2], rows[..., -2:])]
        return [images, *(part.reshape(shape) for part, shape in zip(parts, shapes, strict=False))]

    def forward(self) -> list[Tensor]:
        tops = self._unpacked(*super().forward())[: len(self.spec.top)]
        return [top.contiguous() for top in tops]

    def item(self, index: int) -> Any:
        return self._unpacked(*super().item(index))


class ImageSegData(LabelMapData):
    """DeepLab's. A third top has each image's height and width before it was filled up."""

    top_count = (1, 3)
    size_line = "image_seg_data_layer.cpp:138"
    transform_type = "DeepLabTransform"

    def configure(self) -> None:
        super().configure()
        transform = self.spec.transform_param
        others = set(added_fields(transform)) - {"scale_factors", "crop_height", "crop_width"}
        require(not others, f"ImageSegData does not support {', '.join(sorted(others))}")
        require(not transform.mean_file, "it takes transform_param.mean_value, not mean_file")
        require(
            not any(self.window()) or (all(self.window()) and not transform.crop_size),
            "transform_param takes crop_size, or both crop_height and crop_width",
        )
        require(
            all(0 < factor < math.inf for factor in transform.scale_factors),
            "transform_param.scale_factors must be positive",
        )

    def window(self) -> Shape:
        return self.spec.transform_param.crop_height, self.spec.transform_param.crop_width

    def read_list(self, source: str) -> list[tuple[str, str]]:
        param = self.param
        if param.label_type == param.PIXEL:
            return super().read_list(source)
        rows = read_rows(source, 1, "an image's file")
        labels = [str(param.ignore_label)] * len(rows)
        if param.label_type == param.IMAGE:
            labels = [row[1] if len(row) > 1 else "0" for row in rows]
            for label in labels:
                require(
                    label.isdecimal(),
                    f"{source}: {label!r} is not a class; label maps need label_type: PIXEL",
                )
        return list(zip(self.find_images([row[0] for row in rows], source), labels, strict=True))


class DenseImageData(LabelMapData):
    """SegNet's, with ENet's label_divide_factor."""

    blocks = ("dense_image_data_param", "transform_param", "data_param")
    size_line = "dense_image_data_layer.cpp:111"
    transform_type = "SegNetTransform"

    def configure(self) -> None:
        super().configure()
        transform, self.factor = self.spec.transform_param, self.param.label_divide_factor
        require(
            not (transform.mirror or transform.crop_size),
            "transform_param would mirror and crop images and labels apart; "
            "give mirror, crop_height and crop_width in dense_image_data_param",
        )
        require(any(self.window()) == all(self.window()), "give both crop_height and crop_width")
        require(self.factor > 0, "label_divide_factor must be positive")
        require(
            self.factor == 1 or not any(self.window()), "label_divide_factor cannot go with a crop"
        )

    def unread(self, block: str, names: tuple[str, ...]) -> list[str]:
        return super().unread(block, ("mean_file",) if block == self.blocks[0] else names)

    def window(self) -> Shape:
        return self.param.crop_height, self.param.crop_width

    def start(self, randomness: Randomness, device: torch.device) -> None:
        """SegNet seeds neither its transform nor its thread, so the fillers get those draws."""
        before = randomness.stream.state()
        super().start(randomness, device)
        randomness.stream.restore(before)
        randomness.stream.raw(self.param.shuffle + bool(self.param.rand_skip))
