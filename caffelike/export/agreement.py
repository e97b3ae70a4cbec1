"""Holding a translated net against our own forward pass."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from caffelike import glog
from caffelike.distances import value_error
from caffelike.errors import CaffelikeError
from caffelike.export.axes import Axes
from caffelike.export.plan import Plan
from caffelike.export.project import Project
from caffelike.export.samples import Sample, samples
from caffelike.formats.blobs import describe
from caffelike.graph.model import Step, Value
from caffelike.net.interpreter import Interpreter
from caffelike.net.module import Net

TOLERANCE = 1e-4
# An error counts as a share of its blob's largest magnitude, or of this if that is less.
_LEAST_MAGNITUDE = 0.01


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
    on_random_weights: bool = False
    # How many of the samples are a script's. They come last.
    recorded: int = 0

    def __str__(self) -> str:
        drawn = self.shapes[: len(self.shapes) - self.recorded]
        inputs = f" on inputs of {' and '.join(drawn)}" if drawn else ""
        inputs += f", and on {self.recorded} of the script's" if self.recorded else ""
        weights = ", with random weights" if self.on_random_weights else ""
        return f"the largest error is {self.error:.2g}{inputs}{weights}"


def error_of(found: Tensor, expected: Tensor) -> float:
    return value_error(found, expected, _LEAST_MAGNITUDE)


@torch.no_grad()
def check(
    net: Net, plan: Plan, translation: Translation, samples: Sequence[Sample], tolerance: float
) -> Agreement:
    """Past the tolerance, raise an error that names the first layer that differs."""
    errors = [0.0]
    # A trained detector finds nothing in noise, and its output would then agree with any other's.
    is_detector = any(step.layer.varying_axis == 2 for step in plan.steps)
    # ArgMax of NaN is finite, so also check the values before it.
    chosen_from = [
        value.name for step in plan.steps if step.layer.chooses for value in step.bottoms
    ]
    for sample in samples:
        forget_state(net)
        inputs = {value.name: tensor for value, tensor in sample.items()}
        expected = net.run(inputs, [*plan.outputs, *chosen_from])
        if not all(tensor.isfinite().all() for tensor in expected.values()):
            if tolerance < math.inf:
                raise _not_finite(net, sample)
            errors.append(math.inf)
            continue
        found = zip(plan.outputs, translation.outputs(sample), strict=True)
        error = max((error_of(tensor, expected[name]) for name, tensor in found), default=0)
        is_blind = is_detector or any(_is_constant(expected[name]) for name in plan.outputs)
        if error > tolerance or is_blind:
            error = _explain(net, plan, translation, sample, tolerance, error)
        errors.append(error)
    shapes = [describe(sample[value].shape) for sample in samples for value in plan.inputs[:1]]
    return Agreement(max(errors), shapes)


@torch.no_grad()
def require_dependence(project: Project, tolerance: float) -> None:
    """An output that is the same for all inputs agrees with any translation.

    Refuse a net whose outputs all are, behind weights of zero. Warn of any other such output.
    """
    net, plan = project.net, project.plan()
    axes = Axes(plan)
    pair = [samples(axes, project.pixel_inputs, seed=seed)[0] for seed in (0, 1)]
    results = []
    for sample in pair:
        forget_state(net)
        results.append(net.run({value.name: x for value, x in sample.items()}, list(plan.outputs)))
    constant = [name for name in plan.outputs if results[0][name].equal(results[1][name])]
    if not constant:
        return
    # The step at which each constant blob stopped following the inputs.
    varying, causes = set[Value](), dict[Value, Step]()
    for (step, value, one), (*_, other) in zip(*(_tops(net, x, {}) for x in pair), strict=True):
        inherited = [causes[bottom] for bottom in step.bottoms if bottom in causes]
        if not one.equal(other):
            varying.add(value)
        elif inherited:
            causes[value] = inherited[0]
        # A choice may well be the same twice, and some layers read only shapes.
        elif varying & {*step.bottoms} and step.layer.reads_values and not step.layer.chooses:
            causes[value] = step
    for name in constant:
        if cause := causes.get(plan.outputs[name]):
            text = f"{cause.place}: from here on, {name!r} is the same for different random inputs"
            is_zero = bool(cause.blobs()) and not cause.blobs()[0].any()
            if is_zero and len(constant) == len(plan.outputs) and tolerance < math.inf:
                raise CaffelikeError(
                    f"{text}, since this layer's weights are all 0; nothing is written. Give "
                    "weights for it, end the net before it with --outputs, or skip the check with "
                    "--tolerance inf"
                )
            glog.warn(f"{text}, since this layer's weights are all 0" if is_zero else text)


def _is_constant(output: Tensor) -> bool:
    """The same for every item, as behind weights of zero or a saturated Softmax."""
    return output.ndim > 0 and len(output) > 1 and error_of(output, output.roll(1, 0)) <= TOLERANCE


def _not_finite(net: Net, sample: Sample) -> CaffelikeError:
    places = (step.place for step, _, top in _tops(net, sample, {}) if not top.isfinite().all())
    return CaffelikeError(
        f"{next(places, net.graph.source)}: results are not finite from here on, for random "
        "inputs, so the check cannot pass and nothing is written. If the weights are sound, "
        "--tolerance inf does without the check"
    )


def _explain(
    net: Net, plan: Plan, translation: Translation, sample: Sample, tolerance: float, error: float
) -> float:
    """Compare layer by layer. Only near ties excuse an error; return that without them."""
    choosing = [operation for operation in plan.operations if operation.step.layer.chooses]
    theirs = translation.values(sample)
    borrowed = {v: theirs[v] for operation in choosing for v in operation.bottoms if v in theirs}
    errors = []
    for step, value, ours in _tops(net, sample, borrowed):
        errors.append(own := error_of(theirs[value], ours) if value in theirs else 0)
        if own > tolerance:
            raise CaffelikeError(
                f"{step.place}: this {step.spec.type} is the first layer that differs, by "
                f"{own:.2g} in {value.name!r}, which is past {tolerance:g}. The outputs' error is "
                f"{error:.2g}; nothing is written"
            )
    if error <= tolerance:
        return max(error, *errors)
    if not choosing:
        raise CaffelikeError(
            f"{plan.operations[-1].step.place}: the outputs' error is {error:.2g}, which is past "
            f"{tolerance:g}, though the layers agree when run apart; nothing is written"
        )
    glog.warn(f"{choosing[0].step.place}: rounding changes its picks among near ties")
    return max(errors)


def _tops(
    net: Net, sample: Sample, borrowed: Mapping[Value, Tensor]
) -> Iterator[tuple[Step, Value, Tensor]]:
    """Run our net step by step, going on from the `borrowed` tensors in place of our own."""
    forget_state(net)
    interpreter = Interpreter(net.graph, {value.name: x for value, x in sample.items()})
    for step in net.graph.steps:
        interpreter.run([step])
        for value in step.tops:
            yield step, value, interpreter.tensors[value]
            interpreter.tensors[value] = borrowed.get(value, interpreter.tensors[value])


def forget_state(net: nn.Module) -> None:
    """What recurrent modules carry from pass to pass, in our net or in a port's."""
    for module in net.modules():
        if isinstance(carried := getattr(module, "carried", None), dict):
            carried.clear()
