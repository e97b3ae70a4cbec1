"""SSD's and Faster R-CNN's boxes, which are (left, top, right, bottom)."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def cell_positions(x: Tensor) -> Tensor:
    """Each pixel's column and row, as (pixel, 1, 2)."""
    rows, columns = (torch.arange(length, device=x.device) for length in x.shape[2:])
    return torch.cartesian_prod(rows, columns).flip(1)[:, None].to(x.dtype)


def move_boxes(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Deltas shift the centre in units of the size, and give the log of its growth."""
    sizes = boxes[..., 2:] - boxes[..., :2]
    centres = boxes[..., :2] + sizes / 2 + deltas[..., :2] * sizes
    halves = deltas[..., 2:].exp() * sizes / 2
    return torch.cat([centres - halves, centres + halves], dim=-1)


def best_first(scores: Tensor, most: int | None) -> Tensor:
    return scores.argsort(descending=True, stable=True)[:most]


def suppress(boxes: Tensor, overlap: float, eta: float = 1, most: int | None = None) -> list[int]:
    """Go down the boxes, and keep each that overlaps no kept one by more than `overlap`."""
    left, top, right, bottom = boxes.cpu().T.contiguous()
    areas = (right - left).clamp(min=0) * (bottom - top).clamp(min=0)
    worst, kept = torch.zeros_like(areas), list[int]()
    # An array over the same memory: looking at one value of a tensor takes microseconds.
    for index, so_far in enumerate(worst.numpy()):
        if len(kept) == most:
            break
        if so_far <= overlap:
            kept.append(index)
            overlap *= eta if overlap > 0.5 else 1
            widths = right.clamp(max=right[index]) - left.clamp(min=left[index])
            heights = bottom.clamp(max=bottom[index]) - top.clamp(min=top[index])
            common = widths.clamp_(min=0) * heights.clamp_(min=0)
            torch.fmax(worst, common / (areas[index] + areas - common), out=worst)
    return kept


class PriorBox(nn.Module):
    """Boxes around each cell, as shares of the image, and then their variances.

    Sizes and steps are pairs of a width and a height, in pixels.
    """

    def __init__(
        self,
        sizes: Sequence[Sequence[float]],
        variances: Sequence[float],
        offset: float = 0.5,
        clip: bool = False,
        image_size: Sequence[float] | None = None,
        step: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.sizes, self.variances, self.offset = sizes, variances, offset
        self.clip, self.image_size, self.step = clip, image_size, step

    def forward(self, cells: Tensor, image: Tensor) -> Tensor:
        floats = partial(torch.tensor, dtype=torch.float64, device=cells.device)
        extent = floats(self.image_size or image.shape[:1:-1])
        step = floats(self.step) if self.step else extent / floats(cells.shape[:1:-1])
        centres = (cell_positions(cells).double() + self.offset) * step
        halves = floats(self.sizes) / 2
        boxes = torch.cat([centres - halves, centres + halves], 2) / extent.repeat(2)
        boxes = boxes.clamp(0, 1) if self.clip else boxes
        variances = floats(self.variances).expand_as(boxes)
        return torch.stack([boxes, variances]).reshape(1, 2, -1).to(cells.dtype)


class DetectionOutput(nn.Module):
    """Rows of (image, class, score, box), by image, class and falling score.

    If nothing is found at all, each image gets one row that is filled up with -1.
    """

    def __init__(
        self,
        classes: int,
        coding: str,
        overlap: float,
        eta: float = 1,
        background: int = 0,
        threshold: float = -math.inf,
        top_k: int | None = None,
        keep_top_k: int | None = None,
        use_variances: bool = True,
    ) -> None:
        super().__init__()
        self.classes, self.coding, self.background = classes, coding, background
        self.overlap, self.eta, self.threshold = overlap, eta, threshold
        self.top_k, self.keep_top_k = top_k, keep_top_k
        self.use_variances = use_variances

    def forward(self, offsets: Tensor, scores: Tensor, priors: Tensor) -> Tensor:
        boxes = self.decode(offsets.detach(), priors.detach()).float().cpu()
        tables = scores.detach().reshape(len(boxes), -1, self.classes).float().cpu()
        images = range(len(boxes))
        rows = torch.cat([self.detect(n, boxes[n], tables[n]) for n in images])
        if not len(rows):
            rows = boxes.new_tensor([[n] + [-1] * 6 for n in images])
        return rows.to(offsets)[None, None]

    def decode(self, offsets: Tensor, priors: Tensor) -> Tensor:
        """As (image, prior, class or 1, 4)."""
        corners, variances = priors[0].reshape(2, -1, 1, 4).unbind()
        deltas = offsets.reshape(len(offsets), len(corners), -1, 4)
        deltas = deltas * variances if self.use_variances else deltas
        if self.coding == "CENTER_SIZE":
            return move_boxes(corners, deltas)
        if self.coding == "CORNER_SIZE":
            deltas = deltas * (corners[..., 2:] - corners[..., :2]).repeat(1, 1, 2)
        return corners + deltas

    def detect(self, image: int, boxes: Tensor, table: Tensor) -> Tensor:
        found = [boxes.new_zeros(0, 7)]
        for label, scores in enumerate(table.T):
            if label != self.background:
                own = boxes[:, label % boxes.shape[1]]
                likely = (scores > self.threshold).nonzero()[:, 0]
                order = likely[best_first(scores[likely], self.top_k)]
                kept = order[suppress(own[order], self.overlap, self.eta)]
                heads = boxes.new_tensor([image, label]).expand(len(kept), 2)
                found.append(torch.cat([heads, scores[kept, None], own[kept]], dim=1))
        rows = torch.cat(found)
        return rows[best_first(rows[:, 2], self.keep_top_k).sort().values]


class Proposal(nn.Module):
    """The best regions of one image, as rows of (0, box), and perhaps their scores.

    `info` is the image's height, width and scale. `limits` are the most boxes
    before and after suppression.
    """

    def __init__(
        self,
        anchors: Sequence[Sequence[float]],
        stride: float,
        overlap: float,
        smallest: float,
        limits: Sequence[int],
        with_scores: bool = False,
    ) -> None:
        super().__init__()
        self.anchors, self.stride, self.overlap = anchors, stride, overlap
        self.smallest, self.limits, self.with_scores = smallest, limits, with_scores

    def forward(self, scores: Tensor, deltas: Tensor, info: Tensor) -> Tensor | tuple[Tensor, ...]:
        floats, (before, after) = scores.new_tensor, self.limits
        likely = scores.detach()[0, len(self.anchors) :].permute(1, 2, 0).flatten()
        steps = deltas.detach()[0].permute(1, 2, 0).reshape(-1, 4)
        shifts = cell_positions(scores).repeat(1, 1, 2) * self.stride
        boxes = move_boxes((shifts + floats(self.anchors)).reshape(-1, 4), steps)
        height, width, scale = info.flatten()[:3].tolist()
        boxes = boxes.clamp(max=floats([width - 1, height - 1] * 2)).clamp(min=0)
        covered = boxes + floats([0, 0, 1, 1])  # A box includes its last pixel.
        sides = covered[:, 2:] - covered[:, :2]
        large = (sides >= self.smallest * scale).all(1).nonzero()[:, 0]
        order = large[best_first(likely[large], before)]
        kept = order[suppress(covered[order], self.overlap, most=after)]
        regions = F.pad(boxes[kept], (1, 0))
        return (regions, likely[kept, None]) if self.with_scores else regions
