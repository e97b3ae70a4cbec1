"""A deploy net, and what it expects of its first input, from wherever that is told."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from caffelike import glog
from caffelike.check.deploy import Deploy, derive_deploy
from caffelike.data.preprocessing import (
    Preprocessing,
    image_feed,
    is_image_input,
    new_size,
    of_layer,
    read_record,
)
from caffelike.data.recording import Recording
from caffelike.errors import InputError
from caffelike.formats import binary
from caffelike.formats.blobs import Shape, describe
from caffelike.formats.kinds import kind_of
from caffelike.formats.recovery import recover_net
from caffelike.formats.schema import TEST, LayerParameter
from caffelike.graph.loader import NetDefinition
from caffelike.graph.model import Graph
from caffelike.graph.rules import is_included
from caffelike.layers.sources import GivenShapes
from caffelike.paths import Paths


class ExpectedInput:
    """A net that takes no grey or colour images keeps only its labels."""

    def __init__(
        self, graph: Graph, preprocessing: Preprocessing, outputs: Sequence[str], is_sized: bool
    ) -> None:
        """Where the user has chosen the `outputs`, they may be features, and not classes."""
        widths = {value.shape[1] for value in graph.outputs if len(value.shape) > 1}
        if len(preprocessing.labels or ()) not in widths:
            if outputs or not widths:
                preprocessing = replace(preprocessing, labels=None)
            else:
                preprocessing = preprocessing.for_scores(max(widths))
        self._is_sized = is_sized
        self._inputs = graph.inputs
        shape = graph.inputs[0].shape if graph.inputs else ()
        self._is_image, self.shape = is_image_input(shape), shape[1:]
        if not self._is_image:
            preprocessing = Preprocessing(labels=preprocessing.labels)
        self.preprocessing, self.is_known = preprocessing, preprocessing.is_known
        self.entries = preprocessing.entries(self.shape, is_sized=is_sized)

    def report(self) -> None:
        for line in self._lines():
            glog.note(line)
        for warning in self.preprocessing.warnings():
            glog.warn(warning)

    def _lines(self) -> Iterator[str]:
        for at, value in enumerate(self._inputs):
            text = f"Input {value.name!r} is {describe(value.shape)}"
            if at == 0 and not self._is_sized:
                text = f"Input {value.name!r} has a free size; the size in training is not known"
            elif at == 0 and self.is_known:
                text += f": {self.preprocessing.describe(self.shape)}"
            elif at == 0 and self._is_image:
                text += "; no preprocessing is known for it"
            yield text


def find_deploy(
    definition: NetDefinition,
    given: GivenShapes,
    outputs: Sequence[str],
    weights: Sequence[str],
    recording: Recording | None = None,
) -> tuple[Deploy, Preprocessing]:
    """What a script did comes first, then the last model's record, the data layer and the comments.

    A model without a record fills the gaps from its own data layer.
    """
    layers, own = tested_layers(definition), read_record(definition.source, definition.paths)
    recorded, fallback = _of_weights(definition, layers, weights)
    scripts = [each for each in (recorded, own) if each.interpolation]
    if recording:
        scripts.insert(0, recording.explanation.preprocessing)
        if not scripts[0].is_known:
            glog.warn(str(recording))
    if scripts:  # Its settings belong together, so the others give only the classes' names.
        labels = recorded.over(own).over(fallback).labels
        found = replace(scripts[0].without("any size") if given else scripts[0], labels=labels)
        shapes = given or (recording.shapes if recording else {})
        return derive_deploy(definition, shapes, outputs), found
    if definition.is_model:
        recorded = recorded.over(own)
    feed = image_feed(layers)
    if feed and recorded.shape and not given and _takes_size_from_data(feed, recorded):
        given = {feed.top[0]: recorded.shape}
    deploy = derive_deploy(definition, given, outputs)
    first = deploy.net.layer[0]
    if not (kind_of(first).is_input and first.top):
        return deploy, Preprocessing()
    reader, net = deploy.data_layers.get(first.top[0]), definition.net.layer
    of_net = of_layer(reader, net, definition.paths) if reader else Preprocessing()
    if not of_net.is_known:
        of_net = of_net.over(own)
    if feed and (reader or first).top[0] not in feed.top:  # The record describes another input.
        return deploy, Preprocessing(labels=recorded.labels).over(of_net)
    if of_net.is_draft:  # The train/val net may have been edited since.
        of_net = Preprocessing(fallback.mean, fallback.scale, is_draft=False).over(of_net)
    size = tuple(first.input_param.shape[0].dim[2:])
    return deploy, _combine(recorded, of_net, size).over(fallback)


def _of_weights(
    definition: NetDefinition, layers: Sequence[LayerParameter], weights: Sequence[str]
) -> tuple[Preprocessing, Preprocessing]:
    """Whoever loads the weights reports what is wrong with them."""
    paths = Paths(definition.paths.mapping)
    with suppress(InputError), glog.collected_warnings():
        if weights and (model := paths.find(weights[-1])) != definition.source:
            return of_model(model, layers, paths.named_by(model))
    return Preprocessing(), Preprocessing()


def _combine(recorded: Preprocessing, of_net: Preprocessing, size: Shape) -> Preprocessing:
    """The record holds. But a net that crops in another way than training did keeps its sizes."""
    stops_cropping = recorded.crops and of_net.crops is False
    if size == (recorded.shape or ())[1:] and not stops_cropping:
        return recorded.over(of_net)
    mean = recorded.mean if recorded.mean_size in ((), of_net.mean_size) else None
    return Preprocessing(mean, recorded.scale, labels=recorded.labels).over(of_net).over(recorded)


def tested_layers(definition: NetDefinition) -> list[LayerParameter]:
    """With the data layers of any phase, if the net's own state has none."""
    layers = [layer for layer in definition.net.layer if is_included(layer, definition.state)]
    return layers if image_feed(layers) else list(definition.net.layer)


def of_model(
    path: str, layers: Sequence[LayerParameter], paths: Paths
) -> tuple[Preprocessing, Preprocessing]:
    """What a model tells a net of `layers`: what overrules the net, and what only fills gaps."""
    record, fallback, reader = read_record(path, paths), Preprocessing(), _first_reader(layers)
    try:
        theirs = list(recover_net(path, TEST).net.layer)
    except InputError:  # An HDF5 snapshot has only its layers' names.
        names = {layer.name for layer in binary.read_model(path)} if record.is_known else set()
        begins_alike = reader is not None and reader[0] in names
    else:
        names, begins_alike = {layer.name for layer in theirs}, reader == _first_reader(theirs)
        if feed := image_feed(theirs):
            fallback = of_layer(feed, theirs, paths)
    if not begins_alike:  # One of the nets may have the preprocessing as layers.
        record, fallback = Preprocessing(labels=record.labels), Preprocessing()
    learned = [layer.name for layer in layers if kind_of(layer).has_weights]
    if learned and names and learned[-1] not in names:  # The net is to be fine-tuned on new data.
        return Preprocessing(), replace(record.over(fallback), labels=None)
    return record, fallback


def _takes_size_from_data(feed: LayerParameter, recorded: Preprocessing) -> bool:
    is_sized = kind_of(feed).source not in ("database", "images", "image pairs") or new_size(feed)
    return not is_sized and bool(feed.transform_param.crop_size or not recorded.crops)


def _first_reader(layers: Sequence[LayerParameter]) -> tuple[str, str] | None:
    feed = image_feed(layers)
    return next(((x.name, x.type) for x in layers if feed and feed.top[0] in x.bottom), None)
