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
from caffelike.forks import onnx_boxes
from caffelike.forks.rcnn import nn as modules
from caffelike.formats.blobs import Shape
from caffelike.formats.schema import LayerParameter
from caffelike.layers.base import Layer, register_variant
from caffelike.layers.onnx_writer import Wire, Writer
from caffelike.layers.op import Op

# The original takes these from its project's configuration; here they have its defaults.
OVERLAP = 0.7
SMALLEST_SIDE = 16
_BEFORE_AND_AFTER_SUPPRESSION = {True: (12000, 2000), False: (6000, 300)}
_BASE_SIDE = 16


def _stands_in(spec: LayerParameter) -> bool:
    """Looks for the module without importing its package, which `check` must never do."""
    named = spec.python_param.module, spec.python_param.layer
    files = (os.path.join(folder, "rpn", "proposal_layer.py") for folder in sys.path)
    return named == ("rpn.proposal_layer", "ProposalLayer") and not any(map(os.path.isfile, files))


@register_variant("Python", _stands_in)
class Proposal(Layer):
    """From scores, box deltas and (height, width, scale) of one image to its best regions."""

    gradient_note = "it passes no gradient back"
    top_count = (1, 2)
    chooses, varying_axis, batch_axis = True, 0, None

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

    def top_shapes(self, scores: Shape, deltas: Shape, info: Shape) -> list[Shape]:
        cells, count = scores[2:], len(self.anchors)
        fits = len(cells) == 2 and [scores, deltas] == [(1, n * count, *cells) for n in (2, 4)]
        require(fits, f"it takes scores and deltas of one image for {count} anchors")
        require(math.prod(info) >= 3, "it takes the image's height, width and scale")
        shapes: list[Shape] = [(1, 5), (1, 1)]  # The count is known only after a pass.
        return shapes[: len(self.spec.top)]

    def draw_last_bottom(self, generator: torch.Generator, *bottoms: Shape) -> Tensor:
        info = torch.ones(bottoms[2])
        info.view(-1)[:2] = torch.tensor(bottoms[0][2:]) * self.stride
        return info

    def lower(self, *bottoms: Shape) -> Op:
        return Op(
            modules.Proposal,
            anchors=list(map(tuple, self.anchors.tolist())),
            stride=self.stride,
            overlap=OVERLAP,
            smallest=SMALLEST_SIDE,
            limits=_BEFORE_AND_AFTER_SUPPRESSION[self.in_train_phase],
            with_scores=len(self.spec.top) == 2,
        )

    def onnx(self, g: Writer, scores: Wire, deltas: Wire, info: Wire) -> list[Wire]:
        count, (before, after) = (
            len(self.anchors),
            _BEFORE_AND_AFTER_SUPPRESSION[self.in_train_phase],
        )
        likely = g.reshape(g.op("Transpose", scores, perm=[0, 2, 3, 1])[..., count:], [-1])
        steps = g.reshape(g.op("Transpose", deltas, perm=[0, 2, 3, 1]), [-1, 4])
        shifts = g.op("Tile", onnx_boxes.cells(g, scores) * self.stride, [1, 1, 2])
        boxes = onnx_boxes.moved(g, g.reshape(shifts + g.floats(self.anchors), [-1, 4]), steps)
        numbers = g.reshape(info, [-1])
        boxes = g.op("Relu", g.op("Min", boxes, g.op("Gather", numbers, [1, 0, 1, 0]) - 1))

        covered = boxes + g.floats([0, 0, 1, 1])
        shorter = g.reduce("ReduceMin", onnx_boxes.sides(covered), [1], keep=False)
        is_small = g.op("Less", shorter, numbers[..., 2:3] * SMALLEST_SIDE)
        ranked = g.op("Where", is_small, -math.inf, likely)
        best, order, depth = onnx_boxes.best(g, ranked, g.count(scores, 2) * count, before)
        listed = g.op("Unsqueeze", g.op("Gather", covered, order), [0])
        taken = g.cast(g.op("Greater", best, -math.inf))
        selected = onnx_boxes.suppress(g, listed, taken, depth, OVERLAP, after)
        kept = g.op("Gather", order, g.op("Gather", selected, np.array(2, np.int64), axis=1))
        regions = g.op("Pad", g.op("Gather", boxes, kept), [0, 1, 0, 0])
        return [regions, g.op("Unsqueeze", g.op("Gather", likely, kept), [1])][: len(self.spec.top)]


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
