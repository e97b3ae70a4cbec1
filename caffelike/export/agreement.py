"""Holding a translated net against our own forward pass."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from caffelike import glog
from caffelike.errors import CaffelikeError
from caffelike.export.plan import Plan
from caffelike.export.registry import kind_of
from caffelike.export.samples import Sample
from caffelike.formats.blobs import describe
from caffelike.graph.in_place import Memory
from caffelike.graph.model import Step, Value
from caffelike.layers.recurrent import Recurrent
from caffelike.net.module import Net

TOLERANCE = 1e-4
# An error counts as a share of its blob's largest magnitude, or of this if that is less.
_LEAST_MAGNITUDE = 0.01
# Types whose result jumps when rounding turns a near tie round.
CHOOSING_TYPES = {"ArgMax", "Threshold", "Accuracy"}
CHOOSING_TYPES |= {"DetectionOutput", "Proposal", "ROIPooling", "PSROIPooling"}


class Translation(Protocol):
    def outputs(self, sample: Sample) -> Sequence[Tensor]:
        """In the order of the plan's."""

    def values(self, sample: Sample) -> Mapping[Value, Tensor]:
        """The tops of the plan's operations."""


@dataclass(frozen=True)
class Agreement:
    error: float
    # Of the first input, in each sample.
    shapes: list[str]

    def __str__(self) -> str:
        inputs = f" on inputs of {' and '.join(self.shapes)}" if self.shapes else ""
        return f"the largest error is {self.error:.2g}{inputs}"


def error_of(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        return math.inf
    if not expected.numel():
        return 0
    same = (found == expected) | (found.isnan() & expected.isnan())
    gaps = torch.where(same, 0, (found - expected).abs()).nan_to_num(math.inf, math.inf)
    return float(gaps.max()) / max(
        _LEAST_MAGNITUDE, float(expected.nan_to_num(0, 0, 0).abs().max())
    )


@torch.no_grad()
def check(
    net: Net, plan: Plan, translation: Translation, samples: Sequence[Sample], tolerance: float
) -> Agreement:
    """Past the tolerance, raise an error that names the first layer that differs."""
    errors = [0.0]
    # A trained detector finds nothing in noise, and its output would then agree with any other's.
    is_detector = any(kind_of(step.layer) == "DetectionOutput" for step in plan.steps)
    for sample in samples:
        _forget_state(net)
        expected = net.run({v.name: tensor for v, tensor in sample.items()}, plan.outputs)
        if not all(expected[name].isfinite().all() for name in plan.outputs):
            glog.warn("Some outputs are not finite on random inputs, so the check says little")
        found = zip(plan.outputs, translation.outputs(sample), strict=True)
        error = max((error_of(tensor, expected[name]) for name, tensor in found), default=0)
        if error > tolerance or is_detector:
            error = _explain(net, plan, translation, sample, tolerance, error)
        errors.append(error)
    shapes = [describe(sample[value].shape) for sample in samples for value in plan.inputs[:1]]
    return Agreement(max(errors), shapes)


def _explain(
    net: Net, plan: Plan, translation: Translation, sample: Sample, tolerance: float, error: float
) -> float:
    """Compare layer by layer. Only near ties excuse an error; return that without them."""
    choosing = [operation for operation in plan.operations if _chooses(operation.step)]
    borrowed = {value for operation in choosing for value in operation.bottoms}
    errors = []
    for step, value, own in _errors(net, sample, translation.values(sample), borrowed):
        errors.append(own)
        if own > tolerance:
            raise CaffelikeError(
                f"{step.place}: this {step.spec.type} is the first layer that differs, by "
                f"{own:.2g} in {value.name!r}, which is past {tolerance:g}. The outputs' error is "
                f"{error:.2g}; nothing is written"
            )
    if not choosing:
        raise CaffelikeError(
            f"{plan.operations[-1].step.place}: the outputs' error is {error:.2g}, which is past "
            f"{tolerance:g}, though the layers agree when run apart; nothing is written"
        )
    if error > tolerance:
        glog.warn(f"{choosing[0].step.place}: rounding decides some near ties here differently")
    return max(errors)


def _chooses(step: Step) -> bool:
    kind = kind_of(step.layer)
    return kind in CHOOSING_TYPES or (kind == "Pooling" and len(step.tops) > 1)


def _errors(
    net: Net, sample: Sample, theirs: Mapping[Value, Tensor], borrowed: set[Value]
) -> Iterator[tuple[Step, Value, float]]:
    """Run our net step by step, going on from their tensors for the `borrowed` values."""
    _forget_state(net)
    inputs = {value.name: tensor for value, tensor in sample.items()}
    memory = Memory(net.graph.overwrites)
    live: dict[Value, Tensor] = {}
    for step in net.graph.steps:
        tops = net.run_step(step, [live.pop(value) for value in step.bottoms], inputs, memory)
        for value, tensor in zip(step.tops, tops, strict=True):
            if value in theirs:
                yield step, value, error_of(theirs[value], tensor)
            live[value] = theirs.get(value, tensor) if value in borrowed else tensor


def _forget_state(net: Net) -> None:
    for step in net.graph.steps:
        if isinstance(step.layer, Recurrent):
            step.layer.carried = []
