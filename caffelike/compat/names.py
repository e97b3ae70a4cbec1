"""A project's view of other modules: the names that they have removed, moved or changed since.

Its code asks here for the attributes and imports in these tables, so no library is patched.
"""

import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from importlib import import_module
from pkgutil import resolve_name
from types import FunctionType, MethodType, ModuleType
from typing import Any

from caffelike.compat.syntax import RUNTIME

# NumPy has come to export these, which would replace the built-in functions.
_NOT_FROM_NUMPY = ("abs", "bool", "bytes", "long", "max", "min", "pow", "round")
IMPLICIT = -1  # Python 2's level for an import that looks in its own package first.


def rows(owner: str, names: str, value: Any) -> dict[str, Any]:
    """Rows of a table that have one value."""
    return {f"{owner}.{name}": value for name in names.split()}


class Names:
    """The keys of `removed` and `changed` are "module.name" or "module:Class.name".

    removed: what stands in for a missing name. A string is a dotted name, imported when needed.
    changed: a function that is called with the present function and then the arguments, or a
        class to use instead.
    moved: for a missing module, the modules that now hold its names, or the module to use.
    """

    def __init__(
        self,
        removed: Mapping[str, Any],
        changed: Mapping[str, Callable[..., Any]],
        moved: Mapping[str, str | ModuleType],
    ) -> None:
        self.removed, self.changed, self.moved = removed, changed, moved
        self.attributes = {key.rpartition(".")[2] for key in (*removed, *changed, *moved)}
        self._key = cache(self._find_key)
        self._stand_in = cache(self._make_stand_in)

    def attribute(self, owner: Any, name: str) -> Any:
        kind: Any = owner.__name__ if isinstance(owner, ModuleType) else type(owner)
        key = self._key(kind, name)
        if key is None:
            return getattr(owner, name)
        if key in self.removed and kind is type(owner) and not _defines(owner, name):
            return self.removed[key].__get__(owner)
        try:
            found = getattr(owner, name)
        except AttributeError:
            if key in self.moved:
                return self._module(key)
            if key not in self.removed:
                raise
            former = self.removed[key]
            if kind is type(owner):  # Early NumPy 2 keeps a removed method's name, to raise.
                return former.__get__(owner)
            return resolve_name(former) if type(former) is str else former
        adapter = self.changed.get(key)
        if adapter is None or not callable(found) or _is_the_projects(found):
            return found
        return adapter if isinstance(adapter, type) else partial(adapter, found)

    def import_module(self, name: str, level: int, is_renamed: bool) -> ModuleType:
        """What `import a.b` binds, or `import a.b as c`."""
        full = _absolute(name, level, sys._getframe(1).f_globals)
        module = self._module(full)
        if is_renamed or "." not in name:
            return module
        top = full.removesuffix(name) + name.partition(".")[0]
        return sys.modules.get(top) or self._stand_in(top)

    def import_from(self, name: str, level: int, wanted: Sequence[str]) -> list[Any]:
        namespace = sys._getframe(1).f_globals
        module = self._module(_absolute(name, level, namespace))
        if wanted[0] != "*":
            return [self._member(module, each) for each in wanted]
        public = [each for each in vars(module) if not each.startswith("_")]
        own = f"{module.__name__}."
        former = [key.removeprefix(own) for key in self.removed if key.startswith(own)]
        for each in (*getattr(module, "__all__", public), *filter(str.isidentifier, former)):
            if each not in _NOT_FROM_NUMPY or module.__name__ not in ("numpy", "pylab"):
                namespace[each] = self._member(module, each)
        return []

    def _member(self, module: ModuleType, name: str) -> Any:
        try:
            return self.attribute(module, name)
        except AttributeError:
            full = f"{module.__name__}.{name}"
        if full in sys.modules or (hasattr(module, "__path__") and importlib.util.find_spec(full)):
            return import_module(full)
        place = getattr(module, "__file__", None)
        message = f"cannot import name {name!r} from {module.__name__!r} ({place or 'a stand-in'})"
        raise ImportError(message, name=module.__name__, path=place)

    def _module(self, name: str) -> ModuleType:
        try:
            return import_module(name)
        except ModuleNotFoundError as error:
            if name not in self.moved or not f"{name}.".startswith(f"{error.name}."):
                raise
        return self._stand_in(name)

    def _make_stand_in(self, name: str) -> ModuleType:
        sources = self.moved.get(name, "")
        if isinstance(sources, ModuleType):
            return sources
        module = ModuleType(name)
        for source in map(import_module, sources.split()):
            members = [each for each in dir(source) if not each.startswith("__")]
            vars(module).update({each: self.attribute(source, each) for each in members})
        return module

    def _find_key(self, owner: str | type, name: str) -> str | None:
        keys = [*self.removed, *self.changed, *self.moved] if name in self.attributes else []
        if isinstance(owner, str):
            return f"{owner}.{name}" if f"{owner}.{name}" in keys else None
        return next((k for k in keys if k.endswith(f".{name}") and _is_about(k, owner)), None)


def _defines(owner: Any, name: str) -> bool:
    """Unlike `hasattr`, this does not ask the `__getattr__` of a dictionary of settings."""
    return hasattr(type(owner), name) or name in getattr(owner, "__dict__", ())


def _is_the_projects(function: Any) -> bool:
    return type(function) in (FunctionType, MethodType) and (
        RUNTIME in getattr(function, "__globals__", ())
    )


def _is_about(key: str, kind: type) -> bool:
    module, _, name = key.rpartition(".")[0].partition(":")
    base = getattr(sys.modules.get(module), name, None) if name else None
    return isinstance(base, type) and issubclass(kind, base)


def _absolute(name: str, level: int, namespace: dict[str, Any]) -> str:
    package = namespace.get("__package__")
    if level != IMPLICIT:
        return importlib.util.resolve_name("." * level + name, package)
    return f"{package}.{name}" if package and _holds(package, name.partition(".")[0]) else name


def _holds(package: str, name: str) -> bool:
    if f"{package}.{name}" in sys.modules:
        return True
    spec = importlib.util.find_spec(f"{package}.{name}")
    # A folder without __init__.py was no package.
    return spec is not None and (spec.has_location or spec.submodule_search_locations is None)
