"""A LevelDB as its records in order: the newest write of each key in its logs and tables."""

import heapq
import os
import struct
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from threading import Lock
from weakref import finalize

import cramjam

from caffelike.data import Record
from caffelike.data.leveldb import coding
from caffelike.data.leveldb.log import Log
from caffelike.data.leveldb.table import Entry, Table
from caffelike.errors import InputError, error_context, require

_ORDER = itemgetter(0, 1)


class LevelDB:
    """Its one cursor stays where the last read ended, since the next one mostly begins there."""

    def __init__(self, path: str) -> None:
        self.path, self._lock = path, Lock()
        with self._reporting():
            self._descriptor = os.open(path, os.O_RDONLY) if os.name == "posix" else None
            if self._descriptor is not None:  # While it is open, no other folder takes its inode.
                finalize(self, os.close, self._descriptor)
            numbers = self._read_manifest()
            logs = [
                Log(str(log))
                for log in Path(path).glob("[0-9]*.log")
                if int(log.stem) >= numbers[coding.LOG_NUMBER]
                or int(log.stem) == numbers.get(coding.PREVIOUS_LOG)
            ]
            self.size = sum(file.stat().st_size for file in Path(path).iterdir())
            self._logged = sorted(chain.from_iterable(log.entries() for log in logs), key=_ORDER)
            self._seek(b"")

    def _read_manifest(self) -> dict[int, int]:
        """Find the tables that are in use, and return the manifest's counters."""
        folder = Path(self.path)
        name = (folder / "CURRENT").read_text().strip()
        require(name.removeprefix("MANIFEST-").isdecimal(), "its CURRENT file names no manifest")
        manifest = Log(str(folder / name))
        numbers: dict[int, int] = {}
        tables: dict[tuple[int, int], tuple[int, bytes, bytes]] = {}
        for record in manifest.records:
            edit = coding.Scanner(manifest.read(*record))
            while edit.position < len(edit.content):
                if (field := edit.number()) == coding.COMPARATOR_NAME:
                    require(edit.string() == coding.COMPARATOR, "its keys have a custom order")
                elif field == coding.COMPACTION_POINT:
                    edit.number(), edit.string()
                elif field == coding.DELETED_TABLE:
                    tables.pop((edit.number(), edit.number()), None)
                elif field == coding.NEW_TABLE:
                    place = edit.number(), edit.number()
                    tables[place] = edit.number(), edit.string()[:-8], edit.string()[:-8]
                else:
                    numbers[field] = edit.number()
        levels: list[list[Table]] = [[] for _ in range(coding.LEVELS)]
        for (level, number), (size, smallest, largest) in tables.items():
            file = folder / f"{number:06}.sst"  # The name until 2013.
            file = file if file.exists() else file.with_suffix(".ldb")
            require(
                file.exists() and file.stat().st_size >= size,
                f"{file.name} is missing or cut short",
            )
            levels[level].append(Table(smallest, largest, str(file), size))
        # The tables of the first level overlap. Those of any other follow one another.
        self._runs = [[table] for table in levels[0]] + [sorted(level) for level in levels[1:]]
        return numbers

    def _entries(self, start: bytes) -> Iterator[Entry]:
        logged = self._logged[bisect_left(self._logged, start, key=itemgetter(0)) :]
        runs = [chain.from_iterable([table.entries(start) for table in run]) for run in self._runs]
        for _, writes in groupby(heapq.merge(logged, *runs, key=_ORDER), itemgetter(0)):
            if (newest := next(writes)).load:
                yield newest

    def _seek(self, start: bytes) -> None:
        self._cursor = self._entries(start)
        if (first := next(self._cursor, None)) is not None:
            self._next = first
        else:
            require(start, "it holds no records")
            self._seek(b"")

    def __len__(self) -> int:
        with self._reporting():
            return sum(1 for _ in self._entries(b""))

    def keys(self) -> list[bytes]:
        with self._reporting():
            return [entry.key for entry in self._entries(b"")]

    def read(
        self, start: bytes, count: int, rank: int, ranks: int
    ) -> tuple[list[Record], bytes, int]:
        records, wraps = [], 0
        with self._lock, self._reporting():
            require(
                self._descriptor is None
                or os.path.samestat(os.fstat(self._descriptor), os.stat(self.path)),
                "it was replaced during the run; give the new database another name",
            )
            if start != self._next.key:
                self._seek(start)
            for index in range(count * ranks):
                key, _, load = self._next
                if load and index % ranks == rank:
                    records.append((key, load()))
                if (following := next(self._cursor, None)) is not None:
                    self._next = following
                else:
                    self._seek(b"")
                    wraps += 1
            return records, self._next.key, wraps

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        with error_context(self.path):
            try:
                yield
            except (LookupError, ValueError, struct.error, cramjam.DecompressionError):
                raise InputError("this LevelDB is damaged or cut short") from None
