"""Input layers in the place of data layers, for a net whose data is absent."""

from collections.abc import Sequence

from caffelike.errors import InputError, did_you_mean, error_context, require
from caffelike.formats.blobs import Shape
from caffelike.formats.kinds import kind_of
from caffelike.formats.schema import LayerParameter, copy_of
from caffelike.graph.loader import NetDefinition
from caffelike.graph.rules import is_included
from caffelike.layers.base import LAYER_TYPES, Layer
from caffelike.layers.sources import GivenShapes, Source

_KEPT_FIELDS = ("name", "top", "loss_weight", "include", "exclude")


def is_data(layer: LayerParameter) -> bool:
    kind = kind_of(layer)
    return bool(layer.top and not layer.bottom) and (kind.is_data or kind.is_plugin)


def data_layers(layers: Sequence[LayerParameter]) -> list[LayerParameter]:
    """The layers that become inputs. Constant DummyData beside other data is part of the model."""
    data = list(filter(is_data, layers))
    only_dummies = all(kind_of(layer).is_dummy for layer in data)
    return [
        layer
        for layer in data
        if not kind_of(layer).is_dummy
        or (only_dummies and layer is data[0])
        or any(filler.type != "constant" for filler in layer.dummy_data_param.data_filler)
    ]


def with_inputs(definition: NetDefinition, given: GivenShapes) -> NetDefinition:
    """Opens no data: the shapes are those `given`, and those that the layers' settings tell."""
    net, shapes = copy_of(definition.net), dict(given)
    with error_context(definition.source):
        layers = data_layers([spec for spec in net.layer if is_included(spec, definition.state)])
        tops = [name for spec in layers for name in spec.top]
        if tops and "" in shapes:
            shapes.setdefault(tops[0], shapes.pop(""))
        for name in shapes:
            require(name in tops, f"shape: there is no input {name!r}{did_you_mean(name, tops)}")
        shapes = {top: fit.shape for top, fit in definition.fitted.items()} | shapes
        for spec in layers:
            with error_context(f"layer {spec.name!r}"):
                block = {"shape": [{"dim": dims} for dims in _shapes(spec, shapes, definition)]}
            kept = {field: getattr(spec, field) for field in _KEPT_FIELDS}
            spec.CopyFrom(LayerParameter(type="Input", input_param=block, **kept))
    return definition._replace(net=net)


def _shapes(spec: LayerParameter, given: GivenShapes, definition: NetDefinition) -> list[Shape]:
    if issubclass(kind := LAYER_TYPES.get(spec.type, Layer), Source):
        layer = kind(spec, definition.state.phase, definition.paths)
        layer.configure()
        if shapes := layer.shapes_with(given, None if layer.opens_data else layer.top_shapes()):
            return shapes
    for name in spec.top:
        if name not in given:
            example = f"shape={{{name!r}: (N, ...)}}"
            raise InputError(f"its settings do not tell the shape of {name!r}; give {example}")
    return [given[name] for name in spec.top]
