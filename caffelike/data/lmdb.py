"""LMDB databases: read without a trace, and written so that Caffe can open them."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from weakref import WeakValueDictionary

import lmdb

from caffelike.errors import InputError, require
from caffelike.files import draft_name

Record = tuple[bytes, bytes]

_RECORDS_PER_COMMIT = 1000
# The lmdb package refuses to open a database twice in one process.
_opened: WeakValueDictionary[str, "Database"] = WeakValueDictionary()


def open_database(path: str) -> "Database":
    require(
        os.path.isfile(_data_file(path)), f"{path} is not an LMDB: it is no folder with a data.mdb"
    )
    real_path = os.path.realpath(path)
    database = _opened.get(real_path)
    if database is None or database.stamp != _stamp(path):
        if database is not None:
            database.close()  # It has been written anew since.
        database = _opened[real_path] = Database(path)
    return database


class Database:
    """Holds no cursor, so that any number of layers and threads can share it."""

    def __init__(self, path: str) -> None:
        self.path, self.stamp = path, _stamp(path)
        size = os.path.getsize(_data_file(path))
        with _reporting(path):
            # Without the lock file, reading changes nothing and needs no write permission.
            self._environment = lmdb.open(path, readonly=True, lock=False)
            pages = self._environment.info()["last_pgno"] + 1
            statistics = self._environment.stat()
        # Reading past the end of the mapping would kill the process.
        require(size >= pages * statistics["psize"], f"{_data_file(path)} is cut short")
        require(statistics["entries"], f"{path} holds no records")

    def read(self, start: bytes, count: int) -> tuple[list[Record], bytes, int]:
        """Read `count` records from the key `start` on (empty for the first), wrapping round.

        Also returns the key that follows them, and how often the end was passed.
        """
        records, wraps = [], 0
        with _reporting(self.path), self._environment.begin() as transaction:
            cursor = transaction.cursor()
            if not (start and cursor.set_range(start)):
                cursor.first()
            for _ in range(count):
                key, value = cursor.item()
                records.append((bytes(key), bytes(value)))
                if not cursor.next():
                    cursor.first()
                    wraps += 1
            return records, bytes(cursor.key()), wraps

    def close(self) -> None:
        self._environment.close()


def write_database(path: str, records: Iterable[Record]) -> None:
    """Create a database, which appears under its name only once it is complete."""
    require(not os.path.lexists(path), f"{path} already exists; remove it or choose another name")
    draft = draft_name(os.path.normpath(path))
    remaining = iter(records)
    try:
        with _reporting(path):
            os.makedirs(draft)
            # Caffe cannot read the newer on-disk format.
            with lmdb.open(draft, lib_version=0, sync=False) as environment:
                while group := list(islice(remaining, _RECORDS_PER_COMMIT)):
                    _commit(environment, group)
                environment.sync(True)
            os.rename(draft, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _commit(environment: lmdb.Environment, records: list[Record]) -> None:
    while True:
        try:
            with environment.begin(write=True) as transaction:
                transaction.cursor().putmulti(records)
            return
        except lmdb.MapFullError:
            environment.set_mapsize(2 * environment.info()["map_size"])


@contextmanager
def _reporting(path: str) -> Iterator[None]:
    try:
        yield
    except (lmdb.Error, OSError) as error:
        raise InputError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from None


def _data_file(path: str) -> str:
    return os.path.join(path, "data.mdb")


def _stamp(path: str) -> tuple[int, int, int]:
    status = os.stat(_data_file(path))
    return status.st_ino, status.st_size, status.st_mtime_ns
