"""The methods that `caffe.Net` had until 2015, before there was a Transformer."""

from __future__ import absolute_import, division

import numpy as np

from . import io
from .support import require

MYPY = False
if MYPY:
    from collections.abc import Callable
    from typing import Any

    from .support import Numbers


class _Lazy(object):
    """`functools.cached_property`, which the old Pythons lack."""

    def __init__(self, name, make):
        # type: (str, Callable[[Any], Any]) -> None
        self._name, self._make = name, make

    def __get__(self, net, kind):
        # type: (Any, type) -> Any
        return self if net is None else vars(net).setdefault(self._name, self._make(net))


def _new_transformer(net):
    # type: (Any) -> io.Transformer
    transformer = io.Transformer({name: net.blobs[name].dims for name in net.inputs})
    transformer.transpose.update(dict.fromkeys(net.inputs, (2, 0, 1)))
    return transformer


class EarlyMethods(object):
    """No property here has a setter, so a subclass can keep values of its own under these names."""

    # The back end gives these.
    blobs = inputs = _find = None  # type: Any
    # Until August 2014 the mean was a file's name, and input_scale acted before it.
    _scales_before_mean = False

    _transformer = _Lazy("_transformer", _new_transformer)
    mean = _Lazy("mean", lambda self: self._transformer.mean)
    raw_scale = _Lazy("raw_scale", lambda self: self._transformer.raw_scale)
    input_scale = _Lazy("input_scale", lambda self: self._transformer.input_scale)
    channel_swap = _Lazy("channel_swap", lambda self: self._transformer.channel_swap)

    def _current(self):
        # type: () -> Any
        """The script may have reshaped the inputs."""
        self._transformer.inputs.update({name: self.blobs[name].dims for name in self.inputs})
        if self._scales_before_mean:
            self._transformer.raw_scale.update(self._transformer.input_scale)
            self._transformer.input_scale.clear()
        return self._transformer

    def set_mean(self, input_, mean, mode="elementwise"):
        # type: (str, Any, str) -> None
        require(
            mode in ("elementwise", "channel"),
            "mode {!r} is not elementwise or channel".format(mode),
        )
        if not isinstance(mean, np.ndarray):
            self._scales_before_mean = True
            mean = np.load(self._find(mean))
        self._current().set_mean(input_, mean.mean((1, 2)) if mode == "channel" else mean)

    def set_raw_scale(self, input_, scale):
        # type: (str, float) -> None
        self._current().set_raw_scale(input_, scale)

    def set_input_scale(self, input_, scale):
        # type: (str, float) -> None
        self._current().set_input_scale(input_, scale)

    def set_channel_swap(self, input_, order):
        # type: (str, tuple[int, ...]) -> None
        self._current().set_channel_swap(input_, order)

    def preprocess(self, input_name, input_):
        # type: (str, Numbers) -> Any
        return self._current().preprocess(input_name, input_)

    def deprocess(self, input_name, input_):
        # type: (str, Numbers) -> Any
        return self._current().deprocess(input_name, input_)
