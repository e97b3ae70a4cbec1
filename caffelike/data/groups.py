"""A database's images, which must have one shape, decoded many at a time, and their mean."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from caffelike.data import Image, Record, datum
from caffelike.data.database import Database, record_groups
from caffelike.errors import InputError
from caffelike.formats.blobs import Array, Shape, describe
from caffelike.formats.schema import Datum
from caffelike.randomness.colour import ColourStatistics

# Up to so many images of bytes, single precision holds their sum exactly, in any order.
_MOST_EXACT = 2**24 // 255
_MOST_IN_16_BITS = 2**16 // 255


class Group(NamedTuple):
    records: list[Record]
    images: Image
    labels: list[int]


def decoded_groups(database: Database, colour: bool | None = None) -> Iterator[Group]:
    shape = datum.decode(database.read(b"", 1)[0][0], database.path, colour)[0].shape
    whole = datum.encode(np.zeros(shape, np.uint8))
    head, end = whole[: len(whole) - np.prod(shape)], len(whole)
    for records in record_groups(database):
        labels = _plain_labels(records, head, end)
        if labels is None:
            yield _one_by_one(records, shape, database.path, colour)
            continue
        width = max([len(value) for _, value in records])
        rows = b"".join([value.ljust(width) for _, value in records])
        pixels = np.ndarray((len(records), width), np.uint8, rows)[:, len(head) : end]
        yield Group(records, pixels.reshape(-1, *shape), labels)


def _plain_labels(records: list[Record], head: bytes, end: int) -> list[int] | None:
    """None unless each record is as Caffe writes it: `head`, pixels up to `end`, and a label."""
    tails = [value[end:] for _, value in records if len(value) >= end and value.startswith(head)]
    try:
        rests = {tail: Datum.FromString(tail) for tail in set(tails)}
    except DecodeError:
        return None
    is_plain = len(tails) == len(records) and not any(
        rest.encoded
        or any(field.name not in ("label", "encoded") for field, _ in rest.ListFields())
        for rest in rests.values()
    )
    return [rests[tail].label for tail in tails] if is_plain else None


def _one_by_one(records: list[Record], shape: Shape, database: str, colour: bool | None) -> Group:
    images, labels = zip(*(datum.decode(each, database, colour) for each in records), strict=True)
    for (key, _), image in zip(records, images, strict=True):
        if image.shape != shape:
            raise InputError(
                f"{datum.describe_record(database, key)}: it is {describe(image.shape)}, "
                f"but the first is {describe(shape)}"
            )
    return Group(records, np.array(images), list(labels))


def mean_image(groups: Iterable[Image], colours: ColourStatistics | None = None) -> Array:
    """As if summed in order and in single precision, so that the result is Caffe's to the bit."""
    total: Array = np.zeros(0, np.float32)
    count, is_exact = 0, True
    for images in groups:
        total = total if count else np.zeros(images.shape[1:], np.float32)
        count += len(images)
        is_exact &= images.dtype == np.uint8 and count <= _MOST_EXACT
        is_summed = is_exact and 1 < len(images) <= _MOST_IN_16_BITS
        for image in [images.sum(0, np.uint16)] if is_summed else images:
            total += image
        if colours is not None:
            for image in images:
                colours.add(image)
    return total / np.float32(count)
