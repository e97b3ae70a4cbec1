"""The scores of image files, computed in batches wherever that changes nothing."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Protocol

import numpy as np

from caffelike.data.batches import in_parallel
from caffelike.data.preparation import Preparation
from caffelike.errors import InputError, require
from caffelike.formats.blobs import Array, Shape, describe

OVERSAMPLED_CROPS = 10
_VALUES_AT_ONCE, _MOST_IMAGES_AT_ONCE = 1_250_000, 64


class Classifies(Protocol):
    blob: str
    shape: Shape
    output_shape: Shape
    # The classes that a detector can find, if they are known.
    detected: Sequence[int]
    # False if a pass may have other effects than its result.
    is_pure: bool

    def __call__(self, images: Array) -> Array: ...


def predictions(
    classifier: Classifies, preparation: Preparation, files: Sequence[str]
) -> Iterator[Array]:
    """Each file's scores. An error is raised when the file that causes it is due."""

    def score(files: Sequence[str]) -> Array:
        crops = np.concatenate(in_parallel(preparation.of_file, files))
        result = classifier(crops)
        require(
            result.ndim > 1 and result.size == len(crops) * result.shape[1],
            f"{classifier.blob!r} is {describe(result.shape)}, not one score for each class",
        )
        means: Array = result.reshape(len(files), -1, result.shape[1]).mean(1)
        return means

    yield (first := score(files[:1])[0])
    done = 1
    values = math.prod(classifier.shape) * (OVERSAMPLED_CROPS if preparation.oversamples else 1)
    size = min(_MOST_IMAGES_AT_ONCE, _VALUES_AT_ONCE // values)
    if classifier.is_pure and 1 < size < len(files) and "any size" not in preparation.options:
        with suppress(InputError):
            # A net may be written for one image, or mix those of a batch, as BatchNorm can.
            batch = score(files[:size])
            if _agree(batch[0], first):
                yield from batch[1:]
                for done in range(size, len(files), size):
                    yield from score(files[done : done + size])
                return
    for file in files[done:]:
        yield score([file])[0]


def _agree(found: Array, expected: Array) -> bool:
    """Probabilities are held to their own size, since all but one may be tiny."""
    floor = 1e-5 * np.abs(expected).max() if expected.min() < 0 else 1e-30
    return found.shape == expected.shape and np.allclose(found, expected, 1e-3, floor)
