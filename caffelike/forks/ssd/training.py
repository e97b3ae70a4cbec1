"""SSD's MultiBoxLoss and DetectionEvaluate, with RefineDet's and TextBoxes' changes."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from caffelike import hooks
from caffelike.devices import profile
from caffelike.errors import error_context, require
from caffelike.forks.ssd import nn as modules
from caffelike.forks.ssd.data import boxes, evaluation, label_maps
from caffelike.forks.ssd.data.records import BOX, Classes
from caffelike.forks.ssd.layers import enum_name, require_fitting
from caffelike.formats.blobs import Array, Shape
from caffelike.formats.schema import LayerParameter, LayerState
from caffelike.layers.base import Impure, Layer, Point, register_variant
from caffelike.layers.losses import normalization_of
from caffelike.layers.op import Op
from caffelike.names import Names
from caffelike.randomness.generators import Randomness


class ReadsObjects(Layer):
    """One of its bottoms has AnnotatedData's rows, one for each object."""

    is_capturable = False
    objects_bottom: int

    def classes(self) -> Classes:
        raise NotImplementedError

    def require_rows(self, bottoms: Sequence[Shape]) -> None:
        shape = bottoms[self.objects_bottom]
        require(
            shape[:2] == (1, 1) and shape[3:] == (8,),
            "the objects must be 1 x 1 x N x 8, as from AnnotatedData",
        )


def _checked_objects(bottom: Tensor, classes: Classes) -> Array:
    rows = bottom.detach().reshape(-1, 8).float().cpu().numpy()
    objects: Array = rows[rows[:, 0] != -1]
    classes.check(objects[:, 1:])
    return objects


class MultiBoxLoss(ReadsObjects):
    blocks = ("multibox_loss_param", "loss_param")
    bottom_count, objects_bottom = (4, 4), 3
    chooses = True
    gradient_note = "the fork holds the targets fixed, and does not divide by encoded variances"

    def configure(self) -> None:
        param = self.param
        require(
            param.background_label_id < param.num_classes,
            "multibox_loss_param needs num_classes, above its background_label_id",
        )
        self.mining = enum_name(param, "mining_type")
        if param.HasField("do_neg_mining") and not param.HasField("mining_type"):
            self.mining = "MAX_NEGATIVE" if param.do_neg_mining else "NONE"
        require(
            not param.HasField("do_neg_mining") or param.do_neg_mining == (self.mining != "NONE"),
            "do_neg_mining and mining_type disagree",
        )
        require(
            param.share_location or self.mining == "NONE",
            "without share_location, mining_type must be NONE",
        )
        require(
            self.mining != "HARD_EXAMPLE" or param.sample_size > 0, "sample_size must be positive"
        )
        require(0 <= param.neg_pos_ratio < 2**31, "neg_pos_ratio must be finite, and not negative")
        require(
            not param.map_object_to_agnostic
            or (param.num_classes, param.background_label_id) == (2, 0),
            "map_object_to_agnostic needs num_classes: 2, and the background first",
        )

    def ignored_fields(self) -> list[str]:
        is_unread = self.spec.loss_param.HasField("ignore_label")
        return super().ignored_fields() + (["loss_param.ignore_label"] if is_unread else [])

    @property
    def is_agnostic(self) -> bool:
        return bool(self.param.map_object_to_agnostic)

    def classes(self) -> Classes:
        count = None if self.is_agnostic else self.param.num_classes
        return Classes(self.spec.name, self.param.background_label_id, count)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        param = self.param
        box_sets = 1 if param.share_location else param.num_classes
        require_fitting([*bottoms[:3], *bottoms[4:]], param.num_classes, box_sets)
        self.require_rows(bottoms)
        return [()]

    def draw_last_bottom(self, generator: torch.Generator, *bottoms: Shape) -> Tensor | None:
        if len(bottoms) > 4:
            return None
        rows = torch.rand(bottoms[3], generator=generator) / 2
        rows[..., 5:7] += rows[..., 3:5]
        rows[..., 0] = torch.arange(bottoms[3][2]) % bottoms[0][0]
        rows[..., 1] = (self.param.background_label_id + 1) % self.param.num_classes
        rows[..., 7] = 0
        return rows

    def has_gradient(self, bottom: int) -> bool:
        return bottom not in (2, 3)

    def settings(self) -> dict[str, Any]:
        param, nms = self.param, self.param.nms_param
        # A term that sends no gradient back is left out of the loss as well.
        has_loc, has_conf, *_ = self.spec.propagate_down or (True, True)
        stated = {
            field.name: enum_name(param, field.name) if field.enum_type else value
            for field, value in param.ListFields()
        }
        return stated | {
            "loc_weight": param.loc_weight if has_loc else 0,
            "conf_weight": int(has_conf),
            "normalization": normalization_of(self.spec.loss_param, "VALID"),
            "map_object_to_agnostic": self.is_agnostic,
            "mining_type": self.mining,
            "nms_threshold": nms.nms_threshold if param.HasField("nms_param") else 0,
            "nms_top_k": None if nms.top_k < 0 else nms.top_k,
        }

    def lower(self, *bottoms: Shape) -> Op:
        settings = self.settings()
        changed = {
            field.name: settings[field.name]
            for field in dataclasses.fields(modules.MultiBoxLoss)
            if settings.get(field.name, field.default) != field.default
        }
        return Op(modules.MultiBoxLoss, **changed)

    def build(self, op: Op, randomness: Randomness) -> nn.Module:
        return _CheckedLoss(self.classes(), **op.kwargs)

    def surrogate(self, point: Point, bottoms: Sequence[Tensor]) -> list[Tensor]:
        offsets, scores, priors, *others = *bottoms[:2], *map(point.hold, bottoms[2:])
        if self.param.encode_variance_in_target:
            variances = priors[0, 1].reshape(-1, 1, 4)
            arranged = offsets.reshape(len(offsets), len(variances), -1, 4)
            offsets = point.scale_gradient(arranged, variances)
        return [point.module(offsets, scores, priors, *others)]


