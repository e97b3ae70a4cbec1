"""AlexNet's colour noise: each image is shifted along the principal axes of all pixels."""

import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from caffelike.errors import InputError, error_context
from caffelike.formats.blobs import Array
from caffelike.strings import json_text

_DEVIATION = 0.1
_WHITE = 255


class ColourStatistics:
    def __init__(self) -> None:
        self._count = 0
        self._sums: NDArray[np.float64] = np.zeros(())
        self._products: NDArray[np.float64] = np.zeros(())

    def add(self, image: NDArray[np.uint8] | Array) -> None:
        pixels = image.reshape(len(image), -1) / np.float64(_WHITE)
        self._count += pixels.shape[1]
        self._sums = self._sums + pixels.sum(1)
        self._products = self._products + pixels @ pixels.T

    def as_json(self) -> str:
        """Of pixels scaled to [0, 1], the strongest axis first, in the database's channel order."""
        mean = self._sums / self._count
        values, vectors = np.linalg.eigh(self._products / self._count - np.outer(mean, mean))
        found = {"eigenvalues": values[::-1].tolist(), "eigenvectors": vectors.T[::-1].tolist()}
        return json_text(found) + "\n"


def read_axes(path: str) -> Array:
    """A row for each axis: the shift, in levels of 255, for a normal draw of 1."""
    with error_context(path):
        try:
            found = json.loads(Path(path).read_text(encoding="utf-8-sig"))
            values = np.array(found["eigenvalues"], np.float32)
            vectors = np.array(found["eigenvectors"], np.float32).reshape(values.size, values.size)
            axes: Array = np.asarray_chkfinite(values.reshape(-1, 1) * vectors)
        except (ValueError, TypeError, KeyError, RecursionError):
            raise InputError("this is not a file from compute-image-mean --pca") from None
    return axes * np.float32(_DEVIATION * _WHITE)
