"""Each layer's outputs and gradients on a GPU, held against the CPU's for the same inputs.

The GPU's net leads, so that its kernels meet the memory layouts that they meet in training. The
reference is the CPU in float64. The CPU in float32 shows how much of a gap rounding explains.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from caffelike.distances import value_error
from caffelike.experiments.gradcheck import BlobCheck
from caffelike.experiments.probe import Probe
from caffelike.export.plan import unsplit
from caffelike.formats.kinds import kind_of
from caffelike.graph.model import Step, Value
from caffelike.net.interpreter import Interpreter
from caffelike.nn.optim import gradient_of

# A GPU sums in another order, so its rounding may be this many times the CPU's.
_ROUNDING_RATIO = 10


class DeviceCheck:
    """Takes three copies of one net, made with one seed. Check the `steps` in their order."""

    def __init__(self, gpu: Probe, single: Probe, double: Probe, tolerance: float) -> None:
        self._gpu, self._single, self._double = gpu, single, double
        self._tolerance, self.steps = tolerance, gpu.steps
        self._twins = dict(
            zip(gpu.steps, zip(single.steps, double.steps, strict=True), strict=True)
        )
        self._live: dict[Value, Tensor] = {}
        for probe in gpu, single, double:
            probe.ensure_backward()

    def check(self, step: Step) -> list[BlobCheck]:
        in_single, in_double = self._twins[step]
        bottoms = [self._live.pop(value) for value in step.bottoms]
        weights = [blob.detach().clone() for blob in step.blobs()]
        tops, results = _run(self._gpu, step, bottoms, weights)
        self._live.update(zip(step.tops, tops, strict=True))
        _, reference = _run(self._double, in_double, bottoms, weights)
        kind = kind_of(step.spec)
        if bottoms and (kind.is_plugin or step.layer.needs_user_code):
            # The user's code may draw random numbers of its own. A second pass shows that.
            _run(self._single, in_single, bottoms, weights)
        _, rounded = _run(self._single, in_single, bottoms, weights)
        findings = [
            self._compare(step, name, found, reference[index][1], rounded[index][1])
            for index, (name, found) in enumerate(results)
        ]
        only_copies = kind.is_split or kind.is_input
        return [finding for finding in findings if finding.verdict != "ok" or not only_copies]

    def _compare(
        self, step: Step, name: str, found: Tensor, reference: Tensor, rounded: Tensor
    ) -> BlobCheck:
        about, count = (step.name, step.spec.type, name), reference.numel()
        # It is 1 at most, also where shapes, infinities or NaNs differ.
        error, noise = (min(1, value_error(x, reference)) for x in (found, rounded))
        if error <= self._tolerance:
            if count and not reference.isfinite().any():
                return BlobCheck(*about, "unchecked", None, count, 0, "no value is finite")
            return BlobCheck(*about, "ok", error, count, 0, "")
        if error <= _ROUNDING_RATIO * noise and found.isfinite().all():
            note = f"rounding or random draws move the CPU's own result by {noise:.1e}"
            return BlobCheck(*about, "ok", None, count, count, note)
        return BlobCheck(*about, "wrong", error, count, 0, "")


def _run(
    probe: Probe, step: Step, bottoms: Sequence[Tensor], weights: Sequence[Tensor]
) -> tuple[list[Tensor], list[tuple[str, Tensor]]]:
    """The tops, and by name all that a forward and a backward pass of one layer give."""
    net, layer = probe.net, step.layer
    net.zero_grad()
    for blob, values in zip(step.blobs(), weights, strict=True):
        blob.detach().copy_(values)
    leaves = [
        bottom.to(net.placement).detach().requires_grad_(wanted)
        for bottom, wanted in zip(bottoms, step.propagates, strict=True)
    ]
    alone = Interpreter(net.graph, probe.inputs)
    alone.aliasing = None
    tops = alone.run_step(step, leaves)
    results = [(f"top {value.name}", top) for value, top in zip(step.tops, tops, strict=True)]
    if step.runs_backward and (moving := [top for top in tops if top.requires_grad]):
        generator = torch.Generator().manual_seed(probe.randomness.seed % 2**63)
        arriving = [
            torch.empty_like(top).copy_(0.5 + torch.rand(top.shape, generator=generator))
            for top in moving
        ]
        torch.autograd.backward(moving, arriving)
    for value, leaf in zip(step.bottoms, leaves, strict=True):
        if leaf.requires_grad:
            name = unsplit(value, net.graph.steps).name
            results.append((f"gradient {name}", gradient_of(leaf)))
    for declared in layer.declared:
        weight = step.parameter(declared)
        if declared.statistic:
            results.append((f"statistic ({declared.name})", weight))
        elif step.runs_backward and weight.requires_grad and not declared.detached:
            results.append((f"gradient ({declared.name})", gradient_of(weight)))
    net.verify()
    copies = [(name, tensor.detach().to("cpu", torch.float32)) for name, tensor in results]
    return [top.detach() for top in tops], copies
