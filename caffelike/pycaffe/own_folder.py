"""The python/caffe folder of a project's own Caffe, which supplies the modules that we lack."""

import ast
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from caffelike.compat.project import is_installed
from caffelike.compat.syntax import parse2
from caffelike.compat.version import find_root


def folders() -> Iterator[Path]:
    """Those on Python's path, and then the project's, which PYTHONPATH was meant to name."""
    places = [Path(entry, "caffe") for entry in sys.path]
    script = os.path.dirname(getattr(sys.modules["__main__"], "__file__", None) or "")
    starts = [os.curdir] if is_installed(Path(script)) else [script or os.curdir, os.curdir]
    for root in dict.fromkeys(map(find_root, filter(os.path.isdir, starts))):
        places += [root / "python/caffe", *sorted(root.glob("*/python/caffe"))]
    for folder in places:
        if os.path.isfile(folder / "pycaffe.py") or (
            os.path.isfile(folder / "__init__.py") and not is_installed(folder)
        ):
            yield folder


class Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.rpartition(".")[0] != "caffe":
            return None
        places = list(map(os.path.abspath, folders()))
        # Through all finders, since one of them translates Python 2.
        others = (finder for finder in sys.meta_path if finder is not Finder)
        specs = (finder.find_spec(name, places, target) for finder in others)
        return next(filter(None, specs), None) if places else None


def attribute(name: str) -> Any:
    """`caffe.NAME`, for a name that we lack."""
    if Finder in sys.meta_path and (found := supplier(name)):
        return resolve_name(found)
    raise AttributeError(f"module 'caffe' has no attribute {name!r}")


def supplier(name: str) -> str | None:
    """A module of the folder, or "module:name" for what its __init__.py takes from such a one."""
    for folder in () if name.startswith("_") else folders():
        if PathFinder.find_spec(name, [str(folder.absolute())]):
            return f"caffe.{name}:"
        for module, original in _imports_of(name, folder / "__init__.py"):
            if (folder / f"{module}.py").is_file() and module != "pycaffe":
                return f"caffe.{module}:{original}"
    return None


def _imports_of(name: str, file: Path) -> Iterator[tuple[str, str]]:
    with suppress(OSError, SyntaxError):
        for node in ast.walk(parse2(file.read_bytes(), str(file))):
            if isinstance(node, ast.ImportFrom) and node.module:
                module = node.module.removeprefix("caffe.")
                yield from (
                    (module, at.name) for at in node.names if name == (at.asname or at.name)
                )
