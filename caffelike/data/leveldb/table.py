"""Table files: sorted entries in checksummed blocks."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cramjam

from caffelike.data.leveldb import coding
from caffelike.errors import require

_UNPACKERS: dict[int, Callable[[memoryview], Any]] = {
    0: memoryview,
    1: cramjam.snappy.decompress_raw,
    2: cramjam.zstd.decompress,
}
_TRAILER = 5


class Entry(NamedTuple):
    key: bytes
    age: int  # The newest write of a key sorts first.
    load: Callable[[], bytes] | None  # None for a deletion.


@dataclass(frozen=True, order=True)
class Table:
    smallest: bytes
    largest: bytes
    path: str
    size: int

    def entries(self, start: bytes) -> Iterator[Entry]:
        if self.largest < start:
            return
        footer = coding.Scanner(self._read(self.size - coding.TABLE_FOOTER, coding.TABLE_FOOTER))
        footer.number(), footer.number()  # Where the filters are.
        for limit, handle in self._block(footer):
            if limit[:-8] < start:
                continue
            for stored, value in self._block(coding.Scanner(handle)):
                tag = int.from_bytes(stored[-8:], "little")
                load = partial(bytes, value) if tag & 255 == coding.VALUE else None
                if stored[:-8] >= start:
                    yield Entry(stored[:-8], -(tag >> 8), load)

    def _read(self, offset: int, length: int) -> bytes:
        """A file that stayed open would share its offset with a forked DataLoader worker."""
        with open(self.path, "rb") as file:
            file.seek(offset)
            return file.read(length)

    def _block(self, handle: coding.Scanner) -> Iterator[tuple[bytes, bytes]]:
        offset, length = handle.number(), handle.number()
        damaged = f"{os.path.basename(self.path)} is damaged"
        require(offset + length + _TRAILER <= self.size, damaged)
        stored = self._read(offset, length + _TRAILER)
        require(coding.checksum(stored[:-4]) == int.from_bytes(stored[-4:], "little"), damaged)
        # As a view, the block is not copied until a value is loaded.
        block: Any = memoryview(_UNPACKERS[stored[length]](memoryview(stored)[:length]))
        # The block ends in a list of places at which to start reading, and its length.
        end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
        scanner, key = coding.Scanner(block), b""
        while scanner.position < end:
            shared, added, value_length = scanner.number(), scanner.number(), scanner.number()
            key = key[:shared] + scanner.take(added)
            yield key, scanner.take(value_length)
