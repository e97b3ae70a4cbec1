"""YOLO's detections, as MobileNet-YOLO gives them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from caffelike.forks.boxes import best_first, cell_positions, suppress


class YoloOutput(nn.Module):
    """Rows of (image, class from 1, score, box), by image and falling score.

    `anchors` has the widths and heights, in cells, for each input. Boxes suppress each other
    whatever their class, so only a box's best class can be kept. If nothing is found at all, each
    image gets one row that is filled up with -1.
    """

    def __init__(
        self,
        anchors: Sequence[Sequence[Sequence[float]]],
        threshold: float,
        overlap: float,
        softmax: bool = False,
    ) -> None:
        super().__init__()
        self.anchors, self.threshold = anchors, threshold
        self.overlap, self.softmax = overlap, softmax

    def forward(self, *maps: Tensor) -> Tensor:
        tables = torch.cat(list(map(self.decode, maps, self.anchors)), 1).float().cpu()
        found = []
        for image, table in enumerate(tables):
            likely = table[table[:, 1] > self.threshold]
            likely = likely[best_first(likely[:, 1], None)]
            found.append(F.pad(likely[suppress(likely[:, 2:], self.overlap)], (1, 0), value=image))
        rows = torch.cat(found)
        if not len(rows):
            rows = tables.new_tensor([[image] + [-1] * 6 for image in range(len(tables))])
        return rows.to(maps[0])[None, None]

    def decode(self, x: Tensor, anchors: Sequence[Sequence[float]]) -> Tensor:
        """As (image, box, 6), without the image's number."""
        cells = x.detach().reshape(len(x), len(anchors), -1, x.shape[2] * x.shape[3])
        cells, grid = cells.permute(0, 3, 1, 2), x.new_tensor(x.shape[:1:-1])
        centres = (cell_positions(x) + cells[..., :2].sigmoid()) / grid
        halves = cells[..., 2:4].exp() * x.new_tensor(anchors) / grid / 2
        best, labels = cells[..., 5:].max(3, keepdim=True)
        best = cells[..., 5:].softmax(3).gather(3, labels) if self.softmax else best.sigmoid()
        scores = best * cells[..., 4:5].sigmoid()
        return torch.cat([labels + 1, scores, centres - halves, centres + halves], 3).flatten(1, 2)
