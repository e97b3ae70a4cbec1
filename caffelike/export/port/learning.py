"""Holding a port's Dropout, gradients and updates against those of our own training."""

import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from typing import Any

import torch
from torch import Tensor, nn

from caffelike.errors import CaffelikeError
from caffelike.export.agreement import Translation, forget_state, our_tops
from caffelike.export.port.code import Code, Slot
from caffelike.export.port.functions import needed_for
from caffelike.export.port.templates.utils import Output, total_loss
from caffelike.export.samples import Sample
from caffelike.export.updates import GRADIENT_LEEWAY, Updates, WeightPair, gradient_errors
from caffelike.formats.kinds import kind_of
from caffelike.formats.schema import SolverParameter
from caffelike.graph.model import Step, Value
from caffelike.net.module import Net
from caffelike.net.weights import tensor_of
from caffelike.solvers import policies

_DRAWS = 1 << 20


@contextmanager
def checking_dropout(code: Code, port: nn.Module, tolerance: float) -> Iterator[None]:
    """The masks cannot agree, but the share that is dropped and the scale of the rest must.

    Each module that drops something must then be called within the block.
    """
    first, unused = code.routines[0].plan, dict[nn.Module, Step]()
    statements = needed_for(code.routines[0].statements, code.routines[0].results)
    needed = re.findall(r"\w+", " ".join(statement.expression for statement in statements))

    def note_call(module: nn.Module, *_: object) -> None:
        unused.pop(module, None)

    for token, module in code.modules.items():
        if kind_of(module.step.spec).drops and not module.plugin:
            layer, dropout = module.step.layer, port.get_submodule(module.path)
            port.train(first.graph.is_train and module.step in first.steps)
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)
                found = dropout(torch.ones(_DRAWS))
            kept = 1 - layer.param.dropout_ratio if layer.in_train_phase else 1
            share = float(found.ne(0).sum()) / _DRAWS
            errors = [abs(share - kept) - 3 / math.sqrt(_DRAWS)]  # Six standard deviations at most.
            errors += [abs(float(found.max()) * kept - 1)] if layer.param.scale_train else []
            if max(errors) > tolerance:
                raise CaffelikeError(
                    f"{module.step.place}: its port drops {1 - share:.3f} of the values and scales "
                    f"by {found.max():g}, for a dropout_ratio of {1 - kept:g}; nothing is written"
                )
            if kept < 1 and token in needed and tolerance < math.inf:
                unused[dropout] = module.step
                dropout.register_forward_hook(note_call)
    yield
    for step in unused.values():
        raise CaffelikeError(f"{step.place}: its port never runs; nothing is written")


