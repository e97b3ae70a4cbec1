"""DeepLab's scores for a segmentation."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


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
