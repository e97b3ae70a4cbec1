"""With a solver: the stages that follow the forward pass."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from caffelike.compare import learning, losses
from caffelike.compare.alignment import Alignment
from caffelike.compare.causes import first_difference
from caffelike.compare.forward import Comparer
from caffelike.compare.inputs import LABEL_FORMS, Batch, find_batch
from caffelike.compare.matching import Matching
from caffelike.compare.report import Comparison, Difference
from caffelike.compare.torch_port import TorchPort
from caffelike.compare.trace import Trace
from caffelike.errors import CaffelikeError, InputError, error_context, require
from caffelike.export.axes import Axes
from caffelike.export.project import Phase, Project
from caffelike.export.updates import Updates
from caffelike.formats.kinds import kind_of
from caffelike.graph.inputs import is_data, with_inputs
from caffelike.graph.loader import NetDefinition
from caffelike.graph.rules import is_included
from caffelike.layers.base import LAYER_TYPES, Layer
from caffelike.layers.user_code import UserCodeError, user_code
from caffelike.randomness.generators import Randomness
from caffelike.solvers.definition import prepare_update_settings

# A loss whose first parameter has one of these names runs the port itself.
_PORT_NAMES = ("net", "model", "module")


class TrainedProject(Project):
    """No data is read, so a Python data layer needs only its shapes."""

    def _phase(self, definition: NetDefinition, randomness: Randomness) -> Phase:
        layers = (spec for spec in definition.net.layer if is_included(spec, definition.state))
        python = [spec for spec in layers if LAYER_TYPES.get(spec.type, Layer).needs_user_code]
        for spec in python:
            error = f"layer {spec.name!r}: a Python layer is not run; give the net as --model"
            require(is_data(spec), f"{definition.source}: {error}")
        given = with_inputs(definition, self.request.shapes) if python else definition
        return super()._phase(given, randomness)


class TrainingComparer(Comparer):
    port: TorchPort
    trains = True

    def run(self) -> Comparison:
        """The train net is matched first, while the port has its own first weights."""
        phase, settings = self.project.phases[0], self.settings
        self.net = phase.net
        with self._training(), self.port.borrowed():  # BatchNorm counts the batch.
            batch, trace = find_batch(self.port, Axes(phase.plan()), self.names, self.preparation)
        matching = Matching(self.net.graph.steps, trace, by_value=self.checks_weights)
        del trace
        is_fresh = not settings.own_weights and any(
            slot.step not in self.loaded for slot, _ in matching.slots()
        )
        first_weights = learning.first_weights(matching, self.loaded) if is_fresh else None
        self._copy(matching)
        if not super().run().consistent:
            return self.result
        if is_fresh:
            self._add("first weights", "The first weights follow Caffe's fillers.", first_weights)
        with self._training(), torch.enable_grad():
            self._compare_pass(replace(batch, preparation=self.preparation))
        if settings.optimizer:
            self._compare_updates(settings.optimizer, matching)
        for flag, what in {"loss": "loss and the gradients", "optimizer": "updates"}.items():
            if getattr(settings, flag) is None:
                self.note(f"Without --{flag}, the {what} are not compared.")
        return self.result

    @contextmanager
    def _training(self) -> Iterator[None]:
        """Neither net drops values."""
        for step in self.net.graph.steps:
            if kind_of(step.spec).drops:
                step.module.eval()
        self.port.module.train()
        yield
        self.port.module.eval()

    def _add(
        self, stage: str, agreement: str, *differences: Difference | None, may_allow: bool = True
    ) -> None:
        self.result.compared[stage] = agreement
        for found in filter(None, differences):
            self.report(replace(found, stage=stage), may_allow=may_allow)

    def _compare_pass(self, batch: Batch) -> None:
        graph, function = self.net.graph, self.settings.loss
        trace, labels = self._trace_with_loss(batch, LABEL_FORMS)
        alignment = Alignment(self.net, batch.tensors, trace, self.settings.tolerance, [])
        matching = Matching(graph.steps, trace, by_value=True)
        agreement = "In training mode, the layers agree too."
        if found := first_difference(alignment, matching, losses.predictions(graph.steps)):
            return self._add("training", agreement, found, may_allow=False)
        others = *learning.dropout(alignment, matching), *learning.running_means(matching)
        self._add("training", agreement, *others)
        if trace.error:
            raise trace.error
        if function is None:
            return None
        if alignment.loss is None:
            raise InputError(f"{graph.source}: the train net has no loss")
        self.port.module.zero_grad()
        for total in (trace.result, alignment.loss):
            if total.requires_grad:
                with user_code("the backward pass"):
                    total.backward()
        try:
            second = self._another_pass(batch.joined(batch.redrawn()), labels)
        except (CaffelikeError, RuntimeError):  # One of the nets has a fixed batch size.
            second = self._another_pass(batch.redrawn(), labels)
        # Where the losses agree, it is 1, or the ratio of our batch size to the prototxt's.
        factor = trace.result.item() / alignment.loss.item() if alignment.loss else 1
        found = losses.compare_losses([(alignment, trace.result), second])
        found = found or self._ignoring(batch, labels, factor)
        place = getattr(function, "__name__", None) or repr(function)
        agreement = f"The loss agrees, at {alignment.loss.item():.6g}."
        self._add("loss", agreement, found and replace(found, port=place))
        if not found:
            self._add("gradients", "The gradients agree.", learning.gradients(matching, factor))
        return None

    def _trace_with_loss(self, batch: Batch, forms: Sequence[str]) -> tuple[Trace, str]:
        """The first form of the labels that the loss takes counts. The result is the loss."""
        function, module, failures = self.settings.loss, self.port.module, []
        if function is None:
            return self.port.trace(batch.for_port(), {}), ""
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
        runs_port = next(iter(parameters), "") in _PORT_NAMES

        def through(*inputs: Tensor) -> Tensor:
            labels = [x.to(self.port.device) for x in batch.labels(form)]
            given = [module, *inputs] if runs_port else [module(*inputs)]
            with user_code("the loss"):
                loss: Tensor = function(*given, *labels)
                require(torch.is_tensor(loss) and loss.numel() == 1, "it must return one number")
                return loss.sum()

        for form in forms:
            trace = self.port.trace(batch.for_port(), {}, through)
            if trace.error is None:
                return trace, form
            failures.append(trace)
        return failures[0], forms[0]

    @torch.no_grad()
    def _another_pass(self, batch: Batch, labels: str) -> tuple[Alignment, Tensor]:
        trace, _ = self._trace_with_loss(batch, [labels])
        if trace.error:
            raise trace.error
        return Alignment(self.net, batch.tensors, trace, self.settings.tolerance, []), trace.result

    def _ignoring(self, batch: Batch, labels: str, factor: float) -> Difference | None:
        """The loss agrees on other labels. Does it where half of them are the ignore_label?"""
        step = losses.loss_steps(self.net.graph.steps)[-1]
        ignored, names = getattr(step.layer, "ignored", None), batch.label_names
        if ignored is None or len(names) != 1 or batch.tensors[names[0]].numel() < 2:
            return None
        marked = batch.tensors[names[0]].clone()
        marked.view(-1)[::2] = ignored
        try:
            tensors = batch.tensors | {names[0]: marked}
            alignment, loss = self._another_pass(replace(batch, tensors=tensors), labels)
        except UserCodeError as error:
            text = f"It then fails in {error}"
        else:
            theirs, ours = loss.item() / factor, float(alignment.loss or 0)
            if math.isclose(theirs, ours, rel_tol=1e-4):
                return None
            text = f"The port's loss is then {theirs:.6g}, and Caffe's {ours:.6g}."
        text = f"It agrees until some labels are {ignored}. {text}"
        return Difference.at(step, "ignore_label", text, "Leave them out as loss_param says.")

    def _compare_updates(self, make: Callable[..., Any], matching: Matching) -> None:
        assert self.project.solver
        solver = self.project.solver.solver
        with error_context(self.project.solver.source):
            prepare_update_settings(solver)
        updates = Updates(solver, self.port.module, make)
        differences = learning.update_differences(updates, self.net.graph, matching)
        self._add("updates", "The updates agree.", *differences)
        if updates.scheduler is None and len(set(updates.expected.values())) > 1:
            self.note("The optimizer came without a scheduler, so it was given Caffe's rates.")
        left = {"clip_gradients": solver.clip_gradients >= 0, "iter_size": solver.iter_size > 1}
        for field in filter(left.get, left):
            self.note(f"{field} is left to the port's own loop, and is not compared.")
