"""`caffe.Detector`: R-CNN's classification of windows, which are (top, left, bottom, right)."""

from __future__ import absolute_import, division

import os
from importlib import import_module

import numpy as np

from . import io
from .classifier import TransformingNet
from .support import require

MYPY = False
if MYPY:
    from collections.abc import Iterable, Sequence
    from typing import Any

    from .process import FileName
    from .support import Numbers


class Detector(TransformingNet):
    def __init__(
        self,
        model_file,
        pretrained_file,
        mean=None,
        input_scale=None,
        raw_scale=None,
        channel_swap=None,
        context_pad=None,
        **early
    ):  # fmt: skip
        # type: (FileName, FileName, Numbers | None, float | None, float | None, Sequence[int] | None, int | None, **Any) -> None
        early.update(input_scale=input_scale, raw_scale=raw_scale, channel_swap=channel_swap)
        self._start(model_file, pretrained_file, mean=mean, **early)
        self.configure_crop(context_pad)

    def configure_crop(self, context_pad):
        # type: (int | None) -> None
        """So many pixels at each edge of the net's input show what surrounds the window."""
        name, transformer = self.inputs[0], self.transformer
        channels, height, width = self.blobs[name].dims[1:]
        self.context_pad, self.crop_dims = context_pad, np.array([height, width, channels])
        # The picture that the transformer turns into zeros.
        self.crop_mean = transformer.deprocess(name, np.zeros((channels, height, width)))

    def detect_windows(self, images_windows):
        # type: (Iterable[tuple[FileName, Iterable[Numbers]]]) -> list[dict[str, Any]]
        """The `filename`, `window` and `prediction` of each window of each image."""
        found = []  # type: list[dict[str, Any]]
        crops = []
        for filename, windows in images_windows:
            image = io.load_image(filename)
            for window in windows:
                found.append({"window": window, "prediction": None, "filename": filename})
                crops.append(self.crop(image, window))
        for entry, scores in zip(found, self._scores(crops)):
            entry["prediction"] = scores
        return found

    def detect_selective_search(self, image_fnames):
        # type: (Iterable[str]) -> list[dict[str, Any]]
        """The windows come from a package of its own, which calls MATLAB."""
        search = import_module("selective_search_ijcv_with_python")
        paths = list(map(os.path.abspath, image_fnames))
        windows = search.get_windows(paths, cmd="selective_search_rcnn")
        return self.detect_windows(zip(paths, windows))

    def crop(self, im, window):
        # type: (Numbers, Numbers) -> Numbers
        """With context, the crop is warped to the net's size, and is the mean beyond the image."""
        start, end = np.array(window[:4], float).reshape(2, 2)
        if not self.context_pad:
            return im[_slices(start, end)]
        side = self.blobs[self.inputs[0]].dims[-1]
        half = (end - start + 1) / 2
        reach = half * (side / (side - 2 * self.context_pad))
        start, end = np.round([start + half - reach, start + half + reach])
        zoom = side / (end - start + 1)
        # pycaffe's halves round upwards, as it was written for Python 2.
        before = np.floor(np.maximum(-start, 0) * zoom + 0.5)
        start, end = np.clip([start, end], 0, im.shape[:2])
        require((start < end).all(), "the window {} lies outside its image".format(window))
        size = np.minimum(np.floor((end - start + 1) * zoom + 0.5), side - before)
        canvas = np.array(self.crop_mean, np.float32)
        canvas[_slices(before, before + size)] = io.resize_image(im[_slices(start, end)], size)
        return canvas


def _slices(start, end):
    # type: (Numbers, Numbers) -> tuple[slice, ...]
    return tuple(slice(int(first), int(last)) for first, last in zip(start, end))
