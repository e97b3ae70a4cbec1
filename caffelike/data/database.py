"""Caffe's two kinds of database, behind one interface."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from itertools import chain, takewhile
from typing import TYPE_CHECKING

from caffelike.data import Record
from caffelike.errors import MachineError, error_context, require
from caffelike.files import draft_for

if TYPE_CHECKING:
    from caffelike.data.leveldb.reader import LevelDB
    from caffelike.data.lmdb import LMDB

# The file by which each kind is known.
_MARKS = {"lmdb": "data.mdb", "leveldb": "CURRENT"}
_RECORDS_AT_ONCE, _BYTES_AT_ONCE = 256, 1 << 17
_BYTES_PER_WRITE = 1 << 24


class Database:
    """Keeps no position, so readers can share it. It is pickled by name, and opened on demand."""

    def __init__(self, path: str, backend: str | None) -> None:
        self.path, self._backend = path, backend

    def __reduce__(self) -> tuple[object, ...]:
        return Database, (self.path, self._backend)

    def __deepcopy__(self, memo: object) -> "Database":
        return self

    @cached_property
    def opened(self) -> "LMDB | LevelDB":
        """For reading, which changes nothing in the folder and needs no write permission."""
        path = self.path
        found = backends_of(path)
        require(
            found, f"{path} is not a database: it is not a folder with a data.mdb or a CURRENT file"
        )
        backend = self._backend or found[0]
        advice = f"set backend to {found[0].upper()}"
        require(backend in found, f"{path} is not {backend.upper()}; {advice}")
        # Each library is imported only when it is needed.
        if backend == "lmdb":
            from caffelike.data import lmdb

            return lmdb.open_shared(path)
        from caffelike.data.leveldb.reader import LevelDB

        return LevelDB(path)

    @cached_property
    def keys(self) -> list[bytes]:
        return self.opened.keys()

    def __len__(self) -> int:
        return len(self.opened)

    def __getitem__(self, index: int) -> Record:
        return self.read(self.keys[index], 1)[0][0]

    def read(
        self, start: bytes, count: int, rank: int = 0, ranks: int = 1
    ) -> tuple[list[Record], bytes, int]:
        """Read `count` records from the key `start` on (empty for the first), wrapping round.

        Of each group of `ranks` records, only number `rank` is read.
        Also returns the key that follows them, and how often the end was passed.
        """
        return self.opened.read(start, count, rank, ranks)

    def viewing(self) -> AbstractContextManager[None]:
        """Within it, values may be memoryviews. Neither they nor arrays on them may outlive it."""
        return getattr(self.opened, "viewing", nullcontext)()


def backends_of(path: str) -> list[str]:
    """Those whose files a folder has."""
    return [kind for kind, mark in _MARKS.items() if os.path.isfile(os.path.join(path, mark))]


def open_database(path: str, backend: str | None = None) -> Database:
    database = Database(path, backend)
    _ = database.opened
    return database


def all_records(database: Database) -> Iterator[Record]:
    return chain.from_iterable(record_groups(database))


def record_groups(database: Database) -> Iterator[list[Record]]:
    """Each record once, in groups that fit the cache."""
    records, key, wraps = database.read(b"", 1)
    first = records[0][0]
    yield records
    while not wraps:
        count = min(_RECORDS_AT_ONCE, _BYTES_AT_ONCE // (len(records[-1][1]) + 1) + 1)
        records, key, wraps = database.read(key, count)
        yield list(takewhile(lambda record: record[0] != first, records)) if wraps else records


@contextmanager
def new_database(path: str, backend: str) -> Iterator[Callable[[bytes, bytes], None]]:
    """Gives a function that adds a record, in the order of the keys.

    The database appears under its name only once it is complete.
    """
    require_absent(path)
    if backend == "lmdb":
        from caffelike.data.lmdb import writing
    else:
        from caffelike.data.leveldb.writer import writing
    # Records wait here to be written together, as one transaction or one table.
    target, waiting, size = os.path.normpath(path), list[Record](), 0

    def put(key: bytes, value: bytes) -> None:
        nonlocal waiting, size
        waiting.append((key, value))
        if (size := size + len(key) + len(value)) >= _BYTES_PER_WRITE:
            write(waiting)
            waiting, size = [], 0

    with error_context(path):
        os.makedirs(os.path.dirname(target) or ".", exist_ok=True)
    try:
        with draft_for(target) as draft:
            with error_context(path):
                os.mkdir(draft)
            with writing(draft) as write:
                yield put
                if waiting:
                    write(waiting)
            os.rename(draft, path)
    except OSError as error:
        raise MachineError(f"cannot write {path}: {error.strerror or error}") from None


def require_absent(path: str) -> None:
    require(not os.path.lexists(path), f"{path} already exists; remove it or choose another name")


def write_database(path: str, records: Iterable[Record], backend: str = "lmdb") -> None:
    with new_database(path, backend) as put:
        for key, value in records:
            put(key, value)
