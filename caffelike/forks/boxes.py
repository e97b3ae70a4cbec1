"""Overlaps and suppression of boxes, which are (left, top, right, bottom)."""

import torch
from torch import Tensor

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