class LearningCheck:
    """For the train net, once its random layers have been stopped. It spoils both nets."""

    def __init__(self, net: Net, code: Code, port: nn.Module, script: Mapping[str, Any]) -> None:
        self._net, self._port, self._script, self._plan = net, port, script, code.routines[0].plan
        script["make_optimizer"](port)  # It freezes the weights whose lr_mult is 0.
        self._learners = {tensor_of(entry) for entry in net.graph.parameters if entry.lr_mult}
        self._weights: list[tuple[Slot, Tensor]] = [
            (slot, port.get_parameter(module.key(slot)))
            for module in code.modules.values()
            for slot in module.slots
            if not slot.is_buffer
        ]

    @torch.enable_grad()
    def gradients(self, sample: Sample, translation: Translation, tolerance: float) -> None:
        """Against the true gradients, which are Caffe's but for its in-place layers' effects."""
        graph, tolerance = self._net.graph, tolerance * GRADIENT_LEEWAY
        if graph.overwrites.inputs:  # Caffe then sends gradients along another path.
            return
        graph.overwrites.gradients = {}  # So the backward pass reads no overwritten memory.
        errors = self._weight_errors(sample, tolerance)
        if errors:  # Rounding can put a value on the other side of a kink, such as ReLU's.
            self._net.double(), self._port.double()
            sample = {value: tensor.double() for value, tensor in sample.items()}
            errors = self._weight_errors(sample, tolerance)
        if errors:
            wrong = [*errors, *self._passing_wrong_gradients(sample, translation, tolerance)]
            last = max(wrong, key=graph.steps.index)
            raise CaffelikeError(
                f"{last.place}: this {last.spec.type} is the last layer whose gradient is not "
                f"Caffe's. The weights' gradients differ by up to {max(errors.values()):.2g}, "
                f"which is past {tolerance:g}; nothing is written"
            )

    def _our_pass(self, sample: Sample) -> tuple[dict[Value, Tensor], Tensor]:
        """The tops, and the loss."""
        tops = {value: tensor for _, value, tensor in our_tops(self._net, sample, {})}
        return tops, total_loss([Output(None, x, value.loss_weight) for value, x in tops.items()])

    def _weight_errors(self, sample: Sample, tolerance: float) -> dict[Step, float]:
        """Those past the tolerance."""
        pairs = [(slot, x) for slot, x in self._weights if slot.parameter in self._learners]
        ours = _gradients(self._our_pass(sample)[1], [slot.parameter for slot, _ in pairs])
        forget_state(self._port)
        outputs = self._script["train_outputs"](self._port, *sample.values())
        theirs = _gradients(self._script["total_loss"](outputs), [weight for _, weight in pairs])
        entries = [
            (slot.step, slot.view(expected.contiguous()), found)
            for (slot, _), expected, found in zip(pairs, ours, theirs, strict=True)
        ]
        return _past(tolerance, entries)

    def _passing_wrong_gradients(
        self, sample: Sample, translation: Translation, tolerance: float
    ) -> Iterator[Step]:
        """The layers whose tops get the right gradients, and whose bottoms do not."""
        (ours, our_loss), theirs = self._our_pass(sample), translation.values(sample)
        shared = [value for value in ours if value in theirs]
        loss = total_loss([Output(None, theirs[x], weight) for _, x, weight in self._plan.losses])
        found = _gradients(loss, [theirs[value] for value in shared])
        expected = _gradients(our_loss, [ours[value] for value in shared])
        wrong = set(_past(tolerance, zip(shared, expected, found, strict=True)))
        for operation in self._plan.operations:
            if wrong.isdisjoint(operation.tops) and wrong.intersection(operation.bottoms):
                yield operation.step

    def updates(self, solver: SolverParameter, tolerance: float) -> None:
        pairs = [
            WeightPair(slot.step, slot.parameter, weight, slot.blob.name)
            for slot, weight in self._weights
        ]
        updates = Updates(solver, self._port, self._script["make_optimizer"], tolerance)
        for step, _, explanation, _, place in updates.mistakes(self._net.graph, pairs):
            raise CaffelikeError(
                f"{step.place}: the port's update of its {place} differs, so nothing is written. "
                f"{explanation}"
            )
        for field, found, expected in self._loop_factors(solver):
            if not math.isclose(found, expected, rel_tol=tolerance, abs_tol=1e-30):
                raise CaffelikeError(
                    f"{self._net.graph.source}: for {field}, the port's update has a factor of "
                    f"{found:g}, and Caffe's {expected:g}; nothing is written"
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


def _gradients(loss: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    found = torch.autograd.grad(loss, wanted, materialize_grads=True) if wanted else ()
    by_tensor = dict(zip(wanted, found, strict=True))
    return [by_tensor[t] if t.requires_grad else torch.zeros_like(t) for t in tensors]


def _past(tolerance: float, gradients: Iterable[tuple[Any, Tensor, Tensor]]) -> dict[Any, float]:
    """Where Caffe's own gradient is not finite, there is nothing to compare."""
    finite = [entry for entry in gradients if entry[1].isfinite().all()]
    errors = zip(finite, gradient_errors(finite), strict=True)
    return {key: error for (key, *_), error in errors if error > tolerance}
