"""Holding a port's Dropout, gradients and updates against those of our own training."""

import io
import math
from collections.abc import Iterator, Mapping
from contextlib import redirect_stderr
from typing import Any

import torch
from torch import Tensor, nn

from caffelike.errors import CaffelikeError
from caffelike.export.agreement import forget_state
from caffelike.export.port.code import Code, Slot
from caffelike.export.samples import Sample
from caffelike.export.updates import GRADIENT_LEEWAY, Updates, WeightPair, gradient_errors
from caffelike.formats.kinds import kind_of
from caffelike.formats.schema import SolverParameter
from caffelike.graph.model import Step
from caffelike.net.module import Net
from caffelike.net.weights import tensor_of
from caffelike.nn.optim import gradient_of
from caffelike.solvers import policies

_DRAWS = 1 << 20


def check_dropout(code: Code, port: nn.Module, tolerance: float) -> None:
    """The masks cannot agree, but the share that is dropped and the scale of the rest must."""
    first = code.routines[0].plan
    for module in code.modules.values():
        if kind_of(module.step.spec).drops and not module.plugin:
            layer = module.step.layer
            port.train(first.graph.is_train and module.step in first.steps)
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)
                found = port.get_submodule(module.path)(torch.ones(_DRAWS))
            kept = 1 - layer.param.dropout_ratio if layer.in_train_phase else 1
            share = float(found.ne(0).sum()) / _DRAWS
            errors = [abs(share - kept) - 3 / math.sqrt(_DRAWS)]  # Six standard deviations at most.
            errors += [abs(float(found.max()) * kept - 1)] if layer.param.scale_train else []
            if max(errors) > tolerance:
                raise CaffelikeError(
                    f"{module.step.place}: its port drops {1 - share:.3f} of the values and scales "
                    f"by {found.max():g}, for a dropout_ratio of {1 - kept:g}; nothing is written"
                )


class LearningCheck:
    """For the train net, once its random layers have been stopped. It spoils both nets."""

    def __init__(
        self, net: Net, code: Code, port: nn.Module, script: Mapping[str, Any], tolerance: float
    ) -> None:
        self._net, self._port, self._script, self._tolerance = net, port, script, tolerance
        script["make_optimizer"](port)  # It freezes the weights whose lr_mult is 0.
        self._weights: list[tuple[Slot, Tensor]] = [
            (slot, port.get_parameter(module.key(slot)))
            for module in code.modules.values()
            for slot in module.slots
            if not slot.is_buffer
        ]

    def gradients(self, sample: Sample) -> None:
        """Against the true gradients, which are Caffe's but for its in-place layers' effects."""
        graph = self._net.graph
        if graph.overwrites.inputs:  # Caffe then sends gradients along another path.
            return
        graph.overwrites.gradients = {}  # So the backward pass reads no overwritten memory.
        # In float32, rounding can put a value on the other side of a kink, such as ReLU's.
        if self._wrong(sample, torch.float32) and (errors := self._wrong(sample, torch.float64)):
            last = max(errors, key=graph.steps.index)
            raise CaffelikeError(
                f"{last.place}: this {last.spec.type} is the last layer whose weights' gradient "
                f"is not Caffe's, by {errors[last]:.2g}; nothing is written"
            )

    @torch.enable_grad()
    def _wrong(self, sample: Sample, dtype: torch.dtype) -> dict[Step, float]:
        net, script = self._net, self._script
        inputs = {value.name: tensor.to(dtype) for value, tensor in sample.items()}
        for module in (net, self._port):
            module.to(dtype).zero_grad()
            forget_state(module)
        theirs = script["total_loss"](script["train_outputs"](self._port, *inputs.values()))
        (theirs + net.run(inputs).loss).backward()
        learners = {tensor_of(entry) for entry in net.graph.parameters if entry.lr_mult}
        entries = [
            (slot.step, slot.view(gradient_of(slot.parameter).contiguous()), gradient_of(weight))
            for slot, weight in self._weights
            # Where Caffe's own gradient is not finite, there is nothing to compare.
            if slot.parameter in learners and gradient_of(slot.parameter).isfinite().all()
        ]
        errors = zip(entries, gradient_errors(entries), strict=True)
        return {x[0]: error for x, error in errors if error > self._tolerance * GRADIENT_LEEWAY}

    def updates(self, solver: SolverParameter) -> None:
        graph, make = self._net.graph, self._script["make_optimizer"]
        pairs = [
            WeightPair(x.step, x.parameter, weight, x.blob.name) for x, weight in self._weights
        ]
        mistakes, _ = Updates(solver, graph, self._port, make, self._tolerance).mistakes(pairs)
        for step, _, explanation, _, place in mistakes:
            raise CaffelikeError(
                f"{step.place}: the port's update of its {place} differs, so nothing is written. "
                f"{explanation}"
            )
        for field, found, expected in self._loop_factors(solver):
            if not math.isclose(found, expected, rel_tol=self._tolerance, abs_tol=1e-30):
                raise CaffelikeError(
                    f"{graph.source}: for {field}, the port's update has a factor of {found:g}, "
                    f"and Caffe's {expected:g}; nothing is written"
                )

    def _loop_factors(self, solver: SolverParameter) -> Iterator[tuple[str, float, float]]:
        """What train.py's loop, and Caffe's, multiply the first rates and a gradient by."""
        step = 0
        for iteration in range(min(2, solver.max_iter)):
            step = policies.current_step_at(solver, iteration, step)
            expected = policies.rate_factor(solver, iteration, step)
            yield "lr_policy", self._script["lr_factor"](iteration), expected
        limit, holder = solver.clip_gradients, nn.ParameterList([torch.zeros(())])
        for size in (1e-3, 2 + abs(limit)):
            holder[0].grad = gradient = torch.tensor(size)
            with redirect_stderr(io.StringIO()):
                self._script.get("prepare_gradients", id)(holder)
            expected = (min(1, limit / size) if limit >= 0 else 1) / solver.iter_size
            yield "clip_gradients and iter_size", float(gradient) / size, expected
