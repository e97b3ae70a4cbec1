"""A sweep's folder: how each cell ended, and the record that keeps other settings' results out."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from caffelike.errors import InputError, MachineError, error_context, require
from caffelike.experiments.sweep.cell import CellFiles
from caffelike.experiments.sweep.grid import Labels, Point, Setup
from caffelike.files import write_whole
from caffelike.names import Names

LOG_FILE = "train.log"
OUTCOME_FILE = "outcome.json"
FORMAT = 1
_RECORD = "sweep.json"
_LOCK = ".lock"
_ELSEWHERE = "give -o a new folder"


@dataclass
class Outcome:
    # pending, finished, diverged or failed
    status: str = "pending"
    message: str = ""
    # The last test's outputs. One that is not finite is None, since JSON has no NaN.
    outputs: dict[str, float | None] = field(default_factory=dict)
    # For the outputs that can be ranked: 1 if higher is better, and -1 if lower is.
    signs: dict[str, int] = field(default_factory=dict)

    @property
    def is_final(self) -> bool:
        """A failure may be the machine's, so that cell gets another try."""
        return self.status in ("finished", "diverged")

    def write(self, folder: str) -> None:
        text = json.dumps(asdict(self), indent=2) + "\n"
        write_whole({os.path.join(folder, OUTCOME_FILE): [text.encode()]}, overwrite=True)

    @classmethod
    def read(cls, folder: str) -> "Outcome":
        path = Path(folder, OUTCOME_FILE)
        with error_context(str(path)):
            try:
                stored = cls(**json.loads(path.read_bytes()))
                outputs = {k: v if v is None else float(v) for k, v in stored.outputs.items()}
                signs = {name: int(sign) for name, sign in stored.signs.items()}
                return cls(str(stored.status), str(stored.message), outputs, signs)
            except FileNotFoundError:
                return cls()
            except (ValueError, TypeError, AttributeError):
                raise InputError(
                    "it is damaged; remove it, and the sweep finishes that run again"
                ) from None


@dataclass
class StoredCell:
    """A cell as it was when its files were written."""

    point: Point
    folder: str
    fingerprint: str
    places: list[str]
    files: dict[str, str]


@dataclass
class Job:
    point: Point
    folder: str
    # From the paths in the cell's files to today's, if the sweep or its data has moved.
    moves: dict[str, str]
    outcome: Outcome

    @property
    def name(self) -> str:
        return os.path.basename(self.folder)


