"""Where the paths written in a project's files lead on this machine."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from caffelike import glog
from caffelike.errors import InputError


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

    def find(self, written: str) -> str:
        """Locate an input: from the working folder, or else beside the file that names it."""
        if not written:
            raise InputError("the path is empty")
        path = self.mapped(written)
        if os.path.exists(path):
            return path
        for candidate in self._beside(path):
            if os.path.exists(candidate):
                glog.warn(f"{path} is not there; using {candidate}")
                return candidate
        origin = "" if path == written else f" (mapped from {written!r})"
        elsewhere = "" if self.folder is None else " or beside this file; --path-map can help"
        raise InputError(f"{path!r}{origin} is not found from the working folder{elsewhere}")

    def _beside(self, path: str) -> list[str]:
        """For a/b/c: a/b/c, b/c and c in our folder, since projects get lifted out of trees."""
        if self.folder is None:
            return []
        parts = PurePosixPath(_forward_slashes(path).lstrip("/")).parts
        return [os.path.join(self.folder, *parts[start:]) for start in range(len(parts))]


def _forward_slashes(path: str) -> str:
    return path.replace("\\", "/")
