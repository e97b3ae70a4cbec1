"""`import caffe` in an old Python. What this folder lacks comes from caffelike/pycaffe."""

from __future__ import absolute_import

import os
import sys
from importlib import import_module
from types import ModuleType

import google.protobuf.text_format  # Real pycaffe imports it, and scripts count on that.
from caffelike_startup.patching import after_import

__path__.append(os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))

# ruff: noqa: E402
from . import _caffe, link
from .names import *
from .names import __all__, __version__


def _own(function, *arguments):
    """Ask about the python/caffe folder of the project's own Caffe."""
    script = getattr(sys.modules["__main__"], "__file__", "")
    return link.run("own_folder." + function, *(arguments + (list(sys.path), script)))


class _Package(ModuleType):
    def __getattr__(self, name):
        found = not name.startswith("_") and _own("supplier", name)
        if not found:
            raise AttributeError("module 'caffe' has no attribute {!r}".format(name))
        module, _, member = found.partition(":")
        return getattr(import_module(module), member) if member else import_module(module)


class _Finder(object):
    """It only widens the path, before Python looks for a module that we lack."""

    def find_spec(self, name, path=None, target=None):
        if name.rpartition(".")[0] == "caffe":
            __path__[2:] = _own("folders")

    find_module = find_spec


# So with these, which take a second to import, and are left until a script wants their package.
for _name in ("PIL.Image", "scipy.ndimage", "skimage.color", "skimage.io", "skimage.transform"):
    after_import(_name.partition(".")[0], lambda _, name=_name: import_module(name))

_package = _Package(__name__)
# Python 2 empties a module once nothing refers to it.
vars(_package).update(globals(), _original=sys.modules[__name__])
sys.modules.update({__name__: _package, __name__ + ".pycaffe": _caffe})
sys.meta_path.insert(0, _Finder())
