"""Writing a new LevelDB from records that come in order: finished tables, and no log."""

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from caffelike.data import Record
from caffelike.data.leveldb import coding
from caffelike.formats.wire import varint

_BLOCK_SIZE = 1 << 16
_TABLE_SIZE = 1 << 25
_MANIFEST = 1  # The tables take the numbers after it.
_FIRST_WRITE = (1 << 8 | coding.VALUE).to_bytes(8, "little")


@contextmanager
def writing(folder: str) -> Iterator[Callable[[bytes, bytes], None]]:
    writer = _Writer(folder)
    yield writer.put
    writer.finish()


class _Writer:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._number = _MANIFEST + 1
        self._edits = [varint(coding.COMPARATOR_NAME) + _string(coding.COMPARATOR)]
        self._table = bytearray()
        self._smallest = b""
        self._index: list[Record] = []
        self._block: list[Record] = []
        self._block_size = 0

    def put(self, key: bytes, value: bytes) -> None:
        self._block.append((key + _FIRST_WRITE, value))
        self._smallest = self._smallest or key + _FIRST_WRITE
        self._block_size += len(key) + len(value)
        if self._block_size >= _BLOCK_SIZE:
            self._end_block()
        if len(self._table) >= _TABLE_SIZE:
            self._end_table()

    def finish(self) -> None:
        self._end_block()
        self._end_table()
        counters = coding.LOG_NUMBER, 0, coding.NEXT_FILE, self._number, coding.LAST_SEQUENCE, 1
        name = f"MANIFEST-{_MANIFEST:06}"
        self._save(name, _log([*self._edits, b"".join(map(varint, counters))]))
        self._save("CURRENT", f"{name}\n".encode())

    def _end_block(self) -> None:
        if self._block:
            self._index.append((self._block[-1][0], self._append(self._block)))
            self._block, self._block_size = [], 0

    def _end_table(self) -> None:
        if not self._index:
            return
        handles = self._append([]) + self._append(self._index)
        self._table += handles.ljust(coding.TABLE_FOOTER - 8, b"\0") + coding.TABLE_MAGIC
        self._save(f"{self._number:06}.ldb", self._table)
        # In the last level, LevelDB never finds a reason to rewrite it.
        numbers = coding.NEW_TABLE, coding.LEVELS - 1, self._number, len(self._table)
        bounds = _string(self._smallest) + _string(self._index[-1][0])
        self._edits.append(b"".join(map(varint, numbers)) + bounds)
        self._number += 1
        self._table, self._index, self._smallest = bytearray(), [], b""

    def _append(self, records: list[Record]) -> bytes:
        """Add an uncompressed block, with every key in full. Return its handle."""
        block, starts = bytearray(), []
        for key, value in records:
            starts.append(len(block))
            block += b"\0" + varint(len(key)) + varint(len(value)) + key + value
        starts = starts or [0]
        block += struct.pack(f"<{len(starts) + 1}I", *starts, len(starts))
        handle = varint(len(self._table)) + varint(len(block))
        block += b"\0"
        self._table += block + struct.pack("<I", coding.checksum(bytes(block)))
        return handle

    def _save(self, name: str, content: bytes | bytearray) -> None:
        with open(os.path.join(self._folder, name), "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())


def _string(content: bytes) -> bytes:
    return varint(len(content)) + content


def _log(records: list[bytes]) -> bytes:
    log, header = b"", struct.calcsize(coding.LOG_HEADER)
    for rest in records:
        kinds = coding.FIRST, coding.WHOLE
        while rest:
            if (room := -len(log) % coding.LOG_BLOCK) < header:
                log, room = log + bytes(room), coding.LOG_BLOCK
            piece, rest = rest[: room - header], rest[room - header :]
            kind, kinds = kinds[not rest], (coding.MIDDLE, coding.LAST)
            expected = coding.checksum(bytes([kind]) + piece)
            log += struct.pack(coding.LOG_HEADER, expected, len(piece), kind) + piece
    return log
