"""A project's own code, compiled for the Python that it was written for."""

import ast
import importlib.util
import logging
import os
import site
import sys
import sysconfig
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from caffelike import glog
from caffelike.compat.cache import cached
from caffelike.compat.rewrite import Rewriter, uses_compiler
from caffelike.compat.syntax import RUNTIME
from caffelike.compat.version import (
    NO_PROOF,
    Choice,
    choose,
    conflict,
    find_root,
    is_only_3,
    is_separate,
    sign,
)

VERSION_VARIABLE = "CAFFELIKE_PYTHON"  # What --python sets, so that child processes follow it.
_CHOICE = "__caffelike_python__"  # In a module's namespace, for the modules that it imports.
_opened: dict[Path, "Project"] = {}


@dataclass(frozen=True)
class Code:
    version: int
    code: CodeType


@dataclass(frozen=True)
class Project:
    root: Path
    choice: Choice

    def compile(
        self, source: str | bytes, filename: str, mode: str = "exec", after: Collection[str] = ()
    ) -> Code:
        """Run the result with `execute`.

        For a notebook's cell, `after` names the `__future__` features of earlier cells. `mode` is
        that of Python's `compile`.
        """
        futures = tuple(sorted(after))

        def translate() -> tuple[int, CodeType]:
            with _deep_recursion():
                return self._translate(source, filename, mode, futures)

        return Code(*cached(filename, (self.choice.version, mode, futures, source), translate))

    def _translate(
        self, source: str | bytes, filename: str, mode: str, futures: tuple[str, ...]
    ) -> tuple[int, CodeType]:
        if self.choice.version == 2 and not is_only_3(source):
            from caffelike.compat.python2.rewrite import translate

            return 2, translate(source, filename, mode, futures)
        from caffelike.compat.runtime import names

        tree: Any = ast.parse(source, filename, mode)
        if not uses_compiler(tree):
            tree = ast.fix_missing_locations(Rewriter(names).visit(tree))
        return 3, compile(tree, filename, mode, dont_inherit=True)

    def execute(self, code: Code, namespace: dict[str, Any]) -> Any:
        """Return the value, if it was compiled as an expression."""
        if code.version == 2:
            runtime = importlib.import_module("caffelike.compat.python2.runtime")
            builtins = runtime.builtin.module
        else:
            runtime = importlib.import_module("caffelike.compat.runtime")
            builtins = sys.modules["builtins"]
        is_main = namespace.get("__name__") == "__main__"
        namespace["__builtins__"] = builtins if is_main else vars(builtins)
        namespace[RUNTIME], namespace[_CHOICE] = runtime, self.choice
        return eval(code.code, namespace)


def open_project(
    folder: str | Path, known: Choice | None = None, script: Path | None = None
) -> Project:
    """From now on, the modules of the project that holds this folder are translated on import.

    `known` is what the caller has seen in code that is in no .py file, such as a notebook's.
    Without it, the version is that of `script`, where the run enters the project.
    """
    root = find_root(folder)
    if flag := os.environ.get(VERSION_VARIABLE):
        known = Choice(2 if flag == "2" else 3, f"--python {flag} was given")
    project = _opened.get(root)
    if project is None or (known and known.version != project.choice.version):
        _opened[root] = project = Project(root, known or choose(root, script))
        version, reason = project.choice
        level = logging.INFO if version == 2 or flag else logging.DEBUG
        glog.note(f"Running the code in {root} as Python {version}: {reason}", level)
    if _Finder not in sys.meta_path:
        _own_folders()  # It imports modules, which the finder would ask it about.
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
    return project


def open_script(path: str) -> Project:
    file = Path(path).resolve()
    return open_project(file.parent, script=file)


