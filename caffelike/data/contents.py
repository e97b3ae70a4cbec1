"""What a database or a list holds: its records, their shapes and their classes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from caffelike.data import Image, datum, labels, lists
from caffelike.data.database import Database, all_records, open_database
from caffelike.formats.blobs import Shape

SAMPLED_IMAGES = 32
_MOST_BYTES_READ = 1 << 28


@dataclass(frozen=True)
class Contents:
    records: int
    # Of the first few records. The images of a list have none, since its layer resizes them.
    shapes: set[Shape]
    classes: int
    # False if the source is too large for all of its labels to be read.
    has_all_classes: bool = True


def read_contents(source: str, backend: str) -> Contents:
    """`backend` is lmdb, leveldb, images or hdf5. A label map, if any, tells the classes."""
    named = len(labels.names_beside([source]))
    if backend == "images":
        names, numbers = lists.read_image_list(source, labels_optional=True)
        return Contents(len(names), set(), named or max(numbers) + 1)
    if backend == "hdf5":
        return _hdf5_contents(lists.read_text(source).split(), named)
    database = open_database(source, backend)
    count, shapes = len(database), {image.shape for image in first_images(database)}
    if named:
        return Contents(count, shapes, named)
    found = list(_labels(database))
    return Contents(count, shapes, max(found) + 1, len(found) == count)


def first_images(database: Database, count: int = SAMPLED_IMAGES) -> list[Image]:
    records = islice(all_records(database), count)
    return [datum.decode(record, database.path)[0] for record in records]


def _labels(database: Database) -> Iterator[int]:
    size = 0
    for record in all_records(database):
        yield datum.label_of(record, database.path)
        if (size := size + len(record[1])) > _MOST_BYTES_READ:
            return


def _hdf5_contents(files: list[str], named: int) -> Contents:
    from caffelike.data.hdf5_rows import Rows
    from caffelike.formats import hdf5

    rows, highest = Rows(files, ["data", "label"]), 0
    for file in files:
        with hdf5.opened(file) as content:
            highest = max(highest, int(hdf5.numbers(content, "label")[...].max()))
    return Contents(sum(rows.counts), {rows.row_shapes[0]}, named or highest + 1)
