"""`caffe.Classifier`, and what it has in common with `caffe.Detector`."""

from __future__ import absolute_import, division

import numpy as np

from . import io
from ._caffe import TEST, Net

MYPY = False
if MYPY:
    from collections.abc import Iterable, Sequence
    from typing import Any

    from .process import FileName
    from .support import Numbers

_CROPS, _CENTRE = 10, 4  # As io.oversample gives them.


class TransformingNet(Net):
    """A deploy net with a `transformer`. `gpu` and `mean_file` are arguments from before 2015."""

    def _start(self, model_file, pretrained_file, gpu=None, mean_file=None, **settings):
        # type: (FileName, FileName, bool | None, FileName | None, **Any) -> None
        if gpu is not None:
            (Net.set_mode_gpu if gpu else Net.set_mode_cpu)()
        Net.__init__(self, model_file, TEST, weights=pretrained_file)
        self.transformer = self._transformer
        for setting, value in dict(settings, mean=mean_file or settings["mean"]).items():
            if value is not None:
                getattr(Net, "set_" + setting)(self, self.inputs[0], value)

    def _scores(self, images):
        # type: (Iterable[Numbers]) -> Numbers
        name = self.inputs[0]
        if self._scales_before_mean:
            self._current()
        items = np.stack([self.transformer.preprocess(name, image) for image in images])
        return self.forward_all(None, **{name: items})[self.outputs[0]]


class Classifier(TransformingNet):
    """Takes images, which it resizes to `image_dims`, crops, and then transforms."""

    def __init__(
        self,
        model_file,
        pretrained_file,
        image_dims=None,
        mean=None,
        input_scale=None,
        raw_scale=None,
        channel_swap=None,
        **early
    ):  # fmt: skip
        # type: (FileName, FileName, Sequence[int] | None, Numbers | None, float | None, float | None, Sequence[int] | None, **Any) -> None
        early.update(input_scale=input_scale, raw_scale=raw_scale, channel_swap=channel_swap)
        self._start(model_file, pretrained_file, mean=mean, **early)
        self.crop_dims = np.array(self.blobs[self.inputs[0]].dims[2:])
        self.image_dims = self.crop_dims if image_dims is None else image_dims

    def predict(self, inputs, oversample=True):
        # type: (Sequence[Numbers], bool) -> Numbers
        """The first output for each image: the mean over ten crops, or that of the centre."""
        resized = [io.resize_image(image, list(self.image_dims)) for image in inputs]
        crops = io.oversample(resized, list(self.crop_dims))
        scores = self._scores(crops if oversample else crops[_CENTRE::_CROPS])
        return scores.reshape(len(resized), _CROPS, -1).mean(1) if oversample else scores
