"""SSD's prior boxes, detections and loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from caffelike.forks.boxes import (
    best_first,
    box_areas,
    box_overlaps,
    cell_positions,
    move_boxes,
    suppress,
)
from caffelike.nn.dense import scale_by
from caffelike.nn.elementwise import with_gradient_of
from caffelike.nn.losses import SMALLEST_NORMAL

UNMATCHED, CROSSING = -1, -2


def encode_boxes(priors: Tensor, boxes: Tensor, coding: str) -> Tensor:
    """The deltas that `decode_boxes` turns back into the boxes."""
    sizes = priors[:, 2:] - priors[:, :2]
    if coding != "CENTER_SIZE":
        return (boxes - priors) / (sizes.repeat(1, 2) if coding == "CORNER_SIZE" else 1)
    shifts = (boxes[:, :2] + boxes[:, 2:]) / 2 - (priors[:, :2] + priors[:, 2:]) / 2
    return torch.cat([shifts / sizes, ((boxes[:, 2:] - boxes[:, :2]) / sizes).log()], 1)


def best_in_groups(values: Tensor, groups: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each group and column: the highest of the group's rows, and the first row that has it."""
    shape, index = (count, values.shape[1]), groups[:, None].expand_as(values)
    best = values.new_zeros(shape).scatter_reduce_(0, index, values, "amax")
    rows = torch.arange(len(values), device=values.device, dtype=torch.int32)[:, None]
    holders = torch.where(values == best[groups], rows, len(values))
    return best, holders.new_full(shape, len(values)).scatter_reduce_(
        0, index, holders, "amin"
    ).long()


