"""An exported ONNX model as a function from images to scores."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from caffelike import strings
from caffelike.data.preprocessing import from_entries, is_image_input
from caffelike.errors import InputError, did_you_mean, error_context, require
from caffelike.export.to_onnx.runtime import open_session
from caffelike.formats.blobs import Array


class OnnxClassifier:
    """The scores are `blob`, or else the last output."""

    is_pure = True
    detected: Sequence[int] = ()

    def __init__(self, path: str, blob: str | None = None) -> None:
        self._path = path
        with error_context(path):
            os.stat(path)
            model = path if strings.is_utf8(path) else Path(path).read_bytes()
            try:
                session = open_session(model)
            except Exception as error:  # Its errors have no base class but this.
                raise InputError(f"onnxruntime cannot load it: {error}") from None
            self.preprocessing = from_entries(session.get_modelmeta().custom_metadata_map)
            inputs, outputs = session.get_inputs(), [each.name for each in session.get_outputs()]
            require(
                len(inputs) == 1 and is_image_input(inputs[0].shape),
                "it needs one input, of grey or colour images",
            )
            _, channels, *size = inputs[0].shape
            if not all(isinstance(side, int) for side in size):
                size = list(self.preprocessing.shape or ())[1:]
                require(
                    size, "its input has a free size, and it records none; export it with --shape"
                )
            self.blob = blob or outputs[-1]
            hint = did_you_mean(self.blob, outputs)
            require(self.blob in outputs, f"it has no output {blob!r}{hint}")
        self._session, self._input, self.shape = session, inputs[0].name, (channels, *size)
        self.output_shape = tuple(session.get_outputs()[outputs.index(self.blob)].shape)
        if self.output_shape[2:] not in ((), (1, 1)):  # Free sizes are known only after a pass.
            self.output_shape = self(np.zeros((1, *self.shape), np.float32)).shape

    def __call__(self, images: Array) -> Array:
        try:
            scores: Array = self._session.run([self.blob], {self._input: images})[0]
        except Exception as error:
            raise InputError(f"{self._path}: onnxruntime cannot run it: {error}") from None
        return scores
