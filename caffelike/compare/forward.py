"""Giving both nets the same weights, and comparing their outputs."""

import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from caffelike.compare.alignment import Alignment
from caffelike.compare.blocks import converted
from caffelike.compare.causes import INPUT_CAUSES, first_difference
from caffelike.compare.inputs import Batch, Preparation, find_batch
from caffelike.compare.matching import Matching
from caffelike.compare.report import Comparison, Difference
from caffelike.compare.torch_port import TorchPort
from caffelike.compare.trace import Port
from caffelike.errors import InputError, error_context, require
from caffelike.export.agreement import TOLERANCE
from caffelike.export.axes import Axes
from caffelike.export.plan import leading_to
from caffelike.export.project import Project, quietly
from caffelike.export.samples import randomise_weights, samples
from caffelike.files import write_whole
from caffelike.formats.blobs import describe
from caffelike.formats.kinds import kind_of
from caffelike.graph.model import Step, Value
from caffelike.net import weights
from caffelike.tables import first_few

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
    # Whether the solver's train net is compared too.
    trains = False

    def __init__(self, project: Project, port: Port, settings: Settings) -> None:
        self.project, self.port, self.settings = project, port, settings
        self.result, self.preparation = Comparison(), settings.preparation
        self.checks_weights = settings.own_weights and bool(settings.weights)
        self.takes_back = settings.own_weights and not settings.weights
        # The port's tensors, or with `takes_back` Caffe's, that have got the other net's weights.
        self._filled: set[int] = set()
        self.loaded: set[Step] = set()
        project.require_size()
        with quietly():
            project.build(with_phases=self.trains)
            self.axes = Axes(project.plan())
            self.names = [value.name for value in self.axes.plan.inputs]
            require(self.names, f"{project.graph.source}: the net has no input to feed")
            if self.takes_back:
                self.note("Caffe's net got the port's weights.")
            else:
                self._load_weights()

    def _load_weights(self) -> None:
        project, settings = self.project, self.settings
        files = settings.weights or (project.solver.weight_files() if project.solver else [])
        if self.trains or not files:  # Fillers would often give zeros, which hide any mistake.
            randomise_weights(self.axes, samples(self.axes)[-1])
        for file in files:
            with error_context("weights"):
                path = project.request.paths.find(file)
            self.loaded |= project.load_model(path)
        if not files:
            self.note("Both nets got the same random weights.")
        elif lacking := project.lacking(self.loaded):
            is_fine_tuning = self.trains and not (settings.save or self.checks_weights)
            require(is_fine_tuning, f"{files[-1]} has no weights for these layers: {lacking}")
            self.note(f"These layers got random weights: {lacking}.")

    def run(self) -> Comparison:
        result = self.result
        result.differences += filter(None, [self._forward()])
        if (path := self.settings.save) and result.consistent:
            self._save(path)
        elif path:
            self.note(f"{path} is not written, since the outputs differ.")
        return result

    def note(self, text: str) -> None:
        self.result.notes += [] if text in self.result.notes else [text]

    def _copy(self, matching: Matching) -> None:
        if not self.checks_weights:
            self._filled.update(map(id, matching.copy(to_caffe=self.takes_back)))

    def _forward(self) -> Difference | None:
        batch, trace = find_batch(self.port, self.axes, self.names, self.preparation)
        self.outputs = self._outputs(len(trace.returned))
        steps = leading_to(self.project.graph.steps, self.outputs)
        matching = Matching(steps, trace, by_value=self.checks_weights)
        del trace
        self._copy(matching)
        self._describe(matching, batch)
        found = self._forward_on(batch, matching)
        if found and found.cause in INPUT_CAUSES and (usual := self._known_preparation()):
            other = self._forward_on(replace(batch, preparation=usual), matching)
            if not other or other.layer != found.layer:
                self.note("The port does the data layer's mean and scale itself.")
                self.preparation, found = usual, other
        is_unexplained = found and not (found.cause or self.checks_weights)
        if found and is_unexplained and found.layer in matching.unsure_layers:
            raise InputError(
                f"layer {found.layer!r} differs, but the port may lay out the weights of this "
                f"{found.type} otherwise than Caffe; give --weights, and your conversion as --state"
            )
        return found

    def _outputs(self, returned: int) -> list[Value]:
        """A port that returns fewer need not have the heads whose losses have a lesser weight."""
        plan = self.axes.plan
        # An output that a later layer writes over is what that layer leaves.
        written = {x.tops[0]: x.bottoms[0] for x in plan.operations if x.rereads}
        outputs = {name: written.get(value, value) for name, value in plan.outputs.items()}
        if 0 < returned < len(outputs):
            losses = [x for x in self.project.definition.net.layer if kind_of(x).is_loss]
            shares = {x.bottom[0]: max(x.loss_weight, default=1) for x in losses if x.bottom}
            lesser = {name for name, share in shares.items() if share < max(shares.values())}
            heads = lesser | {f"{name}_prob" for name in lesser}
            if left := [name for name in outputs if name in heads]:
                self.note(f"The port may leave out the side heads, {_some(left)}.")
            outputs = {name: x for name, x in outputs.items() if name not in heads} or outputs
        if 0 < returned < len(outputs):
            self.note(f"Caffe's outputs are {', '.join(outputs)}; --outputs can choose among them.")
        return list(outputs.values())

    @torch.no_grad()
    def _forward_on(self, batch: Batch, matching: Matching) -> Difference | None:
        """Small values show a wrong bias, and large ones a wrong LRN. The earlier layer counts."""
        net, outputs, found, errors = self.project.net, self.outputs, None, list[float]()
        for each in (batch, batch.like_pixels()):
            trace = self.port.trace(each.for_port())
            alignment = Alignment(net, each.tensors, trace, self.settings.tolerance, outputs)
            if step := alignment.first_not_finite():
                require(errors, f"{step.place}: its results are not finite on random inputs")
                break
            errors.append(alignment.largest_error)
            if not found or alignment.lacks_before(found.layer):
                found = first_difference(alignment, matching) or found
            omits = any(set(alignment.found[x]).isdisjoint(trace.returned) for x in outputs)
            del trace, alignment
        if omits and not found:
            self.note("The port leaves out the last Softmax.")
        layers = sum(
            bool(step.bottoms) and not kind_of(step.spec).is_split
            for step in leading_to(net.graph.steps, outputs)
        )
        shapes = " and ".join(describe(batch.tensors[name].shape) for name in self.names)
        self.result.compared["forward"] = (
            f"The outputs agree over {layers} layers, on inputs of {shapes}. "
            f"The largest error is {max(errors):.2g}."
        )
        return found

    def _describe(self, matching: Matching, batch: Batch) -> None:
        folded, extra = [], []
        for pair in matching.pairs:
            caffe, port = pair.caffe.slots, pair.port.slots
            for role, slot in caffe.items():
                name = port.get(role, pair.port.first).name
                names = self.result.matches.setdefault(slot.name, [])
                names += [] if name in names or role == "count" else [name]
            if "mean" in caffe.keys() - port.keys() and not converted(pair.caffe, pair.port)[1]:
                folded.append(caffe["mean"].name)
            if "mean" in port.keys() - caffe.keys():
                extra.append(port["mean"].name.rpartition(".")[0])
        if folded:
            self.note(f"The port has no BatchNorm for {_some(folded)}, which counts as folded.")
        if extra:
            self.note(f"Caffe has no BatchNorm for the port's {_some(extra)}.")
        if batch.layout:
            self.note(f"The port takes its input {batch.layout}.")

    def _known_preparation(self) -> Preparation | None:
        """The data layer's, or that which an export has recorded."""
        known, given = self.project.expected.preprocessing, self.preparation
        if not known.is_known or isinstance(known.mean, str):
            return None
        if given.mean is not None or given.scale is not None:
            return None
        mean, scale = torch.tensor(known.mean_values()), torch.tensor([known.scale or 1.0])
        return replace(given, mean=mean, scale=scale)

    def _save(self, path: str) -> None:
        if self.takes_back:
            graph = self.project.graphs[0]
            chunks = weights.file_chunks(graph, path)
            tensors = [(x.name, x.parameter(b)) for x in graph.steps for b in x.layer.declared]
        else:
            assert isinstance(self.port, TorchPort)
            torch.save(self.port.module.state_dict(), file := io.BytesIO())
            chunks, tensors = [file.getbuffer()], list(self.port.module.named_parameters())
        write_whole({path: chunks}, overwrite=self.settings.overwrite)
        self.result.saved = path
        if unfilled := [name for name, tensor in tensors if id(tensor) not in self._filled]:
            self.note(
                f"The other net has nothing for {_some(unfilled)}, so that is saved as it was."
            )


def _some(names: Iterable[str]) -> str:
    return first_few(list(dict.fromkeys(names)), 1)
