"""Where the paths written in a project's files lead on this machine."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from caffelike import glog
from caffelike.errors import InputError, MissingInputError


@dataclass(frozen=True)
class Paths:
    """Resolves the paths named by one file, which lies in `folder`."""

    mapping: Mapping[str, str] = field(default_factory=dict)
    folder: str | None = None

    def named_by(self, file: str) -> "Paths":
        return replace(self, folder=os.path.dirname(file))

    def mapped(self, written: str) -> str:
        """Replace the longest mapped prefix that ends where a path component does."""
        path = _forward_slashes(written)
        for old in sorted(self.mapping, key=len, reverse=True):
            prefix = _forward_slashes(old).rstrip("/")
            if path == prefix:
                return self.mapping[old]
            if path.startswith(prefix + "/"):
                return os.path.join(self.mapping[old], path[len(prefix) :].lstrip("/"))
        return written

    def output(self, written: str) -> str:
        """Where to write. A backslash is a Windows separator, and never part of a name."""
        return _forward_slashes(self.mapped(written))

    def find(self, written: str) -> str:
        """Locate an input: from the working folder, or else beside the file that names it."""
        return self.find_all([written])[0]

    def find_all(self, written: Sequence[str], list_folder: str | None = None) -> list[str]:
        """Locate the files of a list, all in one way: a namesake elsewhere is another file."""
        if not all(written):
            raise InputError("the path is empty")
        paths = [self.mapped(entry) for entry in written]
        folders = [folder for folder in (list_folder, self.folder) if folder is not None]
        way = next(
            (way for way in _ways(paths[0], folders) if os.path.exists(way(paths[0]))), _as_written
        )
        found = list(map(way, paths))
        for entry, path, place in zip(written, paths, found, strict=True):
            if not os.path.exists(place):
                origin = "" if path == entry else f" (mapped from {entry!r})"
                elsewhere = " or beside this file; --path-map can help" if folders else ""
                raise MissingInputError(
                    f"{path!r}{origin} is not found from the working folder{elsewhere}"
                )
        if found[0] not in (paths[0], _forward_slashes(paths[0])):
            likewise = f", and likewise for {len(found) - 1} more" if found[1:] else ""
            glog.warn(f"{paths[0]} is not there; using {found[0]}{likewise}")
        return found


def _ways(example: str, folders: list[str]) -> Iterator[Callable[[str], str]]:
    """For a/b/c: a/b/c, b/c and c in each folder, since projects get lifted out of trees."""
    yield _as_written
    for start in range(len(_parts(example))):
        for folder in folders:
            yield partial(_moved, folder, start)


def _as_written(path: str) -> str:
    return _forward_slashes(path) if "\\" in path and not os.path.exists(path) else path


def _moved(folder: str, start: int, path: str) -> str:
    return os.path.join(folder, *_parts(path)[start:] or [path])


def _parts(path: str) -> list[str]:
    return [part for part in _forward_slashes(path).split("/") if part not in ("", ".")]


def _forward_slashes(path: str) -> str:
    return path.replace("\\", "/")
