"""Boxes as rows of (left, top, right, bottom)."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from caffelike.formats.blobs import Array


def moved(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Deltas shift the centre, in units of the size, and give the logarithm of its growth."""
    sizes = boxes[..., 2:] - boxes[..., :2]
    centres = boxes[..., :2] + sizes / 2 + deltas[..., :2] * sizes
    halves = deltas[..., 2:].exp() * sizes / 2
    return torch.cat([centres - halves, centres + halves], -1)


def best_first(scores: Array, most: int) -> NDArray[np.intp]:
    """A negative `most` is no limit."""
    return np.argsort(-scores, kind="stable")[: None if most < 0 else most]


def suppress(boxes: Array, threshold: float, eta: float = 1, most: int | None = None) -> list[int]:
    """Go down the boxes, and keep each that overlaps no kept one by more than the threshold."""
    areas = np.maximum(boxes[:, 2:] - boxes[:, :2], 0).prod(1)
    overlaps, kept = np.zeros(len(boxes), np.float32), list[int]()
    for index, box in enumerate(boxes):
        if len(kept) == most:
            break
        if overlaps[index] <= threshold:
            kept.append(index)
            threshold *= eta if eta < 1 and threshold > 0.5 else 1
            sides = np.minimum(box[2:], boxes[index:, 2:]) - np.maximum(box[:2], boxes[index:, :2])
            common = np.maximum(sides[:, 0], 0) * np.maximum(sides[:, 1], 0)
            with np.errstate(invalid="ignore", over="ignore"):
                shares = common / (areas[index] + areas[index:] - common)
            overlaps[index:] = np.fmax(overlaps[index:], shares)
    return kept
