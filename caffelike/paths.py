"""Where the paths written in a project's files lead on this machine."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from caffelike import glog, strings
from caffelike.errors import InputError, MissingInputError, require
from caffelike.lazily import Lazily

# Of a longer list, files from all over it are looked for at the start, and the rest when read.
_MOST_CHECKED = 100_000
_ADVICE = "say where each is with --path-map OLD=NEW"


class _Lookup(NamedTuple):
    """Paths, and the places to which they lead."""

    paths: Sequence[str]
    # If they are not where they say, the leading folders that are dropped, and what replaces them.
    root: list[str] = []  # noqa: RUF012
    folder: str | None = None

    @property
    def places(self) -> list[str]:
        return list(map(self.place, self.paths))

    def place(self, path: str) -> str:
        if self.folder is None:
            return _as_written(path)
        parts, count = _parts(path), len(self.root)
        return os.path.join(self.folder, *parts[count:]) if parts[:count] == self.root else path

    def move(self) -> tuple[list[str], list[str]]:
        """The old root and the new one, without the folders in which both end."""
        old, new = _parts(self.paths[0]), _parts(os.path.abspath(self.place(self.paths[0])))
        while old and new and old[-1] == new[-1]:
            del old[-1], new[-1]
        return old, new


@dataclass(frozen=True)
class Paths:
    """Resolves the paths named by one file, which lies in `folder`."""

    mapping: Mapping[str, str] = field(default_factory=dict)
    folder: str | None = None
    # Shared by the files of a project: what was found, and what is named but may never be read.
    _found: list[_Lookup] = field(default_factory=list, compare=False, repr=False)
    _named: list[_Lookup] = field(default_factory=list, compare=False, repr=False)

    def named_by(self, file: str) -> "Paths":
        """The first file begins a project, and those that it names belong to that."""
        project = Paths(self.mapping) if self.folder is None else self
        return replace(project, folder=os.path.dirname(file))

    def absolute_mapping(self) -> dict[str, str]:
        """For code that may run in another working folder."""
        return {old: os.path.abspath(new) for old, new in self.mapping.items()}

    def mapped(self, written: str) -> str:
        """Replace the longest mapped prefix that ends where a path component does."""
        written = strings.native(written)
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

    def mention(self, written: Iterable[str]) -> None:
        """Take note of paths that this run may not read, so that no other takes their files."""
        self._named.extend(self._look_up([self.mapped(entry)]) for entry in written if entry)

    def find(self, written: str) -> str:
        """Locate an input: from the working folder, or else beside the file that names it."""
        return self.find_all([written])[0]

    def find_all(self, written: Sequence[str], list_folder: str | None = None) -> Sequence[str]:
        """Locate the files of a list, all in one way: a namesake elsewhere is another file."""
        whole, written = written, written[:: len(written) // _MOST_CHECKED + 1]
        require(all(written), "the path is empty")
        lookup = self._look_up([self.mapped(entry) for entry in written], list_folder)
        paths, places = lookup.paths, lookup.places
        for entry, path, place in zip(written, paths, places, strict=True):
            if not os.path.exists(place):
                origin = "" if path == strings.native(entry) else f" (mapped from {entry!r})"
                is_alone = self.folder is None and list_folder is None
                elsewhere = "" if is_alone else " or beside this file; --path-map can help"
                message = f"{path!r}{origin} is not found from the working folder{elsewhere}"
                missing = (x for x, at in zip(paths, places, strict=True) if not os.path.exists(at))
                raise MissingInputError(message, path, list(dict.fromkeys(missing))[1:])
        if self.folder is not None and lookup not in self._found:
            for other in [*self._found, *self._named]:
                _require_apart(lookup, other)
            if other_root := self._disagreeing(lookup):
                raise InputError(
                    f"{paths[0]!r} and {other_root.paths[0]!r} are not there, and no one old root "
                    f"leads to both {places[0]} and {other_root.places[0]}; {_ADVICE}"
                )
            self._found.append(lookup)
        if places[0] not in (paths[0], _forward_slashes(paths[0])):
            likewise = f", and likewise for {len(whole) - 1} more" if len(whole) > 1 else ""
            glog.warn(f"{paths[0]} is not there; using {places[0]}{likewise}")
        return (
            places
            if len(places) == len(whole)
            else Lazily(lookup.place, Lazily(self.mapped, whole))
        )

    def _look_up(self, paths: list[str], list_folder: str | None = None) -> _Lookup:
        """For a/b/c: a/b/c, b/c and c in each folder, since projects get lifted out of trees."""
        folders = [folder for folder in (list_folder, self.folder) if folder is not None]
        parts = _parts(paths[0])
        guesses = [
            (parts[:count], folder)
            for count in range(parts[:1] == ["/"], len(parts))
            for folder in folders
            if os.path.exists(os.path.join(folder, *parts[count:]))
        ]
        if not guesses or os.path.exists(_as_written(paths[0])):
            return _Lookup(paths)
        # The project's old root comes first, and then the longest path.
        best = min(guesses, key=lambda guess: bool(self._disagreeing(_Lookup(paths[:1], *guess))))
        return _Lookup(paths, *best)

    def _disagreeing(self, lookup: _Lookup) -> _Lookup | None:
        """An earlier lookup that took the project to have another old root."""
        earlier = (other for other in self._found if other.root and lookup.root)
        return next((other for other in earlier if other.move() != lookup.move()), None)


def _require_apart(ours: _Lookup, theirs: _Lookup) -> None:
    if ours.root or theirs.root:
        taken = dict(zip(map(os.path.abspath, theirs.places), theirs.paths, strict=True))
        for path, place in zip(ours.paths, ours.places, strict=True):
            other = taken.get(os.path.abspath(place), path)
            if other != path and _normal(other) != _normal(path):
                raise InputError(f"{path!r} and {other!r} would both be {place}; {_ADVICE}")


def _normal(path: str) -> str:
    return os.path.normpath(_forward_slashes(path))


def _as_written(path: str) -> str:
    return _forward_slashes(path) if "\\" in path and not os.path.exists(path) else path


def _parts(path: str) -> list[str]:
    """The first part of an absolute path is "/"."""
    path = _forward_slashes(path)
    names = [part for part in path.split("/") if part not in ("", ".")]
    return ["/", *names] if path.startswith("/") else names


def _forward_slashes(path: str) -> str:
    return path.replace("\\", "/")
