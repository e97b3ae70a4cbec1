"""SegNet's unpooling, and DeepLab's interpolation and scores."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from caffelike.nn.losses import top_k_accuracy


def accuracy_with_void(scores: Tensor, labels: Tensor, k: int, axis: int) -> tuple[Tensor, Tensor]:
    """Overall and for each class. The label after the last class counts, and is never right."""
    void = torch.full_like(scores.narrow(axis, 0, 1), -torch.inf)
    widened = torch.cat([scores, void], axis)
    overall, by_class = top_k_accuracy(widened, labels, k=k, axis=axis, per_class=True)
    return overall, by_class[:-1]


class SegAccuracy(nn.Module):
    """Pixel accuracy, the mean recall of the classes that occur, and the mean IoU.

    A class that neither occurs nor is predicted has an IoU of 1. Unless it `resets`, all
    passes so far count.
    """

    def __init__(self, classes: int, ignored: Sequence[int] = (), resets: bool = True) -> None:
        super().__init__()
        self.classes, self.ignored, self.resets = classes, ignored, resets
        # The counts so far, for training and for evaluation.
        self.carried: dict[bool, Tensor] = {}

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        classes, wanted = self.classes, labels.flatten().long()
        # Of equal scores, the last class wins.
        found = classes - 1 - scores.detach().flip(1).max(1).indices.flatten()
        counted = (wanted >= 0) & (wanted < classes)
        for label in self.ignored:
            counted = counted & (wanted != label)
        before = self.carried.get(self.training, wanted.new_zeros(classes**2)).to(wanted.device)
        counts = before.index_add(0, wanted * counted * classes + found, counted.long())
        if not self.resets:
            self.carried = {**self.carried, self.training: counts}
        table = counts.view(classes, classes).to(scores.dtype)
        hits, sizes = table.diagonal(), table.sum(1)
        unions = sizes + table.sum(0) - hits
        accuracy = hits.sum() / sizes.sum().clamp(min=1)
        recall = (hits / sizes.clamp(min=1)).sum() / (sizes > 0).sum().clamp(min=1)
        overlap = torch.where(unions > 0, hits / unions, 1).mean()
        return torch.stack([accuracy, recall, overlap]).view(1, 1, 1, 3)


def unpooled_size(sizes: Sequence[Any], scale: Sequence[int], cut: Sequence[int]) -> list[int]:
    return [size * times - less for size, times, less in zip(sizes, scale, cut, strict=True)]


def unpool(
    x: Tensor,
    mask: Tensor,
    size: Sequence[int] | None = None,
    scale: Sequence[int] = (2, 2),
    cut: Sequence[int] = (0, 0),
) -> Tensor:
    """Put each value at the place in its plane that the mask names."""
    height, width = size or unpooled_size(x.shape[2:], scale, cut)
    planes = x.new_zeros((*x.shape[:2], height * width))
    planes = planes.scatter(2, mask.flatten(2).long(), x.flatten(2))
    return planes.reshape(*x.shape[:2], height, width)


def zoomed_size(sizes: Sequence[int], zoom: int, shrink: int) -> list[int]:
    """The factors apply to the gaps between pixels, so that the corners stay."""
    return [(size - 1) // shrink * zoom + 1 for size in sizes]


def interpolate(
    x: Tensor,
    pattern: Tensor | None = None,
    size: Sequence[int] | None = None,
    zoom: int = 1,
    shrink: int = 1,
    cut: Sequence[int] = (0, 0),
) -> Tensor:
    """Bilinear, from corner to corner, after `cut` pixels go from the start and the end."""
    x = x[:, :, cut[0] : x.shape[2] - cut[1], cut[0] : x.shape[3] - cut[1]]
    if pattern is not None:
        size = pattern.shape[2:]
    size = size or zoomed_size(x.shape[2:], zoom, shrink)
    return F.interpolate(x, list(size), mode="bilinear", align_corners=True)
