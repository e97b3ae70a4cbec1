"""A stand-in for Faster R-CNN's Python 2 layer `rpn.proposal_layer`."""

import ast
import math
import os
import re
import sys

import numpy as np
import torch
from torch import Tensor

from caffelike import glog
from caffelike.errors import InputError, require
from caffelike.forks.boxes import best_first, moved, suppress
from caffelike.formats.blobs import Array, Shape
from caffelike.formats.schema import LayerParameter
from caffelike.layers.base import Layer, listed, register_variant

# The original takes these from its project's configuration; here they have its defaults.
OVERLAP = 0.7
SMALLEST_SIDE = 16
_BEFORE_AND_AFTER_SUPPRESSION = {True: (12000, 2000), False: (6000, 300)}
_BASE_SIDE = 16


def _stands_in(spec: LayerParameter) -> bool:
    """Looks for the module without importing its package, which `check` must never do."""
    if (spec.python_param.module, spec.python_param.layer) != (
        "rpn.proposal_layer",
        "ProposalLayer",
    ):
        return False
    return not any(os.path.isfile(os.path.join(at, "rpn", "proposal_layer.py")) for at in sys.path)


@register_variant("Python", _stands_in)
class Proposal(Layer):
    """From scores, box deltas and (height, width, scale) of one image to its best regions."""

    blocks = ("python_param",)
    gradient_note = "it passes no gradient back"
    bottom_count, top_count = (3, 3), (1, 2)
    is_recordable = False

    def configure(self) -> None:
        settings = {"feat_stride": 0, "scales": [8, 16, 32], "ratios": [0.5, 1, 2]}
        given = _settings(self.param.param_str)
        require(given.keys() <= settings.keys(), f"param_str may have only {', '.join(settings)}")
        try:
            stride, scales, ratios = (
                np.array(v, float).ravel() for v in (settings | given).values()
            )
        except (ValueError, TypeError):
            raise InputError("param_str must hold numbers") from None
        require(
            stride.size == 1 and all(v.size and (v > 0).all() for v in (stride, scales, ratios)),
            "param_str needs a positive feat_stride, and scales and ratios must be positive",
        )
        self.stride = float(stride[0])
        widths = np.round(np.sqrt(_BASE_SIDE**2 / ratios))
        sides = np.stack([widths, np.round(widths * ratios)], 1)[:, None] * scales[:, None]
        # With the far corner one pixel past the box, unlike the regions that come out.
        self.anchors = (_BASE_SIDE + np.concatenate([-sides, sides], 2).reshape(-1, 4)) / 2
        glog.note(f"{self.spec.name}: rpn.proposal_layer is absent, so a built-in stands in for it")

    @property
    def limits(self) -> tuple[int, int]:
        return _BEFORE_AND_AFTER_SUPPRESSION[self.in_train_phase]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        scores, deltas, info = bottoms
        self.cells, count = scores[2:], len(self.anchors)
        require(
            len(scores) == 4
            and (scores, deltas) == ((1, 2 * count, *self.cells), (1, 4 * count, *self.cells))
            and math.prod(info) >= 3,
            f"it takes scores and deltas of one image for {count} anchors, and three numbers, "
            f"not {listed(bottoms)}",
        )
        shapes: list[Shape] = [(1, 5), (1, 1)]  # The count is known only after a pass.
        return shapes[: len(self.spec.top)]

    def all_anchors(self) -> Array:
        rows, columns = np.indices(self.cells).reshape(2, -1, 1) * self.stride
        shifts = np.stack([columns, rows, columns, rows], -1)
        return np.reshape(shifts + self.anchors, (-1, 4)).astype(np.float32)

    def forward(self, scores: Tensor, deltas: Tensor, info: Tensor) -> list[Tensor]:
        likely = (
            scores.detach()[0, len(self.anchors) :].permute(1, 2, 0).flatten().float().cpu().numpy()
        )
        steps = deltas.detach()[0].permute(1, 2, 0).reshape(-1, 4).float().cpu()
        height, width, scale = info.flatten()[:3].tolist()
        boxes = moved(torch.from_numpy(self.all_anchors()), steps).numpy()
        boxes = np.maximum(np.minimum(boxes, np.array([width - 1, height - 1] * 2, "f4")), 0)
        covered = boxes + np.array([0, 0, 1, 1], "f4")
        large = np.flatnonzero((covered[:, 2:] - covered[:, :2] >= SMALLEST_SIDE * scale).all(1))
        order = large[best_first(likely[large], self.limits[0])]
        kept = order[suppress(covered[order], OVERLAP, most=self.limits[1])]
        tops = np.c_[np.zeros(len(kept)), boxes[kept]], likely[kept, None]
        return [torch.from_numpy(top).to(scores) for top in tops[: len(self.spec.top)]]


def _settings(text: str) -> dict[str, object]:
    """param_str is YAML, of which these layers use keys with a number or a list."""
    text = text.replace("!!python/tuple", "").strip("{} \n")
    before, *parts = re.split(r"""['"]?(\w+)['"]?\s*:""", text)
    try:
        require(not before.strip(), f"param_str {text!r} is not a list of settings")
        values = [ast.literal_eval(part.strip(", \n")) for part in parts[1::2]]
    except (ValueError, SyntaxError, TypeError, RecursionError):
        raise InputError(f"param_str {text!r} must hold numbers or lists of them") from None
    return dict(zip(parts[::2], values, strict=True))
