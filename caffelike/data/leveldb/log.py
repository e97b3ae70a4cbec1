"""Log files: the manifest, and the writes that have not yet reached a table.

Caffe leaves hundreds of megabytes in a log, so only the places of its values are kept in memory.
"""

import os
import struct
from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

from caffelike.data.leveldb import coding
from caffelike.data.leveldb.table import Entry
from caffelike.errors import require

_HEADER_SIZE = struct.calcsize(coding.LOG_HEADER)
_BATCH_HEADER = "<QI"
_LONGEST_NUMBER = 5


class Log:
    """The records of a log, laid end to end without the headers that cut them into fragments."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._starts: list[int] = [0]  # Of each fragment, and last, the total length.
        self._offsets: list[int] = []  # Of each fragment in the file.
        self.records: list[tuple[int, int]] = []
        with open(path, "rb") as file:
            self._index(file)

    def _index(self, file: BinaryIO) -> None:
        name, record_start = os.path.basename(self._path), None
        for number, block in enumerate(iter(partial(file.read, coding.LOG_BLOCK), b"")):
            at = 0
            while block[at:].strip(b"\0"):
                expected, length, kind = struct.unpack_from(coding.LOG_HEADER, block, at)
                at += _HEADER_SIZE
                opens = kind in (coding.WHOLE, coding.FIRST)
                require(
                    coding.checksum(block[at - 1 : at + length]) == expected
                    and opens == (record_start is None),
                    f"{name} is damaged or cut short",
                )
                record_start = self._starts[-1] if record_start is None else record_start
                self._offsets.append(number * coding.LOG_BLOCK + at)
                self._starts.append(self._starts[-1] + length)
                at += length
                if kind in (coding.WHOLE, coding.LAST):
                    self.records.append((record_start, self._starts[-1] - record_start))
                    record_start = None
        require(record_start is None, f"{name} is cut short")

    def read(self, start: int, length: int) -> bytes:
        with open(self._path, "rb", buffering=0) as file:
            return self._read(file, start, length)

    def _read(self, file: BinaryIO, start: int, length: int) -> bytes:
        end, pieces = min(start + length, self._starts[-1]), []
        while start < end:
            fragment = bisect_right(self._starts, start) - 1
            size = min(end, self._starts[fragment + 1]) - start
            file.seek(self._offsets[fragment] + start - self._starts[fragment])
            pieces.append(file.read(size))
            start += size
        return b"".join(pieces)

    def entries(self) -> Iterator[Entry]:
        """Each record is a batch of writes, numbered on from its first."""
        with open(self._path, "rb") as file:

            def span(at: int) -> tuple[int, int]:
                scanner = coding.Scanner(self._read(file, at, _LONGEST_NUMBER))
                length = scanner.number()
                return at + scanner.position, length

            for at, _ in self.records:
                header = self._read(file, at, struct.calcsize(_BATCH_HEADER))
                first, count = struct.unpack(_BATCH_HEADER, header)
                at += len(header)
                for sequence in range(first, first + count):
                    [kind], key = self._read(file, at, 1), span(at + 1)
                    value = span(sum(key)) if kind == coding.VALUE else None
                    load = None if value is None else partial(self.read, *value)
                    yield Entry(self._read(file, *key), -sequence, load)
                    at = sum(value or key)
