"""A graph built as far as it can be, with every error noted instead of the first raised."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from caffelike import glog
from caffelike.check.findings import Findings
from caffelike.errors import InputError, MissingInputError, error_context, require_none
from caffelike.formats import prototxt
from caffelike.formats.blobs import Shape
from caffelike.formats.dialect import unhonoured_blocks
from caffelike.formats.fork_fields import fork_blocks, known_blocks
from caffelike.formats.kinds import kind_of
from caffelike.formats.schema import TRAIN, LayerParameter, NetParameter, copy_of
from caffelike.formats.unknown_fields import old_type
from caffelike.graph.backward import training_errors
from caffelike.graph.build import Builder, build_graph, check_blob_counts, check_in_place
from caffelike.graph.fitting import FittedShape
from caffelike.graph.loader import NetDefinition
from caffelike.graph.model import Graph, Step, Value
from caffelike.graph.rules import is_included
from caffelike.graph.splits import insert_splits, unknown_bottoms
from caffelike.layers.base import LAYER_TYPES, Layer, describe_unknown_type
from caffelike.layers.convolution import Sliding
from caffelike.layers.readers import Prefetching
from caffelike.layers.sources import GivenShapes, Source
from caffelike.layers.user_code import UserCodeError
from caffelike.randomness import fillers

_EXAMPLE_SIDE = 256


@dataclass(frozen=True)
class Inspection:
    graph: Graph
    # Values whose shapes, and steps whose blobs, cannot be told.
    unknown: set[Value | Step]
    # The Split layers that the file does not have.
    added: set[Step]
    # The data layers whose data is there.
    opened: list[Source]
    # The inputs whose shapes come from a model's weights.
    fitted: dict[str, FittedShape]
    findings: Findings

    def shape(self, value: Value) -> Shape | None:
        return None if value in self.unknown else value.shape


class Unknown(Layer):
    """Stands in for a layer that could not be made."""

    takes_fork_fields = True


def inspect_net(
    definition: NetDefinition, given: GivenShapes, findings: Findings | None = None
) -> Inspection:
    """It adds to `findings`, and takes out of the net what it has reported."""
    net, state, source, *_ = definition
    findings = Findings() if findings is None else findings
    for layer in net.layer:
        with findings.catching(source=source):
            is_included(layer, state)
        if layer.include:
            layer.ClearField("exclude")
        for block, message in unhonoured_blocks(layer).items():
            if is_included(layer, state):
                findings.add("error", message, source=source)
            layer.fork_field.append(f"{block} {{ {prototxt.render(getattr(layer, block))} }}")
            layer.ClearField(block)
    stages = {stage for layer in net.layer for rule in layer.include for stage in rule.stage}
    if others := ", ".join(sorted(stages.difference(state.stage))):
        findings.add("note", f"the stages {others} are not checked; see --stage", source=source)
    inspector = _Inspector(definition, given, findings)
    net = inspector.net
    lacking = dict(unknown_bottoms(net.layer))
    for blob, message in lacking.items():
        findings.add("error", message + _where_written(blob, definition), source=source)
    findings.add_all("error", _unknown_types(net), source)
    stand_in = [LayerParameter(top=list(lacking))] if lacking else []
    written = {layer.name for layer in net.layer}
    for spec in insert_splits([*stand_in, *net.layer]):
        inspector.add(spec, is_stand_in=spec in stand_in)
    graph = inspector.finish()
    findings.add_all("warning", graph.warnings)
    if graph.is_train:
        findings.add_all("error", training_errors(graph))
    added = {step for step in graph.steps if step.name not in written}
    return Inspection(graph, inspector.unknown, added, inspector.opened, inspector.fitted, findings)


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


def _unknown_types(net: NetParameter) -> Iterator[str]:
    """Each once. Reading has noted those of `layers` blocks."""
    unknown = defaultdict(list)
    for layer in net.layer:
        if not (kind_of(layer).is_known or old_type(layer)):
            unknown[layer.type].append(layer.name)
    for kind, (first, *others) in unknown.items():
        more = f" (and {len(others)} more)" if others else ""
        yield f"layer {first!r}{more}: {describe_unknown_type(kind)}"


def build_without_user_code(definition: NetDefinition) -> Graph:
    """`build_graph`, for a command that runs no layer. Shapes after a Python layer mean nothing."""
    if any(LAYER_TYPES.get(layer.type, Layer).needs_user_code for layer in definition.net.layer):
        inspection = inspect_net(definition._replace(net=copy_of(definition.net)), {})
        if inspection.graph.user_code_steps:
            require_none(inspection.findings.texts("error"))
            require_none(each.reason for each in inspection.findings if each.kind == "missing file")
            return inspection.graph
    return build_graph(definition)


class _Inspector(Builder):
    def __init__(self, definition: NetDefinition, given: GivenShapes, findings: Findings) -> None:
        super().__init__(definition)
        self.given, self.findings = dict(given), findings
        self.unknown: set[Value | Step] = set()
        self.opened: list[Source] = []
        self.fitted: dict[str, FittedShape] = {}

    def add(self, spec: LayerParameter, is_stand_in: bool = False) -> None:
        bottoms = [self.unread.pop(name) for name in spec.bottom]
        if not bottoms and spec.top and not is_stand_in and "" in self.given:
            top = next((top for top in spec.top if top in self.definition.fitted), spec.top[0])
            self.given.setdefault(top, self.given.pop(""))
        kind = kind_of(spec)
        # A data layer that transforms its images makes a batch of one record by itself.
        for top in [] if kind.transforms and kind.is_known else spec.top:
            fit = self.definition.fitted.get(top)
            if fit and fit.is_record(self.given.get(top, ())):
                self.given[top] = (fit.shape[0], *self.given[top])
        layer: Layer = Unknown(spec, self.net.state.phase, self.paths)
        shapes = None
        if not _can_be_made(spec):
            self._give_batch(spec)
        else:
            with self._catching(spec):
                layer = self.create(spec)
                if layer.needs_user_code:
                    note = "its code is not imported, so its tops' shapes need --shape"
                    self.findings.add("note", note, source=self.source, layer=spec.name)
                elif isinstance(layer, Source):
                    shapes = self._source_shapes(layer)
                elif self.unknown.isdisjoint(bottoms):
                    shapes = self.shapes(layer, bottoms)
                else:
                    _check_without_shapes(layer)
        if not kind.is_plugin:
            self._find_files(spec)
        with self._catching(spec):
            self.wire(layer, bottoms, shapes or [()] * (len(spec.top) or kind_of(spec).is_loss))
        step = self.steps[-1]
        if shapes is None:
            self._take_fitted(layer)  # For a Python or fork's data layer.
            self._guess(step)
        else:
            with self._catching(spec):
                self.table.add(step)

    @contextmanager
    def _catching(self, spec: LayerParameter) -> Iterator[None]:
        with self.findings.catching(source=self.source, layer=spec.name):
            try:
                yield
            except UserCodeError as error:  # Skeletons are filled in one at a time.
                if not isinstance(error.original, NotImplementedError):
                    raise
                raise InputError(error.reason) from None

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
            # An HDF5 file's other datasets need not be labels, so the weights do not tell them.
            if (fitted := self._take_fitted(layer)) and kind_of(layer.spec).source != "hdf5 files":
                stated = layer.shapes_with(self.given, None)
            if not stated and (first := layer.spec.top[0]) in self.given:
                self.given[first] = layer.stated_shape(self.given[first]) or self.given[first]
            advice = "" if stated or fitted else "Shapes from here on need it, or --shape"
            place = {"source": self.source, "layer": layer.spec.name}
            self.findings.add_missing("note", error, advice=advice, **place)
            if isinstance(layer, Prefetching):
                with self._catching(layer.spec), suppress(MissingInputError):
                    transform = layer.make_transform()
                    if (item := layer.stated_item()) and all(item):
                        transform.output_shape(item)
            return stated
        self.opened.append(layer)
        if not layer.opens_data:
            self._take_fitted(layer)
        return layer.shapes_with(self.given, found)

    def _find_files(self, spec: LayerParameter) -> None:
        """Setting a layer up stops at its first missing file, and needs its bottoms' shapes."""
        kind, whole = kind_of(spec), copy_of(spec)
        for text in spec.fork_field:  # A block with a fork's field also has known ones.
            with suppress(InputError):
                whole.MergeFrom(prototxt.parse_leniently(text, LayerParameter, self.source)[0])
        named = [whole.transform_param.mean_file if kind.transforms else ""]
        for _, block in whole.ListFields():
            named += [getattr(block, field, "") for field in ("source", "name_size_file")]
        for path in filter(None, named):
            if all(each.path != self.paths.mapped(path) for each in self.findings):
                with self.findings.catching("note", source=self.source, layer=spec.name):
                    self.paths.find(path)

    def _take_fitted(self, layer: Layer) -> bool:
        """Take the shapes that a model's weights tell, where none is given."""
        spec = layer.spec
        tops = [top for top in spec.top if top in self.definition.fitted and not spec.bottom]
        for top in (top for top in tops if top not in self.given):
            fit = self.definition.fitted[top]
            self.given[top], self.fitted[top] = fit.shape, fit
            if fit.warning:
                glog.warn(f"{self.source}: input {top!r}: {fit.warning}")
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


