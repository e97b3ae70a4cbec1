"""Writing a new LevelDB from records that come in order: finished tables, and no log."""

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

from caffelike.data import Record
from caffelike.data.leveldb import coding
from caffelike.formats.wire import varint

_BLOCK_SIZE = 1 << 16
_MANIFEST = 1  # The tables take the numbers after it.
_FIRST_WRITE = (1 << 8 | coding.VALUE).to_bytes(8, "little")


@contextmanager
def writing(folder: str) -> Iterator[Callable[[list[Record]], None]]:
    """Gives a function that writes records as the next table."""
    edits = [varint(coding.COMPARATOR_NAME) + _string(coding.COMPARATOR)]
    numbers = count(_MANIFEST + 1)

    def write(records: list[Record]) -> None:
        records, number = [(key + _FIRST_WRITE, value) for key, value in records], next(numbers)
        _save(folder, f"{number:06}.ldb", table := _table(records))
        # In the last level, LevelDB never finds a reason to rewrite it.
        fields = b"".join(map(varint, (coding.NEW_TABLE, coding.LEVELS - 1, number, len(table))))
        edits.append(fields + _string(records[0][0]) + _string(records[-1][0]))

    yield write
    counters = coding.LOG_NUMBER, 0, coding.NEXT_FILE, next(numbers), coding.LAST_SEQUENCE, 1
    name = f"MANIFEST-{_MANIFEST:06}"
    _save(folder, name, _log([*edits, b"".join(map(varint, counters))]))
    _save(folder, "CURRENT", f"{name}\n".encode())


def _table(records: list[Record]) -> bytearray:
    table, size = bytearray(), sum(len(key) + len(value) for key, value in records)
    step = _BLOCK_SIZE * len(records) // size + 1
    blocks = (records[start : start + step] for start in range(0, len(records), step))
    index = [(block[-1][0], _append(table, block)) for block in blocks]
    handles = _append(table, []) + _append(table, index)
    table += handles.ljust(coding.TABLE_FOOTER - 8, b"\0") + coding.TABLE_MAGIC
    return table


def _append(table: bytearray, records: list[Record]) -> bytes:
    """Add an uncompressed block, with every key in full. Return its handle."""
    block, starts = bytearray(), []
    for key, value in records:
        starts.append(len(block))
        block += b"\0" + varint(len(key)) + varint(len(value)) + key + value
    starts = starts or [0]
    block += struct.pack(f"<{len(starts) + 1}I", *starts, len(starts))
    handle = varint(len(table)) + varint(len(block))
    block += b"\0"
    table += block + struct.pack("<I", coding.checksum(bytes(block)))
    return handle


def _save(folder: str, name: str, content: bytes | bytearray) -> None:
    with open(os.path.join(folder, name), "xb") as file:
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
