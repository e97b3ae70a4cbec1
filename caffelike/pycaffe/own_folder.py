"""The python/caffe folder of a project's own Caffe, which supplies the modules that we lack."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from caffelike.compat.version import find_root, is_installed


def folders(path: Sequence[str], main_file: str) -> list[str]:
    """Those on Python's path, and then the project's, which PYTHONPATH was meant to name."""
    places, script = [Path(entry, "caffe") for entry in path], os.path.dirname(main_file)
    starts = [os.curdir] if is_installed(Path(script)) else [script or os.curdir, os.curdir]
    for root in dict.fromkeys(map(find_root, filter(os.path.isdir, starts))):
        places += [root / "python/caffe", *sorted(root.glob("*/python/caffe"))]
    return [
        os.path.abspath(folder)
        for folder in places
        if os.path.isfile(folder / "pycaffe.py")
        or (os.path.isfile(folder / "__init__.py") and not is_installed(folder))
    ]


def _main_file() -> str:
    return getattr(sys.modules["__main__"], "__file__", None) or ""


class Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.rpartition(".")[0] != "caffe":
            return None
        return PathFinder.find_spec(name, folders(sys.path, _main_file()), target)


def attribute(name: str) -> Any:
    """`caffe.NAME`, for a name that we lack."""
    if Finder in sys.meta_path and (found := supplier(name)):
        return resolve_name(found)
    raise AttributeError(f"module 'caffe' has no attribute {name!r}")


def supplier(name: str, path: Sequence[str] = (), main_file: str = "") -> str | None:
    """A module of the folder, or "module:name" for what its __init__.py takes from such a one."""
    found = [] if name.startswith("_") else folders(path or sys.path, main_file or _main_file())
    for folder in map(Path, found):
        if PathFinder.find_spec(name, [str(folder)]):
            return f"caffe.{name}:"
        for module, original in _imports_of(name, folder / "__init__.py"):
            if (folder / f"{module}.py").is_file() and module != "pycaffe":
                return f"caffe.{module}:{original}"
    return None


def _imports_of(name: str, file: Path) -> Iterator[tuple[str, str]]:
    """By a pattern, since the file may be in Python 2."""
    source = re.sub(r"\\\n|#.*", "", file.read_text("latin-1")) if file.is_file() else ""
    for module, names in re.findall(r"from +(?:caffe)?\.?(\w+) +import *(\([^)]*|.*)", source):
        for original, alias in re.findall(r"(\w+)(?: +as +(\w+))?", names):
            if name == (alias or original):
                yield module, original
