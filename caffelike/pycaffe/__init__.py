"""Caffe's Python interface. After `install`, or under `caffelike run`, it is `import caffe`."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from caffelike.pycaffe.installing import install as install
    from caffelike.pycaffe.names import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # On demand, so that `remote` can start an old Python before torch has loaded.
    if find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    names, installing = (import_module(f"{__name__}.{each}") for each in ("names", "installing"))
    globals().update({each: vars(names)[each] for each in [*names.__all__, "__version__"]})
    globals().update(__all__=names.__all__, install=installing.install)
    return globals()[name] if name in globals() else installing.own_folder.attribute(name)


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "install"]
