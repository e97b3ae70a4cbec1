"""Changing a library once a script has imported it, so that no script pays for the import."""

import os
import sys
import time
from functools import partial
from importlib import import_module

MYPY = False
if MYPY:
    from collections.abc import Callable
    from typing import Any

_LOG_LEVEL = "GLOG_minloglevel"
_ABSENT = object()
_waiting = {}  # type: dict[str, list[Callable[[Any], object]]]
_undoing = []  # type: list[Callable[[], object]]


def note(text, letter="I"):
    # type: (str, str) -> None
    """A line like those of the rest of the log."""
    if "IWEF".index(letter) >= int(os.environ.get(_LOG_LEVEL) or 0):
        clock = time.strftime("%m%d %H:%M:%S") + ".{:06d}".format(int(time.time() % 1 * 1e6))
        sys.stderr.write("{}{} {:5d} python:0] {}\n".format(letter, clock, os.getpid(), text))


def replace(owner, name, value):
    # type: (Any, str, object) -> None
    before = getattr(owner, name, _ABSENT)
    setattr(owner, name, value)
    is_new = before is _ABSENT
    _undoing.append(
        partial(delattr, owner, name) if is_new else partial(setattr, owner, name, before)
    )


def wrap(owner, name, wrapper):
    # type: (Any, str, Callable[..., object]) -> None
    """`wrapper` gets the original first. A partial does not turn into a method in a class."""
    if hasattr(owner, name):
        original = getattr(owner, name)
        wrapped = partial(wrapper, original)
        vars(wrapped).update(__name__=name, __module__=owner.__name__, __doc__=original.__doc__)
        replace(owner, name, wrapped)


def insert(hooks, hook):
    # type: (list[Any], object) -> None
    if hook not in hooks:
        hooks.insert(0, hook)
        _undoing.append(partial(hooks.remove, hook))


def after_import(name, change):
    # type: (str, Callable[[Any], object]) -> None
    if name in sys.modules:
        change(sys.modules[name])
    else:
        _waiting.setdefault(name, []).append(change)
        insert(sys.meta_path, _finder)


def undo():
    # type: () -> None
    _waiting.clear()
    while _undoing:
        _undoing.pop()()


class _Finder(object):
    """It lets the other finders do the work. Python 2 calls the first two methods."""

    def __init__(self):
        # type: () -> None
        self.busy = set()  # type: set[str]

    def find_module(self, name, path=None):
        # type: (str, object) -> _Finder | None
        return self if name in _waiting and name not in self.busy else None

    def load_module(self, name):
        # type: (str) -> Any
        return _changed(name, self._through_others(import_module, name))

    def find_spec(self, name, path, target=None):
        # type: (str, object, object) -> Any
        if not self.find_module(name):
            return None
        spec = self._through_others(import_module("importlib.util").find_spec, name)
        if spec and spec.loader:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (
                execute(module) or _changed(name, sys.modules[name])
            )
        return spec

    def _through_others(self, function, name):
        # type: (Callable[[str], Any], str) -> Any
        self.busy.add(name)
        try:
            return function(name)
        finally:
            self.busy.discard(name)


def _changed(name, module):
    # type: (str, Any) -> Any
    for change in _waiting.pop(name, ()):
        change(module)
    return module


_finder = _Finder()
