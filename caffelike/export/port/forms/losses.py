"""Losses and Accuracy, which only train.py has."""

from typing import Any

from caffelike.export.port.code import SOURCE_FORMS, Code, Var
from caffelike.export.port.loaders import located
from caffelike.export.port.syntax import call

Options = dict[str, tuple[Any, Any]]


def _ignoring(block: Any) -> Options:
    return {"ignore_label": (block.ignore_label if block.HasField("ignore_label") else None, None)}


def _normalizing(layer: Any, default: str) -> Options:
    return _ignoring(layer.spec.loss_param) | {"normalization": (layer.normalizer.mode, default)}


@SOURCE_FORMS("SoftmaxWithLoss", "WeightedSoftmaxWithLoss", "InfogainLoss")
def cross_entropy(code: Code, layer: Any, scores: Var, *others: Var) -> list[str]:
    function, axis = "softmax_loss", layer.param.axis % len(scores.shape)
    arguments: list[str] = [scores, *others]
    if layer.spec.type == "InfogainLoss":
        function = "infogain_loss"
        if len(others) < 2:
            gains = call("read_blob", located(layer.paths, layer.param.source))
            arguments.append(call("torch.from_numpy", gains))
    options, block = _normalizing(layer, "VALID"), layer.spec.loss_param
    if block.weight_by_label_freqs:
        options["class_weights"] = (list(block.class_weighting), None)
    loss = call(function, *arguments, axis=(axis, 1), **options)
    return [loss, f"F.softmax({scores}.detach(), dim={axis})"][: max(1, len(layer.spec.top))]


@SOURCE_FORMS("SigmoidCrossEntropyLoss")
def sigmoid_loss(code: Code, layer: Any, *bottoms: Var) -> str:
    return call("sigmoid_loss", *bottoms, **_normalizing(layer, "BATCH_SIZE"))


@SOURCE_FORMS("EuclideanLoss")
def euclidean_loss(code: Code, layer: Any, *bottoms: Var) -> str:
    return call("euclidean_loss", *bottoms)


@SOURCE_FORMS("MultinomialLogisticLoss")
def multinomial_loss(code: Code, layer: Any, *bottoms: Var) -> str:
    return call("multinomial_loss", *bottoms)


@SOURCE_FORMS("HingeLoss")
def hinge_loss(code: Code, layer: Any, *bottoms: Var) -> str:
    return call("hinge_loss", *bottoms, power=(1 + (layer.param.norm == layer.param.L2), 1))


@SOURCE_FORMS("ContrastiveLoss")
def contrastive_loss(code: Code, layer: Any, *bottoms: Var) -> str:
    options = {"margin": (layer.param.margin, None), "legacy": (layer.param.legacy_version, False)}
    return call("contrastive_loss", *bottoms, **options)


@SOURCE_FORMS("Accuracy")
def accuracy(code: Code, layer: Any, scores: Var, labels: Var) -> list[str]:
    options = {"k": (layer.param.top_k, 1), "axis": (layer.param.axis % len(scores.shape), 1)}
    return [
        call(function, scores, labels, **options, **_ignoring(layer.param))
        for function in ("top_k_accuracy", "per_class_accuracy")[: len(layer.spec.top)]
    ]
