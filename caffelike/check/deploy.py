"""The deploy net inside a train/val net."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from caffelike import hooks
from caffelike.check.inspection import inspect_net
from caffelike.errors import InputError, did_you_mean, error_context, require, require_none
from caffelike.formats.blobs import Shape
from caffelike.formats.kinds import kind_of
from caffelike.formats.schema import (
    TEST,
    LayerParameter,
    NetParameter,
    NetState,
    TransformationParameter,
    copy_of,
)
from caffelike.graph.dialects import spell_out
from caffelike.graph.fitting import FittedShape, joins_batches
from caffelike.graph.inputs import data_layers, is_data
from caffelike.graph.loader import NetDefinition
from caffelike.graph.rules import is_included
from caffelike.graph.splits import unknown_bottoms
from caffelike.layers.base import LAYER_TYPES, Layer
from caffelike.layers.sources import GivenShapes
from caffelike.names import Names

Layers = list[LayerParameter]


@dataclass(frozen=True)
class Deploy:
    net: NetParameter
    outputs: list[str]
    # For the first top of each data layer that became an input, that layer.
    data_layers: dict[str, LayerParameter]
    # The inputs whose size nothing tells, and of which the weights fit several.
    guessed: dict[str, FittedShape]

    def require_size(self, source: str) -> None:
        for name, fit in self.guessed.items():
            example = ",".join(map(str, fit.shape[1:]))
            raise InputError(
                f"{source}: the size of {name!r} is not known, and {fit.choice}. "
                f"Give the size that it was trained on, as in --shape {name}=1,{example}"
            )

    def definition(self, original: NetDefinition) -> NetDefinition:
        return original._replace(net=self.net, state=NetState(phase=TEST), fitted={})


def derive_deploy(
    definition: NetDefinition, given: GivenShapes | None = None, outputs: Sequence[str] = ()
) -> Deploy:
    """Turn data layers into inputs, and keep what leads to the predictions, or to `outputs`.

    The inputs' shapes come from `given`, the data, or the data layers' settings.
    """
    net, source = definition.net, definition.source
    with error_context(source):
        layers = _select(definition)
        feeds = data_layers(layers)
        body = [layer for layer in layers if layer not in feeds and not kind_of(layer).discards]
        is_deploy = not (outputs or any(map(_ends_net, body)))
        if is_deploy:
            kept, outputs = body, sorted(_unread(layers) & _tops(body) or _unread(body))
        else:
            kept, outputs = _predicting(net, layers, feeds, body, outputs)
        require(outputs, "it computes nothing from its inputs, so there is nothing to deploy")
    readers = [feed for feed in feeds if not kind_of(feed).is_input]
    # The first source of a joined batch stands for them all, under the name of the whole.
    joins = _joins_of_sources(kept, readers, outputs)
    kept = [layer for layer in kept if layer not in joins]
    firsts = {join.top[0]: join.bottom[0] for join in joins}
    wholes = {first: whole for whole, first in firsts.items()}
    needed = {firsts.get(name, name) for name in _bottoms(kept).union(outputs)}
    if is_deploy:
        needed |= _tops(feeds) - _tops(readers)
    given = {firsts.get(name, name): shape for name, shape in (given or {}).items()}
    inputs, guessed = _inputs(definition, feeds, needed, given)
    for layer in inputs:
        layer.top[:] = [wholes.get(name, name) for name in layer.top]
    deploy = NetParameter(name=net.name or None, layer=inputs + kept)
    if strays := sorted(_unread(inputs + kept).difference(outputs)):
        name = Names(layer.name for layer in deploy.layer).claim("silence")
        deploy.layer.add(name=name, type="Silence", bottom=strays)
    for layer in deploy.layer:
        _drop_training_fields(layer)
    with error_context(source):
        spell_out(deploy)
    data = {wholes.get(x.top[0], x.top[0]): x for x in readers if x.top[0] in needed}
    return Deploy(deploy, list(dict.fromkeys(outputs)), data, guessed)


def _select(definition: NetDefinition) -> Layers:
    """A net whose data layers are all of another phase or stage borrows one of those."""
    everything = definition.net.layer
    layers = [copy_of(layer) for layer in everything if is_included(layer, definition.state)]
    for other in filter(is_data, everything):
        if dict(unknown_bottoms(layers)).keys() & set(other.top):
            layers.insert(0, copy_of(other))
    require(layers, "the net has no layers")
    require_none(message for _, message in unknown_bottoms(layers))
    return layers


def _joins_of_sources(kept: Layers, readers: Layers, outputs: Sequence[str]) -> Layers:
    """Those that make one batch of like data, if nothing else tells the sources apart."""
    if any(0 in (x.slice_param.axis, x.slice_param.slice_dim) for x in kept):
        return []
    transforms = {top: _preparation(feed) for feed in readers for top in feed.top}
    reads = [*outputs, *(name for layer in kept for name in layer.bottom)]
    return [
        join
        for join in filter(joins_batches, kept)
        if all(name in transforms and reads.count(name) == 1 for name in join.bottom)
        and all(transforms[name] == transforms[join.bottom[0]] for name in join.bottom)
    ]


def _preparation(feed: LayerParameter) -> TransformationParameter:
    """Mirroring only augments."""
    transform = copy_of(feed.transform_param)
    transform.ClearField("mirror")
    return transform


def _ends_net(layer: LayerParameter) -> bool:
    """Whether it scores or stores a prediction. Of foreign code, a loss_weight tells that."""
    kind = kind_of(layer)
    is_foreign = not kind.is_known or LAYER_TYPES[layer.type].needs_user_code
    return kind.ends_net or (is_foreign and any(layer.loss_weight))


def _predicting(
    net: NetParameter, layers: Layers, feeds: Layers, others: Layers, outputs: Sequence[str]
) -> tuple[Layers, list[str]]:
    ends = _unread(layers)
    scorers, body = [], []
    for layer in others:
        if _ends_net(layer) or (any(layer.loss_weight) and ends.issuperset(layer.top)):
            scorers.append(layer)
        else:
            body.append(layer)
    body += _softmaxes(net, layers, scorers)
    heads = [layer for head in hooks.DEPLOYED_HEADS for layer in head(layers)]
    body += heads
    body = _computable(body, _tops(feeds))
    known = _tops(feeds + body)
    for name in outputs:
        require(name in known, f"there is no blob {name!r} to output{did_you_mean(name, known)}")
    if not outputs:
        learned = _reached(body, _tops([layer for layer in body if kind_of(layer).has_weights]))
        wanted = {name for scorer in scorers for name in _predictions(scorer, learned)} & known
        # Other ends count too, unless they come from the labels alone.
        data = {name for layer in _ancestry(body, wanted) for name in layer.bottom} | wanted
        wanted |= _tops(heads) & known
        wanted |= (ends | _unread(body) - _bottoms(layers)) & _reached(body, data) & _tops(body)
        outputs = sorted(wanted & _unread(_ancestry(body, wanted)))
    return _ancestry(body, outputs), list(outputs)


def _softmaxes(net: NetParameter, layers: Layers, scorers: Layers) -> Layers:
    """One for each SoftmaxWithLoss, even of another phase if its scores are used in this one."""
    scored = {name for scorer in scorers for name in scorer.bottom[:1]}
    squashing = [layer for layer in net.layer if kind_of(layer).squash == "softmax"]
    present = {_scores_of(x) for x in layers if x.bottom and is_softmax(x)}
    losses = {
        _scores_of(x): x for x in squashing if kind_of(x).is_loss and scored & {*x.bottom[:1]}
    }
    names = Names(_tops(layers) | {layer.name for layer in layers})
    softmaxes = []
    for (scores, axis), loss in losses.items():
        if (scores, axis) not in present:
            name = names.claim("prob" if len(losses) == 1 else f"{scores}_prob")
            softmax = LayerParameter(name=name, type="Softmax", bottom=[scores], top=[name])
            if loss.top[1:] and loss in scorers:
                softmax.top[0] = loss.top[1]
            if axis != 1:
                softmax.softmax_param.axis = axis
            softmaxes.append(softmax)
    return softmaxes


def is_softmax(layer: LayerParameter) -> bool:
    kind = kind_of(layer)
    return kind.squash == "softmax" and not kind.is_loss


def _scores_of(layer: LayerParameter) -> tuple[str, int]:
    return layer.bottom[0], layer.softmax_param.axis


def _predictions(scorer: LayerParameter, learned: set[str]) -> list[str]:
    """Either side of a comparison may be the prediction, or both."""
    candidates = scorer.bottom[: kind_of(scorer).predictions]
    return [name for name in candidates if name in learned] or scorer.bottom[:1]


def _computable(layers: Layers, inputs: set[str]) -> Layers:
    """Without those that read a loss."""
    known, kept = set(inputs), []
    for layer in layers:
        if known.issuperset(layer.bottom):
            known.update(layer.top)
            kept.append(layer)
    return kept


def _reached(layers: Layers, blobs: set[str]) -> set[str]:
    reached = set(blobs)
    for layer in layers:
        if reached.intersection(layer.bottom):
            reached.update(layer.top)
    return reached


def _ancestry(layers: Layers, blobs: Collection[str]) -> Layers:
    needed, kept = set(blobs), []
    for layer in reversed(layers):
        if needed.intersection(layer.top):
            needed.update(layer.bottom)
            kept.append(layer)
    return kept[::-1]


def _tops(layers: Layers) -> set[str]:
    return {name for layer in layers for name in layer.top}


def _bottoms(layers: Layers) -> set[str]:
    return {name for layer in layers for name in layer.bottom}


def _unread(layers: Layers) -> set[str]:
    unread: set[str] = set()
    for layer in layers:
        unread = unread.difference(layer.bottom).union(layer.top)
    return unread


def _inputs(
    definition: NetDefinition, feeds: Layers, needed: set[str], given: GivenShapes
) -> tuple[Layers, dict[str, FittedShape]]:
    for name in given.keys() - _tops(feeds) - {""}:
        raise InputError(f"--shape: there is no input {name!r}{did_you_mean(name, _tops(feeds))}")
    inputs: Layers = []
    guessed: dict[str, FittedShape] = {}
    for feed in feeds:
        if tops := [name for name in feed.top if name in needed]:
            own = {name: shape for name, shape in given.items() if name or not inputs}
            shapes, fitted = _input_shapes(definition, feed, tops, own)
            guessed |= {name: fit for name, fit in fitted.items() if len(fit.sides) > 1}
            block = {"shape": [{"dim": shape} for shape in shapes]}
            inputs.append(LayerParameter(name=feed.name, type="Input", top=tops, input_param=block))
    return inputs, guessed


def _input_shapes(
    definition: NetDefinition, feed: LayerParameter, tops: list[str], given: GivenShapes
) -> tuple[list[Shape], dict[str, FittedShape]]:
    """Inspect the data layer as a net of its own."""
    alone, kind = NetParameter(layer=[feed]), kind_of(feed)
    _drop_training_fields(alone.layer[0])
    inspection = inspect_net(definition._replace(net=alone), given)
    findings = inspection.findings
    if kind.is_known and not given:
        require_none(findings.texts("error"))
    shapes = {top.name: inspection.shape(top) for top in inspection.graph.steps[0].tops}
    for name in tops:
        if shapes[name] is None:
            reason = (findings.of("error") + findings.of("note"))[0].reason
        elif shapes[name] == () and kind.is_input and definition.is_model:
            reason = f"{definition.source}: it has no shape for {name!r}"
        else:
            continue
        raise InputError(f"{reason}. Give the input's shape, as in --shape {name}=1,3,224,224")
    return [shapes[name] or () for name in tops], inspection.fitted


def _drop_training_fields(layer: LayerParameter) -> None:
    LAYER_TYPES.get(layer.type, Layer).edit_for_deploy(layer)
    for field in ("include", "exclude", "loss_weight"):
        layer.ClearField(field)