def pair_off(overlaps: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Objects, and a box of its own for each, taking the pairs that overlap most first.

    All objects ask for their best box at once, and those that are outbid ask for their next.
    That ends in the same pairs as taking them one by one.
    """
    left = overlaps.clone()
    while True:
        bids, boxes = left.max(1)
        ranked = best_first(bids, None)
        wanted, order = (groups * left.shape[1] + boxes)[ranked].sort(stable=True)
        # Of those that want the same box, the highest bidder now comes first.
        follows = wanted.diff(prepend=wanted[:1] - 1) == 0
        outbid = torch.zeros_like(follows).scatter_(0, ranked[order], follows) & (bids > 0)
        if not outbid.any():
            winners = bids.nonzero()[:, 0]
            return winners, boxes[winners]
        left.scatter_(1, boxes[:, None], bids.masked_fill(outbid, 0)[:, None])


@dataclass(eq=False, repr=False)
class MultiBoxLoss(nn.Module):
    """The settings are multibox_loss_param's.

    `truth` has a row of (item, class, instance, box, is difficult) for each object. RefineDet
    adds its first stage's probabilities and offsets, which filter negatives and move the priors.
    """

    num_classes: int
    code_type: str = "CORNER"
    loc_loss_type: str = "SMOOTH_L1"
    conf_loss_type: str = "SOFTMAX"
    loc_weight: float = 1
    conf_weight: float = 1
    normalization: str = "VALID"
    background_label_id: int = 0
    map_object_to_agnostic: bool = False
    use_difficult_gt: bool = True
    encode_variance_in_target: bool = False
    bp_inside: bool = False
    match_type: str = "PER_PREDICTION"
    overlap_threshold: float = 0.5
    use_prior_for_matching: bool = True
    ignore_cross_boundary_bbox: bool = False
    mining_type: str = "MAX_NEGATIVE"
    neg_pos_ratio: float = 3
    neg_overlap: float = 0.5
    sample_size: int = 64
    nms_threshold: float = 0
    nms_top_k: int | None = None
    use_prior_for_nms: bool = False
    objectness_score: float = 0.01
    # TextBoxes ranks negatives by their likeliest class of object, and not by their loss.
    ranks_by_score: bool = False

    def __post_init__(self) -> None:
        super().__init__()

    def forward(
        self, offsets: Tensor, scores: Tensor, priors: Tensor, truth: Tensor, *first_stage: Tensor
    ) -> Tensor:
        corners, variances = priors.detach()[0].reshape(2, -1, 4).unbind()
        items, count = len(offsets), len(corners)
        offsets = offsets.reshape(items, count, -1, 4)  # A box for all classes, or one for each.
        scores = scores.reshape(items, count, self.num_classes)
        images, labels, boxes = self.objects(truth.detach(), items)
        with torch.no_grad():
            factors = torch.ones_like(variances) if self.encode_variance_in_target else variances
            deltas = offsets * factors[:, None]
            anchors = corners.expand(items, -1, -1)
            if len(first_stage) > 1:
                moves = first_stage[1].reshape(items, count, 4) * factors
                anchors = decode_boxes(anchors, moves, self.code_type)
            candidates = anchors[:, :, None]
            if not self.use_prior_for_matching:
                candidates = decode_boxes(corners[:, None], deltas, self.code_type)
            matches, overlaps = self.match(candidates.transpose(1, 2), images, labels, boxes)

        image, box_set, prior = (matches >= 0).nonzero().unbind(1)
        found = matches[image, box_set, prior]
        label, anchor = labels[found], anchors[image, prior]
        predicted = offsets[image, prior, label % offsets.shape[2]]
        errors = predicted - encode_boxes(anchor, boxes[found], self.code_type) / factors[prior]
        if self.bp_inside:
            matched = anchor
            if not self.use_prior_for_matching:
                matched = decode_boxes(anchor, predicted * factors[prior], self.code_type)
            errors = errors * ((matched >= 0) & (matched <= 1))
        if self.encode_variance_in_target:  # The fork's gradient leaves this division out.
            errors = with_gradient_of(errors / variances[prior], errors)
        loc_losses = self.loc_losses(errors)

        targets = self.targets(scores, (image, prior), label)
        counted = torch.ones(items, count, dtype=torch.bool, device=scores.device)
        if self.mining_type != "NONE":
            with torch.no_grad():
                hardness = self.hardness(scores, targets)
                eligible = (matches[:, 0] == UNMATCHED) & (overlaps[:, 0] < self.neg_overlap)
                wanted = ((matches[:, 0] >= 0).sum(1) * self.neg_pos_ratio).long()
                if self.mining_type == "HARD_EXAMPLE":
                    hardness[image, prior] += loc_losses
                    eligible = counted
                    wanted = torch.zeros_like(wanted).index_fill_(0, images, self.sample_size)
                if first_stage:
                    objectness = first_stage[0].reshape(items, count, 2)[:, :, 1]
                    eligible = eligible & (objectness >= self.objectness_score)
                if self.nms_threshold > 0:
                    moves = deltas[:, :, 0] * (0 if self.use_prior_for_nms else 1)
                    rivals = decode_boxes(corners, moves, self.code_type)
                    eligible = torch.stack(list(map(self.spread_out, rivals, hardness, eligible)))
                counted = hardest(hardness, eligible, wanted) & (matches[:, 0] != CROSSING)
            if self.mining_type == "HARD_EXAMPLE":
                loc_losses = loc_losses[counted[image, prior]]
            else:
                counted[image, prior] = True

        conf_loss = self.conf_loss(scores, targets, counted)
        divisors = {"VALID": len(loc_losses), "FULL": items * count, "BATCH_SIZE": items, "NONE": 1}
        total = self.loc_weight * loc_losses.sum() + self.conf_weight * conf_loss
        return total / max(1, divisors[self.normalization])

    def objects(self, truth: Tensor, items: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each one's item, class and box."""
        rows = truth.reshape(-1, 8)
        counts = (rows[:, 0] >= 0) & (rows[:, 0] < items)
        rows = rows[counts if self.use_difficult_gt else counts & (rows[:, 7] == 0)]
        labels = rows[:, 1].long()
        if self.map_object_to_agnostic:
            labels = torch.full_like(labels, self.background_label_id + 1)
        return rows[:, 0].long(), labels, rows[:, 3:7]

    def match(
        self, candidates: Tensor, images: Tensor, labels: Tensor, boxes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """For boxes of (item, class or 1, prior, 4): each one's object, and its best overlap."""
        items, sets, count, _ = candidates.shape
        groups, own = images * sets + labels % sets, candidates[images, labels % sets]
        overlaps = box_overlaps(own, boxes[:, None])
        overlaps = torch.where(overlaps > 1e-6, overlaps, 0)
        matches = images.new_full((items * sets, count), UNMATCHED)
        if self.ignore_cross_boundary_bbox:
            crosses = ((candidates < 0) | (candidates > 1)).any(3).flatten(0, 1)
            matches.masked_fill_(crosses, CROSSING)
            overlaps.masked_fill_(crosses[groups], 0)
        best, nearest = best_in_groups(overlaps, groups, items * sets)
        if self.match_type == "PER_PREDICTION":
            matches = torch.where((best > 0) & (best >= self.overlap_threshold), nearest, matches)
        objects, priors = pair_off(overlaps, groups)
        matches[groups[objects], priors] = objects
        return matches.view(items, sets, count), best.view(items, sets, count)

    def targets(self, scores: Tensor, positives: tuple[Tensor, Tensor], labels: Tensor) -> Tensor:
        """A class for each prior, or under LOGISTIC a row of zeros and ones."""
        if self.conf_loss_type == "SOFTMAX":
            classes = labels.new_full(scores.shape[:2], self.background_label_id)
            places = positives[0] * scores.shape[1] + positives[1]
            classes.view(-1).scatter_reduce_(0, places, labels, "amax", include_self=False)
            return classes
        wanted = torch.zeros_like(scores)
        if self.mining_type != "NONE":
            wanted[:, :, self.background_label_id] = 1
            wanted[positives] = 0
        wanted[positives[0], positives[1], labels] = 1
        return wanted

    def loc_losses(self, errors: Tensor) -> Tensor:
        if self.loc_loss_type == "L2":
            return errors.square().sum(1) / 2
        return F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none").sum(1)

    def conf_loss(self, scores: Tensor, targets: Tensor, counted: Tensor) -> Tensor:
        return self.conf_losses(scores[counted], targets[counted]).sum()

    def conf_losses(self, scores: Tensor, targets: Tensor) -> Tensor:
        if self.conf_loss_type == "LOGISTIC":
            return F.binary_cross_entropy_with_logits(scores, targets, reduction="none").sum(-1)
        terms = -scores.log_softmax(-1).gather(-1, targets[..., None])[..., 0]
        return with_gradient_of(terms.clamp(max=-math.log(SMALLEST_NORMAL)), terms)

    def hardness(self, scores: Tensor, targets: Tensor) -> Tensor:
        if not self.ranks_by_score:
            return self.conf_losses(scores, targets)
        chances = scores.softmax(2) if self.conf_loss_type == "SOFTMAX" else scores.sigmoid()
        chances[:, :, self.background_label_id] = 0
        return chances.amax(2)

    def spread_out(self, boxes: Tensor, hardness: Tensor, eligible: Tensor) -> Tensor:
        """Of one item's eligible priors, those that suppression leaves."""
        order = eligible.nonzero()[:, 0][best_first(hardness[eligible], self.nms_top_k)]
        order = order[box_areas(boxes[order]) >= 1e-5]
        kept = order[suppress(boxes[order], self.nms_threshold)]
        return torch.zeros_like(eligible).index_fill_(0, kept, True)


def hardest(hardness: Tensor, eligible: Tensor, wanted: Tensor) -> Tensor:
    """A mask of the `wanted` hardest in each row, of those that are eligible."""
    order = hardness.masked_fill(~eligible, -math.inf).argsort(descending=True, stable=True)
    ranks = torch.arange(order.shape[1], device=order.device)
    return torch.zeros_like(eligible).scatter_(1, order, ranks < wanted[:, None]) & eligible


def decode_boxes(priors: Tensor, deltas: Tensor, coding: str) -> Tensor:
    if coding == "CENTER_SIZE":
        return move_boxes(priors, deltas)
    if coding == "CORNER_SIZE":
        deltas = deltas * (priors[..., 2:] - priors[..., :2]).tile(2)
    return priors + deltas


class PriorBox(nn.Module):
    """Boxes around each cell, as shares of the image, and then their variances."""

    def __init__(
        self,
        min_sizes: list[int],
        max_sizes: list[int],
        ratios: list[float],
        variances: tuple[float, ...] = (0.1, 0.1, 0.2, 0.2),
        offset: float = 0.5,
        clip: bool = False,
        image_size: tuple[float, float] | None = None,
        step: tuple[float, float] | None = None,
        doubled: bool = False,
    ) -> None:
        super().__init__()
        self.variances, self.offset = variances, offset
        self.clip, self.image_size, self.step, self.doubled = clip, image_size, step, doubled
        self.sizes: list[tuple[float, float]] = []  # Widths and heights, in pixels.
        roots = torch.tensor(ratios, dtype=torch.float32, device="cpu").sqrt().tolist()
        for index, small in enumerate(min_sizes):
            sides = [small, math.sqrt(small * max_sizes[index])] if max_sizes else [small]
            self.sizes += [(x, x) for x in sides] + [(small * r, small / r) for r in roots]

    def forward(self, cells: Tensor, image: Tensor) -> Tensor:
        # Rounded where the fork rounds: the last bit decides between priors that fit equally well.
        floats = partial(self.floats, device=cells.device)
        extent = floats(self.image_size or image.shape[:1:-1])
        cell = floats(self.step) if self.step else extent / floats(cells.shape[:1:-1])
        shifts = floats([[0, 0]]) + self.offset
        if self.doubled:  # In TextBoxes, each box is followed by one that lies half a cell lower.
            shifts = floats([[0, 0], [0, 0.5]]) + self.offset
        centres = ((cell_positions(cells).float() + shifts) * cell).double()[:, None]
        halves = floats(self.sizes).double()[:, None] / 2
        boxes = torch.cat([centres - halves, centres + halves], 3) / extent.repeat(2)
        boxes = boxes.clamp(0, 1) if self.clip else boxes
        variances = floats(self.variances).double().expand_as(boxes)
        return torch.stack([boxes, variances]).reshape(1, 2, -1).to(cells.dtype)

    def floats(self, values: Any, device: torch.device) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=device)


class DetectionOutput(nn.Module):
    """Rows of (image, class, score, box), by image, class and falling score.

    If nothing is found at all, each image gets one row that is filled up with -1.
    """

    def __init__(
        self,
        classes: int,
        overlap: float,
        coding: str = "CENTER_SIZE",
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

    def forward(self, offsets: Tensor, scores: Tensor, priors: Tensor, *others: Tensor) -> Tensor:
        boxes, variances = priors[0].reshape(2, -1, 1, 4).unbind()
        tables = scores.detach().reshape(len(offsets), -1, self.classes)
        if self.objectness is not None:  # RefineDet adds its first stage's scores and offsets.
            is_empty = others[0].reshape(len(offsets), -1, 2)[:, :, 1:] < self.objectness
            only_first = torch.arange(self.classes, device=scores.device) == 0
            tables = torch.where(is_empty, only_first, tables)
            boxes = self.move(boxes, others[1], variances) if len(others) > 1 else boxes
        boxes = self.move(boxes, offsets, variances).detach().float().cpu()
        tables, images = tables.float().cpu(), range(len(boxes))
        rows = torch.cat([self.detect(n, boxes[n], tables[n]) for n in images])
        if self.clip:  # In TextBoxes, boxes end at the edge, and one row of -1 serves all images.
            rows[:, 3:].clamp_(0, 1)
        if not len(rows):
            rows = boxes.new_tensor([[n] + [-1] * 6 for n in ([-1] if self.clip else images)])
        return rows.to(offsets)[None, None]

    def move(self, boxes: Tensor, offsets: Tensor, variances: Tensor) -> Tensor:
        """As (image, prior, class or 1, 4)."""
        deltas = offsets.reshape(len(offsets), len(variances), -1, 4)
        deltas = deltas * variances if self.use_variances else deltas
        if self.coding != "CENTER_SIZE":  # So that most ports need no code for the others.
            return decode_boxes(boxes, deltas, self.coding)
        return move_boxes(boxes, deltas)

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


class Normalize(nn.Module):
    """To unit length over some axes, and then scaled by learned factors."""

    def __init__(self, shape: Sequence[int], dim: Sequence[int], eps: float) -> None:
        super().__init__()
        self.dim, self.eps = dim, eps
        self.weight = nn.Parameter(torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        lengths = torch.sqrt(x.square().sum(list(self.dim), keepdim=True) + self.eps)
        return scale_by(x / lengths, self.weight)
