"""LMDB databases: read without a trace, and written so that Caffe can open them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import islice
from threading import Lock, RLock
from typing import Any
from weakref import WeakValueDictionary, finalize

import lmdb

from caffelike.data import Record
from caffelike.errors import InputError, require

# Pages that have been read count as our memory, until the file is mapped anew.
_MOST_MAPPED = 1 << 23
_opening = Lock()
_opened: WeakValueDictionary[tuple[int, int], "LMDB"] = WeakValueDictionary()


def open_shared(path: str) -> "LMDB":
    """As in Caffe, a reader keeps its database when another is made under the same name."""
    status = os.stat(_data_file(path))
    database = _opened.get(file := (status.st_dev, status.st_ino))
    if database is None or database.has_changed():
        if database is not None:
            database.close()
        database = _opened[file] = LMDB(path)
    return database


def _open_unnoticed(file: str) -> lmdb.Environment:
    """Without the lock file, reading changes nothing and needs no write permission.

    The lmdb package refuses a second opening in one process, since the two would share their
    locks. Ours has none, so it is left out of that count, and the user's code can open the file.
    """
    guard = vars(import_module("lmdb._envid"))
    with _opening:
        identify, guard["env_keys"] = guard["env_keys"], lambda path, subdir: ()
        try:
            return lmdb.open(os.fsencode(file), subdir=False, readonly=True, lock=False)
        finally:
            guard["env_keys"] = identify


class LMDB:
    """Holds no cursor, so that any number of layers and threads can share it."""

    def __init__(self, path: str) -> None:
        self.path = path
        with _reporting(path):
            self._descriptor = os.open(_data_file(path), os.O_RDONLY)
            finalize(self, os.close, self._descriptor)
            self._environment = _open_unnoticed(_data_file(path))
            self._version: tuple[int, int] | None = self._read_version()  # None once it is closed.
            statistics = self._environment.stat()
        # Of the pages in use. Whoever opens it with `writemap` gives the file another length.
        self.size: int = self._version[0] * statistics["psize"]
        require(not self._is_cut_short(), f"{_data_file(path)} is cut short")
        self._touched, self._lock, self._is_viewed = 0, RLock(), False
        self._count: int = statistics["entries"]
        require(self._count, f"{path} holds no records")

    def __len__(self) -> int:
        return self._count

    def keys(self) -> list[bytes]:
        with self._reading(), self._environment.begin() as transaction:
            return list(map(bytes, transaction.cursor().iternext(keys=True, values=False)))

    def read(
        self, start: bytes, count: int, rank: int, ranks: int
    ) -> tuple[list[Record], bytes, int]:
        with self._reading(), self._environment.begin(buffers=True) as transaction:
            cursor = transaction.cursor()
            if not (start and cursor.set_range(start)):
                cursor.first()
            end, wraps = count * ranks, 0
            items = list(islice(cursor, end + 1))
            while len(items) <= end:
                cursor.first()
                items += islice(cursor, end + 1 - len(items))
                wraps += 1
            records: list[Any] = [
                (bytes(key), value if self._is_viewed else bytes(value))
                for key, value in items[rank:end:ranks]
            ]
            self._touched += sum(len(value) for _, value in records)
            return records, bytes(items[end][0]), wraps

    @contextmanager
    def viewing(self) -> Iterator[None]:
        """Values are views of the mapped file. The lock keeps other threads from unmapping it."""
        with self._reading():
            self._is_viewed = True
            try:
                yield
            finally:
                self._is_viewed = False

    def _read_version(self) -> tuple[int, int]:
        """The numbers of pages and of commits."""
        info = self._environment.info()
        return info["last_pgno"] + 1, info["last_txnid"]

    def _is_cut_short(self) -> bool:
        """Reading the mapping past the end of the file would kill the process."""
        return os.fstat(self._descriptor).st_size < self.size

    def has_changed(self) -> bool:
        return not self._version or self._is_cut_short() or self._read_version() != self._version

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Caffe's entry in the lock file keeps writers off the old pages. We make none."""
        changed = f"{self.path} was written to during the run; write to a copy of it instead"
        with self._lock, _reporting(self.path):
            require(not self.has_changed(), changed)
            if self.size > _MOST_MAPPED < self._touched and not self._is_viewed:
                self._environment.set_mapsize(self.size)
                self._touched = 0
            try:
                yield
            finally:  # A write also explains a record that could not be decoded.
                require(not self.has_changed(), changed)

    def close(self) -> None:
        with self._lock:
            self._environment.close()
            self._version = None


@contextmanager
def writing(folder: str) -> Iterator[Callable[[list[Record]], None]]:
    try:
        # Caffe cannot read the newer on-disk format.
        with lmdb.open(os.fsencode(folder), lib_version=0, sync=False) as environment:
            yield partial(_commit, environment)
            environment.sync(True)
    except lmdb.Error as error:
        raise OSError(str(error)) from None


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
        reason = str(error).removeprefix(f"{_data_file(path)}: ")
        raise InputError(f"{path}: {reason}") from None


def _data_file(path: str) -> str:
    return os.path.join(path, "data.mdb")
