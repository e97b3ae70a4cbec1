"""`caffe.Detector`: R-CNN's classification of windows, which are (top, left, bottom, right)."""

import os
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from caffelike.errors import require
from caffelike.pycaffe import io
from caffelike.pycaffe.classifier import TransformingNet
from caffelike.pycaffe.io import Numbers
from caffelike.pycaffe.process import FileName


class Detector(TransformingNet):
    def __init__(
        self,
        model_file: FileName,
        pretrained_file: FileName,
        mean: Numbers | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        context_pad: int | None = None,
        **early: Any,
    ) -> None:
        super().__init__(
            model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap, **early
        )
        self.configure_crop(context_pad)

    def configure_crop(self, context_pad: int | None) -> None:
        """So many pixels at each edge of the net's input show what surrounds the window."""
        name, transformer = self.inputs[0], self.transformer
        channels, height, width = self.blobs[name].dims[1:]
        self.context_pad, self.crop_dims = context_pad, np.array([height, width, channels])
        # The picture that the transformer turns into zeros.
        self.crop_mean = transformer.deprocess(name, np.zeros((channels, height, width)))

    def detect_windows(
        self, images_windows: Iterable[tuple[FileName, Iterable[Numbers]]]
    ) -> list[dict[str, Any]]:
        """The `filename`, `window` and `prediction` of each window of each image."""
        found: list[dict[str, Any]] = []
        crops = []
        for filename, windows in images_windows:
            image = io.load_image(filename)
            for window in windows:
                found.append({"window": window, "prediction": None, "filename": filename})
                crops.append(self.crop(image, window))
        for entry, scores in zip(found, self._scores(crops), strict=True):
            entry["prediction"] = scores
        return found

    def detect_selective_search(self, image_fnames: Iterable[str]) -> list[dict[str, Any]]:
        """The windows come from a package of its own, which calls MATLAB."""
        search = import_module("selective_search_ijcv_with_python")
        paths = list(map(os.path.abspath, image_fnames))
        windows = search.get_windows(paths, cmd="selective_search_rcnn")
        return self.detect_windows(zip(paths, windows, strict=True))

    def crop(self, im: Numbers, window: Numbers) -> Numbers:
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
        require((start < end).all(), f"the window {window} lies outside its image")
        size = np.minimum(np.floor((end - start + 1) * zoom + 0.5), side - before)
        canvas = np.array(self.crop_mean, np.float32)
        canvas[_slices(before, before + size)] = io.resize_image(im[_slices(start, end)], size)
        return canvas


def _slices(start: Numbers, end: Numbers) -> tuple[slice, ...]:
    return tuple(slice(int(first), int(last)) for first, last in zip(start, end, strict=True))