class _CheckedLoss(modules.MultiBoxLoss):
    """For objects that come from the caller, and not through AnnotatedData's own check."""

    def __init__(self, classes: Classes, **settings: Any) -> None:
        super().__init__(**settings)
        self.classes = classes

    def objects(self, truth: Tensor, items: int) -> tuple[Tensor, Tensor, Tensor]:
        _checked_objects(truth, self.classes)
        return super().objects(truth, items)

    def conf_loss(self, scores: Tensor, targets: Tensor, counted: Tensor) -> Tensor:
        if profile(scores).free_read_back:
            return super().conf_loss(scores, targets, counted)
        # To pick the counted priors out, the host would have to wait for their number.
        losses = self.conf_losses(torch.where(counted[..., None], scores, 0), targets)
        return torch.where(counted, losses, 0).sum()


@register_variant("MultiBoxLoss", lambda spec: len(spec.bottom) > 4)
@register_variant("MultiBoxLoss", dialect="refinedet")
class RefineDetMultiBoxLoss(MultiBoxLoss):
    """With two classes it is the first stage's loss, to which all objects are alike."""

    bottom_count = (4, 6)

    @property
    def is_agnostic(self) -> bool:
        is_first_stage = self.param.num_classes == 2 and self.param.background_label_id == 0
        return super().is_agnostic or is_first_stage


@register_variant("MultiBoxLoss", dialect="textboxes")
class TextBoxesMultiBoxLoss(MultiBoxLoss):
    def settings(self) -> dict[str, Any]:
        return super().settings() | {"ranks_by_score": True}


def _detection_outputs(layers: Sequence[LayerParameter]) -> Iterator[LayerParameter]:
    """For each MultiBoxLoss whose offsets no DetectionOutput or later stage decodes."""
    names = Names(name for layer in layers for name in (layer.name, *layer.top))
    decoded = {x for layer in layers if layer.type == "DetectionOutput" for x in layer.bottom}
    losses = [layer for layer in layers if layer.type == "MultiBoxLoss" and layer.bottom[3:]]
    decoded.update(name for loss in losses for name in loss.bottom[4:])

    def new(kind: str, name: str, *bottoms: str, **fields: Any) -> LayerParameter:
        name = names.claim(name)
        return LayerParameter(name=name, type=kind, bottom=bottoms, top=[name], **fields)

    for loss in losses:
        param, (offsets, scores, priors, _, *first_stage) = loss.multibox_loss_param, loss.bottom
        if offsets in decoded or not param.num_classes:
            continue
        if param.conf_loss_type == param.LOGISTIC:
            yield (shares := new("Sigmoid", f"{scores}_sigmoid", scores))
        else:
            shape = {"shape": {"dim": [0, -1, param.num_classes]}}
            yield (table := new("Reshape", f"{scores}_reshape", scores, reshape_param=shape))
            yield (
                rows := new("Softmax", f"{scores}_softmax", *table.top, softmax_param={"axis": 2})
            )
            yield (shares := new("Flatten", f"{scores}_flatten", *rows.top))
        block = {
            "num_classes": param.num_classes,
            "share_location": param.share_location,
            "background_label_id": param.background_label_id,
            "code_type": param.code_type,
            "variance_encoded_in_target": param.encode_variance_in_target,
            "objectness_score": param.objectness_score if first_stage else None,
            # A loss has none of these, so they are those of SSD's own scripts.
            "nms_param": {"nms_threshold": 0.45, "top_k": 400},
            "keep_top_k": 200,
            "confidence_threshold": 0.01,
        }
        bottoms = offsets, *shares.top, priors, *first_stage
        fields = {"detection_output_param": block, "dialect": loss.dialect or None}
        yield new("DetectionOutput", "detection_out", *bottoms, **fields)


