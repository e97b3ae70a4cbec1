"""A port's preprocess.py. It gets the net's own constants, and `Preparation.prepare`."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

LABELS: list[str] = []
CHANNELS, HEIGHT, WIDTH = 3, 224, 224
MEAN = np.zeros((1, 1, 1), np.float32)
SCALE = 1
RESIZE = (256, 256)
PADDING = (128, 128, 128)


def read(path: str | Path) -> np.ndarray:
    flags = cv2.IMREAD_COLOR if CHANNELS == 3 else cv2.IMREAD_GRAYSCALE
    if not Path(path).read_bytes().startswith(b"\xff\xd8"):  # Caffe turns only JPEGs upright.
        flags |= cv2.IMREAD_IGNORE_ORIENTATION
    if (image := cv2.imread(str(path), flags)) is None:
        raise ValueError(f"{path} is not an image")
    return image


prepare: Callable[[np.ndarray], np.ndarray] = np.asarray


def preprocess(*images: str | Path | np.ndarray) -> Tensor:
    """A batch of image files, or of arrays as cv2.imread gives them: BGR, from 0 to 255."""
    arrays = [x if isinstance(x, np.ndarray) else read(x) for x in images]
    for array in arrays:
        if np.atleast_3d(array).shape[2:] != (CHANNELS,):
            raise ValueError(f"an image must be (height, width, {CHANNELS}), not {array.shape}")
    return torch.from_numpy(np.stack([prepare(x) for x in arrays])).contiguous()
