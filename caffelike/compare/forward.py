"""Giving both nets the same weights, and comparing their outputs."""

import io
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from caffelike.compare.alignment import Alignment
from caffelike.compare.blocks import converted
from caffelike.compare.causes import INPUT_CAUSES, first_difference, transposed_image
from caffelike.compare.inputs import Batch, Preparation, find_batch
from caffelike.compare.matching import Matching
from caffelike.compare.mending import Trial
from caffelike.compare.report import Comparison, Difference
from caffelike.compare.torch_port import TorchPort
from caffelike.compare.trace import Port
from caffelike.errors import InputError, error_context, require
from caffelike.export.agreement import TOLERANCE
from caffelike.export.axes import Axes
from caffelike.export.plan import leading_to
from caffelike.export.project import Project, quietly
from caffelike.export.samples import randomise_weights, recorded_samples, samples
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
    allow: Sequence[str] = ()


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
        with error_context("weights"):
            found = list(map(project.request.paths.find, files))
        self.loaded = weights.load(project.graphs, found, warns=False)
        if not files:
            self.note("Both nets got the same random weights.")
        elif lacking := project.lacking(self.loaded):
            is_fine_tuning = self.trains and not (settings.save or self.checks_weights)
            require(is_fine_tuning, f"{files[-1]} has no weights for these layers: {lacking}")
            self.note(f"These layers got random weights: {lacking}.")

    def run(self) -> Comparison:
        result = self.result
        self._forward()
        if (path := self.settings.save) and result.consistent:
            self._save(path)
        elif path:
            self.note(f"{path} is not written, since the outputs differ.")
        return result

    def note(self, text: str) -> None:
        self.result.notes += [] if text in self.result.notes else [text]

    def report(self, found: Difference, *, may_allow: bool = True) -> None:
        is_allowed = may_allow and found.cause in self.settings.allow
        (self.result.allowed if is_allowed else self.result.differences).append(found)

    def _copy(self, matching: Matching) -> None:
        if not self.checks_weights:
            self._filled.update(map(id, matching.copy(to_caffe=self.takes_back)))

    @torch.no_grad()
    def _forward(self) -> None:
        batch, trace = find_batch(self.port, self.axes, self.names, self.preparation)
        returned = len(trace.returned)
        self.outputs = self._outputs(returned)
        steps = leading_to(self.project.graph.steps, self.outputs)
        self._copy(matching := Matching(steps, trace, by_value=self.checks_weights))
        if transposed := self.checks_weights and transposed_image(matching):
            batch = replace(batch, is_transposed=True)
        del trace, matching
        if returned > len(self.outputs):
            self._part_heads(self._trial(batch).alignment)
        differences = self._differences(batch)
        self._describe(self.matching, batch)
        is_mended = all(found.checked for found in differences)
        if transposed:
            self.report(replace(transposed, checked=is_mended))
        first = next(iter(differences), None)
        if first and not (first.cause or self.checks_weights):
            require(
                first.layer not in self.matching.unsure_layers,
                f"layer {first.layer!r} differs, but the port may lay out the weights of this "
                f"{first.type} otherwise than Caffe; give --weights, and your conversion as "
                "--state",
            )
        for found in differences:
            # To allow the last would pass the layers that were never reached.
            self.report(found, may_allow=is_mended or found is not differences[-1])
        if not is_mended:
            self.note(f"The layers after {differences[-1].layer} are not compared.")

    def _trial(self, batch: Batch) -> Trial:
        net, tolerance, by_value = self.project.net, self.settings.tolerance, self.checks_weights
        return Trial(net, self.outputs, self.port.trace, batch, tolerance, by_value, self._copy)

    def _part_heads(self, alignment: Alignment) -> None:
        """A port may return apart what Caffe's net joins at its end."""
        sizes = {call.output.numel() for call in alignment.trace.returned}
        for value in list(self.outputs):
            heads, at = alignment.heads(value), self.outputs.index(value)
            if len(heads) > 1 and alignment.tensors[value].numel() not in sizes:
                self.outputs[at : at + 1] = heads
                self.note(f"The port returns the parts of {value.name} apart, in whatever order.")

    def _differences(self, batch: Batch) -> list[Difference]:
        """A difference may come of how the port is fed, and then another batch does better."""
        if not (differences := self._on_all_inputs(batch)):
            return []
        first = differences[0]
        if first.cause in INPUT_CAUSES and (usual := self._known_preparation()):
            others = self._on_all_inputs(replace(batch, preparation=usual))
            if all(found.layer != first.layer for found in others):
                self.note("The port does the data layer's mean and scale itself.")
                self.preparation = usual
                return others
        is_many = "batch" in self.axes.free and all(len(x) > 1 for x in batch.tensors.values())
        if is_many and first.cause in (None, "extra operation"):
            one = replace(batch, tensors={name: x[:1] for name, x in batch.tensors.items()})
            with suppress(InputError):  # Caffe's net may need more than one.
                if not self._on_all_inputs(one):
                    text = "The port agrees on one image, but not on a batch of several."
                    remedy = "Give it one at a time. If it is meant so, give this cause to --allow."
                    fixed = replace(first, cause="fixed batch", explanation=text, remedy=remedy)
                    return [replace(fixed, checked=True)]
        return differences

    def _on_all_inputs(self, batch: Batch) -> list[Difference]:
        """Small values show a wrong bias, large ones a wrong LRN, and another size a rounding."""
        differences, errors, sizes = list[Difference](), list[float](), list[str]()
        resized, is_mended = batch.at_another_size(self.axes), True
        recorded = [batch.filled(x) for x in recorded_samples(self.project, self.axes)[:1]]
        if recorded:
            self.note("Both nets also got an input that the script had given.")
        for each in filter(None, [batch, batch.like_pixels(), *recorded, resized]):
            if each is resized and not is_mended:
                break
            size = " and ".join(describe(each.tensors[name].shape) for name in self.names)
            trial = self._trial(each)
            if step := trial.alignment.first_not_finite():
                require(errors, f"{step.place}: its results are not finite on random inputs")
                continue
            errors.append(trial.alignment.largest_error)
            fails = trial.alignment.trace.error
            new = trial.differences(self._first_difference, self.settings.allow)
            del trial
            is_mended = is_mended and all(found.checked for found in new)
            if each is resized and fails and not is_mended:
                self.note(f"The port does not take inputs of {size}, as Caffe's net does.")
                is_mended = True
                continue
            shown = f" That shows on inputs of {size}." if each is resized else ""
            differences += [
                replace(found, explanation=found.explanation + shown)
                for found in new
                if not any(self._covers(known, found) for known in differences)
            ]
            sizes += [] if size in sizes else [size]
        steps = leading_to(self.project.graph.steps, self.outputs)
        layers = sum(bool(step.bottoms) and not kind_of(step.spec).is_split for step in steps)
        self.result.compared["forward"] = (
            f"The outputs agree over {layers} layers, on inputs of {' and of '.join(sizes)}. "
            f"The largest error is {max(errors):.2g}."
        )
        names = [step.name for step in self.project.graph.steps]
        differences.sort(key=lambda found: names.index(found.layer))
        return [replace(found, checked=is_mended) for found in differences]

    def _covers(self, known: Difference, found: Difference) -> bool:
        """Two batches may name one mistake in two ways, but an allowed one must hide no other."""
        is_alike = known.cause == found.cause or known.cause not in self.settings.allow
        return known.layer == found.layer and is_alike

    def _first_difference(self, alignment: Alignment, matching: Matching) -> Difference | None:
        self.matching, found = matching, first_difference(alignment, matching)
        returned = set(alignment.trace.returned)
        if not found and any(returned.isdisjoint(alignment.found[x]) for x in self.outputs):
            self.note("The port leaves out the last Softmax.")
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
        mean, scale = torch.tensor(known.mean_values()), torch.tensor(known.scale or 1.0).ravel()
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
