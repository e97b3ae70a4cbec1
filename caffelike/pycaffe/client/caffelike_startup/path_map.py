"""--path-map for a script's own files. A path that exists is left alone, and none is removed."""

import os
import pkgutil
import sys
from functools import partial

from .patching import after_import, insert, replace, wrap

MYPY = False
if MYPY:
    from collections.abc import Callable
    from typing import Any

_access = os.access
_pairs = []  # type: list[tuple[str, str]]
_TEXT = (str, type(b"".decode()))  # Python 2 has two kinds.
# Each takes a path first. Other libraries open their files through these.
_FUNCTIONS = {
    "builtins": "open",
    "__builtin__": "open",
    "io": "open",
    "os": "access chdir listdir lstat mkdir open scandir stat",
    "cv2": "imread imwrite VideoCapture",
    "h5py.h5f": "create open",
    "lmdb": "open",
    "numpy": "fromfile genfromtxt loadtxt",
    "pandas": "read_csv read_table",
}


def install(mapping):
    # type: (dict[str, str]) -> None
    if mapping and not _pairs:
        for module, names in _FUNCTIONS.items():
            for name in names.split():
                after_import(module, partial(wrap, name=name, wrapper=_call))
        insert(sys.path_hooks, _importer)
        _map_programs()
    for old, new in mapping.items():
        insert(_pairs, (_native(old).replace("\\", "/").rstrip("/"), _native(new)))


def _call(function, *arguments, **named):
    # type: (Callable[..., Any], Any, Any) -> Any
    if arguments and named.get("dir_fd") is None:
        arguments = (_mapped(arguments[0]),) + arguments[1:]
    return function(*arguments, **named)


def _map_programs():
    # type: () -> None
    """A command's arguments stay as they are, since the program may be `rm`."""
    import subprocess

    def mapped(command):
        # type: (Any) -> Any
        if isinstance(command, (list, tuple)):
            return [_mapped(word) for word in command[:1]] + list(command[1:])
        if not isinstance(command, _TEXT):
            return command
        program, space, rest = command.partition(" ")
        return _mapped(program) + space + rest

    def start(self, args, *others, **named):
        # type: (object, Any, Any, Any) -> None
        original(self, mapped(args), *others, **named)

    original = subprocess.Popen.__init__
    replace(subprocess.Popen, "__init__", start)
    wrap(os, "system", lambda system, command: system(mapped(command)))


def _importer(entry):
    # type: (str) -> Any
    place = _mapped(entry)
    if place is entry:
        raise ImportError
    return pkgutil.get_importer(place)


def _mapped(written):
    # type: (Any) -> Any
    path = written.__fspath__() if hasattr(written, "__fspath__") else written
    if not isinstance(path, (bytes, _TEXT)):
        return written
    text = _native(path).replace("\\", "/")
    for old, new in sorted(_pairs, reverse=True):  # Of two that both match, the longer is first.
        if text and (text + "/").startswith(old + "/") and not _access(path, os.F_OK):
            if _is_within(new, old) and _is_within(text, new):  # It has been mapped already.
                break
            place = os.path.join(new, text[len(old) :].lstrip("/"))
            return place if isinstance(path, _TEXT) else os.fsencode(place)
    return written


def _is_within(path, folder):
    # type: (str, str) -> bool
    return (os.path.abspath(path) + "/").startswith(os.path.abspath(folder) + "/")


def _native(path):
    # type: (Any) -> str
    if isinstance(path, str):
        return path
    return path.encode("utf-8") if str is bytes else os.fsdecode(path)
