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
        end = self.size - coding.TABLE_FOOTER
        footer = coding.Scanner(self._read(end, coding.TABLE_FOOTER))
        footer.number(), footer.number()  # Where the filters are.
        offset, length = footer.number(), footer.number()
        # The footer has no checksum, but the index that it names always ends just before it.
        self._require(offset + length + _TRAILER == end)
        for limit, place in self._block(offset, length):
            if limit[:-8] < start:
                continue
            handle = coding.Scanner(place)
            for stored, value in self._block(handle.number(), handle.number()):
                tag = int.from_bytes(stored[-8:], "little")
                load = partial(bytes, value) if tag & 255 == coding.VALUE else None
                if stored[:-8] >= start:
                    yield Entry(stored[:-8], -(tag >> 8), load)

    def _read(self, offset: int, length: int) -> bytes:
        """A file that stayed open would share its offset with a forked DataLoader worker."""
        with open(self.path, "rb") as file:
            file.seek(offset)
            return file.read(length)

    def _require(self, is_whole: bool) -> None:
        require(is_whole, f"{os.path.basename(self.path)} is damaged")

    def _block(self, offset: int, length: int) -> Iterator[tuple[bytes, bytes]]:
        self._require(offset + length + _TRAILER <= self.size)
        stored = self._read(offset, length + _TRAILER)
        self._require(coding.checksum(stored[:-4]) == int.from_bytes(stored[-4:], "little"))
        # As a view, the block is not copied until a value is loaded.
        block: Any = memoryview(_UNPACKERS[stored[length]](memoryview(stored)[:length]))
        # The block ends in a list of places at which to start reading, and its length.
        end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
        scanner, key = coding.Scanner(block), b""
        while scanner.position < end:
            shared, added, value_length = scanner.number(), scanner.number(), scanner.number()
            key = key[:shared] + scanner.take(added)
            yield key, scanner.take(value_length)
