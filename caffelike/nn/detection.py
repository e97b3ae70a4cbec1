"""SSD's and Faster R-CNN's boxes, which are (left, top, right, bottom)."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

BOXES_AT_ONCE = 200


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


def decode_boxes(priors: Tensor, deltas: Tensor, coding: str) -> Tensor:
    if coding == "CENTER_SIZE":
        return move_boxes(priors, deltas)
    if coding == "CORNER_SIZE":
        deltas = deltas * (priors[..., 2:] - priors[..., :2]).tile(2)
    return priors + deltas


def box_areas(boxes: Tensor) -> Tensor:
    left, top, right, bottom = boxes.unbind(-1)
    return (right - left).clamp_(min=0) * (bottom - top).clamp_(min=0)


def box_overlaps(first: Tensor, second: Tensor) -> Tensor:
    """Intersection over union, of boxes that broadcast against each other."""
    near, far = first[..., :2].unbind(-1), first[..., 2:].unbind(-1)
    widths, heights = (
        far[at].minimum(second[..., 2 + at]).sub_(near[at].maximum(second[..., at])).clamp_(min=0)
        for at in (0, 1)
    )
    common = widths.mul_(heights)
    return common.div_((box_areas(first) + box_areas(second)).sub_(common)).nan_to_num_(0)


def best_first(scores: Tensor, most: int | None) -> Tensor:
    return scores.argsort(descending=True, stable=True)[:most]


def suppress(boxes: Tensor, overlap: float, eta: float = 1, most: int | None = None) -> list[int]:
    """Go down the boxes, and keep each that overlaps no kept one by more than `overlap`."""
    boxes, kept = boxes.cpu().T.contiguous().T, list[int]()
    for start in range(0, len(boxes), BOXES_AT_ONCE):
        block = boxes[start : start + BOXES_AT_ONCE]
        # As arrays, since each call on a tensor takes microseconds.
        table = box_overlaps(torch.cat([block, boxes[kept]])[:, None], block).numpy()
        worst = table[len(block) :].max(0, initial=0)
        for index in (worst <= overlap).nonzero()[0].tolist():
            if len(kept) == most:
                return kept
            if worst[index] <= overlap:
                kept.append(start + index)
                overlap *= eta if overlap > 0.5 else 1
                worst.clip(table[index], None, out=worst)
    return kept


class PriorBox(nn.Module):
    """Boxes around each cell, as shares of the image, and then their variances.

    Sizes and steps are pairs of a width and a height, in pixels. With `doubled`, as in TextBoxes,
    each box is followed by one that lies half a cell lower.
    """

    def __init__(
        self,
        sizes: Sequence[Sequence[float]],
        variances: Sequence[float],
        offset: float = 0.5,
        clip: bool = False,
        image_size: Sequence[float] | None = None,
        step: Sequence[float] | None = None,
        doubled: bool = False,
    ) -> None:
        super().__init__()
        self.sizes, self.variances, self.offset = sizes, variances, offset
        self.clip, self.image_size, self.step, self.doubled = clip, image_size, step, doubled

    def forward(self, cells: Tensor, image: Tensor) -> Tensor:
        # Rounded where the fork rounds: the last bit decides between priors that fit equally well.
        floats = partial(torch.tensor, dtype=torch.float32, device=cells.device)
        extent = floats(self.image_size or image.shape[:1:-1])
        step = floats(self.step) if self.step else extent / floats(cells.shape[:1:-1])
        shifts = floats([[0, 0], [0, 0.5]] if self.doubled else [[0, 0]]) + self.offset
        centres = ((cell_positions(cells).float() + shifts) * step).double()[:, None]
        halves = floats(self.sizes).double()[:, None] / 2
        boxes = torch.cat([centres - halves, centres + halves], 3) / extent.repeat(2)
        boxes = boxes.clamp(0, 1) if self.clip else boxes
        variances = floats(self.variances).double().expand_as(boxes)
        return torch.stack([boxes, variances]).reshape(1, 2, -1).to(cells.dtype)


class DetectionOutput(nn.Module):
    """Rows of (image, class, score, box), by image, class and falling score.

    If nothing is found at all, each image gets one row that is filled up with -1. With `clip`, as
    in TextBoxes, boxes end at the image's edge, and there is one such row for all. RefineDet adds
    its first stage's probabilities and offsets, of which the first count only with `objectness`.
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
        clip: bool = False,
        objectness: float | None = None,
    ) -> None:
        super().__init__()
        self.classes, self.coding, self.background = classes, coding, background
        self.overlap, self.eta, self.threshold = overlap, eta, threshold
        self.top_k, self.keep_top_k = top_k, keep_top_k
        self.use_variances, self.clip, self.objectness = use_variances, clip, objectness

    def forward(
        self, offsets: Tensor, scores: Tensor, priors: Tensor, *first_stage: Tensor
    ) -> Tensor:
        boxes = self.decode(priors, *first_stage[1:], offsets).detach().float().cpu()
        tables = scores.detach().reshape(len(boxes), -1, self.classes)
        if self.objectness is not None:
            is_empty = first_stage[0].reshape(len(boxes), -1, 2)[:, :, 1:] < self.objectness
            only_first = torch.arange(self.classes, device=scores.device) == 0
            tables = torch.where(is_empty, only_first, tables)
        tables, images = tables.float().cpu(), range(len(boxes))
        rows = torch.cat([self.detect(n, boxes[n], tables[n]) for n in images])
        if self.clip:
            rows[:, 3:].clamp_(0, 1)
        if not len(rows):
            rows = boxes.new_tensor([[n] + [-1] * 6 for n in ([-1] if self.clip else images)])
        return rows.to(offsets)[None, None]

    def decode(self, priors: Tensor, *stages: Tensor) -> Tensor:
        """The priors, moved by each stage's offsets, as (image, prior, class or 1, 4)."""
        boxes, variances = priors[0].reshape(2, -1, 1, 4).unbind()
        for offsets in stages:
            deltas = offsets.reshape(len(offsets), len(variances), -1, 4)
            deltas = deltas * variances if self.use_variances else deltas
            boxes = decode_boxes(boxes, deltas, self.coding)
        return boxes

    def detect(self, image: int, boxes: Tensor, table: Tensor) -> Tensor:
        rows, threshold = boxes.new_zeros(0, 7), self.threshold
        for label, scores in enumerate(table.T):
            if label != self.background:
                own = boxes[:, label % boxes.shape[1]]
                likely = (scores > threshold).nonzero()[:, 0]
                order = likely[best_first(scores[likely], self.top_k)]
                kept = order[suppress(own[order], self.overlap, self.eta, self.keep_top_k)]
                heads = boxes.new_tensor([image, label]).expand(len(kept), 2)
                rows = torch.cat([rows, torch.cat([heads, scores[kept, None], own[kept]], dim=1)])
                if self.keep_top_k is not None and len(rows) > self.keep_top_k:
                    ranked = best_first(rows[:, 2], None)
                    # Later classes' boxes need not be looked at unless they beat one that is out.
                    threshold = float(rows[ranked[self.keep_top_k], 2])
                    rows = rows[ranked[: self.keep_top_k].sort().values]
        return rows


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
