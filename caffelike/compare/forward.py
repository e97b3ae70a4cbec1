"""Giving both nets the same weights, and comparing their outputs."""

import io
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from caffelike.compare.alignment import Alignment
from caffelike.compare.blocks import converted
from caffelike.compare.causes import INPUT_CAUSES, first_difference, transposed_image
from caffelike.compare.inputs import Batch, Preparation, find_batch
from caffelike.compare.matching import Matching
from caffelike.compare.mending import MendedPort
from caffelike.compare.report import Comparison, Difference
from caffelike.compare.torch_port import TorchPort
from caffelike.compare.trace import Port, Trace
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
# Each difference costs a pass of both nets.
_MOST_DIFFERENCES = 20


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


@dataclass
class _Findings:
    differences: list[Difference] = field(default_factory=list)
    # Whether the port agrees once all their remedies are applied.
    is_mended: bool = True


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
        listed = self.result.allowed if is_allowed else self.result.differences
        listed.append(replace(found, mend=None))

    def _copy(self, matching: Matching) -> None:
        if not self.checks_weights:
            self._filled.update(map(id, matching.copy(to_caffe=self.takes_back)))

    @torch.no_grad()
    def _forward(self) -> None:
        batch, trace = find_batch(self.port, self.axes, self.names, self.preparation)
        self.outputs = self._outputs(len(trace.returned))
        self._match(trace, copies=True)
        if transposed := self.checks_weights and transposed_image(self.matching):
            batch = replace(batch, is_transposed=True)
        if len(trace.returned) > len(self.outputs):
            self._part_heads(batch)
        del trace
        findings = self._findings(batch)
        self._describe(self.matching, batch)
        if transposed:
            findings.differences.insert(0, transposed)
        for found in findings.differences:
            is_last = found is findings.differences[-1]
            is_unexplained = not (found.cause or self.checks_weights)
            if is_unexplained and found is findings.differences[0]:
                require(
                    found.layer not in self.matching.unsure_layers,
                    f"layer {found.layer!r} differs, but the port may lay out the weights of this "
                    f"{found.type} otherwise than Caffe; give --weights, and your conversion as "
                    "--state",
                )
            # To allow the last would pass the layers that were never reached.
            checked = replace(found, checked=findings.is_mended)
            self.report(checked, may_allow=findings.is_mended or not is_last)
        if not findings.is_mended:
            self.note(f"The layers after {findings.differences[-1].layer} are not compared.")

    def _match(self, trace: Trace, *, copies: bool) -> None:
        steps = leading_to(self.project.graph.steps, self.outputs)
        self.matching = Matching(steps, trace, by_value=self.checks_weights)
        if copies:
            self._copy(self.matching)

    def _align(self, batch: Batch, trace: Trace) -> Alignment:
        tolerance = self.settings.tolerance
        return Alignment(self.project.net, batch.tensors, trace, tolerance, self.outputs)

    def _part_heads(self, batch: Batch) -> None:
        """A port may return apart what Caffe's net joins at its end."""
        alignment = self._align(batch, batch.trace(self.port, {}))
        sizes = {call.output.numel() for call in alignment.trace.returned}
        outputs = []
        for value in self.outputs:
            heads = alignment.heads(value)
            is_apart = len(heads) > 1 and alignment.tensors[value].numel() not in sizes
            outputs += heads if is_apart else [value]
            if is_apart:
                self.note(f"The port returns the parts of {value.name} apart, in whatever order.")
        self.outputs = outputs

    def _findings(self, batch: Batch) -> _Findings:
        """A difference may come of how the port is fed, and then another batch does better."""
        findings = self._on_all_inputs(batch)
        if not findings.differences:
            return findings
        first = findings.differences[0]
        if first.cause in INPUT_CAUSES and (usual := self._known_preparation()):
            other = self._on_all_inputs(replace(batch, preparation=usual))
            if all(found.layer != first.layer for found in other.differences):
                self.note("The port does the data layer's mean and scale itself.")
                self.preparation = usual
                return other
        is_many = "batch" in self.axes.free and all(len(x) > 1 for x in batch.tensors.values())
        if is_many and first.cause in (None, "extra operation"):
            one = replace(batch, tensors={name: x[:1] for name, x in batch.tensors.items()})
            with suppress(InputError):  # Caffe's net may need more than one.
                if not self._on_all_inputs(one).differences:
                    text = "The port agrees on one image, but not on a batch of several."
                    remedy = "Give it one at a time. If it is meant so, give this cause to --allow."
                    fixed = replace(first, cause="fixed batch", explanation=text, remedy=remedy)
                    return _Findings([fixed])
        return findings

    def _on_all_inputs(self, batch: Batch) -> _Findings:
        """Small values show a wrong bias, large ones a wrong LRN, and another size a rounding."""
        findings, errors, sizes = _Findings(), list[float](), list[str]()
        resized = batch.at_another_size(self.axes)
        recorded = [batch.filled(x) for x in recorded_samples(self.project, self.axes)[:1]]
        for each in filter(None, [batch, batch.like_pixels(), *recorded, resized]):
            size = " and ".join(describe(each.tensors[name].shape) for name in self.names)
            if each is resized and not findings.is_mended:
                break
            alignment = self._align(each, each.trace(self.port, {}))
            if step := alignment.first_not_finite():
                require(errors, f"{step.place}: its results are not finite on random inputs")
                continue
            errors.append(alignment.largest_error)
            fails = alignment.trace.error
            with closing(MendedPort(self.port, each)) as port:
                new = self._mend(port, alignment)
            del alignment
            if each is resized and fails and not new.is_mended:
                self.note(f"The port does not take inputs of {size}, as Caffe's net does.")
                continue
            shown = f" That shows on inputs of {size}." if each is resized else ""
            findings.differences += [
                replace(found, explanation=found.explanation + shown)
                for found in new.differences
                if not any(self._covers(known, found) for known in findings.differences)
            ]
            findings.is_mended &= new.is_mended
            sizes += [] if size in sizes else [size]
        if recorded:
            self.note("Both nets also got an input that the script had given.")
        steps = self.project.net.graph.steps
        names = [step.name for step in steps]
        findings.differences.sort(key=lambda found: names.index(found.layer))
        layers = sum(
            bool(step.bottoms) and not kind_of(step.spec).is_split
            for step in leading_to(steps, self.outputs)
        )
        self.result.compared["forward"] = (
            f"The outputs agree over {layers} layers, on inputs of {' and of '.join(sizes)}. "
            f"The largest error is {max(errors):.2g}."
        )
        return findings

    def _covers(self, known: Difference, found: Difference) -> bool:
        """Two batches may name one mistake in two ways, but an allowed one must hide no other."""
        is_alike = known.cause == found.cause or known.cause not in self.settings.allow
        return known.layer == found.layer and is_alike

    def _mend(self, port: MendedPort, alignment: Alignment) -> _Findings:
        """Apply one remedy after another, until the port agrees or a remedy does not help."""
        seen, differences = list[tuple[str, str, int]](), list[Difference]()
        self._match(alignment.trace, copies=False)  # Its remedies name the calls of this pass.
        while found := first_difference(alignment, self.matching):
            # A blob with several readers is mended for one after another.
            key = found.layer, found.explanation, len(port.edits)
            count = sum(x.cause not in self.settings.allow for x in differences)
            if key in seen or count >= _MOST_DIFFERENCES:
                return _Findings(differences, is_mended=False)
            seen.append(key)
            if all((x.layer, x.explanation) != key[:2] for x in differences):
                differences.append(replace(found, mend=None))
            if found.mend is None:
                return _Findings(differences, is_mended=False)
            port.apply(found.mend, alignment.trace)
            if alignment.trace.error:  # That pass did not show all of the port's weights.
                self._match(port.trace(), copies=True)
            alignment = self._align(port.batch, port.trace())
            self._match(alignment.trace, copies=False)
        returned = alignment.trace.returned
        if any(set(alignment.found[x]).isdisjoint(returned) for x in self.outputs):
            self.note("The port leaves out the last Softmax.")
        return _Findings(differences)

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