@contextmanager
def locked(folder: str, name: str = _LOCK) -> Iterator[None]:
    """Each worker holds a lock of its own, since it outlasts a killed sweep for a moment."""
    with error_context(folder):
        os.makedirs(folder, exist_ok=True)
    lock = FileLock(os.path.join(folder, name), timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another sweep is running in {folder}") from None
    except OSError as error:
        raise MachineError(f"cannot lock {folder}: {error.strerror}") from None
    try:
        for workers_lock in Path(folder).glob(f"{name}-*"):
            with locked(folder, workers_lock.name):
                pass
        yield
    finally:
        lock.release()


def locked_by_worker(folder: str, slot: int) -> AbstractContextManager[None]:
    return locked(folder, f"{_LOCK}-{slot}")


class SweepFolder:
    def __init__(self, folder: str) -> None:
        self.folder, self._path = folder, Path(folder, _RECORD)
        self._entries: list[StoredCell] = []
        # The digests of the summaries as the sweep wrote them.
        self._summaries: dict[str, str] = {}
        if self._path.exists():
            with error_context(str(self._path)):
                self._read()

    def _read(self) -> None:
        try:
            record = json.loads(self._path.read_bytes())
            require(
                record["format"] <= FORMAT,
                f"it has format {record['format']}, which needs a later caffelike",
            )
            self._entries = [StoredCell(**entry) for entry in record["cells"]]
            self._summaries = dict(record["summaries"])
            if any(os.path.basename(entry.folder) != entry.folder for entry in self._entries):
                raise ValueError
        except (ValueError, TypeError, KeyError):
            raise InputError(f"it is damaged, or not the record of a sweep; {_ELSEWHERE}") from None

    def _save(self) -> None:
        cells = list(map(asdict, self._entries))
        text = json.dumps(
            {"format": FORMAT, "cells": cells, "summaries": self._summaries}, indent=1
        )
        write_whole({str(self._path): [text.encode(), b"\n"]}, overwrite=True)

    def lay_out(self, setups: Sequence[Setup], precision: str) -> list[Job]:
        """Give each cell its folder and files. Nothing is written unless all old cells fit in."""
        begun = {_key(entry.point): entry for entry in self._entries if self._has_files(entry)}
        wanted = {_key(setup.point) for setup in setups}
        for key, entry in begun.items():
            require(
                key in wanted,
                f"{self.folder} has a run that this command lacks "
                f"({', '.join(f'{axis} {value}' for axis, value in entry.point.items() if value)})"
                f"; a sweep can gain runs but not lose them, so {_ELSEWHERE}",
            )
        labels = Labels([setup.point for setup in setups])
        emptied = {_key(entry.point): entry.folder for entry in self._entries}
        names = Names([*os.listdir(self.folder), *emptied.values(), "results.csv", "report.md"])
        jobs, entries, fresh = [], [], []
        for setup in setups:
            key = _key(setup.point)
            name = emptied.get(key) or names.claim(labels.folder(setup.point))
            cell = CellFiles(setup, folder := os.path.join(self.folder, name), precision)
            outcome = Outcome.read(folder)
            if key in begun:
                _require_unchanged(entry := begun[key], cell, folder, outcome.is_final)
                entry.fingerprint = cell.fingerprint  # It may cover more than the recorded one.
            else:
                digests = {file: _digest(content) for file, content in cell.files.items()}
                entry = StoredCell(setup.point, name, cell.fingerprint, cell.places, digests)
                fresh.append(cell)
            moves = dict(zip(entry.places, cell.places, strict=False))
            moves = moves if any(old != new for old, new in moves.items()) else {}
            jobs.append(Job(setup.point, folder, moves | cell.plugin_paths, outcome))
            entries.append(entry)
        self._entries = entries
        self._save()
        for cell in fresh:
            with error_context(cell.folder):
                os.makedirs(cell.folder, exist_ok=True)
            write_whole({os.path.join(cell.folder, k): [text] for k, text in cell.files.items()})
        return jobs

    def _has_files(self, entry: StoredCell) -> bool:
        """A cell whose folder was removed starts again."""
        return any(Path(self.folder, entry.folder).glob("[!.]*"))

    def write_summaries(self, contents: Mapping[str, bytes]) -> None:
        """A file that is not as the sweep left it is the user's, and becomes a backup."""
        for name, content in contents.items():
            path = Path(self.folder, name)
            with error_context(str(path)):
                present = _digest(path.read_bytes()) if path.exists() else None
            if present != _digest(content):
                write_whole({str(path): [content]}, overwrite=present == self._summaries.get(name))
            self._summaries[name] = _digest(content)
        self._save()


def _require_unchanged(entry: StoredCell, cell: CellFiles, folder: str, is_done: bool) -> None:
    remedy = f"remove that folder to train it afresh, or {_ELSEWHERE}"
    require(
        entry.fingerprint in (cell.fingerprint, cell.first_fingerprint),
        f"{folder} was set up with another solver, net, data or precision than now; {remedy}",
    )
    for name, digest in {} if is_done else entry.files.items():
        path = Path(folder, name)
        with error_context(str(path)):
            is_intact = path.exists() and _digest(path.read_bytes()) == digest
        require(is_intact, f"{path} has changed, and its run is not done; {remedy}")


def _key(point: Point) -> frozenset[tuple[str, str]]:
    return frozenset(point.items())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
