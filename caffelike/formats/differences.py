"""How a net differs from the definition that a model holds, in what the weights compute."""

from collections.abc import Iterator, Sequence

from caffelike.formats.fields import UNSET, differing
from caffelike.formats.schema import LayerParameter, copy_of

# A deploy net and its train net differ in these as a matter of course.
_PASSING = ("Split", "Dropout")
_ENDS = ("Softmax", "Accuracy", "Silence")
_OWN_FIELDS = ("bottom", "top", "param", "blobs", "include", "exclude", "propagate_down")
_TRAINING = ("filler", "engine", "use_global_stats", "moving_average_fraction", "loss_weight")
# Of lists, which the schema gives no default.
_DEFAULTS = {"stride": "1", "dilation": "1", "pad": "0"}


def differences(net: Sequence[LayerParameter], model: Sequence[LayerParameter]) -> Iterator[str]:
    ours, theirs = _computing(net), _computing(model)
    for name, stored in theirs.items():
        if not (layer := ours.get(name)):
            continue
        if layer.bottom != stored.bottom:
            a, b = (" and ".join(each.bottom) for each in (layer, stored))
            yield f"layer {name!r} reads {a} in the net and {b} in the model"
        if layer.type != stored.type:
            yield f"layer {name!r} is a {layer.type} in the net and a {stored.type} in the model"
            continue
        for field in differing(_settings(layer), _settings(stored)):
            is_default = {field.a, field.b} == {UNSET, _DEFAULTS.get(field.name)}
            if not (is_default or any(word in field.path for word in _TRAINING)):
                yield (
                    f"layer {name!r} has {field.name} {field.a} in the net "
                    f"and {field.b} in the model"
                )
    for side, layers, others in (("net", ours, theirs), ("model", theirs, ours)):
        if names := [name for name in layers if name not in others]:
            yield f"only the {side} has {', '.join(names)}"


def _computing(layers: Sequence[LayerParameter]) -> dict[str, LayerParameter]:
    """By name. Each bottom is replaced by its writer, since the blobs' names make no difference."""
    found, writers = {}, dict[str, str]()
    for layer in map(copy_of, layers):
        layer.bottom[:] = [writers.get(name, "an input") for name in layer.bottom]
        if layer.type in _PASSING and layer.bottom:
            writers |= dict.fromkeys(layer.top, layer.bottom[0])
        elif layer.bottom:
            writers |= dict.fromkeys(layer.top, repr(layer.name))
            if not (layer.type in _ENDS or "Loss" in layer.type):
                found[layer.name] = layer
    return found


def _settings(layer: LayerParameter) -> LayerParameter:
    settings = copy_of(layer)
    for field in (*_OWN_FIELDS, "phase"):
        settings.ClearField(field)
    return settings
