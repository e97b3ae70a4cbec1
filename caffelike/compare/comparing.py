"""One comparison, stage by stage."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from caffelike.compare import losses, training
from caffelike.compare.alignment import Alignment
from caffelike.compare.causes import INPUT_CAUSES, first_difference
from caffelike.compare.inputs import Batch, Preparation, find_batch
from caffelike.compare.matching import Matching
from caffelike.compare.onnx_port import OnnxPort
from caffelike.compare.report import Comparison, Difference
from caffelike.compare.torch_port import TorchPort
from caffelike.compare.trace import Trace
from caffelike.compare.updates import Updates
from caffelike.errors import InputError, error_context, require
from caffelike.export.agreement import TOLERANCE
from caffelike.export.axes import Axes
from caffelike.export.project import Project, Request, quietly
from caffelike.export.samples import randomise_weights, samples
from caffelike.files import write_whole
from caffelike.formats.blobs import describe
from caffelike.graph.model import Step
from caffelike.layers.user_code import user_code
from caffelike.net import weights
from caffelike.net.module import Net
from caffelike.solvers.definition import prepare_update_settings

CAFFEMODELS = (".caffemodel", ".h5")


@dataclass(frozen=True)
class Settings:
    weights: Sequence[str] = ()
    # Whether the port's weights stay as they are. Without `weights`, Caffe's net then takes them.
    own_weights: bool = False
    loss: Callable[..., Any] | None = None
    optimizer: Callable[..., Any] | None = None
    preparation: Preparation = field(default_factory=Preparation)
    tolerance: float = TOLERANCE
    save: str | None = None
    overwrite: bool = False


class Comparer:
    def __init__(self, request: Request, port: TorchPort | OnnxPort, settings: Settings) -> None:
        self.port, self.settings, self.result = port, settings, Comparison()
        self.preparation = settings.preparation
        self.trains = bool(request.solver) and isinstance(port, TorchPort)
        with quietly():
            self.project = project = Project(request)
            project.require_size()
            project.build(with_phases=self.trains)
            self.loaded: set[Step] = set()
            files = settings.weights or (project.solver.weight_files() if project.solver else [])
            for file in files:
                with error_context("weights"):
                    path = request.paths.find(file)
                self.loaded |= project.load_model(path)
        if files and (lacking := project.lacking(self.loaded)):
            require(self.trains, f"{files[-1]} has no weights for these layers: {lacking}")
            self.result.notes.append(f"These layers keep their fillers' values: {lacking}.")
        self.judges = settings.own_weights and bool(settings.weights)
        self.takes_back = settings.own_weights and not settings.weights
        self.axes = Axes(project.plan())
        self.names = [value.name for value in self.axes.plan.inputs]
        require(self.names, f"{project.graph.source}: the net has no input to feed")
        if not files and not self.takes_back:
            randomise_weights(self.axes, samples(self.axes)[-1])
            self.result.notes.append("Both nets got the same random weights.")

    def run(self) -> Comparison:
        result = self.result
        # This comes first, while the port still has its own first weights.
        start = self._start_training() if self.trains else None
        result.differences += filter(None, [self._forward()])
        if result.consistent:
            self._save()
            if start:
                self._train(*start)
        elif self.settings.save:
            result.notes.append(f"{self.settings.save} is not written, since the outputs differ.")
        return result

    def _set_mode(self, is_training: bool) -> None:
        if isinstance(self.port, TorchPort):
            self.port.module.train(is_training)

    def _find_batch(self, axes: Axes) -> tuple[Batch, Trace]:
        with torch.no_grad():
            batch, trace = find_batch(self.port, axes, self.names, self.preparation)
        if trace.error and not any(call.weights for call in trace.calls):
            raise trace.error
        return batch, trace

    def _copy(self, matching: Matching) -> None:
        if self.takes_back:
            matching.copy_to_caffe()
        elif not self.judges:
            matching.copy_to_port()

    def _forward(self) -> Difference | None:
        self._set_mode(False)
        net = self.project.net
        batch, trace = self._find_batch(self.axes)
        matching = Matching(net.graph, trace, by_value=self.judges)
        del trace
        self._copy(matching)
        self._describe(matching, batch)
        found = self._forward_on(batch, matching)
        if found and found.cause in INPUT_CAUSES and (usual := self._known_preparation()):
            other = self._forward_on(replace(batch, preparation=usual), matching)
            if not other or other.layer != found.layer:
                self.result.notes.append("The port does the data layer's mean and scale itself.")
                self.preparation, found = usual, other
        known = {slot.step for block in matching.caffe.all for slot in block.slots.values()}
        others = (step for step in net.graph.steps if step.layer.declared and step not in known)
        loose = {step.name for step in (*others, *matching.loose_steps)}
        if found and found.layer in loose and not found.cause and not self.judges:
            raise InputError(
                f"layer {found.layer!r} differs, but the port may lay out the weights of a "
                f"{found.type} otherwise than Caffe; give --weights, and your conversion as --state"
            )
        return found

    @torch.no_grad()
    def _forward_on(self, batch: Batch, matching: Matching) -> Difference | None:
        """Small values show a wrong bias, and large ones a wrong LRN. The earlier layer counts."""
        net, found, errors = self.project.net, list[Difference](), []
        # An output that a later layer writes over is what that layer leaves.
        written = {x.tops[0]: x.bottoms[0] for x in self.axes.plan.operations if x.rereads}
        outputs = [written.get(value, value) for value in self.axes.plan.outputs.values()]
        for each in (batch, batch.like_pixels()):
            trace = self.port.trace(each.for_port())
            alignment = Alignment(net, each.tensors, trace, self.settings.tolerance, outputs)
            broken = (x for x in net.graph.steps for top in x.tops if not alignment.is_finite(top))
            if step := next(broken, None):
                require(
                    each is not batch, f"{step.place}: its results are not finite on random inputs"
                )
                break
            errors.append(alignment.largest_error)
            if not found or alignment.lacks_before(found[0].layer):
                found[:0] = filter(None, [first_difference(alignment, matching)])
            if (
                each is batch
                and any(set(alignment.found[x]).isdisjoint(trace.returned) for x in outputs)
                and not found
            ):
                self._note("The port leaves out the last Softmax.")
        layers = sum(bool(step.bottoms) and step.spec.type != "Split" for step in net.graph.steps)
        shapes = " and ".join(describe(batch.tensors[name].shape) for name in self.names)
        self.result.compared["forward"] = (
            f"The outputs agree over {layers} layers, on inputs of {shapes}. "
            f"The largest error is {max(errors):.2g}."
        )
        return next(iter(found), None)

    def _note(self, text: str) -> None:
        self.result.notes += [] if text in self.result.notes else [text]

    def _describe(self, matching: Matching, batch: Batch) -> None:
        folded = []
        for pair in matching.pairs:
            for role, slot in pair.caffe.slots.items():
                holder = pair.port.slots.get(role, pair.port.first)
                names = self.result.matches.setdefault(slot.name, [])
                names += [] if holder.name in names or role == "count" else [holder.name]
                folded += [slot.name] if role == "mean" and role not in pair.port.slots else []
        if folded:
            more = f" and {len(folded) - 1} more" if len(folded) > 1 else ""
            self._note(f"The port has no BatchNorm for {folded[0]}{more}; it counts as folded.")
        if batch.layout:
            self._note(f"The port takes its input {batch.layout}.")

    def _known_preparation(self) -> Preparation | None:
        """The data layer's, or that which an export has recorded."""
        known, given = self.project.expected.preprocessing, self.preparation
        if not known.is_known or isinstance(known.mean, str):
            return None
        if given.mean is not None or given.scale is not None:
            return None
        mean, scale = torch.tensor(known.mean_values()), torch.tensor([known.scale or 1.0])
        return replace(given, mean=mean, scale=scale)

    def _save(self) -> None:
        if (path := self.settings.save) is None:
            return
        if path.endswith(CAFFEMODELS):
            chunks = weights.file_chunks(self.project.graphs[0], path)
        else:
            assert isinstance(self.port, TorchPort)
            torch.save(self.port.module.state_dict(), file := io.BytesIO())
            chunks = [file.getbuffer()]
        write_whole({path: chunks}, overwrite=self.settings.overwrite)
        self.result.saved = path

    def _start_training(self) -> tuple[Batch, Matching, Difference | None]:
        """The train net may have layers that the deploy net lacks, so they get weights too."""
        assert isinstance(self.port, TorchPort)
        phase = self.project.phases[0]
        self._set_mode(True)
        with self.port.borrowed():  # BatchNorm counts the batch.
            batch, trace = self._find_batch(Axes(phase.plan()))
        matching, found = Matching(phase.net.graph, trace, by_value=self.judges), None
        if not self.settings.own_weights:
            found = training.first_weights(matching, self.loaded)
        self._copy(matching)
        return batch, matching, found

    def _train(self, batch: Batch, matching: Matching, first_weights: Difference | None) -> None:
        result, settings, net = self.result, self.settings, self.project.phases[0].net
        if not settings.own_weights and any(x.step not in self.loaded for x, _ in matching.slots()):
            self._add("first weights", "The first weights follow Caffe's fillers.", first_weights)
        self._set_mode(True)
        for step in net.graph.steps:
            if step.spec.type == "Dropout":
                step.module.eval()
        with torch.enable_grad():
            self._training_pass(replace(batch, preparation=self.preparation), net)
        if settings.optimizer:
            self._updates(settings.optimizer, matching)
        for flag, what in {"loss": "loss and the gradients", "optimizer": "updates"}.items():
            if getattr(settings, flag) is None:
                result.notes.append(f"Without --{flag}, the {what} are not compared.")

    def _add(self, stage: str, agreement: str, *differences: Difference | None) -> None:
        self.result.compared[stage] = agreement
        self.result.differences += [replace(x, stage=stage) for x in differences if x]

    def _align(self, net: Net, batch: Batch) -> Alignment:
        trace = self.port.trace(batch.for_port())
        return Alignment(net, batch.tensors, trace, self.settings.tolerance, [])

    def _training_pass(self, batch: Batch, net: Net) -> None:
        assert isinstance(self.port, TorchPort)
        alignment, function = self._align(net, batch), self.settings.loss
        matching = Matching(net.graph, alignment.trace, by_value=True)
        found = first_difference(alignment, matching, losses.predictions(net.graph.steps))
        differences = [found] if found else training.dropout(alignment, matching)
        self._add("training", "In training mode, the layers agree too.", *differences)
        if found or function is None:
            return
        if alignment.trace.error:
            raise alignment.trace.error
        if alignment.loss is None:
            raise InputError(f"{net.graph.source}: the train net has no loss")
        loss = losses.loss_of(function, alignment.trace.result, batch.labels())
        self.port.module.zero_grad()
        for total in (loss, alignment.loss):
            if total.requires_grad:
                with user_code("the backward pass"):
                    total.backward()
        with torch.no_grad():
            other = self._align(net, batch.redrawn())
            second = losses.loss_of(function, other.trace.result, batch.labels())
        place = getattr(function, "__name__", None) or repr(function)
        found = losses.compare_losses([(alignment, loss), (other, second)], place)
        self._add("loss", f"The loss agrees, at {loss.item():.6g}.", found)
        if not found:
            self._add("gradients", "The gradients agree.", training.gradients(matching))

    def _updates(self, make: Callable[..., Any], matching: Matching) -> None:
        assert isinstance(self.port, TorchPort)
        assert self.project.solver
        solver = self.project.solver.solver
        with error_context(self.project.solver.source):
            prepare_update_settings(solver)
        updates = Updates(solver, self.port.module, make)
        found = updates.differences(self.project.graphs[0], matching)
        self._add("updates", "The updates agree.", *found)
        if updates.scheduler is None and len(set(updates.expected.values())) > 1:
            self._note("The optimizer came without a scheduler, so it was given Caffe's rates.")
        if solver.clip_gradients >= 0 or solver.iter_size > 1:
            self._note(
                "clip_gradients and iter_size are left to the port's loop, and not compared."
            )
