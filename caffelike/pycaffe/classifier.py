"""`caffe.Classifier`."""

from collections.abc import Sequence

import numpy as np

from caffelike.formats.schema import TEST
from caffelike.pycaffe import io
from caffelike.pycaffe.io import Numbers
from caffelike.pycaffe.net import Net
from caffelike.pycaffe.process import FileName

_CROPS, _CENTRE = 10, 4  # As io.oversample gives them.


class Classifier(Net):
    """A deploy net that takes images: resized to `image_dims`, cropped, and then transformed."""

    def __init__(
        self,
        model_file: FileName,
        pretrained_file: FileName,
        image_dims: Sequence[int] | None = None,
        mean: Numbers | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ) -> None:
        super().__init__(model_file, TEST, weights=pretrained_file)
        name = self.inputs[0]
        shape = self.blobs[name].dims
        self.crop_dims = np.array(shape[2:])
        self.image_dims = self.crop_dims if image_dims is None else image_dims
        self.transformer = io.Transformer({name: shape})
        settings = {
            "transpose": (2, 0, 1),
            "channel_swap": channel_swap,
            "raw_scale": raw_scale,
            "mean": mean,
            "input_scale": input_scale,
        }
        for setting, value in settings.items():
            if value is not None:
                getattr(self.transformer, f"set_{setting}")(name, value)

    def predict(self, inputs: Sequence[Numbers], oversample: bool = True) -> Numbers:
        """The first output for each image: the mean over ten crops, or that of the centre."""
        name = self.inputs[0]
        resized = [io.resize_image(image, list(self.image_dims)) for image in inputs]
        crops = io.oversample(resized, list(self.crop_dims))
        chosen = crops if oversample else crops[_CENTRE::_CROPS]
        items = np.stack([self.transformer.preprocess(name, crop) for crop in chosen])
        scores = self.forward_all(None, **{name: items})[self.outputs[0]]
        return scores.reshape(len(resized), _CROPS, -1).mean(1) if oversample else scores
