"""AnnotatedDatum records, and what can be wrong with their boxes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from caffelike.data import Image, Record, datum, images
from caffelike.errors import InputError, error_context, require
from caffelike.formats.blobs import Array
from caffelike.formats.schema import AnnotatedDatum

# An object is a row of class, instance, box, and whether it is difficult.
COLUMNS, BOX = 7, slice(2, 6)


class Annotated(NamedTuple):
    name: str
    image: Image
    is_encoded: bool
    # None in a record for classification, which has only the label.
    objects: Array | None
    label: int


def decode(record: Record, database: str, colour: bool | None) -> Annotated:
    key, content = record
    name = datum.describe_record(database, key)
    with error_context(name):
        try:
            message = AnnotatedDatum.FromString(content)
        except DecodeError:
            raise InputError("it is not an AnnotatedDatum, or it is cut short") from None
        require(
            message.HasField("datum"), "it is not an AnnotatedDatum; convert-annoset makes those"
        )
        rows = [
            (group.group_label, item.instance_id, b.xmin, b.ymin, b.xmax, b.ymax, b.difficult)
            for group in message.annotation_group
            for item in group.annotation
            for b in [item.bbox]
        ]
        objects = np.array(rows, np.float32).reshape(-1, COLUMNS)
        require(np.isfinite(objects).all(), "a box has a coordinate that is not a finite number")
        stored, has_boxes = message.datum, rows or message.HasField("type")
        if has_boxes and stored.encoded:
            # The fork follows a photo's EXIF tag only under force_color, however the boxes lie.
            is_jpeg = stored.data.startswith(images.JPEG_START)
            image = images.decode(stored.data, colour, name, upright=is_jpeg)
            if is_sideways((stored.height, stored.width), image):
                image = images.decode(stored.data, colour, name, upright=False)
            return Annotated(name, image, True, objects, stored.label)
    image, label = datum.decode((key, stored.SerializeToString()), database, colour)
    return Annotated(name, image, stored.encoded, objects if has_boxes else None, label)


def is_sideways(stated: Sequence[float], upright: Image) -> bool:
    """Whether the boxes were drawn on an image of the `stated` size that EXIF had not turned."""
    _, height, width = upright.shape
    return height != width and tuple(stated) == (width, height)


def lost_boxes(boxes: Array) -> Iterator[str]:
    """Describes those that the fork drops without a word."""
    for left, top, right, bottom in boxes.tolist():
        box = f"the box ({left:g}, {top:g}, {right:g}, {bottom:g})"
        if left >= right or top >= bottom:
            yield f"{box} has no area"
        elif max(left, top) >= 1 or min(right, bottom) <= 0:
            yield f"{box} lies outside the image, which spans 0 to 1"


class Classes(NamedTuple):
    """The labels that a layer takes for objects."""

    layer: str
    background: int
    # Without it, there is no highest label.
    num_classes: int | None = None

    def check(self, objects: Array) -> None:
        for label in map(int, objects[:, 0].tolist()):
            require(
                label != self.background,
                f"an object has label {label}, the background_label_id of layer {self.layer!r}",
            )
            require(
                self.num_classes is None or 0 <= label < self.num_classes,
                f"an object has label {label}, but layer {self.layer!r} has num_classes: "
                f"{self.num_classes}, which counts the background",
            )
