"""A port's preprocess.py. Its constants are replaced by the net's own, and decide each `if`."""

from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

HAS_SIZE = HAS_SHORTER_SIDE = True

LABELS: list[str] = []
CHANNELS, HEIGHT, WIDTH = 3, 224, 224
MEAN = np.zeros((1, 1, 1), np.float32)
SCALE = 1
RESIZE: tuple[int, ...] = (256, 256)


def read(path: str | Path) -> np.ndarray:
    flags = cv2.IMREAD_COLOR if CHANNELS == 3 else cv2.IMREAD_GRAYSCALE
    if not Path(path).read_bytes().startswith(b"\xff\xd8"):  # Caffe turns only JPEGs upright.
        flags |= cv2.IMREAD_IGNORE_ORIENTATION
    if (image := cv2.imread(str(path), flags)) is None:
        raise ValueError(f"{path} is not an image")
    return image


def prepare(image: np.ndarray) -> np.ndarray:
    if np.atleast_3d(image).shape[2:] != (CHANNELS,):
        raise ValueError(f"an image must be (height, width, {CHANNELS}), not {image.shape}")
    if HAS_SIZE:
        height, width = RESIZE
    else:
        rows, columns = image.shape[:2]
        if HAS_SHORTER_SIDE:
            factor = max(RESIZE[0] / min(rows, columns), HEIGHT / rows, WIDTH / columns)
        else:
            factor = max(1, HEIGHT / rows, WIDTH / columns)
        height, width = round(rows * factor), round(columns * factor)
    planes = np.atleast_3d(cv2.resize(image, (width, height))).transpose(2, 0, 1)
    planes = (planes.astype(np.float32) - MEAN) * np.float32(SCALE)
    top, left = (height - HEIGHT) // 2, (width - WIDTH) // 2
    return planes[:, top : top + HEIGHT, left : left + WIDTH]


def preprocess(*images: str | Path | np.ndarray) -> Tensor:
    """A batch of image files, or of arrays as cv2.imread gives them: BGR, from 0 to 255."""
    arrays = [x if isinstance(x, np.ndarray) else read(x) for x in images]
    return torch.from_numpy(np.stack([prepare(x) for x in arrays])).contiguous()
