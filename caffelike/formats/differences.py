"""How the layers of two nets differ in meaning, whatever their spelling and their blobs' names."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from caffelike.formats.fields import UNSET, Field, differing, differing_settings
from caffelike.formats.kinds import Kind, kind_of
from caffelike.formats.schema import TEST, LayerParameter, copy_of
from caffelike.formats.spelling import respelled

# The path of a Field that says where a layer's bottoms come from.
INPUT = "the input"

# A deploy net and its train net differ in these as a matter of course.
_OWN_FIELDS = ("param", "blobs", "propagate_down")
_TRAINING = ("filler", "engine", "use_global_stats", "moving_average_fraction", "loss_weight")


@dataclass(frozen=True)
class WiredLayer:
    name: str
    kind: Kind
    settings: LayerParameter
    # Each bottom, as the layer that wrote it and the index of that layer's top.
    inputs: list[tuple[str, int]]
    fork_settings: dict[str, str] = field(default_factory=dict)

    @property
    def type(self) -> str:
        return str(self.settings.type)


WiredNet = dict[str, WiredLayer]


def wired(layers: Iterable[LayerParameter], phase: int, as_deployed: bool = False) -> WiredNet:
    """The layers by unique names. `as_deployed` leaves out those that pass a bottom on."""
    net: WiredNet = {}
    writers: dict[str, tuple[str, int]] = {}
    uses = Counter[str]()
    for layer in respelled(layers, phase):
        inputs = [writers.get(bottom, (bottom, 0)) for bottom in layer.bottom]
        kind = kind_of(layer)
        if as_deployed and inputs and (kind.is_split or kind.drops):
            writers |= dict.fromkeys(layer.top, inputs[0])
            continue
        name = str(layer.name)
        while name in net:
            uses[layer.name] += 1
            name = f"{layer.name} ({uses[layer.name] + 1})"
        writers |= {top: (name, index) for index, top in enumerate(layer.top)}
        for wiring in "name", "bottom", "top":
            layer.ClearField(wiring)
        net[name] = WiredLayer(name, kind, layer, inputs)
    return net


def pair_layers(a: WiredNet, b: WiredNet, are_whole: bool) -> dict[str, str]:
    """B's name for each of A's layers. A renamed layer is known by its type and its inputs."""
    partners = {name: name for name in a if name in b}
    keeps_names, spare = len(partners) > min(len(a), len(b)) / 2, defaultdict(list)
    for layer in b.values():
        if layer.name not in a:
            spare[layer.type, *layer.inputs].append(layer.name)
    for layer in a.values():
        inputs = ((partners.get(writer, writer), top) for writer, top in layer.inputs)
        if layer.name in b or not (names := spare[layer.type, *inputs]):
            continue
        # Where other layers keep their names, this one's namesake may lie beyond a cut.
        if are_whole or not keeps_names or layer.settings == b[names[0]].settings:
            partners[layer.name] = names.pop(0)
    return partners


def differing_fields(a: WiredLayer, b: WiredLayer, partners: dict[str, str]) -> Iterator[Field]:
    if b.inputs != [(partners.get(writer, writer), top) for writer, top in a.inputs]:
        yield Field(INPUT, _writers(a), _writers(b))
    yield from differing(a.settings, b.settings)
    yield from differing_settings(a.fork_settings, b.fork_settings)


def _writers(layer: WiredLayer) -> str:
    names = (f'"{writer}"' + (f" (top {top})" if top else "") for writer, top in layer.inputs)
    return f"from {' and '.join(names)}" if layer.inputs else UNSET


def differences(net: Sequence[LayerParameter], model: Sequence[LayerParameter]) -> Iterator[str]:
    """Those that change what a model's weights compute. Caffe pairs these layers by name alone."""
    ours, theirs = _computing(net), _computing(model)
    for name in filter(ours.__contains__, theirs):
        fields = list(differing_fields(ours[name], theirs[name], {}))
        if any(found.path == "type" for found in fields):  # Then the settings cannot be compared.
            fields = [found for found in fields if found.path in (INPUT, "type")]
        for found in fields:
            if not any(word in found.path for word in _TRAINING):
                values = f"{found.a} in the net and {found.b} in the model"
                yield f"layer {name!r} has {found.name} {values}"
    for side, layers, others in (("net", ours, theirs), ("model", theirs, ours)):
        if names := [name for name in layers if name not in others]:
            yield f"only the {side} has {', '.join(names)}"


def _computing(layers: Sequence[LayerParameter]) -> WiredNet:
    """The layers between the data and the losses, with all the data as one source."""
    copies = list(map(copy_of, layers))
    for layer in copies:
        for name in _OWN_FIELDS:
            layer.ClearField(name)
    net = {name: x for name, x in wired(copies, TEST, as_deployed=True).items() if x.inputs}
    return {
        name: replace(layer, inputs=[x if x[0] in net else ("an input", 0) for x in layer.inputs])
        for name, layer in net.items()
        if not (layer.kind.ends_net or layer.kind.squash == "softmax")
    }