@contextmanager
def _deep_recursion() -> Iterator[None]:
    """A sum of several hundred terms is a tree of that depth."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 5000)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


@contextmanager
def choosing(version: str) -> Iterator[None]:
    before = os.environ.get(VERSION_VARIABLE, "")
    os.environ[VERSION_VARIABLE] = version
    try:
        yield
    finally:
        os.environ[VERSION_VARIABLE] = before


def import_users_module(name: str) -> ModuleType:
    """Import a module that a prototxt names, as a part of the project that holds it."""
    top, *inner = name.split(".")
    spec = None if top in sys.modules else PathFinder.find_spec(top)
    for place in spec.submodule_search_locations or [spec.origin or ""] if spec else []:
        if not is_installed(Path(place)) and not _owner(Path(place)):
            # A program of today may load a net whose layers belong to an old project.
            main, file = vars(sys.modules["__main__"]), Path(place).resolve()
            known = main[_CHOICE] if version_of(main) == 2 else None
            open_project(file.parent, known, file.joinpath(*inner).with_suffix(".py"))
    return importlib.import_module(name)


def load_source(name: str, path: str) -> ModuleType:
    """`imp.load_source`."""
    loader = _Loader(name, path, _owner(Path(path)) or _adopt(Path(path), _importer()))
    sys.modules[name] = module = ModuleType(name)
    module.__file__ = path
    loader.exec_module(module)
    return module


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if not (spec and spec.origin and type(spec.loader) is SourceFileLoader):
            return None
        file = Path(spec.origin)
        # The folder on the import path.
        folder = file.parents[
            min(name.count(".") + (file.stem == "__init__"), len(file.parents) - 1)
        ]
        if is_installed(file) or _has_distributions(folder):
            return None
        project = _owner(file)
        if project is None and RUNTIME in (importer := _importer()) and not _is_editable(folder):
            project = _adopt(file, importer)
        if project is None:
            return None
        spec.loader = _Loader(name, spec.origin, project)
        return spec


class _Loader(SourceFileLoader):
    """Reads and writes no .pyc file, since plain Python would use it too."""

    def __init__(self, name: str, path: str, project: Project) -> None:
        super().__init__(name, path)
        self.project = project

    def exec_module(self, module: ModuleType) -> None:
        source = self.get_data(self.path)
        try:
            code = self.project.compile(source, self.path)
        except SyntaxError:
            self._refuse_other_version(source)
            raise
        if code.version != self.project.choice.version:
            self._refuse_other_version(source)
        self.project.execute(code, vars(module))

    def _refuse_other_version(self, source: bytes) -> None:
        """No real Python runs both files, so only --python 2 lets them mix."""
        choice, found = self.project.choice, sign(source)
        if found and found.version != choice.version and not os.environ.get(VERSION_VARIABLE):
            raise conflict(choice, found._replace(reason=f"{self.path} {found.reason}")) from None


def _importer() -> dict[str, Any]:
    """The namespace of the code whose import is being served."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(_IMPORTING):
        frame = frame.f_back
    return frame.f_globals if frame else {}


_IMPORTING = ("importlib", "_frozen_importlib", "caffelike.compat.")


def _adopt(module: Path, importer: dict[str, Any]) -> Project:
    """Open the project of a module outside the open ones. The importer's proof holds for it."""
    known, module = importer.get(_CHOICE), module.resolve()
    return open_project(module.parent, None if known == NO_PROOF else known, module)


def version_of(namespace: dict[str, Any]) -> int | None:
    """The Python that a module's code runs as, if it was translated."""
    return getattr(namespace.get(RUNTIME), "VERSION", None)


def _owner(file: Path) -> Project | None:
    for folder in file.resolve().parents:
        if folder in _opened or is_separate(folder):
            return _opened.get(folder)
    return None


def is_installed(file: Path) -> bool:
    is_package = "site-packages" in file.parts or "dist-packages" in file.parts
    return is_package or any(map(file.is_relative_to, _own_folders()))


@cache
def _own_folders() -> tuple[str, str]:
    return sysconfig.get_path("stdlib"), str(Path(__file__).parents[1])


@cache
def _has_distributions(folder: Path) -> bool:
    """As after `pip install --target`."""
    return any(folder.glob("*.dist-info/RECORD")) and folder.resolve() not in _opened


@cache
def _is_editable(folder: Path) -> bool:
    """As after `pip install --editable`."""
    lines = []
    for packages in (*site.getsitepackages(), site.getusersitepackages()):
        for listing in Path(packages).glob("*.pth"):
            with suppress(OSError):
                lines += listing.read_bytes().splitlines()
    return os.fsencode(folder) in lines
