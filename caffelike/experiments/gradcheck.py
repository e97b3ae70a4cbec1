"""Each layer's backward pass, held against finite differences of its forward pass.

A layer is checked alone, at the values that a batch gives it, so that a fault shows where it is
made and not in all the layers below. Its tops are summed with random weights to one number.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from caffelike.experiments.probe import Probe, is_index
from caffelike.graph.model import Step, Value
from caffelike.net.stepwise import Stepwise

Verdict = Literal["ok", "caffe", "wrong", "unchecked"]


@dataclass(frozen=True)
class _Precision:
    # Relative to the value that is moved.
    step: float
    # How far rounding can move a top, relative to the blob's largest value.
    rounding: float
    least_tolerance: float


_DOUBLE = _Precision(1e-5, 16 * torch.finfo(torch.float64).eps, 0)
# A Python layer's blobs are float32, as in pycaffe.
_SINGLE = _Precision(3e-3, 4 * torch.finfo(torch.float32).eps, 1e-3)

_GATE = "Caffe differentiates the forget gate as though cont were 0 or 1"
_STATE = "in Caffe no gradient crosses the exposed state"
_CAPPED = "Caffe caps the loss of a very unlikely label, but not its gradient"
_NONE = "it passes no gradient back"
_SECOND_TOP = ", and passes no gradient from a second top"
# The layer classes whose formula in Caffe is not everywhere the derivative.
_FORMULAS = {
    "CenterLoss": "the centres follow a rule of their own",
    "ContrastiveLoss": "Caffe divides by the distance plus 0.0001",
    "DetectionOutput": _NONE,
    "InfogainLoss": _CAPPED + _SECOND_TOP,
    "LSTM": f"{_GATE}, and {_STATE}",
    "LSTMUnit": _GATE,
    "MVN": "Caffe differentiates the deviation as though eps were part of it",
    "MultinomialLogisticLoss": _CAPPED,
    "Proposal": _NONE,
    "RNN": _STATE,
    "SmoothL1Loss": "its weights get no gradient",
    "SoftmaxWithLoss": _CAPPED + _SECOND_TOP,
}


@dataclass(frozen=True)
class Finding:
    """About the gradient of one layer for one of its bottoms or blobs."""

    layer: str
    type: str
    blob: str
    verdict: Verdict
    # The largest |analytic - numeric| / max(|analytic|, |numeric|).
    error: float | None
    # How many values were moved, and for how many the numeric gradient was too vague to count.
    samples: int
    vague: int
    note: str


@dataclass(frozen=True)
class _Slopes:
    left: float
    right: float
    rounding: float

    def error(self, analytic: float, tolerance: float) -> float | None:
        """None if a kink, as ReLU has at 0, or rounding accounts for a gap above the tolerance."""
        if not math.isfinite(analytic):
            return 1
        numeric = (self.left + self.right) / 2
        gap, size = abs(analytic - numeric), max(abs(analytic), abs(numeric))
        doubt = abs(self.right - self.left) / 2 + self.rounding
        if tolerance * size < gap <= tolerance * size + doubt:
            return None
        return gap and gap / size


class GradientCheck:
    def __init__(self, probe: Probe, samples: int, tolerance: float, seed: int) -> None:
        self._probe, self._samples, self._tolerance = probe, samples, tolerance
        self._generator = torch.Generator().manual_seed(seed % 2**63)
        self._graph = graph = probe.net.graph
        probe.ensure_backward()
        self._walk = Stepwise(probe.net, probe.inputs)
        self._replays: dict[Step, Callable[[], list[Tensor]]] = {}
        self._bottoms: dict[Step, list[Tensor]] = {}
        # What each buffer holds, since an in-place layer may write under another's bottom.
        contents: dict[object, Tensor] = {}
        for step in probe.steps:
            self._bottoms[step] = [
                contents[value.buffer].reshape(self._walk.tensors[value].shape)
                if value in graph.overwrites.inputs
                else self._walk.tensors[value]
                for value in step.bottoms
            ]
            if step.runs_backward:
                self._replays[step] = self._replay_of(step)
            self._walk.forward(step)
            contents |= {top.buffer: self._walk.tensors[top] for top in step.tops}
        probe.net.verify()
        self.steps = list(self._replays)
        self._wanted = {
            value
            for step in graph.steps
            for value, flag in zip(step.bottoms, step.propagates, strict=True)
            if flag
        }

    def _replay_of(self, step: Step) -> Callable[[], list[Tensor]]:
        """The forward pass that comes next, with the same Dropout mask and recurrent state."""
        randomness, device = self._probe.randomness, self._probe.net.placement.device
        draws = randomness.state() if hasattr(step.layer, "randomness") else None
        carried = step.layer.state() if step.bottoms else None

        def replay() -> list[Tensor]:
            if draws is not None:
                randomness.restore(draws, device)
            if carried is not None:
                step.layer.restore(carried)
            # Copies, because a top may be a view of a bottom that is about to move.
            return [top.clone() for top in step.layer.run(self._bottoms[step])]

        return replay

    def check(self, step: Step) -> list[Finding]:
        weights = [self._weights_for(top) for top in step.tops]
        self._walk.gradients.clear()
        for top, weight in zip(step.tops, weights, strict=True):
            self._walk.gradients[top] = weight - top.loss_weight  # The walk adds that again.
        self._probe.net.zero_grad()
        self._walk.backward(step)
        bottoms = self._bottoms[step]
        bottoms[:] = [x.detach().clone(memory_format=torch.contiguous_format) for x in bottoms]
        with torch.no_grad():
            findings = [self._judge(step, weights, *target) for target in self._targets(step)]
        is_plumbing = step.spec.type == "Split"
        return [finding for finding in findings if finding.verdict != "ok" or not is_plumbing]

    def _weights_for(self, top: Value) -> Tensor:
        """Positive, so that a maximum stays convex and any choice among ties is a subgradient."""
        tensor = self._walk.tensors[top]
        if not (tensor.requires_grad or top.loss_weight or top in self._wanted):
            return torch.zeros_like(tensor)
        return (0.5 + torch.rand(tensor.shape, generator=self._generator)).to(tensor)

    def _targets(self, step: Step) -> Iterator[tuple[str, Tensor, Tensor, Value | None]]:
        """The name, values and analytic gradient of each thing that Caffe differentiates for."""
        for index, value in enumerate(step.bottoms):
            if step.propagates[index] and not is_index(step, index):
                name = unsplit_name(value, self._graph.steps)
                yield name, self._bottoms[step][index], self._walk.gradients[value], value
        for blob in step.layer.declared:
            weight = step.layer.get_parameter(blob.name)
            if weight.requires_grad and not (blob.detached or blob.statistic):
                gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
                yield f"({blob.name})", weight.data, gradient, None

    def _judge(
        self,
        step: Step,
        weights: Sequence[Tensor],
        name: str,
        tensor: Tensor,
        gradient: Tensor,
        bottom: Value | None,
    ) -> Finding:
        values, analytic, replay = tensor.view(-1), gradient.reshape(-1), self._replays[step]
        unmoved, precision = replay(), _SINGLE if step.spec.type == "Python" else _DOUBLE
        tolerance = max(self._tolerance, precision.least_tolerance)
        errors = [
            slopes.error(analytic[at].item(), tolerance)
            for at in self._positions(analytic)
            for slopes in [_slopes(replay, unmoved, weights, values, at, precision)]
            if math.isfinite(slopes.left + slopes.right + slopes.rounding)
        ]
        error = max((error for error in errors if error is not None), default=None)
        verdict, note = self._explain(step, bottom, (error or 0) > tolerance)
        if len(values) and not errors:
            verdict, note = "unchecked", "the layer's results are not finite"
        counts = len(errors), errors.count(None)
        return Finding(step.name, step.spec.type, name, verdict, error, *counts, note)

    def _positions(self, analytic: Tensor) -> list[int]:
        """Half where there is a gradient, which may be in few places, and half anywhere."""
        order = torch.randperm(len(analytic), generator=self._generator)
        active = order[analytic.cpu()[order] != 0][: (self._samples + 1) // 2]
        chosen = dict.fromkeys([*active.tolist(), *order[: self._samples].tolist()])
        return list(chosen)[: self._samples]

    def _explain(self, step: Step, bottom: Value | None, differs: bool) -> tuple[Verdict, str]:
        overwrites = self._graph.overwrites
        if bottom is not None and (writer := overwrites.inputs.get(bottom)):
            return "caffe", f"{_in_place(writer)} before this reads it, and the gradient skips that"
        if stale := overwrites.gradients.get(step):
            cause = f"{_in_place(stale.writer)}, over what the backward pass reads"
            return ("caffe", cause) if differs else ("ok", f"other values may differ: {cause}")
        if not differs:
            return "ok", ""
        known = [kind.__name__ for kind in type(step.layer).mro() if kind.__name__ in _FORMULAS]
        return ("caffe", _FORMULAS[known[0]]) if known else ("wrong", "")


def _slopes(
    replay: Callable[[], list[Tensor]],
    unmoved: Sequence[Tensor],
    weights: Sequence[Tensor],
    values: Tensor,
    at: int,
    precision: _Precision,
) -> _Slopes:
    value = values[at].item()
    step = precision.step * (abs(value) or values.abs().mean().item() or 1)
    slopes, rounding = [], 0.0
    for moved in value - step, value + step:
        values[at] = moved
        tops = replay()
        values[at] = value
        change = 0.0
        for top, before, weight in zip(tops, unmoved, weights, strict=True):
            # Subtracting before the sum keeps the rounding of untouched values out of it.
            touched = top != before
            change += ((top - before) * weight)[touched].sum().item()
            if top.numel():
                largest = before.nan_to_num(0, 0, 0).abs().max().item()
                rounding += (
                    precision.rounding * largest * math.sqrt(1 + touched.sum().item()) / step
                )
        slopes.append(change / (moved - value) if moved != value else math.nan)
    return _Slopes(slopes[0], slopes[1], rounding)


def _in_place(writer: Step) -> str:
    return f"{writer.name} ({writer.spec.type}) writes in place"


def unsplit_name(value: Value, steps: Sequence[Step]) -> str:
    """The name that the prototxt has, where Caffe put a Split between."""
    for step in steps if "_split_" in value.name else []:
        if step.spec.type == "Split" and value in step.tops:
            return step.bottoms[0].name
    return value.name
