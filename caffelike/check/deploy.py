"""The deploy net inside a train/val net."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from caffelike.check.survey import Findings, survey_net
from caffelike.errors import InputError, did_you_mean, error_context, require, require_none
from caffelike.formats.blobs import Shape
from caffelike.formats.schema import TEST, LayerParameter, NetParameter, NetState, copy_of
from caffelike.graph.dialects import spell_out
from caffelike.graph.fitting import FittedShape
from caffelike.graph.inputs import data_layers, is_data
from caffelike.graph.loader import NetDefinition
from caffelike.graph.rules import is_included
from caffelike.graph.splits import unknown_bottoms
from caffelike.layers.base import LAYER_TYPES, Layer
from caffelike.layers.losses import Comparing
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
        is_deploy = not (outputs or any(map(_judges, layers)))
        if is_deploy:
            kept = [layer for layer in layers if layer not in feeds and layer.type != "Silence"]
            outputs = sorted(_unread(layers) & _tops(kept) or _unread(kept))
        else:
            kept, outputs = _predicting(net, layers, feeds, outputs)
        require(outputs, "it computes nothing from its inputs, so there is nothing to deploy")
    needed = {name for layer in kept for name in layer.bottom}.union(outputs)
    needed |= _tops([feed for feed in feeds if is_deploy and feed.type == "Input"])
    inputs, guessed = _inputs(definition, feeds, needed, given or {})
    deploy = NetParameter(name=net.name or None, layer=inputs + kept)
    if strays := sorted(_unread(inputs + kept).difference(outputs)):
        name = Names(layer.name for layer in deploy.layer).claim("silence")
        deploy.layer.add(name=name, type="Silence", bottom=strays)
    for layer in deploy.layer:
        _drop_training_fields(layer)
    with error_context(source):
        spell_out(deploy)
    data = {feed.top[0]: feed for feed in feeds if feed.type != "Input" and feed.top[0] in needed}
    return Deploy(deploy, list(dict.fromkeys(outputs)), data, guessed)


def _select(definition: NetDefinition) -> Layers:
    """A net whose data layers are all of another phase or stage borrows one of those."""
    everything = definition.net.layer
    layers = [copy_of(layer) for layer in everything if is_included(layer, definition.state)]
    for other in filter(is_data, everything):
        if dict(unknown_bottoms(layers)).keys() & set(other.top):
            layers.insert(0, copy_of(other))
    require(layers, "the net has no layers")
    require_none(problem for _, problem in unknown_bottoms(layers))
    return layers


def _judges(layer: LayerParameter) -> bool:
    """Whether it scores or stores a prediction. A type that we do not know goes by its name."""
    if layer.type == "Python":
        return any(layer.loss_weight)
    known = LAYER_TYPES.get(layer.type, Layer)
    if known is Layer and any(layer.loss_weight):  # Caffe stores one with each loss in a model.
        return True
    is_last = layer.type.endswith(("Accuracy", "HDF5Output", "MatWrite", "DetectionEvaluate"))
    return bool(layer.bottom) and (known.is_loss or "Loss" in layer.type or is_last)


def _predicting(
    net: NetParameter, layers: Layers, feeds: Layers, outputs: Sequence[str]
) -> tuple[Layers, list[str]]:
    ends = _unread(layers)
    judges, body = [], []
    for layer in layers:
        if _judges(layer) or (any(layer.loss_weight) and ends.issuperset(layer.top)):
            judges.append(layer)
        elif layer not in feeds:
            body.append(layer)
    body += _softmaxes(net, layers, judges)
    body = _computable(body, _tops(feeds))
    known = _tops(feeds + body)
    for name in outputs:
        require(name in known, f"there is no blob {name!r} to output{did_you_mean(name, known)}")
    if not outputs:
        learned = _reached(body, _tops(list(filter(has_weights, body))))
        wanted = {name for judge in judges for name in _predictions(judge, learned)} & known
        # Other ends count too, unless they come from the labels alone.
        data = {name for layer in _ancestry(body, wanted) for name in layer.bottom} | wanted
        wanted |= (ends | _unread(body) - _bottoms(layers)) & _reached(body, data) & _tops(body)
        outputs = sorted(wanted & _unread(_ancestry(body, wanted)))
    return _ancestry(body, outputs), list(outputs)


def _softmaxes(net: NetParameter, layers: Layers, judges: Layers) -> Layers:
    """One for each SoftmaxWithLoss, even of another phase if its scores are judged in this one."""
    judged = {name for judge in judges for name in judge.bottom[:1]}
    present = {_scores_of(layer) for layer in layers if layer.type == "Softmax" and layer.bottom}
    losses = {
        _scores_of(layer): layer
        for layer in net.layer
        if layer.type == "SoftmaxWithLoss" and judged.intersection(layer.bottom[:1])
    }
    names = Names(_tops(layers) | {layer.name for layer in layers})
    softmaxes = []
    for (scores, axis), loss in losses.items():
        if (scores, axis) not in present:
            name = names.claim("prob" if len(losses) == 1 else f"{scores}_prob")
            softmax = LayerParameter(name=name, type="Softmax", bottom=[scores], top=[name])
            if loss.top[1:] and loss in judges:
                softmax.top[0] = loss.top[1]
            if axis != 1:
                softmax.softmax_param.axis = axis
            softmaxes.append(softmax)
    return softmaxes


def _scores_of(layer: LayerParameter) -> tuple[str, int]:
    return layer.bottom[0], layer.softmax_param.axis


def _predictions(judge: LayerParameter, learned: set[str]) -> list[str]:
    """Either side of a comparison may be the prediction, or both."""
    sides = 2 if issubclass(LAYER_TYPES.get(judge.type, Layer), Comparing) else 1
    sides = 3 if judge.type == "MultiBoxLoss" else sides  # Offsets, scores and priors.
    return [name for name in judge.bottom[:sides] if name in learned] or judge.bottom[:1]


def has_weights(layer: LayerParameter) -> bool:
    return LAYER_TYPES.get(layer.type, Layer).declare is not Layer.declare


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
            alone = NetParameter(layer=[feed])
            _drop_training_fields(alone.layer[0])
            own = {name: shape for name, shape in given.items() if name or not inputs}
            findings = Findings()
            survey = survey_net(definition._replace(net=alone), own, findings)
            if feed.type in LAYER_TYPES and not own:
                require_none(findings.problems)
            guessed |= {name: fit for name, fit in findings.fitted.items() if len(fit.sides) > 1}
            shapes = {top.name: survey.shape(top) for top in survey.graph.steps[0].tops}
            inputs.append(LayerParameter(name=feed.name, type="Input", top=tops))
            for name in tops:
                if feed.type == "Input" and definition.is_model and shapes[name] == ():
                    findings.notes.append(f"{definition.source}: it has no shape for {name!r}")
                    shapes[name] = None
                shape = _known(shapes[name], name, findings)
                inputs[-1].input_param.shape.add(dim=shape)
    return inputs, guessed


def _known(shape: Shape | None, name: str, findings: Findings) -> Shape:
    if shape is None:
        reason = (findings.problems + findings.notes)[0].partition(". Shapes from")[0]
        raise InputError(f"{reason}. Give the input's shape, as in --shape {name}=1,3,224,224")
    return shape


def _drop_training_fields(layer: LayerParameter) -> None:
    if layer.type == "BatchNorm" and layer.include and layer.batch_norm_param.use_global_stats:
        # The TEST half of a pair, which says what that phase does anyway.
        layer.batch_norm_param.ClearField("use_global_stats")
    if layer.detection_output_param.HasField("save_output_param"):
        layer.detection_output_param.ClearField("save_output_param")  # It is for the test set.
    for field in ("include", "exclude", "loss_weight"):
        layer.ClearField(field)
