"""Reading Caffe's databases and messages, with no schema and no lock."""

import heapq
import struct
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from io import BytesIO
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import cramjam
import lmdb
import numpy as np
from numpy.typing import NDArray


def read_varint(stream: BinaryIO) -> int:
    value = shift = 0
    while (byte := stream.read(1)[0]) >= 128:
        value, shift = value | (byte - 128) << shift, shift + 7
    return value | byte << shift


def parse_message(content: bytes) -> dict[int, list[Any]]:
    """A protobuf message's fields by number, as lists of ints or of bytes."""
    fields, stream = defaultdict(list), BytesIO(content)
    while stream.tell() < len(content):
        number, kind = divmod(read_varint(stream), 8)
        length = {1: 8, 5: 4}.get(kind) or read_varint(stream)
        fields[number].append(stream.read(length) if kind else length)
    return fields


def read_blob(path: Path) -> NDArray[np.float32]:
    """The values of a .binaryproto file, flat."""
    fields = parse_message(path.read_bytes())
    doubles, floats = b"".join(fields[8]), b"".join(fields[5])
    values = np.frombuffer(doubles, "<f8") if doubles else np.frombuffer(floats, "<f4")
    return values.astype(np.float32)


@cache
def open_lmdb(path: Path) -> Any:
    """Cached, because a process may open a database only once."""
    return lmdb.open(bytes(path), readonly=True, lock=False)


def lmdb_records(path: Path) -> Iterator[bytes]:
    """In the order of their keys, round and round."""
    database = open_lmdb(path.resolve())
    while database.stat()["entries"]:
        with database.begin() as transaction:
            yield from transaction.cursor().iternext(keys=False)
    raise ValueError(f"{path} holds no records")


def leveldb_records(path: Path) -> Iterator[bytes]:
    """In the order of their keys, round and round.

    The files are read directly, since LevelDB's library would lock and rewrite them.
    """
    while True:
        files = [leveldb_table(file) for file in path.glob("[0-9]*.[ls][ds][bt]")]
        files += [iter(sorted(leveldb_log(file))) for file in path.glob("[0-9]*.log")]
        count = 0
        for _, writes in groupby(heapq.merge(*files), key=lambda write: write[0]):
            if content := next(writes)[2]:
                count += 1
                yield content
        if not count:
            raise ValueError(f"{path} is not a LevelDB with records")


def leveldb_table(path: Path) -> Iterator[tuple[bytes, int, bytes]]:
    """Each write's key, age and content, which is empty for a deletion."""

    def block(handle: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
        offset, length = read_varint(handle), read_varint(handle)
        with path.open("rb") as file:
            file.seek(offset)
            content, packing = file.read(length), file.read(1)[0]
        if packing:
            unpackers = {1: cramjam.snappy.decompress_raw, 2: cramjam.zstd.decompress}
            content = bytes(unpackers[packing](content))
        end = len(content) - 4 * (1 + int.from_bytes(content[-4:], "little"))
        stream, key = BytesIO(content), b""
        while stream.tell() < end:
            shared, added, length = (read_varint(stream) for _ in range(3))
            key = key[:shared] + stream.read(added)
            yield key, stream.read(length)

    with path.open("rb") as file:
        file.seek(-48, 2)
        footer = BytesIO(file.read())
    for _ in range(2):  # Skip the place of the filters.
        read_varint(footer)
    for _, handle in block(footer):
        for key, content in block(BytesIO(handle)):
            yield key[:-8], -int.from_bytes(key[-7:], "little"), content


def leveldb_log(path: Path) -> Iterator[tuple[bytes, int, bytes]]:
    """The writes that have not reached a table, in the same form."""
    content, stream = path.read_bytes(), BytesIO()
    for start in range(0, len(content), 32768):  # Join the fragments in each block.
        at = start
        while at + 7 <= min(start + 32768, len(content)):
            [length] = struct.unpack_from("<H", content, at + 4)
            stream.write(content[at + 7 : at + 7 + length])
            at += 7 + length
    stream.seek(0)
    while header := stream.read(12):
        first, count = struct.unpack("<QI", header)
        for sequence in range(first, first + count):
            is_kept, key = stream.read(1)[0], stream.read(read_varint(stream))
            yield key, -sequence, stream.read(read_varint(stream)) if is_kept else b""
