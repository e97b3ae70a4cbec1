"""SSD's AnnotatedData, and its resizing and noise for Data and ImageData."""

from collections.abc import Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from caffelike import glog, hooks
from caffelike.data.batches import Position
from caffelike.data.transform import Transform
from caffelike.errors import require
from caffelike.forks.ssd.data import sampling
from caffelike.forks.ssd.training import ReadsObjects
from caffelike.formats.blobs import Shape
from caffelike.formats.dialect import added_fields
from caffelike.formats.schema import LayerParameter
from caffelike.layers.base import Layer, register_variant
from caffelike.layers.readers import Data, ImageData, Prefetching
from caffelike.layers.sources import GivenShapes, Source

if TYPE_CHECKING:  # OpenCV takes a while to import.
    from caffelike.forks.ssd.data.reader import AnnotatedReader

_FOR_BOXES = ("distort_param", "expand_param", "emit_constraint")
_FIELDS = {"resize_param", "noise_param", "crop_h", "crop_w", *_FOR_BOXES}


def _augments(spec: LayerParameter) -> bool:
    return not _FIELDS.isdisjoint(added_fields(spec.transform_param))


class Augmenting(Prefetching):
    ported: Any = Source.ported
    narrows_ratios = keeps_records = False

    def configure(self) -> None:
        from caffelike.forks.ssd.data.augmentation import Augmentation

        super().configure()
        transform, data = self.spec.transform_param, self.spec.data_param
        others = sorted({*added_fields(transform), *added_fields(data)} - _FIELDS)
        require(not others, f"SSD's transform_param does not go with {', '.join(others)}")
        self.augmentation = Augmentation(self.spec, self.in_train_phase, self.narrows_ratios)

    def stated_shape(self, given: Shape | None) -> Shape | None:
        param, resize = self.spec.transform_param, self.spec.transform_param.resize_param
        size = (
            self.augmentation.crop if all(self.augmentation.crop) else (resize.height, resize.width)
        )
        if not all(size) or (given is not None and len(given) != 3):
            return super().stated_shape(given)
        is_grey = param.force_gray or not self.spec.image_data_param.is_color
        return self.param.batch_size, given[0] if given else 1 if is_grey else 3, *size


class AnnotatedData(Augmenting, Data):
    blocks = ("data_param", "transform_param", "annotated_data_param")  # type: ignore[assignment]
    size_line = "annotated_data_layer.cpp:62"
    reader: "AnnotatedReader"

    def ignored_fields(self) -> list[str]:
        samplers = self.spec.annotated_data_param.batch_sampler
        later = {
            m: None for s in samplers for m in sampling.stated_measures(s.sample_constraint)[1:]
        }
        return super().ignored_fields() + [f"a limit on {m}, beside an earlier one," for m in later]

    def make_transform(self) -> Transform:
        from caffelike.forks.ssd.data.reader import LastTransform

        return LastTransform(self.augmentation, self.paths)

    def make_reader(self) -> "AnnotatedReader":
        from caffelike.forks.ssd.data.reader import AnnotatedReader

        reader = AnnotatedReader(
            self.database, self.transform, self.param.batch_size, self.augmentation
        )
        for name in self.unread("transform_param", ("distort_param", "noise_param")):
            if not reader.is_encoded:
                glog.warn(f"{self.spec.name}: as in the fork, {name} acts only on encoded images")
        return reader

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [super().top_shapes()[0], self.reader.label_shape()][: len(self.spec.top)]

    def shapes_with(self, given: GivenShapes, found: list[Shape] | None) -> list[Shape] | None:
        if (shapes := super().shapes_with(given, found)) is None:
            return None
        labels = (
            found[1:] if found and found[-1][-1] == 8 else shapes[1:] if found else [(1, 1, 1, 8)]
        )
        return [shapes[0], *map(given.get, self.spec.top[1:], labels)]

    def first_position(self) -> Position:
        """The fork seeds a thread that reads, the transform twice, and a thread that augments."""
        is_seeded, rank = self.augmentation.is_seeded, self.share.rank
        self.stream.raw(2 if is_seeded else 1)
        placing = (self.stream if is_seeded else deepcopy(self.stream)).spawn(rank)
        # That last seed is the one that `start` goes on to discard.
        return Position(transform=placing.state(), picker=deepcopy(self.stream).spawn(rank).state())


@register_variant("AnnotatedData", dialect="textboxes")
class TextBoxesAnnotatedData(AnnotatedData):
    narrows_ratios = True


def _check_labels_when_read(layers: Sequence[Layer]) -> None:
    """Only the reader knows a record's key, so it learns what the net asks of its labels."""
    sources: dict[str, AnnotatedData] = {}
    for layer in layers:
        tops, bottoms = layer.spec.top, layer.spec.bottom
        if isinstance(layer, AnnotatedData):
            sources |= dict.fromkeys(tops[1:], layer)
        elif layer.spec.type == "Split" and bottoms[0] in sources:
            sources |= dict.fromkeys(tops, sources[bottoms[0]])
        elif isinstance(layer, ReadsObjects) and bottoms[layer.objects_bottom] in sources:
            sources[bottoms[layer.objects_bottom]].reader.classes.append(layer.classes())


hooks.AFTER_NET_IS_BUILT.append(_check_labels_when_read)


class WithoutBoxes(Augmenting):
    def ignored_fields(self) -> list[str]:
        return super().ignored_fields() + self.unread("transform_param", _FOR_BOXES)

    def make_transform(self) -> Transform:
        from caffelike.forks.ssd.data.reader import WholeTransform

        return WholeTransform(self.augmentation, self.paths)


@register_variant("Data", _augments)
class SSDData(WithoutBoxes, Data):
    pass


@register_variant("ImageData", _augments)
class SSDImageData(WithoutBoxes, ImageData):
    pass