hooks.DEPLOYED_HEADS.append(_detection_outputs)


class DetectionEvaluate(ReadsObjects, Impure):
    """Rows of (-1, class, objects, -1, -1); then of (image, class, score, is true, is false)."""

    bottom_count, objects_bottom = (2, 2), 1
    chooses, varying_axis = True, 2

    def configure(self) -> None:
        param = self.param
        require(
            param.background_label_id < param.num_classes,
            "detection_evaluate_param needs num_classes, above its background_label_id",
        )
        require(param.overlap_threshold > 0, "overlap_threshold must be positive")

    def classes(self) -> Classes:
        return Classes(self.spec.name, self.param.background_label_id)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require(
            bottoms[0][:2] == (1, 1) and bottoms[0][3:] == (7,),
            "it takes DetectionOutput's rows and then the objects",
        )
        self.require_rows(bottoms)
        return [(1, 1, self.param.num_classes - 1 + bottoms[0][2], 5)]

    def start(self, randomness: Randomness, device: torch.device) -> None:
        self._sizes: list[boxes.Size] = []
        self._next = 0
        if self.param.HasField("name_size_file"):
            with error_context("detection_evaluate_param.name_size_file"):
                images = label_maps.read_sizes(self.paths.find(self.param.name_size_file))
            self._sizes = [image.size for image in images]

    def objects_in(self, bottom: Tensor) -> Array:
        return _checked_objects(bottom, self.classes())

    def forward(self, detections: Tensor, truth: Tensor) -> Tensor:
        param, objects = self.param, self.objects_in(truth)
        counted = objects[(objects[:, 7] == 0) | param.evaluate_difficult_gt, 1]
        labels = [label for label in range(param.num_classes) if label != param.background_label_id]
        tables: list[Any] = [(-1, c, np.count_nonzero(counted == c), -1, -1) for c in labels]
        found = detections.detach().reshape(-1, 7).float().cpu().numpy()
        for image in np.unique(found[found[:, 0] != -1, 0]):
            own = found[(found[:, 0] == image) & (found[:, 1] != -1)]
            tables.append(self._judged(own, objects[objects[:, 0] == image, 1:]))
        return torch.from_numpy(np.vstack(tables, dtype=np.float32)).to(detections)[None, None]

    def _judged(self, found: Array, objects: Array) -> Array:
        """As in the fork, an image without detections is passed over in name_size_file too."""
        param, found = self.param, found[np.lexsort([-found[:, 2], found[:, 1]])]
        sides = [found[:, 3:], objects[:, BOX]]
        if self._sizes:
            sides = [boxes.in_pixels(s, self._sizes[self._next], param.resize_param) for s in sides]
            self._next = (self._next + 1) % len(self._sizes)
        edge = 1 if self._sizes else 0
        own_edge = 0 if boxes.has_own_scale(param.resize_param) else edge
        overlaps = evaluation.overlaps(sides[0], sides[1], edge, own_edge)
        overlaps[found[:, 1, None] != objects[:, 0]] = -math.inf
        ignored = (objects[:, -1] != 0) & (not param.evaluate_difficult_gt)
        return np.hstack(
            [found[:, :3], evaluation.verdicts(overlaps, param.overlap_threshold, ignored)]
        )

    def state_in(self, module: Any) -> LayerState | None:
        if not self._sizes:
            return None
        return LayerState(source=self.param.name_size_file, indices=[self._next])

    def restore_in(self, module: Any, state: LayerState) -> None:
        self._next = sum(state.indices) % len(self._sizes)


@register_variant("DetectionEvaluate", dialect="refinedet")
class RefineDetDetectionEvaluate(DetectionEvaluate):
    """With two classes, all objects are of class 1."""

    def objects_in(self, bottom: Tensor) -> Array:
        objects = super().objects_in(bottom)
        if self.param.num_classes == 2:
            objects[:, 1] = objects[:, 1].clip(max=1)
        return objects
