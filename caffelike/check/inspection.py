"""A graph built as far as it can be, with every error noted instead of the first raised."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from caffelike import glog
from caffelike.errors import (
    InputError,
    MissingInputError,
    did_you_mean,
    error_context,
    require_none,
)
from caffelike.formats import prototxt
from caffelike.formats.blobs import Shape
from caffelike.formats.dialect import unhonoured_blocks
from caffelike.formats.fork_fields import fork_blocks, known_blocks
from caffelike.formats.schema import TRAIN, FillerParameter, LayerParameter, copy_of
from caffelike.formats.unknown_fields import old_type
from caffelike.graph.backward import training_errors
from caffelike.graph.build import Builder, build_graph
from caffelike.graph.fitting import FittedShape
from caffelike.graph.loader import NetDefinition
from caffelike.graph.model import Graph, Step, Value
from caffelike.graph.rules import is_included
from caffelike.graph.splits import insert_splits, unknown_bottoms
from caffelike.layers.base import LAYER_TYPES, Blob, Layer, describe_unknown_type
from caffelike.layers.convolution import Sliding
from caffelike.layers.sources import GivenShapes, Source
from caffelike.layers.user_code import UserCodeError
from caffelike.randomness import fillers


@dataclass
class Findings:
    # What stops a run; what runs, but perhaps not as meant; and what could not be looked at.
    problems: list[str] = field(default_factory=list)
    traps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The inputs whose shapes come from a model's weights.
    fitted: dict[str, FittedShape] = field(default_factory=dict)

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.problems.append(str(error))


@dataclass(frozen=True)
class Survey:
    graph: Graph
    # Values whose shapes, and steps whose blobs, cannot be told.
    unknown: set[Value | Step]
    # The Split layers that the file does not have.
    added: set[Step]
    # The data layers whose data is there.
    opened: list[Source]

    def shape(self, value: Value) -> Shape | None:
        return None if value in self.unknown else value.shape


class Unknown(Layer):
    """Stands in for a layer that could not be made."""

    takes_fork_fields = True


def survey_net(definition: NetDefinition, given: GivenShapes, findings: Findings) -> Survey:
    net, state, source, *_ = definition
    for layer in net.layer:
        with findings.noting(), error_context(source):
            is_included(layer, state)
        if layer.include:
            layer.ClearField("exclude")
        for block, problem in unhonoured_blocks(layer).items():
            findings.problems += [f"{source}: {problem}"] * is_included(layer, state)
            layer.fork_field.append(f"{block} {{ {prototxt.render(getattr(layer, block))} }}")
            layer.ClearField(block)
    stages = {stage for layer in net.layer for rule in layer.include for stage in rule.stage}
    if others := sorted(stages.difference(state.stage)):
        findings.notes.append(f"{source}: layers of the stages {', '.join(others)}; see --stage")
    surveyor = _Surveyor(definition, given, findings)
    net = surveyor.net
    lacking = dict(unknown_bottoms(net.layer))
    for blob, problem in lacking.items():
        findings.problems.append(f"{source}: {problem}{_where_written(blob, definition)}")
    findings.problems += _unknown_types(net.layer, source)
    stand_in = [LayerParameter(top=list(lacking))] if lacking else []
    written = {layer.name for layer in net.layer}
    for spec in insert_splits([*stand_in, *net.layer]):
        surveyor.add(spec, is_stand_in=spec in stand_in)
    graph = surveyor.finish()
    findings.traps += graph.doubts
    if graph.is_train:
        findings.problems += training_errors(graph)
    added = {step for step in graph.steps if step.name not in written}
    return Survey(graph, surveyor.unknown, added, surveyor.opened)


def _where_written(blob: str, definition: NetDefinition) -> str:
    """A layer of this phase comes first."""
    state, found = definition.state, []
    for layer in definition.net.layer:
        for rule in layer.include if blob in layer.top and not is_included(layer, state) else []:
            is_other = rule.HasField("phase") and rule.phase != state.phase
            flags = ["--phase TRAIN" if rule.phase == TRAIN else "--phase TEST"] if is_other else []
            flags += [f"--stage {','.join(rule.stage)}"] if rule.stage else []
            advice = f"{' '.join(flags) or 'another --level or --stage'} includes"
            found.append((is_other, f", but of layer {layer.name!r}, which {advice}"))
    return min(found)[1] if found else ""


def _unknown_types(layers: Iterable[LayerParameter], source: str) -> Iterator[str]:
    """Each once. Reading has noted those of `layers` blocks."""
    unknown = defaultdict(list)
    for layer in layers:
        if layer.type not in LAYER_TYPES and not old_type(layer):
            unknown[layer.type].append(layer.name)
    for kind, (first, *others) in unknown.items():
        more = f" (and {len(others)} more)" if others else ""
        yield f"{source}: layer {first!r}{more}: {describe_unknown_type(kind)}"


def build_without_user_code(definition: NetDefinition) -> Graph:
    """`build_graph`, for a command that runs no layer. Shapes after a Python layer mean nothing."""
    if any(LAYER_TYPES.get(layer.type, Layer).needs_user_code for layer in definition.net.layer):
        copied = definition._replace(net=copy_of(definition.net))  # A survey mends what it notes.
        survey = survey_net(copied, {}, findings := Findings())
        if survey.graph.user_code_steps:
            require_none(findings.problems)
            for step in survey.graph.steps:
                if isinstance(step.layer, Source) and step.layer not in survey.opened:
                    with error_context(step.place):
                        step.layer.connect()  # Raises what a survey only notes.
            return survey.graph
    return build_graph(definition)


def unused_shapes(given: GivenShapes, surveys: list[Survey]) -> Iterator[str]:
    names = {top.name for survey in surveys for step in survey.graph.steps for top in step.tops}
    for name in given.keys() - names - {""}:
        yield f"--shape: there is no blob {name!r}{did_you_mean(name, names)}"


class _Surveyor(Builder):
    def __init__(self, definition: NetDefinition, given: GivenShapes, findings: Findings) -> None:
        super().__init__(definition)
        self.given, self.findings = dict(given), findings
        self.unknown: set[Value | Step] = set()
        self.opened: list[Source] = []

    def add(self, spec: LayerParameter, is_stand_in: bool = False) -> None:
        bottoms = [self.unread.pop(name) for name in spec.bottom]
        if not bottoms and spec.top and not is_stand_in and "" in self.given:
            top = next((top for top in spec.top if top in self.definition.fitted), spec.top[0])
            self.given.setdefault(top, self.given.pop(""))
        for top in spec.top if spec.type not in ("Data", "ImageData", "WindowData") else []:
            fit = self.definition.fitted.get(top)
            if fit and len(self.given.get(top, ())) == len(fit.shape) - 1:  # It is one record.
                self.given[top] = (fit.shape[0], *self.given[top])
        layer: Layer = Unknown(spec, self.net.state.phase, self.paths)
        shapes = None
        if not _can_be_made(spec):
            self._give_batch(spec)
        else:
            with self._noting(spec):
                layer = self.create(spec)
                if layer.needs_user_code:
                    note = "its code is not imported, so its tops' shapes need --shape"
                    self.findings.notes.append(f"{self.place(spec)}: {note}")
                elif isinstance(layer, Source):
                    shapes = self._source_shapes(layer)
                elif self.unknown.isdisjoint(bottoms):
                    shapes = self.shapes(layer, bottoms)
                else:
                    _check_without_shapes(layer)
        with self._noting(spec):
            self.wire(layer, bottoms, shapes or [()] * (len(spec.top) or layer.is_loss))
        step = self.steps[-1]
        if shapes is None:
            self._take_fitted(layer)  # For a Python or fork's data layer.
            self._guess(step)
        else:
            with self._noting(spec):
                self.table.add(step)

    @contextmanager
    def _noting(self, spec: LayerParameter) -> Iterator[None]:
        with self.findings.noting(), error_context(self.place(spec)):
            try:
                yield
            except UserCodeError as error:  # Skeletons are filled in one at a time.
                if not isinstance(error.original, NotImplementedError):
                    raise
                raise InputError(str(error).removeprefix(f"{error.place}: ")) from None

    def _give_batch(self, spec: LayerParameter) -> None:
        """A fork's data layer turns one record into a batch, by fields with the usual names."""
        if spec.bottom or not spec.top or len(item := self.given.get(spec.top[0], ())) != 3:
            return
        with suppress(InputError):
            blocks = known_blocks(spec) | fork_blocks(spec)
            fields = {name: value for block in blocks.values() for name, value in block.items()}
            size, crop = fields.get("batch_size"), fields.get("crop_size")
            if isinstance(size, int):
                sides = (crop, crop) if crop and isinstance(crop, int) else item[1:]
                self.given[spec.top[0]] = (size, item[0], *sides)

    def _source_shapes(self, layer: Source) -> list[Shape] | None:
        stated = layer.shapes_with(self.given, None)
        try:
            layer.connect()
            found = self.shapes(layer, [])
        except MissingInputError as error:
            if fitted := self._take_fitted(layer):
                stated = layer.shapes_with(self.given, None)
            if not stated and (first := layer.spec.top[0]) in self.given:
                self.given[first] = layer.stated_shape(self.given[first]) or self.given[first]
            advice = "" if stated or fitted else ". Shapes from here on need it, or --shape"
            self.findings.notes.append(f"{self.place(layer.spec)}: {error}{advice}")
            return stated
        self.opened.append(layer)
        if not layer.opens_data:
            self._take_fitted(layer)
        return layer.shapes_with(self.given, found)

    def _take_fitted(self, layer: Layer) -> bool:
        """Take the shapes that a model's weights tell, where none is given."""
        spec = layer.spec
        tops = [top for top in spec.top if top in self.definition.fitted and not spec.bottom]
        for top in (top for top in tops if top not in self.given):
            fit = self.definition.fitted[top]
            self.given[top], self.findings.fitted[top] = fit.shape, fit
            if fit.doubt:
                glog.warn(f"{self.source}: input {top!r}: {fit.doubt}")
        return bool(tops)

    def _guess(self, step: Step) -> None:
        """A shape is still known if it was given, or if the layer runs in place."""
        self.unknown.add(step)
        for index, top in enumerate(step.tops):
            if step.is_in_place(index) and step.bottoms[index] not in self.unknown:
                top.shape = step.bottoms[index].shape
            elif top.name in self.given:
                top.shape = self.given[top.name]
            else:
                self.unknown.add(top)
        if _fillers(step.layer):  # So that the backward pass is known to reach it.
            step.layer.declared = [Blob("weight", ())]


def _can_be_made(spec: LayerParameter) -> bool:
    """Without a fork's fields, which reading has noted, its shapes and problems would be false."""
    kind = LAYER_TYPES.get(spec.type)
    return kind is not None and (kind.takes_fork_fields or not spec.fork_field)


def _fillers(layer: Layer) -> dict[str, FillerParameter]:
    fields = layer.param.DESCRIPTOR.fields if layer.blocks else []
    return {
        described.name: getattr(layer.param, described.name)
        for described in fields
        if described.message_type is FillerParameter.DESCRIPTOR and not described.is_repeated
    }


def _check_without_shapes(layer: Layer) -> None:
    for name, filler in _fillers(layer).items():
        with error_context(name):
            fillers.check_settings(filler)
    if isinstance(layer, Sliding):
        lists = (layer.param.kernel_size, layer.param.stride, layer.param.pad, layer.param.dilation)
        layer.read_geometry(max(2, *map(len, lists)))
