"""Writing files so that none is ever half there, and none of the user's is lost."""

import logging
import os
import platform
import re
import secrets
import shutil
import stat
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from glob import glob
from itertools import count
from typing import BinaryIO

from caffelike import glog
from caffelike.errors import MachineError, require

# The lock is held for a few renames. One that lasts this long was left by a kill.
_LOCK_SECONDS = 20
# Not every file system shows one machine's locks to another, so a draft's name tells its machine,
# and another machine's draft is left alone for a day.
_DRAFT = f".caffelike-{zlib.crc32(os.fsencode(platform.node())):08x}"
_FOREIGN_DRAFT_SECONDS = 24 * 3600

# The files that this process wrote, as it left them. It replaces them without a backup.
own_files: dict[str, tuple[object, ...]] = {}


def write_whole(
    contents: Mapping[str, Iterable[bytes | memoryview]], *, overwrite: bool = False, run: str = ""
) -> None:
    """Write a set of files, each under its final name only when all of them are on disk.

    They appear in the order given and old ones leave in reverse, so a later file, which may
    refer to an earlier one, is never seen without it. What is not a plain file is written through.
    A process's own files are backed up only if it wrote them for another `run`.
    """
    drafts, stack = {}, ExitStack()
    try:
        for path, chunks in contents.items():
            if not is_plain(path):
                with open_output(path, overwrite=overwrite) as file:
                    file.writelines(chunks)
                note_own(path)
                continue
            drafts[path] = stack.enter_context(draft_for(link_target(path)))
            with open(drafts[path], "xb") as draft:
                with suppress(OSError):
                    shutil.copymode(path, draft.name)
                draft.writelines(chunks)
                draft.flush()
                os.fsync(draft.fileno())
        if drafts:
            with _renaming(list(drafts.values())[-1]):
                old = [link_target(path) for path in reversed(drafts)]
                if not overwrite:
                    _back_up([name for name in old if not is_own(name, run)])
                for name in filter(os.path.exists, old[:-1]):
                    os.remove(name)
                for path in drafts:
                    os.replace(drafts[path], link_target(path))
                    note_own(path, run)
    except OSError as error:
        raise MachineError(f"cannot write {path}: {error.strerror}") from None
    finally:
        stack.close()


def open_output(path: str, *, overwrite: bool = False, append: bool = False) -> BinaryIO:
    """Open a file that is written bit by bit, such as a log."""
    for descriptor in (1, 2):
        if _is_same(path, descriptor):  # Opened anew, it would lose what `>>` has kept.
            return open(os.dup(descriptor), "wb")
    if _has_content(path) and not append:
        if overwrite or is_own(path):
            return open(path, "wb")
        if not is_plain(path):
            with _renaming(target := link_target(path)):
                _back_up([target], copy=True)
            return open(path, "wb")
        set_aside(path)
    return open(path, "ab")  # Another run may have created it just now.


class LogFile(logging.Handler):
    def __init__(self, path: str, *, overwrite: bool = False, append: bool = False) -> None:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        self._path, self._file = path, open_output(path, overwrite=overwrite, append=append)
        super().__init__()
        self.setFormatter(glog.Formatter())
        if append and self._file.seekable() and self._file.tell():
            self._file.write(b"\n")  # A kill may have cut the last line short.

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._file.write(f"{self.format(record)}\n".encode(errors="backslashreplace"))
            self._file.flush()
        except OSError as error:  # A full disk must not end the training.
            self.close()
            glog.logger.removeHandler(self)
            glog.warn(f"cannot write {self._path}, which ends here: {error.strerror}")

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()
        super().close()


def set_aside(path: str) -> None:
    """Move what a regular file holds to a numbered backup."""
    if _has_content(path):
        with _renaming(target := link_target(path)):
            _back_up([target])


def is_plain(path: str) -> bool:
    """Whether a new file can take this one's place, which this process does not hold open.

    An empty file is taken for a temporary one, which any process may hold.
    """
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return True
    if not (stat.S_ISREG(status.st_mode) and status.st_size):
        return False
    return not any(_is_same(path, int(name)) for name in glob("*", root_dir="/dev/fd"))


