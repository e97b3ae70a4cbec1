"""With a solver: the stages that follow the forward pass."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from caffelike.compare import learning, losses
from caffelike.compare.alignment import Alignment
from caffelike.compare.causes import first_difference
from caffelike.compare.forward import Comparer
from caffelike.compare.inputs import LABEL_FORMS, Batch, find_batch
from caffelike.compare.matching import Matching
from caffelike.compare.mending import Trial
from caffelike.compare.report import Comparison, Difference, Mend
from caffelike.compare.torch_port import TorchPort
from caffelike.errors import CaffelikeError, InputError, error_context, require
from caffelike.export.axes import Axes
from caffelike.export.project import Phase, Project
from caffelike.export.updates import UpdateMistake, Updates, WeightPair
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
        compared = self.result.compared
        if is_fresh:
            compared["first weights"] = "The first weights follow Caffe's fillers."
        if first_weights:
            self.report(replace(first_weights, stage="first weights"))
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

    def _compare_pass(self, batch: Batch) -> None:
        """The first form of the labels that the loss takes counts."""
        self._batch, self._layers_differ, self._is_loss_replaced = batch, False, False
        for self._labels in (*LABEL_FORMS, LABEL_FORMS[0]):
            trial = self._train_trial(batch)
            if not (self.settings.loss and trial.alignment.trace.error):
                break
        self.result.compared["training"] = "In training mode, the layers agree too."
        for found in trial.differences(self._first_in_training, self.settings.allow):
            # To allow such a one would pass the loss and the gradients unseen.
            self.report(found, may_allow=not self._layers_differ)

    def _train_trial(self, batch: Batch) -> Trial:
        """With a loss, that is the result of the port's pass."""
        function, module = self.settings.loss, self.port.module

        def through(*inputs: Tensor) -> Tensor:
            assert function
            parameters = inspect.signature(getattr(function, "forward", function)).parameters
            runs_port = next(iter(parameters), "") in _PORT_NAMES
            labels = [x.to(self.port.device) for x in batch.labels(self._labels)]
            given = [module, *inputs] if runs_port else [module(*inputs)]
            with user_code("the loss"):
                loss: Tensor = function(*given, *labels)
                require(torch.is_tensor(loss) and loss.numel() == 1, "it must return one number")
                return loss.sum()

        tracer = partial(self.port.trace, through=through if function else None)
        return Trial(self.net, [], tracer, batch, self.settings.tolerance, True, self._copy)

    def _first_in_training(self, alignment: Alignment, matching: Matching) -> Difference | None:
        """In the order in which a training step meets them."""
        if found := first_difference(alignment, matching, losses.predictions(alignment.steps)):
            self._layers_differ = True
        others = chain(learning.dropout(alignment, matching), learning.running_means(matching))
        if found := found or next(others, None):
            return replace(found, stage="training")
        if alignment.trace.error:
            raise alignment.trace.error
        # No gradient passes through a result that was put in the place of the port's.
        if not (function := self.settings.loss) or self._layers_differ:
            return None
        if alignment.loss is None:
            raise InputError(f"{self.net.graph.source}: the train net has no loss")
        total = losses.caffes_loss(alignment) if self._is_loss_replaced else alignment.trace.result
        # Where the losses agree, it is 1, or the ratio of our batch size to the prototxt's.
        factor = total.item() / alignment.loss.item() if alignment.loss else 1
        for module, loss in (self.port.module, total), (self.net, alignment.loss):
            module.zero_grad()
            if loss.requires_grad:
                with user_code("the backward pass"):
                    loss.backward()
        self.result.compared["loss"] = f"The loss agrees, at {alignment.loss.item():.6g}."
        if not self._is_loss_replaced and (found := self._in_loss(alignment, factor)):
            place = getattr(function, "__name__", None) or repr(function)
            mend = Mend(action=partial(setattr, self, "_is_loss_replaced", True))
            return replace(found, stage="loss", port=place, mend=mend)
        self.result.compared["gradients"] = "The gradients agree."
        found = learning.gradients(alignment, matching, factor)
        return found and replace(found, stage="gradients")

    @torch.no_grad()
    def _another_pass(self, batch: Batch) -> Alignment:
        alignment = self._train_trial(batch).alignment
        if alignment.trace.error:
            raise alignment.trace.error
        return alignment

    def _in_loss(self, alignment: Alignment, factor: float) -> Difference | None:
        """On two batches, and then where half of the labels are the ignore_label."""
        batch, step = self._batch, losses.loss_steps(alignment.steps)[-1]
        try:
            second = self._another_pass(batch.redrawn(joined=True))
        except (CaffelikeError, RuntimeError):  # One of the nets has a fixed batch size.
            second = self._another_pass(batch.redrawn(joined=False))
        if found := losses.compare_losses([alignment, second]):
            return found
        ignored, names = getattr(step.layer, "ignored", None), batch.label_names
        if ignored is None or len(names) != 1 or batch.tensors[names[0]].numel() < 2:
            return None
        marked = batch.tensors[names[0]].clone()
        marked.view(-1)[::2] = ignored
        try:
            third = self._another_pass(replace(batch, tensors=batch.tensors | {names[0]: marked}))
        except UserCodeError as error:
            text = f"It then fails in {error}"
        else:
            theirs, ours = third.trace.result.item() / factor, float(third.loss or 0)
            if math.isclose(theirs, ours, rel_tol=1e-4):
                return None
            text = f"The port's loss is then {theirs:.6g}, and Caffe's {ours:.6g}."
        text = f"It agrees until some labels are {ignored}. {text}"
        return Difference.at(step, "ignore_label", text, "Leave them out as loss_param says.")

    def _compare_updates(self, make: Callable[..., Any], matching: Matching) -> None:
        """One difference for each cause, at the first layer that shows it."""
        assert self.project.solver
        solver = self.project.solver.solver
        with error_context(self.project.solver.source):
            prepare_update_settings(solver)
        pairs = [
            WeightPair(caffe.step, caffe.stored, port.stored, port.name)
            for caffe, port in matching.slots()
            if port.stored is not None
        ]
        updates = Updates(solver, self.net.graph, self.port.module, make)
        mistakes, is_mended = updates.mistakes(pairs)
        self.result.compared["updates"] = "The updates agree."
        firsts: dict[str | None, UpdateMistake] = {}
        for mistake in [*mistakes, *learning.extra_parameters(updates, matching)]:
            firsts.setdefault(mistake.cause, mistake)
        for mistake in firsts.values():
            self.report(Difference.at(*mistake, stage="updates", checked=is_mended))
        if updates.scheduler is None and len(set(updates.expected.values())) > 1:
            self.note("The optimizer came without a scheduler, so it was given Caffe's rates.")
        left = {"clip_gradients": solver.clip_gradients >= 0, "iter_size": solver.iter_size > 1}
        for field in filter(left.get, left):
            self.note(f"{field} is left to the port's own loop, and is not compared.")
