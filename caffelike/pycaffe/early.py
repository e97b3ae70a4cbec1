"""The methods that `caffe.Net` had until 2015, before there was a Transformer."""

import os
from functools import cached_property
from typing import Any

import numpy as np

from caffelike.errors import require_choice
from caffelike.pycaffe import io, process
from caffelike.pycaffe.io import Numbers


class EarlyMethods:
    """No property here has a setter, so a subclass can keep values of its own under these names."""

    blobs: Any
    inputs: list[str]
    # Until August 2014 the mean was a file's name, and input_scale acted before it.
    _scales_before_mean = False

    set_mode_cpu = staticmethod(process.set_mode_cpu)
    set_mode_gpu = staticmethod(process.set_mode_gpu)
    set_device = staticmethod(process.set_device)
    set_phase_train = staticmethod(process.set_phase_train)
    set_phase_test = staticmethod(process.set_phase_test)

    @cached_property
    def _transformer(self) -> io.Transformer:
        transformer = io.Transformer({name: self.blobs[name].dims for name in self.inputs})
        transformer.transpose.update(dict.fromkeys(self.inputs, (2, 0, 1)))
        return transformer

    mean = cached_property(lambda self: self._transformer.mean)
    raw_scale = cached_property(lambda self: self._transformer.raw_scale)
    input_scale = cached_property(lambda self: self._transformer.input_scale)
    channel_swap = cached_property(lambda self: self._transformer.channel_swap)

    def _current(self) -> io.Transformer:
        """The script may have reshaped the inputs."""
        self._transformer.inputs.update({name: self.blobs[name].dims for name in self.inputs})
        if self._scales_before_mean:
            self._transformer.raw_scale.update(self._transformer.input_scale)
            self._transformer.input_scale.clear()
        return self._transformer

    def set_mean(
        self, input_: str, mean: Numbers | process.FileName, mode: str = "elementwise"
    ) -> None:
        require_choice("mode", mode, ("elementwise", "channel"))
        if isinstance(mean, str | bytes | os.PathLike):
            self._scales_before_mean = True
            mean = np.asarray(np.load(process.state.find(mean)))
        self._current().set_mean(input_, mean.mean((1, 2)) if mode == "channel" else mean)

    def set_raw_scale(self, input_: str, scale: float) -> None:
        self._current().set_raw_scale(input_, scale)

    def set_input_scale(self, input_: str, scale: float) -> None:
        self._current().set_input_scale(input_, scale)

    def set_channel_swap(self, input_: str, order: tuple[int, ...]) -> None:
        self._current().set_channel_swap(input_, order)

    def preprocess(self, input_name: str, input_: Numbers) -> Numbers:
        return self._current().preprocess(input_name, input_)

    def deprocess(self, input_name: str, input_: Numbers) -> Numbers:
        return self._current().deprocess(input_name, input_)