def link_target(path: str) -> str:
    return os.path.realpath(path) if os.path.islink(path) else path


@contextmanager
def draft_for(path: str) -> Iterator[str]:
    """A hidden name in the folder of `path`, from which a rename is atomic.

    Whatever still has that name at the end is removed. After a kill, the next process to write in
    the folder removes it.
    """
    folder = os.path.dirname(path)
    _remove_abandoned_drafts(os.path.abspath(folder))
    draft = os.path.join(folder, f"{_DRAFT}-{secrets.token_hex(6)}.part")
    with ExitStack() as stack:
        stack.callback(_remove_draft, draft)
        if os.path.isdir(folder or "."):  # filelock would create the folder.
            with suppress(OSError, NotImplementedError):  # Some file systems have no locks.
                stack.enter_context(_lock_of(draft))
        yield draft


@cache
def _remove_abandoned_drafts(folder: str) -> None:
    for name in glob(".caffelike-*.part", root_dir=folder):
        draft = os.path.join(folder, name)
        with suppress(OSError, NotImplementedError):  # filelock's Timeout is an OSError.
            age = time.time() - os.path.getmtime(draft)
            if name.startswith(_DRAFT) or age > _FOREIGN_DRAFT_SECONDS:
                with _lock_of(draft):
                    _remove_draft(draft)


def _lock_of(draft: str) -> AbstractContextManager[object]:
    """The system releases it when its process ends, in whatever way."""
    from filelock import FileLock

    return FileLock(f"{draft}.lock", timeout=0)


def _remove_draft(draft: str) -> None:
    shutil.rmtree(draft, ignore_errors=True)  # A database is a folder.
    for file in (draft, f"{draft}.lock"):
        with suppress(OSError):
            os.remove(file)


def expand_home(path: str) -> str:
    """No shell expands the ~ of a prototxt or of --flag=~/x. As in Caffe, a folder named ~ wins."""
    home = re.match(r"~[^/\\]*(?=[/\\])|~$", path)
    if not home or os.path.isdir(home[0]):
        return path
    expanded = os.path.expanduser(path)
    require(expanded != path, f"{path}: there is no home folder {home[0]}")
    return expanded


def note_own(path: str, run: str = "") -> None:
    own_files[os.path.realpath(path)] = _signature(path, run)


def is_own(path: str, run: str = "") -> bool:
    noted = own_files.get(os.path.realpath(path))
    return noted is not None and os.path.exists(path) and noted == _signature(path, run)


def _signature(path: str, run: str) -> tuple[object, ...]:
    status = os.stat(path)
    return os.getpid(), run, status.st_ino, status.st_size, status.st_mtime_ns


def _has_content(path: str) -> bool:
    try:
        status = os.stat(path)
    except OSError:
        return False
    return stat.S_ISREG(status.st_mode) and status.st_size > 0


def _is_same(path: str, descriptor: int) -> bool:
    try:
        status = os.stat(path)
        # On Windows, devices and pipes all have the number 0.
        return status.st_ino != 0 and os.path.samestat(status, os.stat(descriptor))
    except OSError:
        return False


@contextmanager
def _renaming(path: str) -> Iterator[None]:
    """One process at a time in the folder of `path`, or two would take one backup's name."""
    from filelock import SoftFileLock, Timeout

    lock = SoftFileLock(os.path.join(os.path.dirname(path), ".caffelike.lock"))
    while not lock.is_locked:
        try:
            lock.acquire(_LOCK_SECONDS, poll_interval=0.002)
        except Timeout:
            with suppress(FileNotFoundError):
                os.remove(lock.lock_file)
    try:
        yield
    finally:
        lock.release()


def _back_up(paths: Sequence[str], *, copy: bool = False) -> None:
    """Those of `paths` that exist get backups of one number."""
    suffix = next(
        suffix
        for suffix in (f".bak{number}" for number in count(1))
        if not any(os.path.lexists(path + suffix) for path in paths)
    )
    for path in filter(os.path.isfile, paths):
        (shutil.copy2 if copy else os.rename)(path, path + suffix)
        glog.warn(f"{'Copied' if copy else 'Moved'} the existing {path} to {path}{suffix}")
