"""A project's own code, compiled for the Python that it was written for."""

import logging
import os
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from caffelike import glog
from caffelike.compat.cache import cached
from caffelike.compat.syntax import parse2, parse3
from caffelike.compat.version import Choice, decide, find_root, sign

VERSION_VARIABLE = "CAFFELIKE_PYTHON"  # What --python sets, so that child processes follow it.
_opened: dict[Path, "Project"] = {}


@dataclass(frozen=True)
class Project:
    root: Path
    choice: Choice

    def compile(self, source: str | bytes, filename: str) -> CodeType:
        """Run the result with `execute`."""

        def translate() -> CodeType:
            is_2 = self.choice.version == 2 and getattr(sign(source), "version", 2) == 2
            tree = (parse2 if is_2 else parse3)(source, filename)
            return compile(tree, filename, "exec", dont_inherit=True)

        return cached((self.choice.version, filename, source), translate)

    def execute(self, code: CodeType, namespace: dict[str, Any]) -> None:
        exec(code, namespace)


def open_project(folder: str | Path, known: Choice | None = None) -> Project:
    """From now on, the modules of the project that holds this folder are translated on import.

    `known` is what the caller has seen in code that is in no .py file, such as a notebook's.
    """
    root = find_root(folder)
    if flag := os.environ.get(VERSION_VARIABLE):
        known = Choice(2 if flag == "2" else 3, f"--python {flag} was given")
    project = _opened.get(root)
    if project is None or (known and known.version != project.choice.version):
        _opened[root] = project = Project(root, known or decide(root))
        version, reason = project.choice
        level = logging.INFO if version == 2 or flag else logging.DEBUG
        glog.note(f"Running the code in {root} as Python {version}: {reason}", level)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
    return project


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            project = _owner(Path(spec.origin))
            if project:
                spec.loader = _Loader(name, spec.origin, project)
                return spec
        return None


class _Loader(SourceFileLoader):
    """Reads and writes no .pyc file, since plain Python would use it too."""

    def __init__(self, name: str, path: str, project: Project) -> None:
        super().__init__(name, path)
        self.project = project

    def get_code(self, fullname: str) -> CodeType:
        return self.project.compile(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        self.project.execute(self.get_code(self.name), vars(module))


def _owner(file: Path) -> Project | None:
    if is_installed(file):
        return None
    parents = file.resolve().parents
    return next((_opened[folder] for folder in parents if folder in _opened), None)


def is_installed(file: Path) -> bool:
    is_package = "site-packages" in file.parts or "dist-packages" in file.parts
    return is_package or any(map(file.is_relative_to, _own_folders()))


@cache
def _own_folders() -> tuple[str, str]:
    return sysconfig.get_path("stdlib"), str(Path(__file__).parents[1])
