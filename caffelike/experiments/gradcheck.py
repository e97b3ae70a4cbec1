"""Each layer's backward pass, held against finite differences of its forward pass.

A layer is checked alone, at the values that a batch gives it, so that an error shows where it is
made and not in all the layers below. Its tops are summed with random weights to one number.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from caffelike.experiments.probe import Probe, is_index
from caffelike.export.plan import unsplit
from caffelike.formats.kinds import kind_of
from caffelike.graph.aliasing import Aliasing
from caffelike.graph.model import Overwrites, StaleReads, Step, Value
from caffelike.layers.base import Point
from caffelike.net.interpreter import Interpreter, Stepwise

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


@dataclass(frozen=True)
class BlobCheck:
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
class _Target:
    """A bottom or blob that Caffe differentiates for, flattened."""

    name: str
    values: Tensor
    gradient: Tensor
    # An in-place layer that changes it before the layer reads it.
    writer: Step | None


@dataclass(frozen=True)
class _Slopes:
    left: float
    right: float
    rounding: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.left + self.right + self.rounding)

    def error(self, analytic: float, tolerance: float) -> float | None:
        """None if a kink, as ReLU has at 0, or rounding accounts for a gap above the tolerance."""
        if not math.isfinite(analytic):
            return 1
        numeric = (self.left + self.right) / 2
        gap, size = abs(analytic - numeric), max(abs(analytic), abs(numeric))
        uncertainty = abs(self.right - self.left) / 2 + self.rounding
        if tolerance * size < gap <= tolerance * size + uncertainty:
            return None
        return gap and gap / size


class GradientCheck:
    def __init__(self, probe: Probe, samples: int, tolerance: float, seed: int) -> None:
        self._probe, self._samples, self._tolerance = probe, samples, tolerance
        self._generator = torch.Generator().manual_seed(seed % 2**63)
        self._graph = graph = probe.net.graph
        probe.ensure_backward()
        self._walk = Stepwise(graph, probe.inputs)
        self._rewinds: dict[Step, Callable[[], None]] = {}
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
                self._rewinds[step] = self._rewind_of(step)
            self._walk.run([step])
            contents |= {top.buffer: self._walk.tensors[top] for top in step.tops}
        probe.net.verify()
        self.steps = list(self._rewinds)
        self._wanted = {
            value
            for step in graph.steps
            for value, flag in zip(step.bottoms, step.propagates, strict=True)
            if flag
        }

    def _rewind_of(self, step: Step) -> Callable[[], None]:
        """What gives a later pass the Dropout mask and recurrent state of the next one."""
        randomness, device = self._probe.randomness, self._probe.net.placement.device
        may_draw = step.layer.draws or hasattr(step.layer, "randomness")
        draws = randomness.state() if may_draw else None
        carried = step.state() if step.bottoms else None

        def rewind() -> None:
            if draws is not None:
                randomness.restore(draws, device)
            if carried is not None:
                step.restore(carried)

        return rewind

    def _replay(self, step: Step, point: Point | None = None) -> list[Tensor]:
        """The layer's forward pass, or its surrogate around `point`."""
        self._rewinds[step]()
        bottoms = self._bottoms[step]
        if point:
            point.start_pass()
        tops = step.layer.surrogate(point, bottoms) if point else step.run(bottoms)
        # Copies, because a top may be a view of a bottom that is about to move.
        return [top.clone() for top in tops]

    def check(self, step: Step) -> list[BlobCheck]:
        weights = [self._weights_for(step, top) for top in step.tops]
        self._walk.gradients.clear()
        for top, weight in zip(step.tops, weights, strict=True):
            self._walk.gradients[top] = weight - top.loss_weight  # The walk adds that again.
        self._probe.net.zero_grad()
        self._walk.backward(step)
        bottoms = self._bottoms[step]
        bottoms[:] = [x.detach().clone(memory_format=torch.contiguous_format) for x in bottoms]
        targets = list(self._targets(step, list(map(self._walk.gradients.get, step.bottoms))))
        intact = targets
        if stale := self._graph.overwrites.gradients.get(step):
            intact = list(self._targets(step, self._backward_intact(step, stale, weights)))
        with torch.no_grad():
            findings = [
                self._compare(step, weights, target, other.gradient)
                for target, other in zip(targets, intact, strict=True)
            ]
        is_split = kind_of(step.spec).is_split
        return [finding for finding in findings if finding.verdict != "ok" or not is_split]

    def _backward_intact(
        self, step: Step, stale: StaleReads, weights: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """The same backward pass, on blobs that no layer has written over."""
        self._probe.net.zero_grad()
        self._rewinds[step]()
        flags = zip(self._bottoms[step], step.propagates, strict=True)
        leaves = [bottom.detach().requires_grad_(flag) for bottom, flag in flags]
        # A layer's own formula for overwritten blobs is checked too, unless it is the writer.
        is_own_doing = stale.lost or any(map(step.is_in_place, stale.bottoms))
        alone = Interpreter(self._graph, {})
        alone.aliasing = None if is_own_doing else Aliasing(Overwrites(gradients={step: stale}))
        tops = alone.run_step(step, leaves)
        total = sum((top * weight).sum() for top, weight in zip(tops, weights, strict=True))
        if isinstance(total, Tensor) and total.requires_grad:
            total.backward()
        return [leaf.grad for leaf in leaves]

    def _weights_for(self, step: Step, top: Value) -> Tensor:
        """Positive, so that a maximum stays convex and any choice among ties is a subgradient."""
        tensor = self._walk.tensors[top]
        if not (
            top is step.tops[0] or tensor.requires_grad or top.loss_weight or top in self._wanted
        ):
            return torch.zeros_like(tensor)
        return (0.5 + torch.rand(tensor.shape, generator=self._generator)).to(tensor)

    def _targets(self, step: Step, of_bottoms: Sequence[Tensor | None]) -> Iterator[_Target]:
        def target(name: str, x: Tensor, gradient: Tensor | None, writer: Step | None) -> _Target:
            flat = x.new_zeros(x.numel()) if gradient is None else gradient.reshape(-1)
            return _Target(name, x.view(-1), flat, writer)

        for index, value in enumerate(step.bottoms):
            if step.propagates[index] and not is_index(step, index):
                name = unsplit(value, self._graph.steps).name
                writer = self._graph.overwrites.inputs.get(value)
                yield target(name, self._bottoms[step][index], of_bottoms[index], writer)
        for blob in step.layer.declared:
            weight = step.parameter(blob)
            if weight.requires_grad and not (blob.detached or blob.statistic):
                yield target(f"({blob.name})", weight.data, weight.grad, None)

    def _compare(
        self, step: Step, weights: Sequence[Tensor], target: _Target, intact: Tensor
    ) -> BlobCheck:
        """A gap is Caffe's only if it closes once the known causes are taken into account."""
        precision = _SINGLE if step.layer.needs_user_code else _DOUBLE
        tolerance = max(self._tolerance, precision.least_tolerance)
        positions = self._positions(target.gradient)

        def measure(point: Point | None) -> dict[int, _Slopes]:
            replay = partial(self._replay, step, point)
            slopes_at = partial(_slopes, replay, replay(), weights, target.values, precision)
            return {at: slopes for at in positions if (slopes := slopes_at(at)).is_finite}

        def errors_of(gradient: Tensor, slopes: dict[int, _Slopes]) -> list[float | None]:
            return [slopes[at].error(gradient[at].item(), tolerance) for at in slopes]

        def agrees(gradient: Tensor, slopes: dict[int, _Slopes]) -> bool:
            return bool(slopes) and all((e or 0) <= tolerance for e in errors_of(gradient, slopes))

        true, stale = measure(None), self._graph.overwrites.gradients.get(step)
        cause = f"{_in_place(stale.writer)}, over what the backward pass reads" if stale else ""
        verdict: Verdict = "caffe"
        if not positions:
            verdict, note = "ok", ""
        elif not true:
            verdict, note = "unchecked", "the layer's results are not finite"
        elif not agrees(intact, true):
            known = step.layer.gradient_note
            note = "; ".join(filter(None, [known, cause]))
            if not (known and agrees(intact, measure(Point(step.module, weights)))):
                verdict, note = "wrong", ""
        elif target.writer:
            note = f"{_in_place(target.writer)} before this reads it, and the gradient skips that"
        elif not agrees(target.gradient, true):
            note = cause
        else:
            verdict, note = "ok", cause and f"other values may differ: {cause}"
        errors = errors_of(intact if verdict == "wrong" else target.gradient, true)
        error = max((error for error in errors if error is not None), default=None)
        counts = len(errors), errors.count(None)
        return BlobCheck(step.name, step.spec.type, target.name, verdict, error, *counts, note)

    def _positions(self, analytic: Tensor) -> list[int]:
        """Half where there is a gradient, which may be in few places, and half anywhere."""
        order = torch.randperm(len(analytic), generator=self._generator)
        active = order[analytic.cpu()[order] != 0][: (self._samples + 1) // 2]
        chosen = dict.fromkeys([*active.tolist(), *order[: self._samples].tolist()])
        return list(chosen)[: self._samples]


def _slopes(
    replay: Callable[[], list[Tensor]],
    unmoved: Sequence[Tensor],
    weights: Sequence[Tensor],
    values: Tensor,
    precision: _Precision,
    at: int,
) -> _Slopes:
    value = values[at].item()
    step = precision.step * (abs(value) or values.abs().mean().item() or 1)
    slopes, rounding = [], 0.0
    for moved in value - step, value + step:
        values[at] = moved
        tops = replay()
        values[at] = value
        change = 0.0
        for top, before, weight in zip(tops, unmoved, weights, strict=False):
            if top.shape != before.shape:  # Proposal, for one, may now keep other boxes.
                change = math.nan
                break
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
