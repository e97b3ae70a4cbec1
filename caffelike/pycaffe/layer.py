"""`caffe.Layer`, and making the user's subclass of it that a prototxt names."""

from __future__ import absolute_import

import os
import re
from importlib import import_module

from .support import InputError, did_you_mean, require

MYPY = False
if MYPY:
    from typing import Any


class NamedPhase(int):
    """The phase in Fast R-CNN's Caffe, which `str` turns into TRAIN or TEST."""

    def __str__(self):
        # type: () -> str
        return "TEST" if self else "TRAIN"


class Layer(object):
    """A subclass adds `forward` and, if gradients pass through it, `backward`."""

    type = "Python"
    blobs = property(lambda self: self._caffe_blobs)  # type: Any

    def __init__(self, param=None):
        # type: (object) -> None
        pass

    def __getattr__(self, name):
        # type: (str) -> Any
        """A layer that reads Fast R-CNN's `param_str_` gets that fork's phase too."""
        if name != "param_str_":
            return object.__getattribute__(self, name)
        if type(self.phase) is int:  # Some layers keep a value of their own under that name.
            self.phase = NamedPhase(self.phase)  # type: int
        return vars(self).setdefault(name, self.param_str)

    def setup(self, bottom, top):
        # type: (list[Any], list[Any]) -> None
        """Called once, when the net is made."""

    def reshape(self, bottom, top):
        # type: (list[Any], list[Any]) -> None
        """Called after `setup`, and before every `forward`."""

    def _reshape_and_forward(self, bottom, top):
        # type: (list[Any], list[Any]) -> None
        """One method, so that a layer in another process takes one round trip."""
        self.reshape(list(bottom), list(top))
        self.forward(list(bottom), list(top))

    def _set_phase(self, phase):
        # type: (int) -> None
        self.phase = NamedPhase(phase) if "param_str_" in vars(self) else phase


def instantiate(module, name, spec, blobs):
    # type: (str, str, object, object) -> Layer
    try:
        members = vars(import_module(module))
    except ImportError as error:
        missing = re.match(r"No module named '?([\w.]+)", str(error))
        if not missing or "." + missing.group(1) + "." not in "." + module + ".":
            raise
        is_here = os.path.isfile(module + ".py")
        advice = "--python-path ." if is_here else "its folder to --python-path"
        raise InputError("python_param.module {!r} is not found; add {}".format(module, advice))  # noqa: B904
    if name not in members:
        raise InputError(
            "module {!r} has no {!r}".format(module, name) + did_you_mean(name, members)
        )
    kind = members[name]
    require(
        Layer in getattr(kind, "__mro__", ()),
        "{}.{} is not a subclass of caffelike's caffe.Layer".format(module, name),
    )
    layer = kind.__new__(kind)  # type: Any
    vars(layer)["_caffe_blobs"] = blobs
    layer.__init__(spec)
    return layer  # type: ignore[no-any-return]