def _can_be_made(spec: LayerParameter) -> bool:
    """Without a fork's fields, which reading has noted, its shapes and errors would be false."""
    kind = LAYER_TYPES.get(spec.type)
    is_extended = kind_of(spec).is_extended
    return kind is not None and (kind.takes_fork_fields or is_extended or not spec.fork_field)


def _check_without_shapes(layer: Layer) -> None:
    """How many blobs a layer has, and which fillers, is the same for any bottom that suits it."""
    spec = layer.spec
    if kind_of(spec).is_plugin:
        return
    axes, place_depends_on_shape = 2, False
    if isinstance(layer, Sliding):
        lists = (layer.param.kernel_size, layer.param.stride, layer.param.pad, layer.param.dilation)
        layer.read_geometry(axes := max(2, *map(len, lists)))
        place_depends_on_shape = math.prod(layer.kernel) > 1
    example = (1, spec.convolution_param.group, *[_EXAMPLE_SIDE] * axes)
    try:
        layer.declared = layer.declare(*[example] * len(spec.bottom))
    except InputError:
        return
    check_blob_counts(layer)
    for blob in [] if spec.blobs else layer.declared:
        with error_context(blob.filler_field):
            fillers.check_settings(blob.filler)
    if not place_depends_on_shape:
        check_in_place(layer)
