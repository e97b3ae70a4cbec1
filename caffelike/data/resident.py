"""A small database, decoded once."""

from dataclasses import dataclass

import numpy as np

from caffelike.data import Image, datum
from caffelike.data.database import Database
from caffelike.data.groups import decoded_groups
from caffelike.errors import InputError
from caffelike.formats.blobs import Array


@dataclass(frozen=True)
class Table:
    keys: list[bytes]
    images: Image
    labels: Array


def read_table(database: Database, colour: bool | None, most_bytes: int) -> Table | None:
    """None unless it is small and all its images are alike. Faults are left to the reader."""
    try:
        first, _ = datum.decode(database.read(b"", 1)[0][0], database.path, colour)
        # Counting a large LevelDB takes long. A database's pages are at least about half full.
        is_large = database.opened.size > 2 * most_bytes
        if is_large or (count := len(database)) * first.nbytes > most_bytes:
            return None
        table = Table([], np.empty((count, *first.shape), first.dtype), np.empty(count, np.float32))
        for records, images, labels in decoded_groups(database, colour):
            if images.dtype != first.dtype:
                return None
            rows = slice(len(table.keys), len(table.keys) + len(records))
            table.images[rows], table.labels[rows] = images, labels
            table.keys.extend(key for key, _ in records)
    except InputError:
        return None
    return table
